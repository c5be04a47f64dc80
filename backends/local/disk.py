"""File operations that are safe while other processes do the same.

Whatever they create is private to the user. Nothing is durable until the caller syncs it.
"""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from world import Unavailable, WorldError

if sys.platform == "win32":
    from backends.local import windows as system
else:
    from backends.local import posix as system

append = system.append
can_sync = system.can_sync
namespace_path = system.namespace_path
open_file = system.open_file
read_at = system.read_at
rename = system.rename
settled = system.settled
start_sync = system.start_sync
sync = system.sync
write_at = system.write_at

OPEN_FILES = 32
"""One operation syncs at most this many files together, and so keeps this many open."""


def hashed(name: str) -> str:
    """Return a safe file name for a name that the user chose."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def contract_error(error: OSError | WorldError, root: Path) -> WorldError:
    if isinstance(error, WorldError):
        return error
    return Unavailable(
        f"Cannot use the files in {root}: {error.strerror or error}. Check the disk, then try "
        "again."
    )


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = open_file(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def names(directory: Path) -> list[str]:
    """List a directory without the hidden files of file managers. A missing one is empty."""
    try:
        found = system.when_free(partial(os.listdir, directory))
    except FileNotFoundError:
        return []
    return [name for name in found if name[0] != "."]


def exists(directory: Path, name: str) -> bool:
    """Return whether the directory has this name. Building a `Path` would cost more than asking."""
    return os.access(f"{directory}{os.sep}{name}", os.F_OK)


def touch(path: Path) -> None:
    os.close(open_file(path, os.O_WRONLY | os.O_CREAT))


def link(source: Path, target: Path) -> None:
    """Give a file a second name, unless that name is taken."""
    with suppress(FileExistsError):
        system.when_free(partial(os.link, source, target))


def unlink(path: Path) -> None:
    """Remove a file, if it is there."""
    with suppress(FileNotFoundError):
        system.when_free(path.unlink)


def make_directory(path: Path) -> None:
    with suppress(FileExistsError):
        system.when_free(partial(path.mkdir, 0o700))


def make_below(base: Path, relative: str, make: Callable[[Path], None]) -> list[Path]:
    """Call `make` on a path below `base`, which must exist, making the directories between.

    Return the directories to sync. That is all of them, because whoever made one may have died
    before syncing it.
    """
    parents, _, name = relative.rpartition("/")
    directories = _directories(base, parents)
    while True:
        try:
            make(directories[-1] / name)
        except FileNotFoundError:
            base.stat()
            # Another process may prune an empty directory again at any moment.
            with suppress(FileNotFoundError):
                for directory in directories[1:]:
                    make_directory(directory)
        else:
            return list(directories)


@lru_cache(256)
def _directories(base: Path, relative: str) -> tuple[Path, ...]:
    """Return `base` and each directory on the way down. Building them costs more than a link."""
    directories = [base]
    for part in filter(None, relative.split("/")):
        directories.append(directories[-1] / part)
    return tuple(directories)


def prune(directory: Path, base: Path) -> None:
    """Remove the directory and those above it, below `base`, as far as they are empty."""
    with suppress(OSError):
        while directory != base:
            directory.rmdir()
            directory = directory.parent


def remove(path: Path) -> None:
    """Remove a file or a tree that another process may be removing too."""
    try:
        path.unlink(missing_ok=True)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def sync_paths(paths: Iterable[Path]) -> None:
    """Sync files and directories. One that is gone was removed on purpose, and needs no sync."""
    waiting = list(dict.fromkeys(paths))
    for start in range(0, len(waiting), OPEN_FILES):
        fds = []
        try:
            for path in waiting[start : start + OPEN_FILES]:
                with suppress(FileNotFoundError):
                    fds.append(open_file(path))
            sync(fds, metadata=True)
        finally:
            for fd in fds:
                os.close(fd)
