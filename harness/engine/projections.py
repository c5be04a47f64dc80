"""Projections: handlers that build read models from the events of entities and sessions.

The worker that holds a run feeds its projections from the stored log, each in a task of its own, so
a slow or failing one holds nothing up. How far each has got is recorded in the same log.
"""

import asyncio
import functools
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from harness.durations import Duration
from harness.engine.attempts import is_from_outside
from harness.engine.cache import RunCache
from harness.engine.calls import CURRENT, Call, Policy, invoke
from harness.engine.driver import Definition, function_name
from harness.engine.folding import Fold, Folded, FoldingDriver
from harness.engine.journal import Journal
from harness.errors import logger, summarise
from harness.log.events import Projected, ProjectionFailed, Record, Reproject
from harness.runs.labels import LAGGING, user_labels
from world import MAX_NAME, Invalid

_CHECKPOINT_EVERY = 500


@dataclass(frozen=True, slots=True)
class Change:
    """One event of an entity or a session, as a projection's handler gets it."""

    run_id: str
    seq: int
    """Rises within a run. Store it with what you write, and pass over one that you have had."""
    event: Any
    """An entity's own event, or an `Event` of a session's log."""
    at: datetime
    source: str
    """The name of the entity or agent."""
    labels: Mapping[str, str]


class Projection:
    """A handler that `@projection` made. Pass it to every `Runtime` that has one of its sources."""

    def __init__(
        self,
        handler: Callable[[Change], object],
        sources: list[str],
        name: str | None,
        policy: Policy,
    ) -> None:
        self.name = function_name("projection", handler, name)
        self.handler = handler
        self.sources = sources
        self.policy = policy
        functools.update_wrapper(self, handler, updated=())

    def __call__(self, change: Change) -> Any:
        return self.handler(change)


def projection(
    *sources: Definition, name: str | None = None, backoff: Duration = 1.0, timeout: Duration = 60.0
) -> Callable[[Callable[[Change], object]], Projection]:
    """Make a function a projection of these entities or agents.

    The function gets each run's events in order, at least once. There is no order across runs.

    Args:
        sources: The entities and agents whose events it gets.
        name: The name that its progress is stored under. The default is the function's name.
        backoff: How long to wait before it is given an event again that it failed on. The wait
            doubles, and it is tried for as long as it takes.
        timeout: How long it may take over one event.
    """
    kinds = {isinstance(each, Definition) and each.kind for each in sources}
    if not kinds or not kinds <= {"entity", "agent"}:
        raise Invalid("@projection(...) takes the entities or agents whose events it is to get.")
    names = [source.stored_name for source in sources]
    policy = Policy.checked("safe", 10**9, backoff, timeout)
    return lambda handler: Projection(handler, names, name, policy)


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far one projection has got with one run, and how it has failed since."""

    count: int = 0
    """How many events it has handled."""
    seq: int = 0
    """The seq of the latest of them."""
    failures: int = 0
    retry_at: int = 0
    error: str = ""


@dataclass(slots=True)
class Checkpoints:
    """The checkpoint of each projection of a run. It is part of the run's folded state."""

    count: int = 0
    """How many events there are to project."""
    by_name: dict[str, Checkpoint] = field(default_factory=dict)

    def of(self, name: str) -> Checkpoint:
        return self.by_name.get(name) or Checkpoint()

    def apply(self, record: Record) -> None:
        if isinstance(record, Projected):
            self.by_name[record.name] = Checkpoint(record.count, record.seq)
        elif isinstance(record, ProjectionFailed):
            last = self.of(record.name)
            self.by_name[record.name] = Checkpoint(
                last.count, last.seq, last.failures + 1, record.retry_at, record.error
            )
        elif isinstance(record, Reproject):
            self.by_name.pop(record.name, None)


class SourceEvent(NamedTuple):
    """An event that is to be projected. `number` counts the run's projected events from 1."""

    number: int
    seq: int
    at: datetime
    event: Any


class _HasCheckpoints(Protocol):
    """A folded state that includes the checkpoints of its run's projections."""

    checkpoints: Checkpoints


S = TypeVar("S", bound=_HasCheckpoints)


@dataclass(slots=True)
class ProjectionSlots:
    """A worker's projections, and the runs that it is feeding them from.

    Such runs do not count against the worker's concurrency. They have `limit` slots of their own.
    """

    by_source: Mapping[str, Sequence[Projection]]
    limit: int
    feeding: dict[object, str] = field(default_factory=dict)
    """The definition name of each run that has a slot."""
    deferred_until: int = 0
    """When the latest run that found no free slot is due again."""

    @classmethod
    def of(cls, projections: Iterable[Projection], limit: int) -> "ProjectionSlots":
        by_source: dict[str, list[Projection]] = {}
        for each in projections:
            for source in each.sources:
                by_source.setdefault(source, []).append(each)
        return cls(by_source, limit)


@dataclass(slots=True)
class _Feed:
    """One task's work of giving a run's events to one projection."""

    reached: Checkpoint
    task: asyncio.Task[None] = field(init=False)
    error: str | None = None
    is_outdated: bool = False
    """Whether the projection was started over meanwhile."""


