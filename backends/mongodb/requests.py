"""Sending a request through either driver, with a time limit, raising the contract's errors only."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from backends.mongodb.errors import translate
from backends.mongodb.options import CLOSE_SECONDS
from world import Unavailable

Reply = TypeVar("Reply")


class Requests:
    """Each request has a task of its own, and runs on if its caller is cancelled.

    PyMongo answers a cancellation by closing the connection, in awaits that a second one would cut
    short.
    """

    def __init__(self, location: str, timeout: float) -> None:
        self.location = location
        self.closed = False
        self._timeout = timeout
        self._in_flight: set[asyncio.Task[Any]] = set()

    async def send(
        self, request: Callable[[], Awaitable[Reply]], timeout: float | None = None
    ) -> Reply:
        if not self.closed:
            task = asyncio.create_task(
                self._run(request, timeout or self._timeout), name="durable-world mongodb"
            )
            self._in_flight.add(task)
            task.add_done_callback(self._forget)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise Unavailable("The World was closed before the request was answered.")

    async def close(self) -> None:
        self.closed = True
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=CLOSE_SECONDS)
        await end(self._in_flight)

    async def _run(self, request: Callable[[], Awaitable[Reply]], timeout: float) -> Reply:
        try:
            async with asyncio.timeout(timeout):
                return await request()
        except Exception as error:
            raise translate(error, self.location) from None

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._in_flight.discard(task)
        if not task.cancelled():
            task.exception()  # Or asyncio would log the error of a request whose caller has left.


async def end(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Cancel until they end. On Python 3.11, the driver's `wait_for` can swallow a cancellation."""
    running = {task for task in tasks if task is not None}
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=CLOSE_SECONDS)
