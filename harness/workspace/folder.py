"""A folder of the host, reached one name at a time from its root, so that no link is ever followed.

It blocks.
"""

import errno
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.workspace.paths import parts
from harness.workspace.protocol import File, Kind, Stat

_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_DEPTH = 100


class Folder:
    def __init__(self, root: Path, *, is_ours: bool = False) -> None:
        """In a folder that is ours, whatever a command has locked us out of is unlocked."""
        self.root = root
        self._is_ours = is_ours

    def scan(self, skip: Callable[[str, bool], bool]) -> dict[str, Stat]:
        found: dict[str, Stat] = {}

        def walk(folder: int, prefix: str) -> None:
            if prefix.count("/") > _MAX_DEPTH:
                raise OSError(errno.ENAMETOOLONG, f"Folders are nested over {_MAX_DEPTH} deep")
            for name in os.listdir(folder):
                with suppress(FileNotFoundError):
                    status = self._status(folder, name)
                    if (kind := _kind(status)) is None or skip(prefix + name, kind == "folder"):
                        continue
                    stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
                    found[prefix + name] = Stat(
                        kind, 0 if kind == "folder" else status.st_size, stamp
                    )
                    if kind == "folder":
                        with _opened(name, _AS_FOLDER, folder) as inner:
                            walk(inner, f"{prefix}{name}/")

        with self._inside([]) as root:
            walk(root, "")
        return found

    def read(self, path: str, limit: int) -> File | None:
        *above, name = parts(path)
        try:
            with self._inside(above) as folder:
                kind = _kind(self._status(folder, name))
                if kind == "link":
                    return File(kind, os.fsencode(os.readlink(name, dir_fd=folder)))
                if kind is None or kind == "folder":
                    return None if kind is None else File(kind)
                # It may have become a pipe since, which would block for ever.
                with _opened(
                    name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, folder
                ) as descriptor:
                    if (size := os.fstat(descriptor).st_size) > limit:
                        raise OSError(
                            errno.EFBIG, f"It has {size} bytes, over the limit of {limit}"
                        )
                    with open(descriptor, "rb", closefd=False) as file:
                        return File(kind, file.read(size) or b"")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, changes: Mapping[str, File | None]) -> None:
        for path, file in changes.items():
            *above, name = parts(path)
            if file is None:
                with suppress(FileNotFoundError, NotADirectoryError), self._inside(above) as folder:
                    self._remove(folder, name)
            else:
                with self._inside(above, make=True) as folder:
                    self._put(folder, name, file)

    def _put(self, folder: int, name: str, file: File) -> None:
        mode = 0o644
        with suppress(FileNotFoundError):
            status = self._status(folder, name)
            if stat.S_ISDIR(status.st_mode) and file.kind == "folder":
                return
            if stat.S_ISREG(status.st_mode) and file.kind in ("file", "executable"):
                mode = status.st_mode & 0o666
            else:
                self._remove(folder, name)
        if file.kind == "folder":
            os.mkdir(name, dir_fd=folder)
        elif file.kind == "link":
            os.symlink(os.fsdecode(file.data), name, dir_fd=folder)
        else:
            # A new file takes the name: a reader never sees half of it, and another hard link keeps
            # its content.
            spare = f".{os.urandom(8).hex()}.tmp"
            with _opened(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, folder) as descriptor:
                os.fchmod(
                    descriptor, mode | (mode & 0o444) >> 2 if file.kind == "executable" else mode
                )
                with open(descriptor, "wb", closefd=False) as writer:
                    writer.write(file.data)
            os.replace(spare, name, src_dir_fd=folder, dst_dir_fd=folder)

    def _remove(self, folder: int, name: str) -> None:
        """Of someone else's folders, only an empty one goes."""
        if not stat.S_ISDIR(self._status(folder, name).st_mode):
            os.unlink(name, dir_fd=folder)
        elif self._is_ours:
            shutil.rmtree(name, dir_fd=folder)
        else:
            os.rmdir(name, dir_fd=folder)

    def _status(self, folder: int, name: str) -> os.stat_result:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        needed = {"folder": 0o700, "file": 0o400, "executable": 0o400}.get(_kind(status) or "", 0)
        if self._is_ours and status.st_mode & needed != needed:
            with _opened(name, os.O_PATH | os.O_NOFOLLOW, folder) as descriptor:
                os.chmod(f"/proc/self/fd/{descriptor}", status.st_mode & 0o777 | needed)
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
        return status

    @contextmanager
    def _inside(self, names: list[str], *, make: bool = False) -> Iterator[int]:
        if self._is_ours and self.root.stat().st_mode & 0o700 != 0o700:
            self.root.chmod(0o700)
        folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in names:
                if make:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                if not stat.S_ISDIR(self._status(folder, name).st_mode):
                    raise NotADirectoryError(errno.ENOTDIR, f"{name!r} is not a folder")
                outer, folder = folder, os.open(name, _AS_FOLDER, dir_fd=folder)
                os.close(outer)
            yield folder
        finally:
            os.close(folder)


def _kind(status: os.stat_result) -> Kind | None:
    if stat.S_ISREG(status.st_mode):
        return "executable" if status.st_mode & 0o100 else "file"
    return (
        "link"
        if stat.S_ISLNK(status.st_mode)
        else "folder"
        if stat.S_ISDIR(status.st_mode)
        else None
    )


@contextmanager
def _opened(name: str, flags: int, folder: int) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
