"""File operations that are safe while other processes do the same.

Whatever they create is private to the user. Nothing is durable until the caller syncs it.
"""

import errno
import fcntl
import hashlib
import os
import resource
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from world import Unavailable, WorldError

OPEN_FILES = 32
"""One operation syncs at most this many files together, and so keeps this many open."""

_LARGE_WRITE = 2**16
_FILES_PER_THREAD = 8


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
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def names(directory: Path) -> list[str]:
    """List a directory without the hidden files of file managers. A missing one is empty."""
    try:
        return [name for name in os.listdir(directory) if name[0] != "."]  # noqa: PTH208 (a Path a name is slow)
    except FileNotFoundError:
        return []


def touch(path: Path) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def make_directory(path: Path) -> None:
    with suppress(FileExistsError):
        path.mkdir(0o700)


def make_below(base: Path, relative: str, make: Callable[[Path], None]) -> list[Path]:
    """Call `make` on a path below `base`, which must exist, making the directories between.

    Return the directories to sync. That is all of them, because whoever made one may have died
    before syncing it.
    """
    directories = [base]
    for part in relative.split("/")[:-1]:
        directories.append(directories[-1] / part)
    while True:
        try:
            make(base / relative)
        except FileNotFoundError:
            base.stat()
            # Another process may prune an empty directory again at any moment.
            with suppress(FileNotFoundError):
                for directory in directories[1:]:
                    make_directory(directory)
        else:
            return directories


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


def append(fd: int, pieces: Sequence[bytes], size: int) -> int:
    """Add the pieces in one write, and return the offset at which they landed.

    The file must be open with O_APPEND, and `size` is the size at which the caller last saw it.
    """
    length = sum(map(len, pieces))
    # No file is ever truncated, so a write that failed half-way would keep the last of the space
    # for itself.
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and size + length > limit:
        raise _os_error(errno.EFBIG)
    if length >= _LARGE_WRITE and not _has_room(fd, length):
        raise _os_error(errno.ENOSPC)
    if os.writev(fd, pieces) != length:
        raise _os_error(errno.ENOSPC)
    return os.lseek(fd, 0, os.SEEK_CUR) - length


def _has_room(fd: int, length: int) -> bool:
    space = os.fstatvfs(fd)
    if not space.f_blocks:  # This file system does not report its size.
        return True
    free_blocks = space.f_bavail
    if os.geteuid() == 0:  # Root may use the reserved blocks too.
        free_blocks = space.f_bfree
    return length <= space.f_frsize * free_blocks


def sync(fds: Sequence[int], *, metadata: bool = False) -> None:
    """Make the files' contents durable, and with `metadata` their attributes too."""
    if sys.platform == "darwin":
        for fd in fds:
            os.fsync(fd)
        # Only this empties the drive's cache, and it does so for all files.
        for fd in fds[-1:]:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    elif metadata:
        _sync_in_parallel(os.fsync, fds)
    else:
        if len(fds) > 1:
            # This starts to write each file out, so that they share one commit of the file system's
            # journal.
            for fd in fds:
                last_byte = max(os.lseek(fd, 0, os.SEEK_CUR) - 1, 0)
                os.posix_fadvise(fd, last_byte, 0, os.POSIX_FADV_DONTNEED)
        _sync_in_parallel(os.fdatasync, fds)


def _sync_in_parallel(sync_one: Callable[[int], None], fds: Sequence[int]) -> None:
    """Sync many files on several threads, so that the syncs share the drive's flushes.

    All the syncs have ended when this returns or raises.
    """
    failures: list[Exception] = []

    def sync_some(some: Sequence[int]) -> None:
        try:
            for fd in some:
                sync_one(fd)
        except Exception as error:
            failures.append(error)

    own, helpers = list(fds), []
    while len(own) >= 2 * _FILES_PER_THREAD:
        helper = threading.Thread(
            target=sync_some, args=[own[-_FILES_PER_THREAD:]], name="durable-world local sync"
        )
        try:
            helper.start()
        except RuntimeError:  # The process is at its limit of threads, so this one does the rest.
            break
        helpers.append(helper)
        del own[-_FILES_PER_THREAD:]
    sync_some(own)
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


def sync_paths(paths: Iterable[Path]) -> None:
    """Sync files and directories. One that is gone was removed on purpose, and needs no sync."""
    waiting = list(dict.fromkeys(paths))
    for start in range(0, len(waiting), OPEN_FILES):
        fds = []
        try:
            for path in waiting[start : start + OPEN_FILES]:
                with suppress(FileNotFoundError):
                    fds.append(os.open(path, os.O_RDONLY))
            sync(fds, metadata=True)
        finally:
            for fd in fds:
                os.close(fd)


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
