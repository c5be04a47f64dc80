"""What a worker runs: the state of one run, built from its records, and what it wants to do next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from harness.host import Host
from harness.log.events import Finished, Record
from harness.log.reader import Entry
from harness.replay.journal import Journal
from harness.status import Status
from world import MAX_NAME, Invalid, check_name


@dataclass(frozen=True, slots=True)
class Rest:
    """How a run is left when it has nothing in flight."""

    status: Status
    signals: list[str] = field(default_factory=list)
    finished: Finished | None = None


class Program(ABC):
    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def preview(self, history: Sequence[Entry]) -> None:  # noqa: B027
        """See the stored records before they are applied."""

    @abstractmethod
    def apply(self, record: Record) -> None:
        """Take in one record, stored or new alike. Raises `Diverged` if it does not fit."""

    @abstractmethod
    async def advance(self) -> None:
        """Act on the present state: request calls, and record what follows. Called only after the whole replay."""

    async def before_rest(self) -> None:  # noqa: B027
        """Finish what needs the lease, which is about to be released."""

    @abstractmethod
    def rest(self) -> Rest: ...

    def due(self) -> int | None:
        """When it next wants to be woken."""
        return None

    def fire(self, until: int) -> bool:
        """Record one timer that is due by `until`, and say whether there was one."""
        return False

    def committed(self) -> None:  # noqa: B027
        """All records so far are stored, and the bodies that they announce are about to start."""

    @abstractmethod
    async def close(self) -> None:
        """Discard the state. Nothing that happens in here reaches the log or starts a call."""


class Definition(ABC):
    """A workflow or an agent: what a run is a run of."""

    kind: ClassVar[str]
    name: str

    @abstractmethod
    def program(self, journal: Journal) -> Program: ...

    async def prepare(self, host: Host) -> None:  # noqa: B027
        """Fail now, as a worker starts, if it lacks something that runs of this definition need."""


def stored_name(kind: str, name: str) -> str:
    """The definition name in the World. With the kind in it, no worker takes a session for a workflow."""
    check_name(f"{kind}'s name", name)
    if len(name) > MAX_NAME // 2:
        raise Invalid(f"The {kind}'s name has {len(name)} characters; it can have {MAX_NAME // 2}.")
    return f"{kind}:{name}"
