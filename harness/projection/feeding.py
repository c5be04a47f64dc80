"""Feeding a run's projections, each in a task of its own, so that a slow or failing one holds
nothing up.
"""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

from harness.errors import summarise
from harness.host import logger
from harness.kin.labels import LAGGING, own_labels
from harness.log.events import Projected, ProjectionFailed, Record, Reproject
from harness.projection.book import Book, Progress
from harness.projection.definition import Change, Projection
from harness.replay.attempt import is_from_outside
from harness.replay.calls import CURRENT, Call, CurrentCall, invoke
from harness.replay.folding import Fold, FoldedProgram
from harness.replay.journal import Journal
from world import MAX_NAME

Source: TypeAlias = AsyncGenerator[tuple[int, int, datetime, Any], None]
"""Each event with its count, its seq and its time."""

_CHECKPOINT_EVERY = 500


class _HasBook(Protocol):
    book: Book


S = TypeVar("S", bound=_HasBook)


@dataclass(slots=True)
class _Feed:
    progress: Progress
    task: asyncio.Task[None] | None = None
    error: str | None = None
    is_void: bool = False
    """The projection was started over meanwhile."""


class Feeders:
    """The runs that a worker is feeding projections from.

    They are given slots of their own, up to a limit.
    """

    def __init__(self) -> None:
        self.runs: dict[object, str] = {}
        """The definition of each."""
        self.deferred_until = 0

    async def close(self) -> None:
        """Each run leaves by itself."""


class ProjectingProgram(FoldedProgram[S]):
    def __init__(self, journal: Journal, fold: Fold[S]) -> None:
        super().__init__(journal, fold)
        self._projections: list[Projection] = self.tenure.host.projections.get(
            self.tenure.run.definition, []
        )
        self._feeds: dict[str, _Feed] = {}
        self._feeders = self.tenure.host.shared(Feeders)

    @abstractmethod
    def unprojected(self, progress: Progress, until: int) -> Source:
        """The events that follow, up to this seq of the log."""

    def apply(self, record: Record) -> None:
        super().apply(record)
        if isinstance(record, Reproject) and record.name in self._feeds:
            self._feeds[record.name].is_void = True

    @property
    def is_busy(self) -> bool:
        return bool(self._projections) and bool(self._feeds or self._startable())

    def committed(self) -> None:
        for each in self._startable():
            self._feeders.runs[self] = self.tenure.run.definition
            feed = self._feeds[each.name] = _Feed(replace(self.state.book.of(each.name)))
            feed.task = asyncio.create_task(self._feed(each, feed, self.journal.log.length))
            feed.task.add_done_callback(lambda task: self.tenure.wake_up.notify())

    def due(self) -> int | None:
        now = self.tenure.host.now()
        return min((at for at in self._retry_times() if at > now), default=None)

    def chore_due(self) -> int | None:
        due, host = min(self._retry_times(), default=None), self.tenure.host
        if due is not None and due <= host.now() and not self.tenure.is_stopping:
            due = self._feeders.deferred_until = host.now() + round(host.poll * 1000)
        return due

    async def close(self) -> None:
        self._feeders.runs.pop(self, None)
        if tasks := [feed.task for feed in self._feeds.values() if feed.task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def note_projections(self) -> None:
        journal, book = self.journal, self.state.book
        for each in self._projections:
            if (
                (feed := self._feeds.get(each.name)) is None
                or feed.task is None
                or not feed.task.done()
            ):
                continue
            del self._feeds[each.name]
            if feed.progress.count > book.of(each.name).count and not feed.is_void:
                journal.record(
                    Projected(each.name, feed.progress.count, feed.progress.seq), hint=True
                )
            if feed.error is not None and not feed.is_void:
                logger.warning(
                    "The projection %r fails on the run %r. %s",
                    each.name,
                    self.tenure.run.id,
                    feed.error,
                )
                delay = each.policy.delay(book.of(each.name).failures + 1) or 0
                journal.record(
                    ProjectionFailed(
                        each.name, feed.error, journal.log.now() + round(delay * 1000)
                    ),
                    hint=True,
                )
        if not self._feeds:
            self._feeders.runs.pop(self, None)
        if book.progress or LAGGING in self.tenure.run.labels:
            failing = [each.name for each in self._projections if book.of(each.name).failures]
            journal.log.label(LAGGING, ", ".join(failing)[:MAX_NAME] or None)

    def _behind(self) -> list[Projection]:
        book = self.state.book
        return [
            each
            for each in self._projections
            if each.name not in self._feeds and book.of(each.name).count < book.count
        ]

    def _retry_times(self) -> list[int]:
        return [self.state.book.of(each.name).retry_at for each in self._behind()]

    def _startable(self) -> list[Projection]:
        now, book = self.tenure.host.now(), self.state.book
        if (
            self not in self._feeders.runs
            and len(self._feeders.runs) >= self.tenure.host.concurrency
        ):
            return []
        return (
            []
            if self.tenure.is_stopping
            else [each for each in self._behind() if book.of(each.name).retry_at <= now]
        )

    async def _feed(self, projection: Projection, feed: _Feed, until: int) -> None:
        tenure, journal, run, first = (
            self.tenure,
            self.journal,
            self.tenure.run,
            feed.progress.count,
        )
        try:
            async with aclosing(self.unprojected(replace(feed.progress), until)) as source:
                async for count, seq, at, event in source:
                    if feed.is_void or tenure.is_stopping or count > first + _CHECKPOINT_EVERY:
                        return
                    await tenure.confirm()
                    change = Change(
                        run.id,
                        seq,
                        event,
                        at,
                        run.definition.partition(":")[2],
                        own_labels(run.labels),
                    )
                    body = partial(invoke, projection.handler, change)
                    call = Call(
                        f"{projection.name}:{seq}",
                        "projection",
                        projection.name,
                        projection.policy,
                        body,
                    )
                    CURRENT.set(
                        CurrentCall(
                            run.id,
                            feed.progress.failures + 1,
                            tenure.host,
                            journal.context,
                            journal.seed,
                            call,
                        )
                    )
                    await _within(projection.policy.timeout, body)
                    feed.progress = Progress(count, seq)
            if feed.progress.count == first:
                feed.error = "The log has fewer events than its fold counted."
        except BaseException as error:
            if is_from_outside(error):
                raise
            feed.error = f"After seq {feed.progress.seq}: {summarise(error)}"


async def _within(timeout: float | None, body: Callable[[], Awaitable[object]]) -> None:
    try:
        async with asyncio.timeout(timeout) as limit:
            await body()
    except TimeoutError:
        if not limit.expired():
            raise
        raise TimeoutError(
            f"The handler did not finish within its timeout of {timeout:g} s."
        ) from None
