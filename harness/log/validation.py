"""Validates input from outside against an annotation, and turns its plain data into objects."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from harness.log.classes import Classes

_WRAPPERS = ("function-before", "function-after", "function-wrap")
_NOT_SCHEMAS = ("metadata", "serialization", "default", "config", "expected", "members")


def validate(value: Any, classes: Classes) -> Any:
    """Return the value as its annotation describes it. Raises `ValueError` if it does not fit.

    An instance of an annotated class passes as it is. Its validators ran when it was made, and a
    second run could change or refuse it.
    """
    validator = _validator(classes)
    if validator is None:
        return value
    validated = validator.validate_python(value)
    if _is_unchanged(value, validated):
        return value
    return validated


def _is_unchanged(given: Any, validated: Any) -> bool:
    """Return whether validation did no more than copy, which makes a `defaultdict` a `dict`."""
    if given is validated:
        return True
    if not isinstance(given, type(validated)):
        return False
    if isinstance(validated, Mapping):
        return _is_unchanged(list(given.items()), list(validated.items()))
    if isinstance(validated, list | tuple | deque):
        return len(given) == len(validated) and all(map(_is_unchanged, given, validated))
    if isinstance(validated, set | frozenset):
        originals = {item: item for item in given}
        if given != validated:
            return False
        return all(_is_unchanged(originals[item], item) for item in validated)
    return isinstance(validated, str | bytes | int | float) and bool(given == validated)


def validate_again(value: Any, classes: Classes) -> Any:
    """Validate instances too, as 0.1.0 did. Code that saw that result must see it on replay."""
    adapter = _adapter(classes)
    if adapter is None:
        return value
    return adapter.validate_python(value)


@lru_cache(maxsize=1024)
def _adapter(classes: Classes) -> Any:
    """Return pydantic's adapter for the annotation, or None if pydantic cannot check it."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        adapter = TypeAdapter(classes.annotation)
    except PydanticUserError:
        return None
    if not adapter.pydantic_complete:
        return None
    return adapter


@lru_cache(maxsize=1024)
def _validator(classes: Classes) -> Any:
    from pydantic_core import SchemaValidator

    adapter = _adapter(classes)
    if adapter is None:
        return None
    title = adapter.validator.title
    return SchemaValidator(_sparing_instances(adapter.core_schema), {"title": title})


def _sparing_instances(schema: Any) -> Any:
    """Return a copy of a pydantic core schema in which each class lets its instances through."""
    from pydantic_core import core_schema

    if type(schema) in (list, tuple):
        return type(schema)(map(_sparing_instances, schema))
    if type(schema) is not dict:
        return schema
    cls = _class_of(schema)
    if cls is not None:
        inner = {key: item for key, item in schema.items() if key != "ref"}
        return core_schema.no_info_wrap_validator_function(
            _unless_instance_of(cls), inner, ref=schema.get("ref")
        )
    if schema.get("type") == "generator":
        # For an `Iterable`, pydantic would give a lazy iterator, which cannot be stored.
        schema = {**schema, "type": "list"}
    copy = {}
    for key, item in schema.items():
        if isinstance(schema.get("type"), str) and key in _NOT_SCHEMAS:
            copy[key] = item
        else:
            copy[key] = _sparing_instances(item)
    return copy


def _class_of(schema: dict[str, Any]) -> type | None:
    while schema.get("type") in _WRAPPERS:
        schema = schema["schema"]
    if schema.get("type") in ("model", "dataclass"):
        cls: type = schema["cls"]
        return cls
    return None


def _unless_instance_of(cls: type) -> Callable[[Any, Any], Any]:
    def check(value: Any, validate: Any) -> Any:
        if isinstance(value, cls):
            return value
        return validate(value)

    return check
