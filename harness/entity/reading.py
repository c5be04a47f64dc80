"""Finding domain events in a log.

Their seqs count domain events only, from 1, and go on through a fork.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

from harness.client.views import moment
from harness.entity.event_types import EventTypes
from harness.log.events import Decided
from harness.log.lineage import ancestors
from harness.log.patience import CLIENT_PATIENCE
from harness.log.reader import Entry, read_log, read_pages
from world import Run, World

E = TypeVar("E")

_WINDOW = 16


@dataclass(frozen=True, slots=True)
class EntityEvent(Generic[E]):
    seq: int
    name: str
    """What it is stored as."""
    event: E
    at: datetime


async def segments(
    world: World, run: Run, patience: float = CLIENT_PATIENCE
) -> list[tuple[Run, int]]:
    """The logs that make up the entity, oldest first, each with the seq that it counts up to."""
    return [(run, run.last_seq), *[each async for each in ancestors(world, run, patience)]][::-1]


async def position(
    world: World, run: Run, until: int, seq: int, patience: float = CLIENT_PATIENCE
) -> int:
    """The last place in this log, up to `until`, at which the entity has at most `seq` events of
    it.
    """
    low, high, reach = 0, until, _WINDOW
    while low < high:
        # Most readers want the end, so the search starts there.
        middle, reach = max((low + high) // 2, high - reach), reach * 8
        found = await _next_decision(world, run, middle, high, patience)
        if found is None:
            high = middle
        elif isinstance(found.record, Decided) and found.record.seq > seq:
            high, until = middle, found.seq - 1
        else:
            low = found.seq
    return until


async def read_events(
    world: World, run: Run, types: EventTypes, after: int, patience: float = CLIENT_PATIENCE
) -> AsyncIterator[EntityEvent[Any]]:
    for each, until in await segments(world, run, patience):
        start = await position(world, each, until, after, patience) if after else 0
        async for page in read_pages(world, each, start, until, patience):
            for _, _, record in page:
                if isinstance(record, Decided) and record.events:
                    for seq, dumped in enumerate(
                        record.events, record.seq - len(record.events) + 1
                    ):
                        if seq > after:
                            yield EntityEvent(seq, dumped[0], types.load(dumped), moment(record.at))


async def _next_decision(
    world: World, run: Run, after: int, until: int, patience: float
) -> Entry | None:
    for start in range(after, until, _WINDOW):
        for entry in await read_log(world, run, start, min(start + _WINDOW, until), patience):
            if isinstance(entry.record, Decided):
                return entry
    return None
