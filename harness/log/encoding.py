"""Records to payloads and back.

Decoding checks the type of each field, so damage never reaches a fold.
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
_LAST_TIME = 253_402_300_799_999
"""The end of the year 9999, which is the last that a datetime has."""


def _check_for(annotation: Any) -> Callable[[Any], bool]:
    """Whether a value from JSON is of this type."""
    origin, inner = get_origin(annotation), [_check_for(each) for each in get_args(annotation)]
    if origin is list:
        return lambda value: type(value) is list and all(map(inner[0], value))
    if origin is dict:
        return lambda value: type(value) is dict and all(map(inner[1], value.values()))
    if inner:
        first, second = inner
        return lambda value: second(value) or first(value)
    return (lambda value: True) if annotation is Any else lambda value: type(value) is annotation


_ANNOTATIONS = {name: {each.name: each.type for each in fields(cls)} for name, cls in KINDS.items()}
_CHECKS = {
    annotation: _check_for(annotation)
    for own in _ANNOTATIONS.values()
    for annotation in own.values()
}
_DEFAULTS = {name: {each.name: each.default for each in fields(cls)} for name, cls in KINDS.items()}


def encode(record: Record) -> bytes:
    if record.is_sparse:
        values, defaults = vars(record), _DEFAULTS[record.type].items()
        return seal(
            (
                record.type,
                {name: values[name] for name, default in defaults if values[name] != default},
            )
        )
    return seal((record.type, record))


def decode(payload: bytes) -> Record:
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
