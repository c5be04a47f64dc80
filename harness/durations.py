from datetime import datetime, timedelta
from typing import TypeAlias

from world import Invalid

Duration: TypeAlias = float | timedelta
"""A number is in seconds."""


def seconds(what: str, duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float) or duration != duration:
        raise Invalid(f"{what} must be a number of seconds or a timedelta, not {duration!r}.")
    return duration


def positive_seconds(what: str, duration: Duration) -> float:
    if not 0 < (length := seconds(what, duration)) < 1e9:
        raise Invalid(f"{what} must be more than 0 and less than 1e9 seconds, not {duration!r}.")
    return length


def optional_seconds(what: str, duration: Duration | None) -> float | None:
    return None if duration is None else positive_seconds(what, duration)


def instant(what: str, when: Duration | datetime, now: float) -> float:
    """The epoch time of a datetime, or of a duration from now."""
    if not isinstance(when, datetime):
        if not 0 <= (length := seconds(what, when)) < 1e9:
            raise Invalid(f"{what} must be from 0 to 1e9 seconds, not {when!r}.")
        return now + length
    if when.utcoffset() is None:
        raise Invalid(f"{what} needs a datetime with a time zone, such as datetime.now(UTC).")
    return when.timestamp()
