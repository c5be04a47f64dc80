"""A worker's cache of run states, which spares it from reading a run's whole log again."""

from collections import OrderedDict
from typing import Any

MAX_STATES = 1000
MAX_BYTES = 32 * 2**20


class StateCache:
    """Keeps the states of the runs that a worker released most recently, by each run's uid.

    A worker that claims such a run again reads only the newer events. The oldest states are
    dropped past `MAX_STATES` or `MAX_BYTES`. Losing a state costs only time.
    """

    def __init__(self) -> None:
        self._states: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._size = 0

    def take(self, uid: str) -> Any:
        """Remove and return a run's state, or return None.

        The state cannot stay in the cache, because the caller changes it ahead of the stored log.
        """
        state, size = self._states.pop(uid, (None, 0))
        self._size -= size
        return state

    def put(self, uid: str, state: Any, size: int) -> None:
        """Keep a run's state, which counts as `size` bytes."""
        self.take(uid)
        self._states[uid] = state, size
        self._size += size
        while len(self._states) > MAX_STATES or self._size > MAX_BYTES:
            self.take(next(iter(self._states)))
