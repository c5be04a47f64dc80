"""Finds the class that a stored object belongs to.

An object is stored with its class's name and a *reference*, in one of three forms:

| Reference | The class is |
|---|---|
| A number | One that the annotation names at that place. The number lets it be renamed. |
| `module` or `module:Outer.Name` | Found at that address, if the definition can know the module. |
| `[address, origin, *arguments]` | A generic pydantic model, made from its origin and arguments. |

Nothing is imported by a stored name, and no class is chosen by the shape of its data. Before a
value is stored, each reference is resolved as a replay would resolve it. If that gives another
class, the value is refused.
"""

import sys
import types
import typing
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import cached_property, reduce
from operator import or_
from typing import Any, TypeAlias
from uuid import UUID

from harness.errors import Unencodable
from harness.log.annotations import (
    Kind,
    field_annotations,
    field_names,
    kind_of,
    mentions,
    namespace_of,
    reachable,
    underlying,
)

Reference: TypeAlias = int | str | list[Any]

_MAIN = ("__main__", "__mp_main__")
_PLAIN_TYPES = (
    *(str, int, float, bool, bytes, list, dict, tuple, set, frozenset, type(None)),
    *(Decimal, UUID, date, datetime, timedelta, Any),
)
_BY_NAME: dict[str, Any] = {each.__name__: each for each in _PLAIN_TYPES} | {"...": ...}
"""The types that can be a generic model's argument, or a defaultdict's factory, with no address."""

_imported_early: set[str] = set()
_imported_late: set[str] = set()


@contextmanager
def noting_imports() -> Iterator[None]:
    """Tell the modules that were imported at start-up from those that are imported in this block.

    A step's body may import the latter. A worker that only replays the step would lack them.
    """
    _imported_early.update(sys.modules.keys() - _imported_late)
    try:
        yield
    finally:
        _imported_late.update(sys.modules.keys() - _imported_early)


class UnknownClass(Unencodable):
    """A replay would not find the class of a value that is about to be stored."""


@dataclass(frozen=True, slots=True)
class Place:
    """A position in a stored value, described by the classes that its annotation names.

    The position is either the whole value or one field of an object inside it.
    """

    classes: tuple[type, ...] = ()
    takes_any: bool = True
    """Whether the annotation also allows values of other classes."""

    def named(self, name: str, kind: Kind) -> list[type]:
        return [cls for cls in self.classes if cls.__name__ == name and kind_of(cls) == kind]

    def mark(self, cls: type) -> int:
        """Return a checksum of the other classes' names, which survives a renaming of `cls`."""
        kind = kind_of(cls)
        others = [
            each.__name__ for each in self.classes if each is not cls and kind_of(each) == kind
        ]
        return zlib.crc32(" ".join(sorted(others)).encode())


ANYWHERE = Place()
"""A position that has no annotation."""


