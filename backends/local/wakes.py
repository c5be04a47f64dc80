"""The index of runs that have a due time: one empty file each, which the run's log names.

An entry is synced before the commit that names it, and removed after the commit that replaces it,
so a crash can only leave one too many. Wake-ups lie in a tree of time, of which a claim walks only
the past. Leases lie in `held/`, and the modification time of such an entry is when the lease ends,
so that a renewal adds nothing to the log.
"""

import heapq
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from backends.local import disk
from backends.local.state import State
from world import Run

_HELD = "held"
_LEVELS = (30, 22, 14)
"""Directories span 2**n milliseconds: about 12 days, 70 minutes and 16 seconds."""


class Wake(NamedTuple):
    due_at: int
    uid: str
    generation: int
    name: str
    """Its path within the index."""

    @classmethod
    def parse(cls, name: str) -> "Wake | None":
        try:
            due_at, uid, generation, _ = name.rpartition("/")[2].split("-")
            return cls(int(due_at, 16), uid, int(generation), name)
        except ValueError:
            return None


def place(run: Run) -> tuple[str, int] | None:
    """What an entry says of a run: the tree that it is in, and its time."""
    if run.due_at is None:
        return None
    return (_HELD if run.held else disk.hashed(run.definition), run.due_at)


class Wakes:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._leases: dict[str, Wake | None] = {}
        """The entries last seen in `held/`.

        One's time only grows, so it needs no look before the time it had.
        """

    def add(self, run: Run, generation: int) -> tuple[str, list[Path]]:
        """Make an entry for a run that has a due time.

        Returns its name and the directories to sync.
        """
        where = place(run)
        assert where
        tree, due_at = where
        levels = [] if run.held else [_digits(due_at >> shift) for shift in _LEVELS]
        name = "/".join(
            [tree, *levels, f"{_digits(due_at)}-{run.uid}-{generation}-{os.urandom(4).hex()}"]
        )
        directories = disk.make_below(self._directory, name, disk.touch)
        if run.held:
            self.extend(name, due_at)
        return name, directories

    def remove(self, name: str | None) -> None:
        if name is not None:
            path = self._directory / name
            with suppress(OSError):
                path.unlink()
            if not name.startswith(_HELD):
                disk.prune(path.parent, self._directory)

    def extend(self, name: str, due_at: int) -> bool:
        """Move the end of a lease. False if its entry is gone."""
        try:
            os.utime(self._directory / name, ns=(due_at * 10**6, due_at * 10**6))
        except FileNotFoundError:
            return False
        return True

    def record(self, state: State) -> Run:
        """The run's record, with the renewals that its log does not hold."""
        run = state.run
        if not run.held or state.wake is None or run.due_at is None:
            return run
        extended = self._extended(state.wake)
        return replace(run, due_at=extended) if extended > run.due_at else run

    def is_missing(self, state: State) -> bool:
        """Whether the entry that the run's log names is gone."""
        return state.wake is not None and not (self._directory / state.wake).exists()

    def age(self, name: str) -> float:
        try:
            return time.time() - (self._directory / name).stat().st_ctime
        except FileNotFoundError:
            return 0

    def due(self, definitions: Sequence[str], now: int) -> Iterator[Wake]:
        """The entries whose time has come, oldest first. Expired leases are of any definition."""
        return heapq.merge(
            self._expired(now),
            *(self._walk(disk.hashed(name), _LEVELS, now) for name in definitions),
        )

    def _extended(self, name: str) -> int:
        try:
            return (self._directory / name).stat().st_mtime_ns // 10**6
        except FileNotFoundError:
            return 0

    def _expired(self, now: int) -> list[Wake]:
        known, leases, expired = self._leases, {}, []
        for name in disk.names(self._directory / _HELD):
            wake = known.get(name) or Wake.parse(f"{_HELD}/{name}")
            if wake and wake.due_at <= now:
                wake = wake._replace(due_at=max(wake.due_at, self._extended(wake.name)))
                if wake.due_at <= now:
                    expired.append(wake)
            leases[name] = wake
        if known and not leases:
            # On some file systems a directory never shrinks, and stays as slow to list as it was at
            # its fullest.
            disk.prune(self._directory / _HELD, self._directory)
        self._leases = leases
        return sorted(expired)

    def _walk(self, directory: str, levels: Sequence[int], now: int) -> Iterator[Wake]:
        names = disk.names(self._directory / directory)
        if not names and len(levels) < len(_LEVELS):
            disk.prune(self._directory / directory, self._directory)
        present = _digits(now >> levels[0] if levels else now)
        for name in sorted(name for name in names if name[: len(present)] <= present):
            if levels:
                yield from self._walk(f"{directory}/{name}", levels[1:], now)
            elif wake := Wake.parse(f"{directory}/{name}"):
                yield wake


def _digits(number: int) -> str:
    return f"{number:012x}"
