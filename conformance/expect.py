"""Expectations that say what was expected and what came.

Unlike `assert`, they need no pytest and survive `-O`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields as dataclass_fields
from typing import TypeVar

from world import Run

T = TypeVar("T")

WAIT_SECONDS = 20.0
"""How long to wait for a condition. Only a World that fails ever takes this long."""

_SHOWN = 800


class Violation(AssertionError):
    """A World broke a rule of the contract."""


def violation(what: str, expected: str, got: object) -> Violation:
    return Violation(f"Checking {what}:\n  expected {expected}\n  got      {_show(got)}")


def equal(what: str, got: object, expected: object) -> None:
    if got != expected:
        raise violation(what, _show(expected), got)


def that(what: str, holds: bool, expected: str, got: object) -> None:
    if not holds:
        raise violation(what, expected, got)


def present(what: str, got: T | None) -> T:
    if got is None:
        raise violation(what, "one", None)
    return got


def between(what: str, got: int | None, least: int, most: int) -> None:
    that(what, got is not None and least <= got <= most, f"{least} to {most}", got)


def fields(what: str, record: object, /, **expected: object) -> None:
    """Expect the record to have these values. A failure shows only those that differ."""
    wrong = [name for name, value in expected.items() if getattr(record, name) != value]
    equal(
        what,
        {name: getattr(record, name) for name in wrong},
        {name: expected[name] for name in wrong},
    )


def same_run(what: str, got: Run, expected: Run) -> None:
    fields(
        what, got, **{field.name: getattr(expected, field.name) for field in dataclass_fields(Run)}
    )


@contextmanager
def raises(error: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except error:
        return
    except Violation:
        raise
    except Exception as other:
        raise violation(what, error.__name__, other) from other
    raise Violation(f"Checking {what}:\n  expected {error.__name__}\n  got      no error")


async def eventually(
    what: str, probe: Callable[[], Awaitable[T]], holds: Callable[[T], object] = bool
) -> T:
    """Poll until what `probe` returns holds, and return it."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + WAIT_SECONDS
    pause = 0.001
    got = await probe()
    while not holds(got):
        if loop.time() > deadline:
            raise violation(what, f"it within {WAIT_SECONDS:g} s", got)
        await asyncio.sleep(pause)
        pause = min(pause * 2, 0.05)
        got = await probe()
    return got


def _show(value: object) -> str:
    text = repr(value)
    if len(text) <= _SHOWN:
        return text
    return f"{text[:_SHOWN]}... ({len(text)} characters)"
