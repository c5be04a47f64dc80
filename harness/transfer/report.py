"""What became of each run in a transfer."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.transfer.parcel import Refused
from world import Conflict, Corrupt, Invalid, LeaseLost, NotFound


@dataclass(slots=True)
class Report:
    progress: Callable[[str, int, int], None] = lambda phase, done, total: None
    delivered: int = 0
    earlier: int = 0
    """Runs that an earlier transfer moved."""
    elsewhere: Counter[str] = field(default_factory=Counter)
    """Retired runs whose copy is not in this destination, by where they went."""
    refused: dict[str, str] = field(default_factory=dict)
    """The reason, by id."""

    @contextmanager
    def about(self, id: str) -> Iterator[None]:
        """Trouble with one run stops no other. An outage stops the transfer."""
        try:
            yield
        except (Refused, Conflict, Corrupt, Invalid, LeaseLost, NotFound) as error:
            self.refused[id] = str(error)

    def count(self, is_new: bool) -> None:
        self.delivered += is_new
        self.earlier += not is_new
