"""Reads the type annotations of functions and classes, and finds the classes that they name."""

import dataclasses
import functools
import inspect
import sys
import typing
from collections import Counter, OrderedDict, defaultdict
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["object", "enum", "namedtuple", "subclass"]
"""How a user's class is stored. An object is a dataclass or a pydantic model."""

BASES = (
    *(Counter, OrderedDict, defaultdict),
    *(str, int, float, bytes, list, dict, tuple, set, frozenset),
)
"""The built-in types whose subclasses can be rebuilt, each ahead of its own base."""


def is_model(cls: type) -> bool:
    """Return whether the class is a pydantic model, without the cost of importing pydantic."""
    return hasattr(cls, "__pydantic_fields__") and hasattr(cls, "model_construct")


def kind_of(cls: type) -> Kind | None:
    """Return how instances of the class are stored, or None if not under the class's name."""
    if issubclass(cls, Enum):
        return "enum"
    if dataclasses.is_dataclass(cls) or is_model(cls):
        return "object"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls in BASES or cls is bool or _is_typed_dict(cls):
        return None
    if issubclass(cls, BASES):
        return "subclass"
    return None


def field_names(cls: Any) -> set[str]:
    """Return the names of the fields of a dataclass or a pydantic model."""
    if is_model(cls):
        return set(cls.model_fields)
    return {field.name for field in dataclasses.fields(cls)}


def field_annotations(cls: Any) -> dict[str, Any]:
    if is_model(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return annotations_of(cls)


def underlying(function: Any) -> Any:
    """Return the function that is left once decorators and `functools.partial` are taken off."""
    while True:
        if isinstance(function, functools.partial):
            function = function.func
        elif hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        elif callable(function) and not (inspect.isroutine(function) or inspect.isclass(function)):
            return type(function).__call__
        else:
            return function


def namespace_of(owner: Any) -> dict[str, Any]:
    """Return the globals of the module in which a function or a class was defined."""
    if hasattr(owner, "__globals__"):
        return typing.cast(dict[str, Any], owner.__globals__)
    module = sys.modules.get(getattr(owner, "__module__", ""))
    return getattr(module, "__dict__", {})


# Since Python 3.14 an annotation is evaluated when it is first read, and may name something that is
# defined later or only for type checkers. Reading it the usual way then raises `NameError`.
if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def _raw_annotations(source: Any) -> dict[str, Any]:
        return get_annotations(source, format=Format.FORWARDREF)

else:

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def _raw_annotations(source: Any) -> dict[str, Any]:
        return getattr(source, "__annotations__", {})


def annotations_of(owner: Any) -> dict[str, Any]:
    """Return the annotations of a function or a class, except those that cannot be resolved."""
    if isinstance(owner, type):
        sources = list(reversed(owner.__mro__))
    else:
        sources = [underlying(owner)]
    resolved = {}
    for source in sources:
        own_name = {}
        if isinstance(source, type):
            own_name[source.__name__] = source
        for name, annotation in _raw_annotations(source).items():
            holder = type("Holder", (), {"__annotations__": {name: annotation}})
            try:
                hints = typing.get_type_hints(
                    holder, namespace_of(source), own_name, include_extras=True
                )
            except Exception:
                continue
            resolved[name] = hints[name]
    return resolved


class Mentions(NamedTuple):
    """What an annotation names, looking inside containers and unions but not inside classes."""

    classes: tuple[type, ...]
    has_any: bool
    """Whether some part of the annotation allows any value, as `Any` or a bare `list` does."""
    has_type_variable: bool


def mentions(annotation: Any) -> Mentions:
    classes: list[type] = []
    has_any = has_type_variable = False
    seen: dict[int, Any] = {}
    pending = [annotation]
    while pending:
        hint = pending.pop()
        if id(hint) in seen:
            continue
        seen[id(hint)] = hint
        origin = typing.get_origin(hint)
        if origin is not None:
            if origin not in BASES:
                pending.append(origin)
            pending += typing.get_args(hint)
        elif hint is Any or hint is object or (isinstance(hint, type) and hint in _CONTAINERS):
            has_any = True
        elif isinstance(hint, Enum):
            pending.append(type(hint))
        elif not isinstance(hint, type):
            has_type_variable |= isinstance(hint, typing.TypeVar)
            # Follow an alias, a NewType or a TypeVar to what it stands for.
            pending += (getattr(hint, name, None) for name in _INDIRECTIONS)
            pending += getattr(hint, "__constraints__", ())
        elif _is_typed_dict(hint):
            pending += annotations_of(hint).values()
        elif kind_of(hint) is not None:
            classes.append(hint)
            if kind_of(hint) == "subclass":
                # A `class Orders(list[Order])` names the class of its items in its bases.
                pending += getattr(hint, "__orig_bases__", ())
    return Mentions(tuple(classes), has_any, has_type_variable)


def reachable(annotation: Any) -> list[type]:
    """Return the classes that an annotation names, those that their fields name, and so on."""
    found: dict[type, None] = {}
    pending = list(reversed(mentions(annotation).classes))
    while pending:
        cls = pending.pop()
        if cls in found:
            continue
        found[cls] = None
        if kind_of(cls) in ("object", "namedtuple"):
            for hint in field_annotations(cls).values():
                pending += reversed(mentions(hint).classes)
    return list(found)


_CONTAINERS = frozenset({list, dict, tuple, set, frozenset})
_INDIRECTIONS = ("__value__", "__supertype__", "__bound__")


def _is_typed_dict(cls: type) -> bool:
    return issubclass(cls, dict) and hasattr(cls, "__total__")
