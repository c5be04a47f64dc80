"""The work that every contender does in a step.

It is counted, so that one that skips or repeats a step is caught.
"""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

PAYLOAD = "x" * 200

Run: TypeAlias = Callable[[int], Awaitable[int]]
"""Starts one run of this many steps, waits for its result, and gives that: the total length of what
they returned.
"""

effects = 0


def effect() -> str:
    global effects
    effects += 1
    return PAYLOAD