class Classes:
    """The classes that a value may hold, given the annotation under which it is stored.

    They are those that the annotation leads to, and those at the top level of a module that every
    worker with the definition has loaded. The definition, `owner`, is the function or class that
    has the annotation, such as a step or a workflow.
    """

    def __init__(self, annotation: Any, owner: Any = None) -> None:
        self.annotation = annotation
        self._owner = None
        if owner is not None:
            self._owner = underlying(owner)
        found = mentions(annotation)
        self.top = Place(found.classes, found.has_any or annotation is None)
        self._fields: dict[type, dict[str, Any]] = {}
        self._others: list[Classes] = []
        self._marks: dict[tuple[Place, type], int | None] = {}

    @classmethod
    def of(cls, annotations: Iterable[Any], owner: Any = None) -> "Classes":
        """Return the classes that any of several annotations allows."""
        return cls(types.GenericAlias(tuple, tuple(annotations)), owner)

    def beside(self, annotation: Any) -> "Classes":
        """Return the classes for another annotation of the same definition."""
        for known in self._others:
            if known.annotation == annotation:
                return known
        # An annotation that is written inside a function may be a new object at each call.
        del self._others[:-100]
        self._others.append(Classes(annotation, self._owner))
        return self._others[-1]

    @cached_property
    def reachable(self) -> list[type]:
        return reachable(self.annotation)

    def field(self, cls: type, name: str, parent: Place) -> Place:
        """Return the place of a field, in an object that is at `parent`."""
        if cls not in self._fields:
            self._fields[cls] = {}
            for field, annotation in field_annotations(cls).items():
                found = mentions(annotation)
                place = Place(found.classes, found.has_any)
                self._fields[cls][field] = place, found.has_type_variable
        own, is_generic = self._fields[cls].get(name, (ANYWHERE, False))
        if is_generic:
            return Place(tuple(dict.fromkeys(own.classes + parent.classes)))
        return typing.cast(Place, own)

    def shape(self) -> str:
        """Return a checksum that changes when a class is renamed, or gains or loses a field."""
        objects = [cls for cls in self.reachable if kind_of(cls) == "object"]
        fields = sorted((cls.__name__, sorted(field_names(cls))) for cls in objects)
        return f"{zlib.crc32(repr(fields).encode()):08x}"

    def reference_to(self, cls: type, place: Place) -> Reference:
        """Return the reference to store. Raises `UnknownClass` if a replay could not resolve it."""
        mark = self._mark(cls, place)
        if mark is not None:
            return mark
        reference = _address(cls)
        if self is not UNCHECKED and self.find(cls.__name__, reference, place) is not cls:
            raise UnknownClass(self._advice(cls, place))
        return reference

    def find(self, name: str, reference: Reference, place: Place) -> type | None:
        """Return the one class that a stored name and reference stand for, or None."""
        if isinstance(reference, int):
            return self._find_annotated(name, place)
        if isinstance(reference, str):
            return self._find_at(name, reference, place)
        address, origin, *arguments = reference
        annotated = _only(cls for cls in self._annotated(place) if _is_at(cls, name, address))
        if annotated is not None:
            return annotated
        with suppress(LookupError, TypeError):
            parameters = tuple(self.find_type(each, place) for each in arguments)
            return typing.cast(type, self.find_type(origin, place)[parameters])
        return None

    def find_type(self, stored: Any, place: Place) -> Any:
        """Return the type that `stored_type` turned into `stored`. Raises `LookupError`."""
        if isinstance(stored, str):
            return _BY_NAME[stored]
        head, *rest = stored
        if head == "|":
            return reduce(or_, (self.find_type(each, place) for each in rest))
        if head == "[]":
            origin, *arguments = (self.find_type(each, place) for each in rest)
            return origin[tuple(arguments)]
        found = self.find(head, rest[0], place)
        if found is None:
            raise LookupError(head)
        return found

    def is_meant(self, cls: type) -> bool:
        """Return whether the program chose the class, and did not just get it from a library."""
        if cls.__module__ == self._namespace.get("__name__") or "<locals>" in cls.__qualname__:
            return True
        return any(value is cls for value in self._namespace.values())

    def _mark(self, cls: type, place: Place) -> int | None:
        """Return the class's numeric reference, or None unless the place names it uniquely."""
        if (place, cls) not in self._marks:
            if len(self._marks) > 1000:
                # A step may make a new class at each call.
                self._marks.clear()
            self._marks[place, cls] = None
            if [each for each in place.classes if each.__name__ == cls.__name__] == [cls]:
                self._marks[place, cls] = place.mark(cls)
        return self._marks[place, cls]

    def _find_annotated(self, name: str, place: Place) -> type | None:
        """Find a class that the annotation named when the value was stored."""
        namesakes = [cls for cls in place.classes if cls.__name__ == name]
        if namesakes:
            return _only(namesakes)
        # Either the annotation has changed and the class is still there, or it has a new name.
        return self.known_as(name, place)

    def known_as(self, name: str, place: Place) -> type | None:
        """Return the class that has this name in the definition's module or an annotated class's.

        The name may be an alias that was kept when the class was renamed.
        """
        for namespace in self._namespaces(place):
            kept = _class_at(namespace, name)
            if kept is not None:
                return kept
        return None

    def renamed(self, mark: int, kind: Kind, place: Place) -> type | None:
        """Return the class that replaced a missing one, if the place's others are unchanged."""
        return _only(
            cls for cls in place.classes if kind_of(cls) == kind and self._mark(cls, place) == mark
        )

    def _find_at(self, name: str, address: str, place: Place) -> type | None:
        """Find a class that was stored with its address."""
        module, _, path = address.partition(":")
        path = path or name
        # The definition's own module comes first: a notebook's cell may have made the class anew.
        own = _class_at(self._namespace, path)
        if own is not None and _is_at(own, name, address):
            return own
        for candidates in (place.classes, self.reachable, self._mentioned()):
            exact = {cls for cls in candidates if _is_at(cls, name, address)}
            if exact:
                return _only(exact)
        at_address = _class_at(getattr(sys.modules.get(module), "__dict__", {}), path)
        if at_address is not None and self._knows_module(module, at_address, place):
            return at_address
        # A script is `__main__` in one process, and has its file's name in another.
        if own is not None and (module in _MAIN or own.__module__ in _MAIN):
            return own
        return self._find_moved(name, place)

    def _find_moved(self, name: str, place: Place) -> type | None:
        """Find a class that has moved to another module, among those that fit the annotation."""
        candidates = [*place.classes]
        candidates += filter(None, (_class_at(each, name) for each in self._namespaces(place)))
        for base in place.classes:
            candidates += (cls for cls in subclasses(base) if cls.__module__ in _imported_early)
        return _only(
            cls
            for cls in candidates
            if cls.__name__ == name
            and issubclass(cls, place.classes)
            and (cls in place.classes or _class_at(namespace_of(cls), cls.__qualname__) is cls)
        )

    def _knows_module(self, module: str, cls: type, place: Place) -> bool:
        """Return whether every worker that has the definition has also loaded this module."""
        known = {each.__module__ for each in self._annotated(place)}
        for value in list(self._namespace.values()):
            if isinstance(value, types.ModuleType):
                known.add(value.__name__)
            elif isinstance(value, type | types.FunctionType):
                known.add(value.__module__)
            else:
                known.add(type(value).__module__)
        if module in known:
            return True
        packages = {str(each).partition(".")[0] for each in known}
        is_related = module.partition(".")[0] in packages or issubclass(cls, place.classes)
        return is_related and module in _imported_early

    def _annotated(self, place: Place) -> list[type]:
        return [*place.classes, *self.reachable]

    def _namespaces(self, place: Place) -> list[dict[str, Any]]:
        return [self._namespace, *map(namespace_of, place.classes)]

    @property
    def _namespace(self) -> dict[str, Any]:
        if self._owner is None:
            return {}
        return namespace_of(self._owner)

    def _mentioned(self) -> list[type]:
        """Return the classes in the definition's closure or globals that have no address."""
        values = [*_closure(self._owner, set()), *self._namespace.values()]
        classes = [value for value in values if isinstance(value, type)]
        return [cls for cls in classes if _class_at(namespace_of(cls), cls.__qualname__) is not cls]

    def _advice(self, cls: type, place: Place) -> str:
        name = f"{cls.__module__}.{cls.__qualname__}"
        current = _class_at(namespace_of(cls), cls.__qualname__)
        if current is not None and current is not cls:
            return f"The class {name} was defined again since this value was made. Make it anew."
        where = "its annotation"
        if self._owner is not None:
            where = f"the annotations of {self._owner.__qualname__}"
        return (
            f"A replay could not find the class {name}. Name {cls.__name__} in {where}, or in "
            "that of the field that holds it, and define or import it at the top of the module."
        )


