"""Converts the records of a log to the bytes that are stored, and back.

Decoding checks the type of each field, so damaged data never reaches a run's state.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, get_args, get_origin

from harness.log.envelope import seal, unseal
from harness.log.events import Outcome, Record
from world import Corrupt

KINDS = {
    cls.type: cls
    for cls in (*Record.__subclasses__(), *Outcome.__subclasses__())
    if cls is not Outcome
}
"""Each class of record, by the name of its type in the log."""
_LAST_TIME = 253_402_300_799_999
"""The end of the year 9999, in milliseconds. A datetime can hold no later time."""


def _check_for(annotation: Any) -> Callable[[Any], bool]:
    """Return a function that checks whether a value from JSON is of this type."""
    origin = get_origin(annotation)
    inner = [_check_for(each) for each in get_args(annotation)]
    if origin is list:
        return lambda value: type(value) is list and all(map(inner[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(inner[1], value.values()))
    if inner:
        # The only other generic annotation in a record is a union of two types.
        first, second = inner
        return lambda value: second(value) or first(value)
    if annotation is Any:
        return lambda value: True
    return lambda value: type(value) is annotation


_ANNOTATIONS = {name: {each.name: each.type for each in fields(cls)} for name, cls in KINDS.items()}
_CHECKS = {
    annotation: _check_for(annotation)
    for own in _ANNOTATIONS.values()
    for annotation in own.values()
}
_DEFAULTS = {name: {each.name: each.default for each in fields(cls)} for name, cls in KINDS.items()}


def encode(record: Record) -> bytes:
    """Return the record's payload. A sparse record leaves out the fields at their defaults."""
    if not record.is_sparse:
        return seal((record.type, record))
    values = vars(record)
    defaults = _DEFAULTS[record.type].items()
    changed = {name: values[name] for name, default in defaults if values[name] != default}
    return seal((record.type, changed))


def decode(payload: bytes) -> Record:
    """Return the record in a payload. Raises `Corrupt` if it is damaged or of a newer format."""
    body = unseal(payload)
    try:
        name, given = body
        record = KINDS[name](**given)
    except (KeyError, TypeError, ValueError):
        raise Corrupt(
            "An event is of no known kind. It is damaged, or a newer release wrote it."
        ) from None
    annotations = _ANNOTATIONS[name]
    for key, value in given.items():
        wanted = annotations[key]
        if type(value) is not wanted and wanted is not Any and not _CHECKS[wanted](value):
            raise Corrupt(
                f"An event of the kind {name} is damaged: its field {key!r} has the wrong type."
            )
    if not 0 <= record.at <= _LAST_TIME:
        raise Corrupt(f"An event of the kind {name} is damaged: its time is {record.at}.")
    return record
