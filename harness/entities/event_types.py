"""Domain events as they are stored: a name, a version and fields. No class name is part of that."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from harness.errors import UnknownEvent, summarise
from harness.log.annotations import is_model
from harness.log.classes import Classes
from harness.log.codec import Packed, digest, pack, unpack, unpack_with
from harness.log.packing import RESERVED
from harness.log.unpacking import Unpacker
from harness.log.validation import validate
from world import Invalid, check_name
from world.limits import check_number

T = TypeVar("T")
Upcaster = Callable[[dict[str, Any]], dict[str, Any]]

_MARK = "__durable_event__"


@dataclass(frozen=True)
class _Stored:
    """How one class of event is stored: its name, its version and its upcasters."""

    name: str
    version: int = 1
    upcast: Mapping[int, Upcaster] = field(default_factory=dict)


def event(
    name: str, *, version: int = 1, upcast: Mapping[int, Upcaster] | None = None
) -> Callable[[type[T]], type[T]]:
    """Give an event's class the name that it is stored under.

    Without this decorator, an event is stored under its class's name.

    `upcast` maps each older version to a function that turns its fields into those of the next.
    """
    check_name("event's name", name)
    check_number("event's version", version, 1)

    def mark(cls: type[T]) -> type[T]:
        setattr(cls, _MARK, _Stored(name, version, dict(upcast or {})))
        return cls

    return mark


class EventTypes:
    """The event classes of one entity. It turns their instances into stored form and back."""

    def __init__(self, entity: str, classes: Iterable[type]) -> None:
        self._entity = entity
        self._stored: dict[type, _Stored] = {}
        self._by_name: dict[str, tuple[type, Classes]] = {}
        for cls in classes:
            if not isinstance(cls, type) or not (dataclasses.is_dataclass(cls) or is_model(cls)):
                raise Invalid(
                    f"An event is a dataclass or a pydantic model, and {cls!r} is neither."
                )
            stored = self._stored[cls] = vars(cls).get(_MARK) or _Stored(cls.__name__)
            if self._by_name.setdefault(stored.name, (cls, Classes(cls, cls)))[0] is not cls:
                raise Invalid(f"Two events of the entity {entity!r} are named {stored.name!r}.")

    @property
    def versions(self) -> list[tuple[str, int]]:
        return sorted((stored.name, stored.version) for stored in self._stored.values())

    def dump(self, value: object) -> list[Packed]:
        stored = self._stored.get(type(value))
        if stored is None:
            raise Invalid(
                f"decide gave a {type(value).__name__}, which is not in events= of "
                f"{self._entity!r}."
            )
        _tag, _name, _reference, *flat = pack(value, self._by_name[stored.name][1])
        return [stored.name, stored.version, dict(zip(flat[::2], flat[1::2], strict=True))]

    def load(self, dumped: list[Packed]) -> Any:
        """Rebuild an event, or raise `UnknownEvent`. Skipping it would make the state wrong."""
        name, version, fields = dumped
        what = f"The entity {self._entity!r} has a stored event {name!r}"
        if name not in self._by_name:
            raise UnknownEvent(
                f"{what} that is not in events=. Add it, or mark a renamed class @event({name!r})."
            )
        cls, classes = self._by_name[name]
        stored = self._stored[cls]
        if version > stored.version:
            raise UnknownEvent(
                f"{what} of version {version}, and this code has {stored.version}. Deploy newer "
                "code."
            )
        lacking = [older for older in range(version, stored.version) if older not in stored.upcast]
        if lacking:
            raise UnknownEvent(
                f"{what} of version {version}. Give its class upcast={{{lacking[0]}: function}}."
            )
        try:
            if version == stored.version:
                return _rebuilt(cls, classes, fields)
            plain = unpack(_tree("", {key: fields[key] for key in fields if key not in RESERVED}))
            for older in range(version, stored.version):
                plain = stored.upcast[older](plain)
            built = validate(plain, classes)
            if isinstance(built, cls):
                return built
            return cls(**built)
        except Exception as error:
            raise UnknownEvent(
                f"{what} of version {version} that does not fit its class. {summarise(error)}"
            ) from error


def _tree(name: str, fields: Mapping[str, Packed]) -> Packed:
    return ["$object", name, *(item for pair in fields.items() for item in pair)]


def _rebuilt(cls: type, classes: Classes, fields: Mapping[str, Packed]) -> Any:
    tree = _tree(cls.__name__, fields)
    unpacker = Unpacker(classes)
    built = unpack_with(unpacker, tree, classes)
    if unpacker.has_drawn and digest(pack(built)) != digest(pack(unpack(tree, classes))):
        raise ValueError(
            "A field that it lacks has a default that differs each time, so its state would too. "
            "Give the field a fixed default, or raise the event's version and upcast it."
        )
    return built