NO_CLASSES = Classes(Any)
"""With this, a value is read back as plain data: objects as dicts, and enums as their values."""

UNCHECKED = Classes(Any)
"""A sender that lacks the definition uses this. It stores each class's address, unchecked."""


def stored_type(annotation: Any) -> Any:
    """Return the stored form of a generic model's argument or of a defaultdict's factory."""
    if annotation is ...:
        return "..."
    origin = typing.get_origin(annotation)
    arguments = [stored_type(each) for each in typing.get_args(annotation)]
    if origin in (typing.Union, types.UnionType):
        return ["|", *arguments]
    if origin is not None:
        return ["[]", stored_type(origin), *arguments]
    name = getattr(annotation, "__name__", "?")
    if not isinstance(annotation, type) or _BY_NAME.get(name) is annotation:
        return name
    return [name, _address(annotation)]


def subclasses(cls: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(cls)
    for child in children:
        yield child
        yield from subclasses(child)


def by_bare_name(
    name: str, candidates: Sequence[type], fits: Callable[[type], bool]
) -> type | None:
    """Find the class of an object that was stored with a name and no reference, as 0.1.0 did."""
    named = [cls for cls in candidates if cls.__name__ == name]
    if not named:
        named = [sub for cls in candidates for sub in subclasses(cls) if sub.__name__ == name]
    if len(named) > 1:
        return next(filter(fits, named), named[0])
    return _only(named)


def _plain_address(cls: type) -> str:
    if cls.__qualname__ == cls.__name__:
        return cls.__module__
    return f"{cls.__module__}:{cls.__qualname__}"


def _address(cls: type) -> Reference:
    generic = getattr(cls, "__pydantic_generic_metadata__", {})
    if generic.get("origin") is None:
        return _plain_address(cls)
    return [_plain_address(cls), *map(stored_type, (generic["origin"], *generic["args"]))]


def _is_at(cls: type, name: str, address: str) -> bool:
    return cls.__name__ == name and _plain_address(cls) == address


def _class_at(namespace: dict[str, Any], path: str) -> type | None:
    """Return the class at a dotted path, reading only dicts so that no `__getattr__` runs."""
    first, *rest = path.split(".")
    found = namespace.get(first)
    for part in rest:
        if not isinstance(found, type):
            return None
        found = vars(found).get(part)
    if isinstance(found, type):
        return found
    return None


def _closure(function: Any, seen: set[int]) -> Iterator[object]:
    """Yield what a function closes over, and what the functions among those close over."""
    if id(function) in seen:
        return
    seen.add(id(function))
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):
            value = cell.cell_contents
            yield value
            if callable(value) and not isinstance(value, type):
                yield from _closure(underlying(value), seen)


def _only(classes: Iterable[type]) -> type | None:
    distinct = set(classes)
    if len(distinct) == 1:
        return distinct.pop()
    return None
