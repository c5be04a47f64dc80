"""Reading a run's log as records."""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple, TypeVar

from harness.log.encoding import decode
from harness.log.events import Record, Started
from harness.log.patience import CLIENT_PATIENCE, patiently
from world import MAX_BATCH, Corrupt, Event, Run, World

R = TypeVar("R", bound=Record)


class Entry(NamedTuple):
    seq: int
    token: int
    record: Record


async def read_log(
    world: World,
    run: Run,
    after: int = 0,
    until: int | None = None,
    patience: float = CLIENT_PATIENCE,
) -> list[Entry]:
    """The events past `after`, up to the seq `until` or to the end."""
    return [
        entry async for page in read_pages(world, run, after, until, patience) for entry in page
    ]


async def read_pages(
    world: World,
    run: Run,
    after: int = 0,
    until: int | None = None,
    patience: float = CLIENT_PATIENCE,
) -> AsyncIterator[list[Entry]]:
    while until is None or after < until:
        limit = MAX_BATCH if until is None else min(MAX_BATCH, until - after)
        events = await patiently(partial(world.events.read, run.uid, after, limit), patience)
        yield [entry_of(run, event) for event in events]
        after += len(events)
        if len(events) < limit:
            if after < min(run.last_seq, until or run.last_seq):
                raise Corrupt(
                    f"The log of the run {run.id!r} ends at seq {after}, short of {run.last_seq}."
                )
            return
        # A long log must not keep the loop from renewing leases.
        await asyncio.sleep(0)


async def started_of(world: World, run: Run) -> Started:
    """The run's first message, from the inbox or from the log."""
    if not run.acknowledged:
        [first] = await patiently(partial(world.queue.inbox, run.uid, 0, 1))
        if first.payload is not None and isinstance(record := decode(first.payload), Started):
            return record
    after = 0
    while page := await read_log(world, run, after, after + 4):
        for entry in page:
            if isinstance(entry.record, Started):
                return entry.record
        after += len(page)
    raise Corrupt(f"The log of the run {run.id!r} has no start.")


async def read_current(world: World, run: Run) -> tuple[Run, list[Record]]:
    """The run's record now, and the messages that are not in its log as of that record."""
    while True:
        run, mail = await patiently(partial(world.runs.get_by_uid, run.uid)), list[bytes | None]()
        for after in range(run.acknowledged, run.inbox_length, MAX_BATCH):
            mail += (
                each.payload for each in await patiently(partial(world.queue.inbox, run.uid, after))
            )
        if None not in mail:
            return run, [decode(payload) for payload in mail if payload]


async def last_entry(world: World, run: Run, fits: Callable[[Record], bool]) -> Entry | None:
    """The latest of its own events that fits. It is expected near the end of the log."""
    until, span = run.last_seq, 1
    while until > 0:
        after = max(0, until - span)
        for entry in reversed(await read_log(world, run, after, until)):
            if fits(entry.record):
                return entry
        until, span = after, min(span * 8, MAX_BATCH)
    return None


async def last_of(
    world: World, run: Run, kind: type[R], fits: Callable[[R], bool] = lambda record: True
) -> R | None:
    entry = await last_entry(world, run, lambda record: isinstance(record, kind) and fits(record))
    return entry.record if entry is not None and isinstance(entry.record, kind) else None


def entry_of(run: Run, event: Event) -> Entry:
    try:
        return Entry(event.seq, event.token, decode(event.payload))
    except Corrupt as error:
        raise type(error)(f"Cannot read event {event.seq} of the run {run.id!r}. {error}") from None
