"""The bounded cache in which a worker keeps the state of the runs that it released last."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

MAX_RUNS = 1000
MAX_BYTES = 32 * 2**20


class RunCache(Generic[T]):
    """Holds a state for each of a few runs, so that the next claim reads only what is new.

    The log is the truth, and any entry can go at any time. Those that were put in first go first,
    once there are too many or their sizes add up to too much. `discard` is called with each.
    """

    def __init__(
        self, max_runs: int | None = None, discard: Callable[[T], None] = lambda state: None
    ) -> None:
        self._max_runs = MAX_RUNS if max_runs is None else max_runs
        self._discard = discard
        self._states: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._size = 0

    def take(self, uid: str) -> T | None:
        """Remove and return a run's state. Its new holder changes it ahead of the log."""
        state, size = self._states.pop(uid, (None, 0))
        self._size -= size
        return state

    def peek(self, uid: str) -> T | None:
        """Return a run's state, which the caller must not change."""
        return self._states.get(uid, (None, 0))[0]

    def put(self, uid: str, state: T, size: int) -> None:
        self._evict(uid)
        if size > MAX_BYTES:
            self._discard(state)
            return
        self._states[uid] = state, size
        self._size += size
        while len(self._states) > self._max_runs or self._size > MAX_BYTES:
            self._evict(next(iter(self._states)))

    def clear(self) -> None:
        for uid in list(self._states):
            self._evict(uid)

    def _evict(self, uid: str) -> None:
        state = self.take(uid)
        if state is not None:
            self._discard(state)
