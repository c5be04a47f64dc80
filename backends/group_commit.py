"""Group commit: the writes that arrive while one commit is in flight share the next."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from world import MAX_BATCH, Unavailable, WorldError

Request = TypeVar("Request")
Reply = TypeVar("Reply")

GROUP_BYTES = 8 * 2**20
_LARGE_GROUP = 32
_IDLE_FACTOR = 20
"""Callers that stay away for this many times the length of the last commit were idle, not busy."""


@dataclass(slots=True)
class _Waiting(Generic[Request, Reply]):
    """A queued write, with the future on which its caller waits."""

    request: Request
    run: str
    size: int
    reply: asyncio.Future[Reply]


class GroupCommit(Generic[Request, Reply]):
    """A queue of writes that passes them to `commit` in groups, one group at a time.

    There is no timer, so a lone writer never waits. A group has at most one write for each run.
    `commit` returns a reply or an error for each write, and each caller gets only its own.
    """

    def __init__(
        self, commit: Callable[[Sequence[Request]], Awaitable[Sequence[Reply | WorldError]]]
    ) -> None:
        self._commit = commit
        self._waiting: list[_Waiting[Request, Reply]] = []
        self._writer: asyncio.Task[None] | None = None
        self._large_groups_in_a_row = 0
        self._last_commit_ended = 0.0
        self._last_commit_took = 0.0

    def submit(self, request: Request, run: str, size: int) -> asyncio.Future[Reply]:
        """Queue a write of `size` bytes to a run, and return the future of its reply.

        Writes to one run keep their order. Cancelling the future disturbs no other write.
        """
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        self._waiting.append(_Waiting(request, run, size, reply))
        if self._writer is None:
            # This bypasses the loop's task factory, because an eager one would write at once,
            # before the group has gathered.
            self._writer = asyncio.Task(
                self._write_all(), loop=loop, name="durable-world group commit"
            )
        return reply

    async def close(self) -> None:
        """Stop writing. Whoever still waits gets `Unavailable`."""
        if self._writer is not None:
            self._writer.cancel()
            await asyncio.wait([self._writer])
            self._writer = None
        self._fail(self._waiting, _closed())
        self._waiting = []

    async def _write_all(self) -> None:
        clock = asyncio.get_running_loop().time
        try:
            limit = self._first_group_limit(clock())
            while self._waiting:
                group = self._next_group(limit)
                limit = MAX_BATCH
                if not group:
                    continue
                began = clock()
                await self._write(group)
                self._last_commit_ended = clock()
                self._last_commit_took = self._last_commit_ended - began
                if len(group) >= _LARGE_GROUP:
                    self._large_groups_in_a_row += 1
                else:
                    self._large_groups_in_a_row = 0
        finally:
            self._writer = None

    def _first_group_limit(self, now: float) -> int:
        """Return how many writes the first group may have after the queue was empty.

        Runs that share a commit wake together and come back together, so storage and this process
        would each be idle while the other works. Splitting them in two lets the halves take turns.
        That costs a single burst a round trip, and gains nothing where storage is the slower side,
        so it is done only for large groups that keep coming and are slower than their commit.
        """
        pause = now - self._last_commit_ended
        took = self._last_commit_took
        if self._large_groups_in_a_row >= 2 and took < pause < _IDLE_FACTOR * took:
            return min(max(len(self._waiting), _LARGE_GROUP) // 2, MAX_BATCH)
        return MAX_BATCH

    def _next_group(self, limit: int) -> list[_Waiting[Request, Reply]]:
        group: list[_Waiting[Request, Reply]] = []
        later = []
        runs = set()
        size = 0
        for waiting in self._waiting:
            if waiting.reply.cancelled():
                continue
            if (
                waiting.run in runs
                or len(group) == limit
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
            if waiting.reply.done():
                continue
            if isinstance(error, WorldError):
                # One instance raised in many tasks would collect all their tracebacks.
                waiting.reply.set_exception(copy.copy(error))
            else:
                waiting.reply.set_exception(error)


def _closed() -> Unavailable:
    return Unavailable("The World was closed before the write was acknowledged.")
