"""Every kind of event, stored as `[type, {fields}]` in an envelope. Times are milliseconds since the epoch.

These names and fields are the stored format. A new field needs a default; none is ever renamed or removed.
An inbox message is an event too, which a worker moves into the log.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from harness.log.codec import Packed
from harness.log.envelope import seal, unseal
from world import Corrupt


@dataclass
class Record:
    type: ClassVar[str]
    at: int = field(default=0, kw_only=True)
    """When the worker recorded it; it never goes back within a log. In the inbox: when it was sent."""


# Any run


@dataclass
class Started(Record):
    type = "started"
    seed: str
    """The root of the run's idempotency keys and random values. Unlike the uid, it survives a move between Worlds."""
    context: Packed
    arguments: Packed = None
    """A workflow's `[args, kwargs]`."""


@dataclass
class Claimed(Record):
    """The first event under each lease."""

    type = "claimed"
    worker: str
    takeover: bool
    """The previous holder did not release the run."""


@dataclass
class Parked(Record):
    type = "parked"
    until: int | None
    signals: list[str]


@dataclass
class HandedBack(Record):
    """The worker shut down with work left."""

    type = "handed_back"


@dataclass
class Blocked(Record):
    type = "blocked"
    reason: str


@dataclass
class CancelRequested(Record):
    type = "cancel_requested"


@dataclass
class Moved(Record):
    """The run left one World for another. It ends the retired log, and is in the copy's too."""

    type = "moved"
    to: str
    ticket: str
    """Names the one copy that may be made live."""
    due: int | None


# Calls


@dataclass
class Intent(Record):
    type = "intent"
    call: str
    kind: str
    """`step`, `model` or `tool`."""
    name: str
    replay: str
    attempt: int
    arguments: Packed = None
    """A step's, on its first attempt. A tool's are in the model's response."""


@dataclass
class Outcome(Record):
    call: str


@dataclass
class Result(Outcome):
    type = "result"
    value: Packed


@dataclass
class Failure(Outcome):
    type = "failure"
    error: str
    message: str
    retry_at: int | None = None
    """When the next attempt is due. None makes the failure final."""
    traceback: str = ""


@dataclass
class Uncertain(Outcome):
    type = "possibly_ran"
    reason: str


@dataclass
class Abandoned(Outcome):
    """The code stopped waiting for a call that had started. It possibly ran."""

    type = "abandoned"


# Workflows


@dataclass
class Signal(Record):
    type = "signal"
    name: str
    value: Packed


@dataclass
class TimerFired(Record):
    type = "timer"
    due: int


@dataclass
class Patched(Record):
    type = "patched"
    name: str


@dataclass
class Finished(Record):
    type = "finished"
    status: str
    value: Packed = None
    error: str = ""
    message: str = ""
    traceback: str = ""


# Sessions


@dataclass
class Input(Record):
    type = "input"
    turn: str
    text: Packed


@dataclass
class TurnStarted(Record):
    type = "turn_started"
    turn: str


@dataclass
class TurnEnded(Record):
    type = "turn_ended"
    turn: str
    status: str
    chunks: int
    """The length of the turn's stream, all of it stored before this event."""
    error: str = ""
    message: str = ""


_TYPES = {cls.type: cls for cls in (*Record.__subclasses__(), *Outcome.__subclasses__()) if cls is not Outcome}


def encode(record: Record) -> bytes:
    return seal((record.type, record))


def decode(payload: bytes) -> Record:
    body = unseal(payload)
    try:
        name, fields = body
        return _TYPES[name](**fields)
    except (KeyError, TypeError, ValueError):
        raise Corrupt("An event is of no known kind. It is damaged, or a newer release wrote it.") from None
