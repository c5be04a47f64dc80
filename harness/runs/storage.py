"""`Storage`: a World whose requests are repeated through an outage.

Every request of the World contract is safe to repeat, so nothing above this module needs to.
"""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast

from harness.durations import Duration, positive_seconds
from harness.errors import NotReplayable, logger
from world import (
    Events,
    Invalid,
    NotFound,
    Queue,
    Run,
    RunQuery,
    Runs,
    Streams,
    Transactions,
    Unavailable,
    WakeUp,
    World,
    run_topic,
)

T = TypeVar("T")

CLIENT_OUTAGE_SECONDS = 20.0
"""How long a caller's request is repeated before `Unavailable` is raised."""

QUIET_POLLS = 10
"""How many of the readers of quiet streams poll in one poll interval, however many there are."""

_LONGEST_PAUSE = 1.0
_OUTAGE_LIMIT: ContextVar[float] = ContextVar("durable_world.outage_limit", default=math.inf)


def random_id() -> str:
    return os.urandom(16).hex()


class ReplayedLoop(asyncio.AbstractEventLoop):
    """The base of the event loop that workflow code runs on. Storage cannot be used from it."""


def refuse_workflow_code() -> None:
    if isinstance(asyncio._get_running_loop(), ReplayedLoop):
        raise NotReplayable(
            "Workflow code cannot use a Runtime or its handles. Move that work into a @step."
        )


@contextmanager
def outage_limit(limit: Duration) -> Iterator[None]:
    """Within this block, wait less long for storage that does not answer.

    A runtime and its handles repeat a request for 20 seconds before they raise `Unavailable`. A web
    server would rather tell its client sooner. Workers are not affected: they wait for good.
    """
    token = _OUTAGE_LIMIT.set(positive_seconds("The outage limit", limit))
    try:
        yield
    finally:
        _OUTAGE_LIMIT.reset(token)


