"""Durations and times: checking those that users give, and converting those that are stored.

Users give seconds, timedeltas and datetimes. The log holds milliseconds since the epoch.
"""

from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from world import Invalid

Duration: TypeAlias = float | timedelta
"""A length of time. A number is in seconds."""

_EPOCH = datetime.fromtimestamp(0, UTC)


def seconds(what: str, duration: Duration) -> float:
    """Return the duration in seconds. `what` names it in the error if it is no duration."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float) or duration != duration:
        raise Invalid(f"{what} must be a number of seconds or a timedelta, not {duration!r}.")
    return duration


def positive_seconds(what: str, duration: Duration) -> float:
    length = seconds(what, duration)
    if not 0 < length < 1e9:
        raise Invalid(f"{what} must be more than 0 and less than 1e9 seconds, not {duration!r}.")
    return length


def optional_seconds(what: str, duration: Duration | None) -> float | None:
    if duration is None:
        return None
    return positive_seconds(what, duration)


def instant(what: str, when: Duration | datetime, now: float) -> float:
    """Return the epoch time, in seconds, of a datetime or of a duration from `now`."""
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise Invalid(f"{what} needs a datetime with a time zone, such as datetime.now(UTC).")
        return when.timestamp()
    length = seconds(what, when)
    if not 0 <= length < 1e9:
        raise Invalid(f"{what} must be from 0 to 1e9 seconds, not {when!r}.")
    return now + length


def moment(milliseconds: int) -> datetime:
    """Return a stored time as a datetime in UTC."""
    return _EPOCH + timedelta(milliseconds=milliseconds)


def earliest(*times: int | None) -> int | None:
    """Return the earliest of the times that are not None, or None if there is none."""
    first = None
    for time in times:
        if time is not None and (first is None or time < first):
            first = time
    return first
