"""Time, chance, signals and versioning for workflow code.

Each gives on replay what it gave the first time.
"""

import asyncio
from collections.abc import Awaitable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar
from uuid import UUID

from harness.durations import Duration, seconds
from harness.replay.workflow_program import WorkflowProgram, running_workflow
from world import Invalid, check_name

T = TypeVar("T")

_EPOCH = datetime.fromtimestamp(0, UTC)


def current_program(function: str) -> WorkflowProgram:
    if (program := running_workflow()) is None:
        raise RuntimeError(
            f"{function}() works only in the code of a @workflow, not in a step, a tool or outside."
        )
    return program


async def sleep(duration: Duration) -> None:
    """Wait, holding nothing. A timer that comes due while no worker runs fires when one starts."""
    current_program("sleep")
    await asyncio.sleep(seconds("The length of a sleep", duration))


async def wait_for_signal(name: str, *, timeout: Duration | None = None, type: Any = None) -> Any:
    """The value of the next signal with this name, even one sent earlier. Raises `TimeoutError`.

    `type` is an annotation to decode and validate the value by. A signal that does not fit it is
    passed over: the wait goes on, and the signal stays for a wait that takes it.
    """
    program = current_program("wait_for_signal")
    check_name("signal's name", name)
    classes = program.classes_for(Any if type is None else type)
    # Never 0, which would time out ahead of a signal that is there already.
    async with asyncio.timeout(
        None if timeout is None else max(seconds("timeout=", timeout), 0.001)
    ):
        return await program.signal(name, classes)


async def race(*contenders: Awaitable[T]) -> T:
    """The result or the error of the first to end.

    The others are cancelled, and have unwound when this returns.
    """
    current_program("race")
    if not contenders:
        raise Invalid("race() needs at least one thing to wait for.")
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winner = next(task for task in tasks if task.done())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return winner.result()


def now() -> datetime:
    """The time, in UTC, of the latest thing that the workflow was woken by.

    It stands still between two awaits.
    """
    return _EPOCH + timedelta(milliseconds=current_program("now").loop.now)


def random() -> float:
    """A number from 0 up to 1."""
    return (current_program("random").entropy("random") >> 75) / 2**53


def uuid() -> UUID:
    return UUID(int=current_program("uuid").entropy("uuid"), version=4)


def patched(name: str) -> bool:
    """False for a run that had passed this point before the patch was deployed, and True for all
    others.
    """
    check_name("patch's name", name)
    return current_program("patched").patched(name)
