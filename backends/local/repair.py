"""Putting a run back into the index of due runs after its log was cut short.

A commit that changes a run's due time removes the run's old entry from the index. If the log then
loses that commit, it names an entry that is gone, and no claim would ever find the run.
"""

import itertools
import logging
import time
from contextlib import suppress

from backends.local.commits import Change, commit
from backends.local.folder import Folder
from backends.local.state import State
from world import Corrupt, Unavailable

logger = logging.getLogger("durable_world")

RUNS_A_STEP = 200
PAUSE_SECONDS = 1.0


def restore_wake(folder: Folder, uid: str) -> None:
    """Give the run a new entry in the index, if the one that its log names is gone."""

    def is_stranded(state: State) -> bool:
        # A run that has lost its id was deleted, even if its log has lost that commit.
        return folder.wakes.is_missing(state) and folder.uid_of(state.run.id) == uid

    def decide(state: State | None, *_: object) -> Change | None:
        if state is None or not is_stranded(state):
            return None
        return Change(state.run, new_wake=True)

    # Looking first keeps healthy runs out of the cache.
    with folder.reading(uid, keep=False) as (_, _, state):
        if state is None or not is_stranded(state):
            return
    run = commit(folder, uid, decide)
    if run is not None:
        logger.warning("The run %r had lost its wake-up or its last commit. It goes on.", run.id)


class IndexCheck:
    """One pass over all runs, newest first, in steps so small that no claim waits long for one."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._cursor: str | None = None
        self._next_step = 0.0
        self._is_done = False

    def advance(self) -> None:
        if self._is_done or time.monotonic() < self._next_step:
            return
        self._next_step = time.monotonic() + PAUSE_SECONDS
        remaining = self._folder.uids(self._cursor, reverse=True)
        uids = list(itertools.islice(remaining, RUNS_A_STEP))
        for uid in uids:
            # Whoever uses a run that cannot be read or written gets the error.
            with suppress(Corrupt, Unavailable, OSError):
                restore_wake(self._folder, uid)
            self._cursor = uid
        self._is_done = len(uids) < RUNS_A_STEP
