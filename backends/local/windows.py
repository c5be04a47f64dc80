"""The file operations that differ between systems, as Windows does them.

They keep the promises of those in `posix`, with one exception: they can wait for another process.
An append locks its file for the length of one write. A directory cannot be renamed while a file
below it is open. The store keeps no file open between operations, so such a wait is short.
"""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from backends.local import win32
from world import Invalid

assert sys.platform == "win32"

T = TypeVar("T")

WAIT_SECONDS = 2.0
_PAUSE_SECONDS = 0.001
_DEVICE = re.compile("con|prn|aux|nul|com[0-9]|lpt[0-9]")


def namespace_path(data_dir: Path, namespace: str) -> Path:
    """Return the directory of a namespace, in the form that has no limit of 260 characters."""
    if _DEVICE.fullmatch(namespace):
        raise Invalid(
            f"Windows reserves the name {namespace!r} for a device. Choose another namespace."
        )
    path = Path(os.path.normpath(data_dir), namespace)
    if re.fullmatch("[A-Za-z]:", path.drive):
        return Path(f"\\\\?\\{path}")
    return path


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    return when_free(partial(win32.open_shared, path, flags))


def can_sync(directory: Path) -> bool:
    # `os.access` does not look at a directory's permissions here.
    try:
        os.close(win32.open_shared(directory, os.O_RDONLY))
    except OSError:
        return False
    return True


def when_free(operation: Callable[[], T]) -> T:
    """Carry out an operation on a path, and repeat it for a while if access is denied.

    That is how Windows answers while another process, such as a virus scanner, has the file open or
    is deleting it.
    """
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        try:
            return operation()
        except PermissionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE_SECONDS)


def rename(source: Path, target: Path) -> None:
    """Rename a file or a directory. It replaces a file, or a directory that is empty."""
    is_directory = source.is_dir()
    if is_directory:
        # Windows replaces no directory. If another process gets in between, the move fails.
        with suppress(OSError):
            target.rmdir()
    when_free(partial(win32.move, source, target, replace=not is_directory))


def read_at(fd: int, length: int, offset: int) -> bytes:
    # No two threads share a descriptor, so its position is free to move.
    os.lseek(fd, offset, os.SEEK_SET)
    return os.read(fd, length)


def write_at(fd: int, data: bytes, offset: int) -> None:
    os.lseek(fd, offset, os.SEEK_SET)
    os.write(fd, data)


def settled(fd: int) -> os.stat_result:
    """Return a status whose size covers only written bytes.

    A file grows before an append fills it, and a frame that is still blank would pass for torn.
    """
    with _locked(fd):
        return os.fstat(fd)


def append(fd: int, pieces: Sequence[bytes], size: int) -> int:
    """Add the pieces in one write, and return the offset at which they landed.

    O_APPEND is a seek and then a write here, so without the lock two writers could overwrite each
    other.
    """
    data = b"".join(pieces)
    with _locked(fd):
        offset = os.lseek(fd, 0, os.SEEK_END)
        if os.write(fd, data) != len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return offset


def start_sync(fd: int, size: int) -> None:
    """Do nothing, because Windows cannot start to write a file out without waiting for it."""


def sync(fds: Sequence[int], *, metadata: bool = False) -> None:
    """Make the files' contents and attributes durable."""
    for fd in fds:
        os.fsync(fd)


@contextmanager
def _locked(fd: int) -> Iterator[None]:
    when_free(partial(win32.lock, fd))
    try:
        yield
    finally:
        win32.unlock(fd)
