"""Rebuilding stored objects from annotations.

A stored object carries its class's bare name. That name only ever chooses among the classes that an annotation leads
to, and their subclasses: nothing is imported by it.
"""

import dataclasses
import inspect
import sys
import typing
import zlib
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cached_property
from types import GenericAlias
from typing import Any

from harness.errors import Diverged, Unencodable

UNSET = "$unset"
"""The key under which a pydantic model lists the fields that were left at their defaults."""


@dataclasses.dataclass(frozen=True, slots=True)
class Foreign:
    """A field of a type that only pydantic can store, such as a URL, in pydantic's JSON form."""

    data: Any


class Classes:
    """The dataclasses, enums, named tuples and pydantic models that an annotation leads to."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._named = _reachable(annotation)
        self._follows_renames = True

    @classmethod
    def of(cls, annotations: Sequence[Any]) -> "Classes":
        return cls(GenericAlias(tuple, tuple(annotations)))

    @classmethod
    def exact(cls, annotations: Sequence[Any]) -> "Classes":
        """Never takes one class for another of the same shape, as a deposit for a withdrawal."""
        classes = cls.of(annotations)
        classes._follows_renames = False
        return classes

    def object(self, name: str, fields: dict[str, Any]) -> Any:
        unset = fields.pop(UNSET, ())

        def fits(cls: type) -> bool:
            return _field_names(cls) == fields.keys()

        kind = self._find(name, lambda cls: dataclasses.is_dataclass(cls) or is_model(cls), fits)
        if kind is None:
            return {key: item.data if isinstance(item, Foreign) else item for key, item in fields.items()}
        return _build_model(kind, fields, unset) if is_model(kind) else _build_dataclass(kind, fields)

    def member(self, name: str, value: Any) -> Any:
        def fits(cls: Any) -> bool:
            return any(member.value == value for member in cls)

        kind = self._find(name, lambda cls: issubclass(cls, Enum), fits)
        try:
            return value if kind is None else kind(value)
        except ValueError:
            raise Diverged(f"The log holds the value {value!r}, which the enum {name} no longer has.") from None

    def named_tuple(self, name: str, items: Sequence[Any]) -> Any:
        def fits(cls: Any) -> bool:
            return len(cls._fields) == len(items)

        kind = self._find(name, lambda cls: issubclass(cls, tuple), fits)
        try:
            return tuple(items) if kind is None else kind(*items)
        except TypeError as error:
            raise Diverged(f"The log holds a {name} that no longer fits its class: {error}") from None

    def validate(self, value: Any) -> Any:
        """Check input from outside against the annotation, making objects of plain data. Raises a `ValueError`."""
        return value if self._adapter is None else self._adapter.validate_python(value)

    def shape(self) -> str:
        """Changes when a class is renamed, or gains or loses a field."""
        classes = [cls for cls in _reachable(self._annotation) if dataclasses.is_dataclass(cls) or is_model(cls)]
        fields = sorted((cls.__name__, sorted(_field_names(cls))) for cls in classes)
        return f"{zlib.crc32(repr(fields).encode()):08x}"

    def __bool__(self) -> bool:
        return bool(self._named)

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import PydanticUserError, TypeAdapter

        try:
            adapter = TypeAdapter(self._annotation)
        except PydanticUserError:
            return None
        return adapter if adapter.pydantic_complete else None

    def _find(self, name: str, is_kind: Callable[[type], bool], fits: Callable[[type], bool]) -> Any:
        """By name; among namesakes by shape; and for a class that was renamed, by shape if only one has it."""
        kinds = [cls for cls in self._named if is_kind(cls)]
        named = [cls for cls in kinds if cls.__name__ == name]
        if not named:
            named = [sub for cls in kinds for sub in _subclasses(cls) if sub.__name__ == name]
            self._named += [cls for sub in named[:1] for cls in _reachable(sub) if cls not in self._named]
        if named:
            return named[0] if len(named) == 1 else next(filter(fits, named), named[0])
        alike = list(filter(fits, kinds))
        return alike[0] if len(alike) == 1 and self._follows_renames else None


def is_model(cls: type) -> bool:
    """Whether it is a pydantic model, told without the cost of importing pydantic."""
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")


def annotations_of(owner: Any) -> dict[str, Any]:
    """A function's or class's annotations. One that cannot be resolved is left out, and does not hide the others."""
    resolved = {}
    for source in reversed(owner.__mro__) if isinstance(owner, type) else [inspect.unwrap(owner)]:
        module = sys.modules.get(getattr(source, "__module__", ""))
        names = getattr(source, "__globals__", None) or getattr(module, "__dict__", {})
        own = {source.__name__: source} if isinstance(source, type) else {}
        for name, annotation in getattr(source, "__annotations__", {}).items():
            holder = type("Holder", (), {"__annotations__": {name: annotation}})
            try:
                resolved[name] = typing.get_type_hints(holder, names, own, include_extras=True)[name]
            except Exception:
                continue
    return resolved


def dump_foreign(model: Any, name: str, reason: Unencodable) -> Any:
    """The field in pydantic's JSON form, if that gives the same value back. A secret's does not."""
    value = getattr(model, name)
    try:
        adapter = _field_adapter(type(model), name)
        data = adapter.dump_python(value, mode="json", warnings="error")
        if adapter.validate_python(data) == value:
            return data
    except Exception:
        raise reason from None
    raise reason


def _field_adapter(cls: Any, name: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(cls.model_fields[name].rebuild_annotation())


def _build_model(cls: Any, fields: dict[str, Any], unset: Sequence[str]) -> Any:
    _require(cls, [name for name, field in cls.model_fields.items() if field.is_required()], fields)
    values = {
        name: _field_adapter(cls, name).validate_python(item.data) if isinstance(item, Foreign) else item
        for name, item in fields.items()
        if name in cls.model_fields or cls.model_config.get("extra") == "allow"
    }
    # Validators ran when the object was first made. A second run could change it.
    model = cls.model_construct(values.keys() - set(unset), **values)
    model.__dict__.update((name, item) for name, item in values.items() if name in cls.model_fields)
    return model


def _build_dataclass(cls: Any, stored: dict[str, Any]) -> Any:
    fields = dataclasses.fields(cls)
    missing = dataclasses.MISSING
    _require(cls, [f.name for f in fields if f.init and f.default is missing and f.default_factory is missing], stored)
    try:
        built = cls(**{field.name: stored[field.name] for field in fields if field.init and field.name in stored})
    except Exception:
        # Its constructor wants more than its fields, or refuses what they became later.
        built = object.__new__(cls)
    # The constructor made the attributes that are not fields, but may have changed those that are.
    for field in fields:
        if field.name in stored:
            object.__setattr__(built, field.name, stored[field.name])
    return built


def _require(cls: type, required: Sequence[str], stored: dict[str, Any]) -> None:
    if lacking := [name for name in required if name not in stored]:
        raise Diverged(f"The log holds a {cls.__name__} without {', '.join(lacking)}. Give new fields a default.")


def _field_names(cls: Any) -> set[str]:
    return set(cls.model_fields) if is_model(cls) else {field.name for field in dataclasses.fields(cls)}


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _reachable(annotation: Any) -> list[type]:
    found: list[type] = []
    seen: dict[int, Any] = {}
    pending = [annotation]
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        if (origin := typing.get_origin(hint)) is not None:
            pending += origin, *typing.get_args(hint)
        elif isinstance(hint, Enum):
            pending.append(type(hint))
        elif not isinstance(hint, type):
            # What an alias, a NewType or a TypeVar stands for.
            pending += (getattr(hint, name, None) for name in ("__value__", "__supertype__", "__bound__"))
        elif is_model(hint):
            found.append(hint)
            pending += (field.annotation for field in getattr(hint, "model_fields", {}).values())
        elif issubclass(hint, Enum):
            found.append(hint)
        elif dataclasses.is_dataclass(hint) or (issubclass(hint, tuple) and hasattr(hint, "_fields")):
            found.append(hint)
            pending += annotations_of(hint).values()
        elif issubclass(hint, dict):
            pending += annotations_of(hint).values()
    return found


NO_CLASSES = Classes(Any)
