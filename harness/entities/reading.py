"""Finding domain events in a log.

An entity's seqs count its domain events only, from 1, and go on through a fork. They are not the
seqs of its log.
"""

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, TypeVar

from harness.durations import moment
from harness.entities.event_types import EventTypes
from harness.log.events import Decided
from harness.runs.reading import ancestors, last_of, lineage, read_log, read_pages
from harness.runs.storage import Storage
from world import Run

E = TypeVar("E")

_WINDOW = 16


@dataclass(frozen=True, slots=True)
class EntityEvent(Generic[E]):
    """One of an entity's domain events, with its place and its time."""

    seq: int
    name: str
    """The name that it is stored under."""
    event: E
    at: datetime


async def logs_of(storage: Storage, run: Run) -> list[tuple[Run, int]]:
    """Return the logs that make up the entity, oldest first, each with its last seq."""
    return [(run, run.last_seq), *[each async for each in ancestors(storage, run)]][::-1]


async def count_events(storage: Storage, run: Run, until: int) -> int:
    """Return how many domain events the entity has as of the seq `until` of its log."""
    async with aclosing(lineage(storage, run, until)) as logs:
        async for log, last_seq in logs:
            decided = await last_of(storage, replace(log, last_seq=last_seq), Decided)
            if decided is not None:
                return decided.seq
    return 0


async def log_position(storage: Storage, run: Run, until: int, count: int) -> int:
    """Return the log's last seq, up to `until`, at which the entity has at most `count` events."""
    low, high = 0, until
    reach = _WINDOW
    while low < high:
        # Most readers want the end, so the search starts there.
        middle = max((low + high) // 2, high - reach)
        reach *= 8
        found = await _next_decision(storage, run, middle, high)
        if found is None:
            high = middle
            continue
        seq, decided = found
        if decided.seq > count:
            high = middle
            until = seq - 1
        else:
            low = seq
    return until


async def read_events(
    storage: Storage, run: Run, types: EventTypes, after: int
) -> AsyncIterator[EntityEvent[Any]]:
    """Yield the domain events past the first `after`, inherited ones included."""
    for log, until in await logs_of(storage, run):
        start = 0
        if after:
            start = await log_position(storage, log, until, after)
        async for page in read_pages(storage, log, start, until):
            decisions = [entry.record for entry in page if isinstance(entry.record, Decided)]
            for decided in decisions:
                events = decided.events or []
                for seq, stored in enumerate(events, decided.seq - len(events) + 1):
                    if seq > after:
                        yield EntityEvent(seq, stored[0], types.load(stored), moment(decided.at))


async def _next_decision(
    storage: Storage, run: Run, after: int, until: int
) -> tuple[int, Decided] | None:
    for start in range(after, until, _WINDOW):
        for entry in await read_log(storage, run, start, min(start + _WINDOW, until)):
            if isinstance(entry.record, Decided):
                return entry.seq, entry.record
    return None
