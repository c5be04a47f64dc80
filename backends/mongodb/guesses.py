"""What this process last saw of how far each run has spilled, which saves a write one read.

A new message or stream must first be looked for among the run's pieces. Its update then requires
that no spill has happened since before that look. A guess stands in for the read that would tell
how far the run had spilled. The update checks it, so a stale guess costs a round trip and no more.
"""

from collections import OrderedDict
from typing import NamedTuple

from backends.mongodb.client import Document

RUNS_KEPT = 10_000


class Guess(NamedTuple):
    """Two fields of a run's document, as they once were. Only a spill changes them."""

    spilled: int
    shelf_mark: str | None


class Guesses:
    """The guesses for the runs that this process used last."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[str, Guess] = OrderedDict()

    def get(self, key: str) -> Guess | None:
        return self._by_key.get(key)

    def note(self, document: Document) -> None:
        """Remember a run's document, which was read with both fields of `Guess`."""
        key = document["_id"]
        self._by_key[key] = Guess(int(document["spilled"]), document.get("shelf_mark"))
        self._by_key.move_to_end(key)
        if len(self._by_key) > RUNS_KEPT:
            self._by_key.popitem(last=False)
