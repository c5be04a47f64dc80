"""The index of runs that have a due time. Each entry is an empty file that the run's log names.

An entry is synced before the commit that names it, and removed after the commit that replaces it,
so a crash can only leave one too many. Wake-ups lie in a tree of directories by time, of which a
claim walks only the past. Leases lie in `held/`. The modification time of such an entry is when the
lease ends, so a renewal adds nothing to the log.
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
from backends.local.trees import Tree
from world import Run

_HELD = "held"
_LEVELS = (30, 22, 14)
"""Directories span 2**n milliseconds: about 12 days, 70 minutes and 16 seconds."""


class Wake(NamedTuple):
    """One entry of the index, as its file name describes it. Entries sort by due time."""

    due_at: int
    uid: str
    generation: int
    """Which of the run's entries this is. Each new entry of a run has a higher number."""
    name: str
    """The entry's path within the index."""

    @classmethod
    def parse(cls, name: str) -> "Wake | None":
        try:
            due_at, uid, generation, _ = name.rpartition("/")[2].split("-")
            return cls(int(due_at, 16), uid, int(generation), name)
        except ValueError:
            return None


def place(run: Run) -> tuple[str, int] | None:
    """Return the tree and the time under which the run belongs, or None if it has no due time."""
    if run.due_at is None:
        return None
    if run.held:
        return _HELD, run.due_at
    return disk.hashed(run.definition), run.due_at


def is_lease(name: str | None) -> bool:
    return name is not None and name.startswith(_HELD)


class Wakes:
    """The directory `queue/` of a namespace, in which claims find the runs that are due."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tree = Tree(directory)
        self._leases: dict[str, Wake | None] = {}
        """The entries last seen in `held/`.

        An entry's time only grows, so its file need not be read again before the time that it had.
        """

    def add(self, run: Run, generation: int) -> tuple[str, list[Path]]:
        """Make an entry for a run with a due time. Return its name and the directories to sync."""
        where = place(run)
        assert where
        tree, due_at = where
        parts = [tree]
        if not run.held:
            parts += [_digits(due_at >> shift) for shift in _LEVELS]
        parts.append(f"{_digits(due_at)}-{run.uid}-{generation}-{os.urandom(4).hex()}")
        name = "/".join(parts)
        directories = self._tree.add(name, disk.touch)
        if run.held:
            self.extend(name, due_at)
        return name, directories

    def synced(self, name: str | None) -> None:
        """Note that what `add` returned is synced, which spares the next entries some syncs."""
        if name is not None:
            self._tree.synced([name])

    def remove(self, name: str | None) -> None:
        if name is not None:
            path = self._directory / name
            with suppress(OSError):
                path.unlink()
            if not is_lease(name):
                disk.prune(path.parent, self._directory)

    def extend(self, name: str, due_at: int) -> bool:
        """Move the end of a lease, or return False if its entry is gone."""
        try:
            os.utime(self._directory / name, ns=(due_at * 10**6, due_at * 10**6))
        except FileNotFoundError:
            return False
        return True

    def record(self, state: State) -> Run:
        """Return the run's record, including the renewals that its log does not hold."""
        run = state.run
        if not run.held or state.wake is None or run.due_at is None:
            return run
        extended = self._extended(state.wake)
        if extended > run.due_at:
            return replace(run, due_at=extended)
        return run

    def held_uids(self) -> set[str]:
        """Return the uids of the held runs, and perhaps of some that were held."""
        wakes = map(Wake.parse, disk.names(self._directory / _HELD))
        return {wake.uid for wake in wakes if wake is not None}

    def is_missing(self, state: State) -> bool:
        """Return whether the entry that the run's log names is gone."""
        return state.wake is not None and not (self._directory / state.wake).exists()

    def age(self, name: str) -> float:
        try:
            return time.time() - (self._directory / name).stat().st_ctime
        except FileNotFoundError:
            return 0

    def due(self, definitions: Sequence[str], now: int) -> Iterator[Wake]:
        """Yield the entries whose time has come, oldest first.

        The wake-ups are those of these definitions, but the expired leases are of any definition.
        """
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
        present = _digits(now)
        if levels:
            present = _digits(now >> levels[0])
        for name in sorted(name for name in names if name[: len(present)] <= present):
            if levels:
                yield from self._walk(f"{directory}/{name}", levels[1:], now)
            else:
                wake = Wake.parse(f"{directory}/{name}")
                if wake is not None:
                    yield wake


def _digits(number: int) -> str:
    return f"{number:012x}"
