"""The file operations that differ between systems, as Linux and macOS do them."""

import errno
import fcntl
import os
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from backends.local import parallel

assert sys.platform != "win32"

T = TypeVar("T")

_LARGE_WRITE = 2**16


def namespace_path(data_dir: Path, namespace: str) -> Path:
    return data_dir / namespace


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    return os.open(path, flags, 0o600)


def can_sync(directory: Path) -> bool:
    return os.access(directory, os.R_OK | os.W_OK)


def when_free(operation: Callable[[], T]) -> T:
    """Carry out an operation on a path. No process can get in its way by having a file open."""
    return operation()


def rename(source: Path, target: Path) -> None:
    """Rename a file or a directory. It replaces a file, or a directory that is empty."""
    source.rename(target)


def read_at(fd: int, length: int, offset: int) -> bytes:
    return os.pread(fd, length, offset)


def write_at(fd: int, data: bytes, offset: int) -> None:
    os.pwrite(fd, data, offset)


def settled(fd: int) -> os.stat_result:
    """Return a status whose size covers only written bytes, which here every status does."""
    return os.fstat(fd)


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


def start_sync(fd: int, size: int) -> None:
    """Start to write out the end of a file, so that the syncs of a group share the wait."""
    if sys.platform != "darwin":
        with suppress(OSError):  # The sync reports what matters.
            os.posix_fadvise(fd, size - 1, 0, os.POSIX_FADV_DONTNEED)


def sync(fds: Sequence[int], *, metadata: bool = False) -> None:
    """Make the files' contents durable, and with `metadata` their attributes too."""
    if sys.platform == "darwin":
        for fd in fds:
            os.fsync(fd)
        # Only this empties the drive's cache, and it does so for all files.
        for fd in fds[-1:]:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    elif metadata:
        parallel.sync_all(os.fsync, fds)
    else:
        parallel.sync_all(os.fdatasync, fds)


def _os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
