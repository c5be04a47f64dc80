"""Running operations at once. Nothing here returns while one of them is still in flight."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from world import WorldError

T = TypeVar("T")


async def together(*operations: Awaitable[T]) -> list[T]:
    """The results, in order. The first error is raised once all have ended."""
    results = []
    for result in await asyncio.gather(*operations, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def outcome(operation: Awaitable[T], *refusals: type[WorldError]) -> T | type[WorldError]:
    """The result, or which of `refusals` was raised."""
    try:
        return await operation
    except refusals as error:
        return next(refusal for refusal in refusals if isinstance(error, refusal))


async def race(lap: int, first: Awaitable[Any], second: Awaitable[Any]) -> list[Any]:
    """Run two operations at once, with a head start that changes by lap, so that each gets to win."""
    lead = lap // 2 % 4
    return await together(_after(lead * (lap % 2), first), _after(lead * (1 - lap % 2), second))


async def _after(turns: int, operation: Awaitable[T]) -> T:
    await spin(turns**2)
    return await operation


async def spin(turns: int) -> None:
    """Let the event loop take this many turns."""
    for _ in range(turns):
        await asyncio.sleep(0)


@asynccontextmanager
async def background(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """A task that is cancelled when the block ends. An error of its own is raised then."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
