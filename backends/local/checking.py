"""Restoring the entries that runs have lost in the two indexes.

No crash loses an entry, but a broken copy or a failing disk can. A scrub checks every run. Workers
do so too, in one slow pass that they share.
"""

import itertools
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from backends.local import disk, index, reading
from backends.local.folder import Folder, is_uid
from backends.local.state import State
from backends.local.writing import Change, commit
from world import Corrupt, Unavailable

logger = logging.getLogger("durable_world")

STEP_RUNS = 50
PAUSE_SECONDS = 1.0
REST_SECONDS = 86_400.0
"""The time between the end of one pass and the start of the next."""
_PROGRESS_SIZE = 128


def restore(folder: Folder, uid: str) -> None:
    """Give the run the entries that it has lost.

    A commit that changes a run's due time removes the run's old entry. If the log then loses that
    commit, it names an entry that is gone, and no claim would ever find the run.
    """

    def has_lost_wake(state: State) -> bool:
        # A run that has lost its id was deleted, even if its log has lost that commit.
        return folder.wakes.is_missing(state) and folder.uid_of(state.run.id) == uid

    def decide(state: State | None, *_: object) -> Change | None:
        if state is None or not has_lost_wake(state):
            return None
        return Change(state.run, new_wake=True)

    # Looking first keeps healthy runs out of the cache.
    with folder.reading(uid, keep=False) as (log, _, state):
        if state is None:
            return
        needs_wake = has_lost_wake(state)
        entries = []
        if folder.format.has_index:
            entries = index.entries(state.run, state.terms)
    if not all(map(folder.index.has, entries)):
        disk.sync_paths(folder.index.add(log.directory, entries))
        if reading.is_gone(folder, uid):
            folder.index.remove(log.directory, entries)
    if needs_wake:
        run = commit(folder, uid, decide)
        if run is not None:
            message = "The run %r had lost its wake-up or its last commit. It goes on."
            logger.warning(message, run.id)


class _Progress(NamedTuple):
    """How far the pass has come."""

    stepped_at: float = 0.0
    cursor: str | None = None
    """The last run that was checked, or None between two passes."""


class SlowPass:
    """A pass over all runs, newest first, in steps so small that no claim waits long for one.

    Its progress is in the file `checked`, so workers share the work and a new one repeats none of
    it. The file needs neither a lock nor a sync: at worst some runs are checked twice. It names the
    inode of `runs/`, so a copy of the namespace starts a pass of its own.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._path = folder.root / "checked"
        self._next_look: float | None = None
        self._progress = _Progress()
        """What this process did last. It stands in for the file where that cannot be written."""
        self._remaining: Iterator[str] | None = None

    def advance(self) -> None:
        """Take a step if one is due. The first call takes none, so that a worker starts at once."""
        if self._next_look is None:
            self._next_look = time.monotonic() + PAUSE_SECONDS
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + PAUSE_SECONDS
        with suppress(OSError):
            inode = self._folder.runs.stat().st_ino
            progress = self._load(inode)
            wait = PAUSE_SECONDS
            if progress.cursor is None:
                wait = REST_SECONDS
            # A step that lies in the future means that the clock was set back.
            if not 0 <= time.time() - progress.stepped_at < wait:
                self._progress = self._step(progress.cursor)
                self._save(inode)

    def _step(self, cursor: str | None) -> _Progress:
        # An iterator that has raised looks finished, so it is kept only if it has not.
        remaining, self._remaining = self._remaining, None
        if remaining is None or cursor != self._progress.cursor:
            remaining = self._folder.uids(cursor, reverse=True)
        began = time.time()
        uids = list(itertools.islice(remaining, STEP_RUNS))
        for uid in uids:
            # Whoever uses a run that cannot be read or written gets the error.
            with suppress(Corrupt, Unavailable, OSError):
                restore(self._folder, uid)
        if len(uids) < STEP_RUNS:
            return _Progress(began, None)
        self._remaining = remaining
        return _Progress(began, uids[-1])

    def _load(self, inode: int) -> _Progress:
        try:
            owner, stepped_at, cursor = self._path.read_text("ascii").split()
            if int(owner) != inode or float(stepped_at) < self._progress.stepped_at <= time.time():
                return self._progress
        except (FileNotFoundError, ValueError):
            return self._progress
        if is_uid(cursor):
            return _Progress(float(stepped_at), cursor)
        return _Progress(float(stepped_at), None)

    def _save(self, inode: int) -> None:
        line = f"{inode} {self._progress.stepped_at} {self._progress.cursor or 'done'}"
        with disk.opened(self._path, os.O_WRONLY | os.O_CREAT) as fd:
            disk.write_at(fd, line.encode().ljust(_PROGRESS_SIZE), 0)
