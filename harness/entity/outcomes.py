"""What a command comes to: its events, or an error of the type that `decide` raised."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from harness.entity.event_types import EventTypes
from harness.errors import CommandFailed, Refused, Unencodable, describe
from harness.log.classes import Classes, annotations_of
from harness.log.codec import Packed, pack, unpack
from harness.log.events import Decided
from world import Conflict

E = TypeVar("E")

WRONG_SEQ = "WrongSeq"


@dataclass(frozen=True, slots=True)
class Executed(Generic[E]):
    seq: int
    """The entity's, after these events."""
    events: list[E]


def failed(key: str, seq: int, error: Exception) -> Decided:
    details: Packed = None
    if isinstance(error, Refused):
        try:
            details = pack({"args": error.args, "fields": vars(error)})
        except Unencodable:
            details = pack({"args": (describe(error),), "fields": {}})
    return Decided(key, seq, None, type(error).__name__, describe(error), details)


def outcome(types: EventTypes, id: str, decided: Decided) -> Executed[Any]:
    if not decided.error:
        return Executed(decided.seq, list(map(types.load, decided.events or ())))
    if decided.details is None:
        raise (
            Conflict(decided.message)
            if decided.error == WRONG_SEQ
            else CommandFailed(id, decided.error, decided.message)
        )
    # Only a class that this process has defined can be chosen: nothing is imported by a stored name.
    kind = next((cls for cls in _family(Refused) if cls.__name__ == decided.error), None)
    if kind is None:
        raise Refused(decided.message)
    refusal, details = (
        kind.__new__(kind),
        unpack(decided.details, Classes.of([*annotations_of(kind).values(), *annotations_of(kind.__init__).values()])),
    )
    refusal.args = details["args"]
    vars(refusal).update(details["fields"])
    raise refusal


def _family(cls: type[Refused]) -> Iterator[type[Refused]]:
    """The latest defined first, so that a module that was reloaded gets its own."""
    for subclass in reversed(cls.__subclasses__()):
        yield from _family(subclass)
    yield cls