class ProjectingDriver(FoldingDriver[S]):
    """A folding driver that also feeds its run's projections."""

    def __init__(
        self, journal: Journal, fold: Fold[S], cache: RunCache[Folded[Any]], slots: ProjectionSlots
    ) -> None:
        super().__init__(journal, fold, cache)
        self._slots = slots
        self._projections = slots.by_source.get(self.held.run.definition, ())
        self._feeds: dict[str, _Feed] = {}

    @abstractmethod
    def unprojected(self, after: Checkpoint, until: int) -> AsyncGenerator[SourceEvent, None]:
        """Yield the events that follow a checkpoint, up to the seq `until` of the log."""

    def apply(self, record: Record) -> None:
        super().apply(record)
        if isinstance(record, Reproject) and record.name in self._feeds:
            self._feeds[record.name].is_outdated = True

    @property
    def is_busy(self) -> bool:
        return bool(self._feeds or self._startable())

    def committed(self) -> None:
        """Start a task for each projection that is behind."""
        for each in self._startable():
            self._slots.feeding[self] = self.held.run.definition
            feed = self._feeds[each.name] = _Feed(self.state.checkpoints.of(each.name))
            feed.task = asyncio.create_task(self._feed(each, feed, self.journal.log.length))
            feed.task.add_done_callback(lambda task: self.held.wake_up.notify())

    def record_projections(self) -> None:
        """Record how far each task that has ended got, and label the run if a projection fails."""
        checkpoints = self.state.checkpoints
        for each in self._projections:
            feed = self._feeds.get(each.name)
            if feed is not None and feed.task.done():
                del self._feeds[each.name]
                if not feed.is_outdated:
                    self._record(each, feed, checkpoints)
        if not self._feeds:
            self._slots.feeding.pop(self, None)
        if checkpoints.by_name or LAGGING in self.held.run.labels:
            names = [each.name for each in self._projections if checkpoints.of(each.name).failures]
            self.journal.log.label(LAGGING, ", ".join(names)[:MAX_NAME] or None)

    def due(self) -> int | None:
        """Return when the next back-off of a failing projection ends."""
        now = self.storage.now()
        return min((at for at in self._retry_times() if at > now), default=None)

    def clean_up_due(self) -> int | None:
        """Return when to claim the run again for a projection that is behind."""
        due = min(self._retry_times(), default=None)
        if due is not None and due <= self.storage.now() and not self.held.is_stopping:
            # It found no free slot.
            due = self._slots.deferred_until = self.storage.now() + round(self.storage.poll * 1000)
        return due

    async def close(self) -> None:
        self._slots.feeding.pop(self, None)
        tasks = [feed.task for feed in self._feeds.values()]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)

    def _record(self, projection: Projection, feed: _Feed, checkpoints: Checkpoints) -> None:
        name, journal = projection.name, self.journal
        if feed.reached.count > checkpoints.of(name).count:
            journal.record(Projected(name, feed.reached.count, feed.reached.seq), hint=True)
        if feed.error is not None:
            message = "The projection %r fails on the run %r. %s"
            logger.warning(message, name, self.held.run.id, feed.error)
            delay = projection.policy.delay(checkpoints.of(name).failures + 1) or 0
            retry_at = journal.log.now() + round(delay * 1000)
            journal.record(ProjectionFailed(name, feed.error, retry_at), hint=True)

    def _behind(self) -> list[Projection]:
        """Return the projections that have events to come and are not being fed."""
        checkpoints = self.state.checkpoints
        return [
            each
            for each in self._projections
            if each.name not in self._feeds and checkpoints.of(each.name).count < checkpoints.count
        ]

    def _retry_times(self) -> list[int]:
        return [self.state.checkpoints.of(each.name).retry_at for each in self._behind()]

    def _startable(self) -> list[Projection]:
        if not self._projections or self.held.is_stopping:
            return []
        if self not in self._slots.feeding and len(self._slots.feeding) >= self._slots.limit:
            return []
        now = self.storage.now()
        return [
            each for each in self._behind() if self.state.checkpoints.of(each.name).retry_at <= now
        ]

    async def _feed(self, projection: Projection, feed: _Feed, until: int) -> None:
        first = feed.reached.count
        try:
            async with aclosing(self.unprojected(feed.reached, until)) as events:
                async for event in events:
                    if feed.is_outdated or self.held.is_stopping:
                        return
                    if event.number > first + _CHECKPOINT_EVERY:
                        return
                    await self._handle(projection, event, feed.reached.failures + 1)
                    feed.reached = Checkpoint(event.number, event.seq)
            if feed.reached.count == first:
                feed.error = "The log has fewer events than its fold counted."
        except BaseException as error:
            if is_from_outside(error):
                raise
            feed.error = f"After seq {feed.reached.seq}: {summarise(error)}"

    async def _handle(self, projection: Projection, event: SourceEvent, attempt: int) -> None:
        await self.held.confirm()
        run, policy = self.held.run, projection.policy
        source = run.definition.partition(":")[2]
        change = Change(run.id, event.seq, event.event, event.at, source, user_labels(run.labels))
        body = functools.partial(invoke, projection.handler, change)
        call = Call(f"{projection.name}:{event.seq}", "projection", projection.name, policy, body)
        CURRENT.set(self.journal.current_call(call, attempt))
        try:
            async with asyncio.timeout(policy.timeout) as limit:
                await body()
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(
                f"The handler did not finish within its timeout of {policy.timeout:g} s."
            ) from None
