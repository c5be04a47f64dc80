"""The buckets of format 2, which keep every directory small however fast runs are created.

A uid starts with the number of a bucket, and goes on with the time. New runs go into the newest
bucket, and whoever finds that one full starts the next. Uids therefore sort in order of creation,
and a bucket's directories, in `runs/` and in the index, have a bounded number of names.

The size of the file `bucket` says which bucket is the newest. A size can only grow, so a process
that was stopped cannot set it back. The file needs no sync, because each process compares it with
the newest run before it creates its first.
"""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from backends.local import disk

UID_DIGITS = 32
LEVELS = (5, 7)
"""Runs and their index entries lie in directories that are named for this many digits of a uid.

The second level is the bucket. A uid of format 1 starts with the time instead, and there the two
levels span about 19 hours and 4 minutes.
"""

RUNS = 1024
"""A bucket with this many runs is full."""
COUNT_EVERY = 32
"""A process counts a bucket's runs again after it has added this many.

So each process that creates runs at the same time can overfill a bucket by this many.
"""
_FIRST = 0x1000000
"""The number of the first bucket, which sorts after every uid of format 1."""


class Buckets:
    """Chooses the bucket of each run that this process creates.

    `newest_uid` returns the greatest uid in `runs/`, or None if there is none.
    """

    def __init__(self, root: Path, newest_uid: Callable[[], str | None]) -> None:
        self._path = root / "bucket"
        self._runs = root / "runs"
        self._newest_uid = newest_uid
        self._lock = threading.Lock()
        self._number: int | None = None
        self._room = 0
        """How many runs this process may add to that bucket before it counts them again."""

    def choose(self) -> str:
        """Return the digits with which the next uid starts."""
        with self._lock:
            if self._number is None:
                self._number = self._of_newest_run()
            shared = self._shared()
            if shared > self._number:
                self._number = shared
                self._room = 0
            while self._room <= 0:
                self._room = min(RUNS - self._count(self._number), COUNT_EVERY)
                if self._room <= 0:
                    self._number += 1
            if shared < self._number:
                self._share(self._number)
            self._room -= 1
            return _digits(self._number)

    def _of_newest_run(self) -> int:
        uid = self._newest_uid()
        if uid is None:
            return _FIRST
        return max(int(uid[: LEVELS[-1]], 16), _FIRST)

    def _count(self, number: int) -> int:
        digits = _digits(number)
        return len(disk.names(self._runs.joinpath(*(digits[:length] for length in LEVELS))))

    def _shared(self) -> int:
        try:
            return _FIRST + self._path.stat().st_size
        except FileNotFoundError:
            return _FIRST

    def _share(self, number: int) -> None:
        with disk.opened(self._path, os.O_WRONLY | os.O_CREAT) as fd:
            disk.write_at(fd, b".", number - _FIRST - 1)


def _digits(number: int) -> str:
    return f"{number:0{LEVELS[-1]}x}"