async def retry(
    request: Callable[[], Awaitable[T]],
    limit: float = math.inf,
    before_attempt: Callable[[], None] = refuse_workflow_code,
) -> T:
    """Repeat a request while storage is unavailable, for `limit` seconds from its first failure.

    `before_attempt` can raise to stop it. It keeps time by the event loop alone, which lets the
    simulator replace the clock.
    """
    deadline = None
    pause = 0.02
    while True:
        before_attempt()
        try:
            return await request()
        except Unavailable as error:
            now = asyncio.get_running_loop().time()
            if deadline is None:
                logger.info("Storage is unavailable; retrying. %s", error)
                if limit < math.inf:
                    limit = min(limit, _OUTAGE_LIMIT.get())
                deadline = now + limit
            if now >= deadline:
                raise
            if pause == _LONGEST_PAUSE and limit == math.inf:
                _warn_of_outage(str(error), int(now // 60))
        await asyncio.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE)


@lru_cache(16)
def _warn_of_outage(reason: str, minute: int) -> None:
    """Warn once a minute, however many runs wait. A full disk would otherwise be a silent stall."""
    logger.warning("The worker waits for its storage. %s", reason)


def transactions_of(world: World, what: str) -> Transactions:
    """Return the World's transactions, or raise `Invalid`. `what` names the one that needs them."""
    if world.transactions is None:
        raise Invalid(
            f"{what} needs a World with transactions, such as Postgres or a SQLite file. "
            f"{world.location} has none."
        )
    return world.transactions


class Storage:
    """A World with retries, and the clock and the source of ids that go with it.

    `runs`, `events`, `streams` and `queue` have the methods of the World's own facets. Each repeats
    its request for `outage_seconds` while storage is unavailable. Use `world` for a single attempt.
    """

    def __init__(
        self,
        world: World,
        clock: Callable[[], float] = time.time,
        ids: Callable[[], str] = random_id,
        poll: float = 0.5,
        outage_seconds: float = CLIENT_OUTAGE_SECONDS,
        carried: Sequence[ContextVar[Any]] = (),
    ) -> None:
        self.world = world
        self.clock = clock
        """Seconds since the epoch. Leases and polls use the event loop's clock instead."""
        self.ids = ids
        self.poll = poll
        """The longest that a change goes unnoticed when its hint is lost, in seconds."""
        self.carried = carried
        """The context variables that are stored with each start and message, and set in calls."""
        self.orders_asked_for: set[str] = set()
        """The requests that `ask_for_order` need not repeat."""
        self._outage_seconds = outage_seconds
        self._quiet_readers: set[Changes] = set()
        self.runs = cast(Runs, _RetryingFacet(world, "runs", outage_seconds))
        self.events = cast(Events, _RetryingFacet(world, "events", outage_seconds))
        self.streams = cast(Streams, _RetryingFacet(world, "streams", outage_seconds))
        self.queue = cast(Queue, _RetryingFacet(world, "queue", outage_seconds))

    @cached_property
    def for_worker(self) -> "Storage":
        """The same storage for a worker, which outlasts any outage."""
        return Storage(self.world, self.clock, self.ids, self.poll, math.inf, self.carried)

    def now(self) -> int:
        """Return the time in milliseconds since the epoch."""
        return int(self.clock() * 1000)

    async def find(self, id: str) -> Run | None:
        """Return the run that has this id now, if there is one."""
        try:
            return await self.runs.get(id)
        except NotFound:
            return None

    async def scrub(self) -> None:
        await retry(self.world.scrub, self._outage_seconds)

    async def all_runs(
        self, query: RunQuery, unreadable: dict[str, str] | None = None
    ) -> AsyncIterator[Run]:
        """Yield every run that matches, page after page.

        `unreadable` is told what is wrong with each run that is too damaged to be listed, by uid.
        """
        while True:
            page = await self.runs.list(query)
            if unreadable is not None:
                unreadable.update(page.unreadable)
            for run in page.runs:
                yield run
            if page.cursor is None:
                return
            query = replace(query, cursor=page.cursor)

    @contextmanager
    def watch(self, run: Run) -> Iterator["Changes"]:
        """Listen for changes to a run's log and streams.

        Inside the block, read the run, and `await changes.wait()` before each further read.
        """
        changes = Changes(self.poll, self._quiet_readers)
        try:
            with self.world.hints.listen(run_topic(run.uid), changes.notify):
                yield changes
        finally:
            self._quiet_readers.discard(changes)


class Changes:
    """Tells a reader when a run may have changed: at each hint, and at least once in each poll."""

    def __init__(self, poll: float, quiet_readers: set["Changes"]) -> None:
        """`quiet_readers` is shared. It has the readers of streams whose last read was in vain."""
        self._poll = poll
        self._quiet_readers = quiet_readers
        self._progress: object = None
        self._stream_poll = poll
        self._wake_up = WakeUp()
        self._loop = asyncio.get_running_loop()
        self._next_poll = self._loop.time() + poll

    def notify(self) -> None:
        self._wake_up.notify()

    async def wait(self) -> None:
        """Return at the next hint, or when a poll interval has passed since the last return."""
        await self._wake_up.wait(max(0, self._next_poll - self._loop.time()))
        self._next_poll = self._loop.time() + self._poll

    async def wait_as_stream(self, progress: object) -> None:
        """Return at the next hint, or at a poll. A stream that stays quiet among many polls less.

        `progress` is how far the reader has read. While that stays the same, the interval doubles,
        until all the quiet readers together poll as often as `QUIET_POLLS` busy ones would.
        """
        if progress == self._progress:
            self._quiet_readers.add(self)
            share = self._poll * len(self._quiet_readers) / QUIET_POLLS
            self._stream_poll = max(self._poll, min(self._stream_poll * 2, share))
        else:
            self._quiet_readers.discard(self)
            self._progress = progress
            self._stream_poll = self._poll
        # The interval counts from the last return, as it does for `wait`.
        self._next_poll += self._stream_poll - self._poll
        await self.wait()


class _RetryingFacet:
    """Stands in for one facet of a World, and passes each of its methods through `retry`."""

    def __init__(self, world: World, facet: str, limit: float) -> None:
        self._world = world
        self._facet = facet
        self._limit = limit

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        world, facet, limit = self._world, self._facet, self._limit

        def request(*args: Any, **kwargs: Any) -> Awaitable[Any]:
            method = getattr(getattr(world, facet), name)
            return retry(lambda: method(*args, **kwargs), limit)

        setattr(self, name, request)
        return request
