from datetime import timedelta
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
