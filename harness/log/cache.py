"""The folded states of the runs that a worker left last, so that the next turn reads only what is
new.
"""

from collections import OrderedDict
from typing import Any

MAX_STATES = 1000
MAX_BYTES = 32 * 2**20


class StateCache:
    def __init__(self) -> None:
        self._states: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._size = 0

    def take(self, uid: str) -> Any:
        """The state leaves the cache, as its new holder changes it before the changes are stored."""
        state, size = self._states.pop(uid, (None, 0))
        self._size -= size
        return state

    def put(self, uid: str, state: Any, size: int) -> None:
        self.take(uid)
        self._states[uid] = state, size
        self._size += size
        while len(self._states) > MAX_STATES or self._size > MAX_BYTES:
            self.take(next(iter(self._states)))
