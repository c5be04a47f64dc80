"""Writes that arrive while one is in flight share the next.

There is no timer, so a lone writer never waits.

Many runs that share a commit wake together and come back together, so storage and this process
would each be idle while the other works. A crowd that keeps coming is written in two halves, which
then take turns.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from world import MAX_BATCH, Unavailable, WorldError

Request = TypeVar("Request")
Reply = TypeVar("Reply")

GROUP_BYTES = 8 * 2**20
CROWD = 32
_NEW_BURST = 20
"""Callers that stay away for this many times their last write were idle, not busy."""


@dataclass(slots=True)
class _Waiting(Generic[Request, Reply]):
    request: Request
    run: str
    size: int
    reply: asyncio.Future[Reply]


class GroupCommit(Generic[Request, Reply]):
    def __init__(
        self, commit: Callable[[Sequence[Request]], Awaitable[Sequence[Reply | WorldError]]]
    ) -> None:
        self._commit = commit
        self._waiting: list[_Waiting[Request, Reply]] = []
        self._writer: asyncio.Task[None] | None = None
        self._crowds = 0
        """How many groups in a row were crowds."""
        self._wrote_at = self._write_took = 0.0

    def submit(self, request: Request, run: str, size: int) -> asyncio.Future[Reply]:
        """Queue a write.

        Requests for one run keep their order. Cancelling the reply disturbs no neighbour.
        """
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        self._waiting.append(_Waiting(request, run, size, reply))
        if self._writer is None:
            # Not through the loop's task factory: an eager one would write at once, before the
            # group has gathered.
            self._writer = asyncio.Task(
                self._write_all(), loop=loop, name="durable-world group commit"
            )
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
        clock = asyncio.get_running_loop().time
        try:
            # Halves cost a single burst a round trip, and gain nothing where storage is the slower
            # side.
            away = clock() - self._wrote_at
            halve = self._crowds >= 2 and self._write_took < away < _NEW_BURST * self._write_took
            most = min(max(len(self._waiting), CROWD) // 2, MAX_BATCH) if halve else MAX_BATCH
            while self._waiting:
                group, most, began = self._next_group(most), MAX_BATCH, clock()
                if group:
                    await self._write(group)
                    self._crowds = self._crowds + 1 if len(group) >= CROWD else 0
                    self._wrote_at = clock()
                    self._write_took = self._wrote_at - began
        finally:
            self._writer = None

    def _next_group(self, most: int) -> list[_Waiting[Request, Reply]]:
        group: list[_Waiting[Request, Reply]] = []
        later = []
        runs = set()
        size = 0
        for waiting in self._waiting:
            if waiting.reply.cancelled():
                continue
            if (
                waiting.run in runs
                or len(group) == most
                or (group and size + waiting.size > GROUP_BYTES)
            ):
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
                waiting.reply.set_exception(
                    copy.copy(error) if isinstance(error, WorldError) else error
                )


def _closed() -> Unavailable:
    return Unavailable("The World was closed before the write was acknowledged.")
