"""Giving each worker one try at each blocked run, since it may have the code that the run needs.

During a deploy, an old worker blocks a run that only the new code can read. That worker also keeps
the run's timer for the next try, so it would win nearly every one of them from a worker that polls.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

from harness.runs.labels import CULPRIT
from harness.runs.leasing import wake
from harness.runs.lifecycle import Status
from harness.runs.storage import Storage
from world import DUE, MAX_BATCH, Corrupt, NotFound, RunQuery


class Unblocker:
    """Knows which runs this worker has found blocked itself, and wakes the other blocked ones."""

    def __init__(
        self, storage: Storage, definitions: Iterable[str], has_room: Callable[[str], bool]
    ) -> None:
        self._storage = storage
        self._query = RunQuery(list(definitions), [Status.BLOCKED], limit=MAX_BATCH)
        self._has_room = has_room
        self._tried: set[str] = set()
        self._is_first = True

    def note(self, uid: str, is_blocked: bool) -> None:
        """Take in how this worker's own work on a run has ended."""
        if is_blocked:
            self._tried.add(uid)
        else:
            self._tried.discard(uid)

    async def wake_untried(self) -> None:
        """Make those runs due. Whoever wakes a run hears of that first, and so usually gets it."""
        no_longer_blocked = set(self._tried)
        async for run in self._storage.all_runs(self._query):
            no_longer_blocked.discard(run.uid)
            if CULPRIT in run.labels or run.uid in self._tried:
                continue
            # A worker that stays full would otherwise wake the same runs for others every time.
            if self._is_first or self._has_room(run.definition):
                with suppress(NotFound, Corrupt):
                    await wake(self._storage, run.id)
                    # The World may lose its own hint, and the same worker can win every poll.
                    self._storage.world.hints.publish(DUE)
        self._tried -= no_longer_blocked
        self._is_first = False
