"""The limits that every World accepts up to and refuses beyond."""

import re
from collections.abc import Mapping, Sequence

from world.errors import Invalid

MAX_NAME = 200
"""The most characters in an id, key, digest, status, label, definition name or stream name."""
MAX_LABELS = 64
"""The most labels that one run can have."""
MAX_PAYLOAD = 65 * 2**20
"""The most bytes in an event, message or chunk: a 64 MiB value, and room for its wrapping."""
MAX_BATCH = 1000
"""The most payloads in one append, and the most records in one read."""
MAX_BATCH_BYTES = 128 * 2**20
"""The most bytes in all the payloads of one append."""
MAX_NUMBER = 10**13
"""The highest seq, position, time or duration.

In milliseconds it is over 300 years, and sums of such numbers stay exact in a double.
"""

_FORBIDDEN = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_NAMESPACE = re.compile("[a-z0-9_]{1,40}")


def check_name(what: str, name: str) -> None:
    """Raise `Invalid` unless `name` is 1 to 200 valid Unicode characters, with no control ones."""
    if not isinstance(name, str):
        raise Invalid(f"The {what} must be a string, not {type(name).__name__}.")
    if not 1 <= len(name) <= MAX_NAME:
        raise Invalid(f"The {what} has {len(name)} characters; it must have 1 to {MAX_NAME}.")
    if _FORBIDDEN.search(name):
        raise Invalid(
            f"The {what} {name!r} holds a control character or a lone surrogate; remove it."
        )


def check_namespace(namespace: str) -> None:
    if not isinstance(namespace, str) or not _NAMESPACE.fullmatch(namespace):
        raise Invalid(
            f"The namespace {namespace!r} must be 1 to 40 lower-case letters, digits or "
            "underscores."
        )


def check_labels(labels: Mapping[str, str]) -> None:
    if not isinstance(labels, Mapping):
        raise Invalid(f"Labels must map strings to strings, not be a {type(labels).__name__}.")
    if len(labels) > MAX_LABELS:
        raise Invalid(f"A run can have {MAX_LABELS} labels, not {len(labels)}.")
    for key, value in labels.items():
        check_name("label name", key)
        check_name(f"value of the label {key!r}", value)


def check_number(what: str, number: int, least: int = 0, most: int = MAX_NUMBER) -> None:
    if type(number) is not int or not least <= number <= most:
        raise Invalid(f"The {what} must be a whole number from {least} to {most}, not {number!r}.")


def check_payloads(payloads: Sequence[bytes], least: int = 1) -> None:
    if not least <= len(payloads) <= MAX_BATCH:
        raise Invalid(f"One append takes {least} to {MAX_BATCH} payloads, not {len(payloads)}.")
    total = 0
    for payload in payloads:
        if not isinstance(payload, bytes):
            raise Invalid(f"A payload must be bytes, not {type(payload).__name__}.")
        if len(payload) > MAX_PAYLOAD:
            raise Invalid(f"A payload of {len(payload)} bytes is over the limit of {MAX_PAYLOAD}.")
        total += len(payload)
    if total > MAX_BATCH_BYTES:
        raise Invalid(
            f"An append of {total} bytes is over the limit of {MAX_BATCH_BYTES}; split it."
        )
