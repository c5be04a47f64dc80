"""Listing runs, and filling the index for listing where it lacks some of them."""

import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from backends import refusals, transitions
from backends.local import disk, index, reading
from backends.local.buckets import LEVELS, UID_DIGITS
from backends.local.folder import Folder, comes_before, is_uid
from backends.local.index import stamp_of
from world import Corrupt, Run, RunPage, RunQuery

logger = logging.getLogger("durable_world")

FILL_STEP_RUNS = 200
SLOW_SECONDS = 1.0
"""A listing that takes this long for lack of an index says how to get one."""
_LOOKS = 5
_NAME_LENGTHS = (*LEVELS, UID_DIGITS)


def list_runs(
    folder: Folder, filler: "IndexFiller", query: RunQuery, abandoned: threading.Event
) -> RunPage:
    """Return a page of runs. A listing that lacked the index spends as long again on filling it."""
    if query.cursor is not None and not is_uid(query.cursor):
        raise refusals.bad_cursor(query.cursor)
    began = time.monotonic()
    below = None
    if query.parent_uid is not None:
        below = folder.directory(query.parent_uid) / "forks"
    uids = folder.uids(query.cursor, reverse=query.newest_first, below=below)
    wants_index = below is None and index.can_narrow(query)
    has_index = wants_index and folder.format.has_index and folder.index.is_complete()
    if has_index:
        uids = _Search(folder, query).uids()
    unreadable: dict[str, str] = {}
    matches = _matches(folder, uids, query, abandoned, unreadable)
    runs = list(itertools.islice(matches, query.limit + 1))
    if wants_index and not has_index:
        seconds = time.monotonic() - began
        if folder.format.has_index:
            filler.advance_for(seconds, abandoned)
        elif seconds >= SLOW_SECONDS:
            _advise_upgrade(folder.root)
    if len(runs) <= query.limit:
        return RunPage(runs, None, unreadable)
    runs.pop()  # The extra run only shows that another page follows.
    return RunPage(runs, runs[-1].uid, unreadable)


@cache
def _advise_upgrade(root: Path) -> None:
    """Give the advice, once in the life of the process."""
    logger.warning(
        "Listings read every run in %s, because 0.1.0 may still use it. Once it does not, stop the "
        "processes and run: python -m backends.local.upgrade %s",
        root,
        root,
    )


def _matches(
    folder: Folder,
    uids: Iterator[str],
    query: RunQuery,
    abandoned: threading.Event,
    unreadable: dict[str, str],
) -> Iterator[Run]:
    """Yield the runs that pass the query, and note in `unreadable` those that are damaged."""
    for uid in uids:
        if abandoned.is_set():
            return
        try:
            # A long listing must not push the runs that are being worked on out of the cache.
            run = reading.undeleted(folder, uid, keep=False)
            if run is None:
                reading.check_log_is_not_lost(folder, uid)
        except Corrupt as error:
            logger.warning("Not listed: %s", error)
            unreadable[uid] = str(error)
            continue
        if run and transitions.matches(run, query) and query.id_hint in run.id:
            yield run


class _Search:
    """One listing's walk through the index, which finds the uids that it cannot rule out."""

    def __init__(self, folder: Folder, query: RunQuery) -> None:
        self._folder = folder
        self._query = query
        self._read_leases()

    def _read_leases(self) -> None:
        # A release adds its entries before it removes its lease, so the leases must be read first.
        self._stamps = self._folder.index.stamps()
        self._held = self._folder.wakes.held_uids()

    def uids(self, above: Sequence[str] = ()) -> Iterator[str]:
        """Yield in order the candidates past the cursor, below the directories in `above`."""
        reverse, cursor = self._query.newest_first, self._query.cursor
        length = _NAME_LENGTHS[len(above)]
        for name in sorted(self._names(above), reverse=reverse):
            if len(name) != length or (cursor and comes_before(name, cursor[:length], reverse)):
                continue
            if length in LEVELS:
                yield from self.uids([*above, name])
            elif name != cursor and is_uid(name):
                yield name

    def _names(self, above: Sequence[str]) -> set[str]:
        """Return the candidates in one directory.

        One look finds every run whose stamp stood still during it. Few stamps change during each of
        several looks, so it is rare that the runs themselves have to be listed.
        """
        folder = self._folder
        length = _NAME_LENGTHS[len(above)]
        start = "".join(above[-1:])
        names: set[str] = set()
        unsure: set[int] | None = None
        for _ in range(_LOOKS):
            names |= folder.index.matching(self._query, above)
            names.update(uid[:length] for uid in self._held if uid.startswith(start))
            changed = index.changed_stamps(self._stamps, folder.index.stamps())
            if changed:
                self._read_leases()
            if unsure is None:
                unsure = changed
            unsure &= changed
            if not unsure:
                return names
        everything = disk.names(folder.runs.joinpath(*above))
        if length in LEVELS:
            return names.union(everything)
        assert unsure
        return names.union(uid for uid in filter(is_uid, everything) if stamp_of(uid) in unsure)


class IndexFiller:
    """One pass over all runs, newest first, that gives them the entries which they lack.

    Writers keep the entries right from then on, so the index is complete when the pass ends. Any
    number of processes may make the pass at once, and a crash only leaves it to another.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._remaining: Iterator[str] | None = None
        self._step: list[str] = []

    def advance_for(self, seconds: float, abandoned: threading.Event) -> None:
        """Take one step, and then more until the time is up or the index is complete.

        Stop if another thread is taking steps, or if the disk refuses.
        """
        deadline = time.monotonic() + seconds
        if not self._lock.acquire(blocking=False):
            return
        try:
            with suppress(OSError):
                while not abandoned.is_set() and not self._folder.index.is_complete():
                    self.step()
                    if time.monotonic() > deadline:
                        return
        finally:
            self._lock.release()

    def step(self) -> None:
        """Fill in the next runs, and mark the index complete after the last."""
        folder = self._folder
        if not self._step:
            # An iterator that has raised looks finished, so it is kept only if it has not.
            remaining, self._remaining = self._remaining or folder.uids(None, reverse=True), None
            self._step = list(itertools.islice(remaining, FILL_STEP_RUNS))
            self._remaining = remaining
        unsynced = []
        for uid in self._step:
            with suppress(Corrupt):
                unsynced += self._fill(uid)
        disk.sync_paths(unsynced)
        if len(self._step) < FILL_STEP_RUNS:
            folder.index.mark_complete()
            self._remaining = None
        self._step = []

    def _fill(self, uid: str) -> list[Path]:
        folder = self._folder
        with folder.reading(uid, keep=False) as (log, fd, state):
            if state is None or state.run.deleted:
                return []
            # Whoever made those that are there may have died before syncing them.
            entries = index.entries(state.run, state.terms)
            log.checkpoint_if_due(fd)
        unsynced = folder.index.add(log.directory, entries)
        if entries and reading.is_gone(folder, uid):
            folder.index.remove(log.directory, entries)
        return unsynced
