"""Reading a run's log as records."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple, TypeVar

from harness.log.events import Record, decode
from harness.log.patience import CLIENT_PATIENCE, patiently
from world import MAX_BATCH, Corrupt, Event, Run, World

R = TypeVar("R", bound=Record)


class Entry(NamedTuple):
    seq: int
    token: int
    record: Record


async def read_log(
    world: World, run: Run, after: int = 0, until: int | None = None, patience: float = CLIENT_PATIENCE
) -> list[Entry]:
    """The events past `after`, up to the seq `until` or to the end."""
    return [entry async for page in read_pages(world, run, after, until, patience) for entry in page]


async def read_pages(
    world: World, run: Run, after: int = 0, until: int | None = None, patience: float = CLIENT_PATIENCE
) -> AsyncIterator[list[Entry]]:
    while until is None or after < until:
        limit = MAX_BATCH if until is None else min(MAX_BATCH, until - after)
        events = await patiently(partial(world.events.read, run.uid, after, limit), patience)
        yield [_entry(run, event) for event in events]
        after += len(events)
        if len(events) < limit:
            if after < min(run.last_seq, until or run.last_seq):
                raise Corrupt(f"The log of the run {run.id!r} ends at seq {after}, short of {run.last_seq}.")
            return
        # A long log must not keep the loop from renewing leases.
        await asyncio.sleep(0)


async def last_of(world: World, run: Run, kind: type[R]) -> R | None:
    """The latest record of a kind that is expected near the end of the log."""
    until, span = run.last_seq, 1
    while until > 0:
        after = max(0, until - span)
        for entry in reversed(await read_log(world, run, after, until)):
            if isinstance(entry.record, kind):
                return entry.record
        until, span = after, min(span * 8, MAX_BATCH)
    return None


def _entry(run: Run, event: Event) -> Entry:
    try:
        return Entry(event.seq, event.token, decode(event.payload))
    except Corrupt as error:
        raise Corrupt(f"Cannot read event {event.seq} of the run {run.id!r}. {error}") from None
