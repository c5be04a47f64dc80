"""Reading a run's history through its ancestors, back to the latest snapshot."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.log.events import ForkPoint, Record, Snapshot
from harness.log.patience import CLIENT_PATIENCE, patiently
from harness.log.reader import entry_of
from world import MAX_BATCH, Corrupt, Run, World

_FIRST_PAGE = 32
_PAGE = 128


@dataclass(slots=True)
class Tail:
    snapshot: Snapshot | None = None
    state: Any = None
    """The snapshot's."""
    snapshot_size: int = 0
    records: list[Record] = field(default_factory=list)
    size: int = 0
    """Of the records, in bytes."""


async def ancestors(
    world: World, run: Run, patience: float = CLIENT_PATIENCE
) -> AsyncGenerator[tuple[Run, int], None]:
    """Each run that this one descends from, parent first, with the seq up to which its log counts."""
    while (parent := run.parent) is not None:
        run = await patiently(partial(world.runs.get_by_uid, parent.uid), patience)
        yield run, parent.seq


async def read_tail(
    world: World,
    run: Run,
    until: int,
    restore: Callable[[Snapshot], Any],
    patience: float = CLIENT_PATIENCE,
) -> Tail:
    """The history up to the seq `until`, from the latest snapshot that `restore` makes a state of."""
    tail, span, line = Tail(), _FIRST_PAGE, ancestors(world, run, patience)
    try:
        while True:
            while until > 0:
                after = max(0, until - span)
                events = await patiently(
                    partial(world.events.read, run.uid, after, until - after), patience
                )
                if len(events) < until - after:
                    raise Corrupt(
                        f"The log of the run {run.id!r} ends at seq {after + len(events)}, short "
                        f"of {until}."
                    )
                for event in reversed(events):
                    record = entry_of(run, event).record
                    if not isinstance(record, Snapshot):
                        tail.records.append(record)
                        tail.size += len(event.payload)
                    elif (state := restore(record)) is not None:
                        tail.snapshot, tail.state, tail.snapshot_size = (
                            record,
                            state,
                            len(event.payload),
                        )
                        return tail
                until, span = after, min(max(_PAGE, len(tail.records) // 2), MAX_BATCH)
                await asyncio.sleep(0)
            if run.parent is None:
                return tail
            tail.records.append(ForkPoint())
            run, until = await anext(line)
    finally:
        tail.records.reverse()
        await line.aclose()
