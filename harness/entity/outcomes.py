"""What a command comes to: its events, or an error of the type that `decide` raised."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from harness.entity.event_types import EventTypes
from harness.errors import CommandFailed, Refused, Unencodable, describe, summarise
from harness.log.annotations import annotations_of, namespace_of
from harness.log.classes import Classes, Place, Reference, subclasses
from harness.log.codec import Packed, pack, unpack
from harness.log.events import Decided
from world import Conflict

E = TypeVar("E")

WRONG_SEQ = "WrongSeq"

_REFUSALS = Place((Refused,))


@dataclass(frozen=True, slots=True)
class Executed(Generic[E]):
    seq: int
    """The entity's, after these events."""
    events: list[E]


class Refusals:
    """Stores the `Refused` that one entity's `decide` raises, and rebuilds it for the caller."""

    def __init__(self, decide: Callable[..., Any]) -> None:
        self._decide = decide
        self._classes = Classes(Any, decide)

    def dump(self, refusal: Refused) -> Packed:
        """Raises `Unencodable` if the caller could not find its class."""
        cls = type(refusal)
        reference = self._classes.reference_to(cls, _REFUSALS)
        details = {"args": refusal.args, "fields": vars(refusal), "class": reference}
        try:
            return pack(details, self._classes_of_fields(cls))
        except Unencodable:
            return pack({"args": (describe(refusal),), "fields": {}, "class": reference})

    def load(self, decided: Decided) -> Refused:
        cls = self._class_of(decided.error, decided.details.get("class"))
        if cls is None:
            return Refused(decided.message)
        details = unpack(decided.details, self._classes_of_fields(cls))
        refusal: Refused = cls.__new__(cls)
        refusal.args = details["args"]
        vars(refusal).update(details["fields"])
        return refusal

    def _class_of(self, name: str, reference: Reference | None) -> Any:
        if reference is not None:
            found = self._classes.find(name, reference, _REFUSALS)
            if found is not None and issubclass(found, Refused):
                return found
            return None
        # 0.1.0 stored the name alone. Among namesakes, the one beside `decide` is meant.
        namesakes = [cls for cls in subclasses(Refused) if cls.__name__ == name]
        if len(namesakes) == 1:
            return namesakes[0]
        beside = namespace_of(self._decide).get(name, Refused if name == "Refused" else None)
        if isinstance(beside, type) and issubclass(beside, Refused):
            return beside
        return None

    def _classes_of_fields(self, cls: Any) -> Classes:
        annotations = [*annotations_of(cls).values(), *annotations_of(cls.__init__).values()]
        return Classes.of([Any, *annotations], self._decide)


def failed(refusals: Refusals, key: str, seq: int, error: Exception) -> Decided:
    details: Packed = None
    if isinstance(error, Refused):
        try:
            details = refusals.dump(error)
        except Unencodable as reason:
            error = Unencodable(f"decide refused with {summarise(error)} {reason}")
    return Decided(key, seq, None, type(error).__name__, describe(error), details)


def outcome(types: EventTypes, refusals: Refusals, id: str, decided: Decided) -> Executed[Any]:
    if not decided.error:
        return Executed(decided.seq, list(map(types.load, decided.events or ())))
    if decided.details is not None:
        raise refusals.load(decided)
    if decided.error == WRONG_SEQ:
        raise Conflict(decided.message)
    raise CommandFailed(id, decided.error, decided.message)
