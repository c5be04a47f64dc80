"""Writes that arrive while one is in flight share the next. There is no timer, so a lone writer never waits."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from world import MAX_BATCH, Unavailable, WorldError

Request = TypeVar("Request")
Reply = TypeVar("Reply")

GROUP_BYTES = 8 * 2**20


class _Waiting(NamedTuple, Generic[Request, Reply]):
    request: Request
    run: str
    size: int
    reply: asyncio.Future[Reply]


class GroupCommit(Generic[Request, Reply]):
    def __init__(self, commit: Callable[[Sequence[Request]], Awaitable[Sequence[Reply | WorldError]]]) -> None:
        self._commit = commit
        self._waiting: list[_Waiting[Request, Reply]] = []
        self._writer: asyncio.Task[None] | None = None

    def submit(self, request: Request, run: str, size: int) -> asyncio.Future[Reply]:
        """Queue a write. Requests for one run keep their order. Cancelling the reply disturbs no neighbour."""
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        self._waiting.append(_Waiting(request, run, size, reply))
        if self._writer is None:
            self._writer = loop.create_task(self._write_all(), name="durable-world group commit")
        return reply

    async def close(self) -> None:
        """Stop writing. Whoever still waits gets `Unavailable`."""
        if (writer := self._writer) is not None:
            writer.cancel()
            await asyncio.wait([writer])
            self._writer = None
        self._fail(self._waiting, _closed())
        self._waiting = []

    async def _write_all(self) -> None:
        try:
            while self._waiting:
                if group := self._next_group():
                    await self._write(group)
        finally:
            self._writer = None

    def _next_group(self) -> list[_Waiting[Request, Reply]]:
        group: list[_Waiting[Request, Reply]] = []
        later = []
        runs = set()
        size = 0
        for waiting in self._waiting:
            if waiting.reply.cancelled():
                continue
            if waiting.run in runs or len(group) == MAX_BATCH or (group and size + waiting.size > GROUP_BYTES):
                later.append(waiting)
            else:
                group.append(waiting)
                size += waiting.size
            runs.add(waiting.run)
        self._waiting = later
        return group

    async def _write(self, group: list[_Waiting[Request, Reply]]) -> None:
        try:
            outcomes = await self._commit([waiting.request for waiting in group])
            for waiting, outcome in zip(group, outcomes, strict=True):
                if waiting.reply.done():
                    continue
                if isinstance(outcome, WorldError):
                    waiting.reply.set_exception(outcome)
                else:
                    waiting.reply.set_result(outcome)
        except Exception as error:
            self._fail(group, error)
        except asyncio.CancelledError:
            self._fail(group, _closed())
            raise

    @staticmethod
    def _fail(group: list[_Waiting[Request, Reply]], error: Exception) -> None:
        for waiting in group:
            if not waiting.reply.done():
                # One instance raised in many tasks would collect all their tracebacks.
                waiting.reply.set_exception(copy.copy(error) if isinstance(error, WorldError) else error)


def _closed() -> Unavailable:
    return Unavailable("The World was closed before the write was acknowledged.")
