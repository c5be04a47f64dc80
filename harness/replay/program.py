"""What a worker runs: the state of one run, built from its records, and what it wants to do next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from harness.host import Host
from harness.log.events import Finished, Record
from harness.replay.journal import Journal
from harness.status import Status
from world import MAX_NAME, Invalid, check_name
from world.limits import check_number


@dataclass(frozen=True, slots=True)
class Rest:
    """How a run is left when it has nothing in flight."""

    status: Status
    signals: list[str] = field(default_factory=list)
    finished: Finished | None = None


class Program(ABC):
    reads_mail_first = False
    """Whether it must know of every message before it acts."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    @abstractmethod
    async def load(self) -> None:
        """Take in what is stored, the ancestors' part included.

        Starts nothing and writes nothing.
        """

    @abstractmethod
    def apply(self, record: Record) -> None:
        """Take in one record, stored or new alike. Raises `Diverged` if it does not fit."""

    @abstractmethod
    async def advance(self) -> None:
        """Act on the present state: request calls, and record what follows.

        Called only after the whole replay.
        """

    @property
    def is_busy(self) -> bool:
        """Whether it has work in flight, or about to be, outside the journal."""
        return False

    async def before_rest(self) -> None:  # noqa: B027
        """Finish what needs the lease, which is about to be released."""

    @abstractmethod
    def rest(self) -> Rest: ...

    def due(self) -> int | None:
        """When it next wants to be woken."""
        return None

    def chore_due(self) -> int | None:
        """When `before_rest` next has something to do.

        A run that is at work is not woken for it.
        """
        return None

    def fire(self, until: int) -> bool:
        """Record one timer that is due by `until`, and say whether there was one."""
        return False

    def committed(self) -> None:  # noqa: B027
        """All records so far are stored, and the bodies that they announce are about to start."""

    def released(self) -> None:  # noqa: B027
        """All records are stored, and the run is given up."""

    async def abandon(self, mail: Sequence[Record]) -> bool:
        """The run is blocked. Say whether this mail ends it all the same."""
        return False

    @abstractmethod
    async def close(self) -> None:
        """Discard the state. Nothing that happens in here reaches the log or starts a call."""


class Definition(ABC):
    """A workflow or an agent: what a run is a run of."""

    kind: ClassVar[str]
    name: str
    concurrency: int | None = None
    """How many of its runs one worker executes at once."""
    has_own_slots: ClassVar[bool] = False
    """Its runs do not compete with others for slots, because calls that hold slots wait for them.
    """

    @abstractmethod
    def program(self, journal: Journal) -> Program: ...

    async def prepare(self, host: Host) -> None:  # noqa: B027
        """Fail now, as a worker starts, if it lacks something that runs of this definition need."""


def optional_count(what: str, count: int | None, least: int = 1) -> int | None:
    if count is not None:
        check_number(f"value of {what}", count, least)
    return count


def stored_name(kind: str, name: str) -> str:
    """The definition name in the World.

    With the kind in it, no worker takes a session for a workflow.
    """
    check_name(f"{kind}'s name", name)
    if len(name) > MAX_NAME // 2:
        raise Invalid(f"The {kind}'s name has {len(name)} characters; it can have {MAX_NAME // 2}.")
    return f"{kind}:{name}"


def earliest(*times: int | None) -> int | None:
    first = None
    for time in times:
        if time is not None and (first is None or time < first):
            first = time
    return first
