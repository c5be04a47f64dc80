"""Taking runs out of a World.

All are staged before any is delivered, so that none wakes to find its parent or children missing.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from harness.log.encoding import decode, encode
from harness.log.events import Moved, Note
from harness.runs import erasure
from harness.runs.labels import OWNER, is_under
from harness.runs.leasing import claim, holding
from harness.runs.ledger_run import LEDGER, LEDGER_ID
from harness.runs.lifecycle import COPYING, MOVED, home_definition, is_open
from harness.runs.storage import Storage
from harness.transfer.into_world import delay_until
from harness.transfer.transit import (
    Destination,
    NotMovable,
    Report,
    RunRecord,
    read_run,
    read_unacknowledged,
)
from world import Batch, Conflict, NotFound, Release, Run, RunQuery, World


async def move_runs(
    world: World,
    destination: Destination,
    ids: Sequence[str],
    report: Report,
    *,
    keep: bool = False,
) -> None:
    """Move these runs with their sub-tasks, or every run if `ids` is empty.

    With `keep`, the source is not retired, which makes the copy a backup.
    """
    storage = Storage(world)
    # What a user has deleted must not live on in the copy.
    await erasure.finish_erasures(storage)
    chosen = await _choose(storage, ids, report)
    stager = _Stager(storage, destination, chosen, report, keep)
    stager.wakes_open_runs = await storage.find(LEDGER_ID) is not None
    for done, uid in enumerate(chosen, 1):
        await stager.stage_with_ancestors(uid)
        report.progress("copying", done, len(chosen))
    for done, (record, moved) in enumerate(stager.staged, 1):
        with report.catching(record.id):
            # The inbox is read after the retirement, so it has every message whose sender was not
            # told that the run had moved.
            run = await storage.runs.get_by_uid(record.uid)
            messages = []
            if not keep:
                messages = await read_unacknowledged(storage, run)
            report.count(await destination.deliver(record, moved.ticket, encode(moved), messages))
        report.progress("delivering", done, len(stager.staged))
    await destination.finish()


async def _choose(storage: Storage, ids: Sequence[str], report: Report) -> dict[str, str]:
    """Return the ids of the runs to move, by their uids."""
    if not ids:
        # The ledger of limits names runs by their uids, which a move changes.
        runs = storage.all_runs(RunQuery(), unreadable=report.refused)
        return {run.uid: run.id async for run in runs if run.definition != LEDGER}
    chosen = {}
    for run in [await storage.runs.get(id) for id in ids]:
        # Sub-tasks that stayed behind would be out of reach when their session is deleted.
        for each in (run, *await erasure.subtasks_of(storage, run)):
            chosen[each.uid] = each.id
    return chosen


async def revive(world: World, id: str) -> None:
    """Make a retired run live again. Only its owner can know that the copy is lost."""
    storage = Storage(world)
    claimed = await claim(storage, id, outwait=True)
    if claimed is None:
        raise Conflict(f"The run {id!r} is held.")
    async with holding(storage, claimed.lease, Release(0, 0)):
        run = claimed.run
        if not run.definition.startswith(MOVED):
            raise Conflict(f"The run {id!r} was not moved away.")
        note = encode(Note("revived", at=int(time.time() * 1000)))
        batch = Batch(claimed.lease, run.last_seq, [note], definition=home_definition(run))
        await storage.events.append(batch)


class _Stager:
    """Stages each chosen run and retires its source. An ancestor goes before its forks."""

    def __init__(
        self,
        storage: Storage,
        destination: Destination,
        chosen: dict[str, str],
        report: Report,
        keep: bool,
    ) -> None:
        self.staged: list[tuple[RunRecord, Moved]] = []
        self.wakes_open_runs = False
        """Whether a run may wait for a limit, in a queue that does not move with it."""
        self._storage = storage
        self._destination = destination
        self._chosen = chosen
        self._report = report
        self._keep = keep
        self._seen: set[str] = set()

    async def stage_with_ancestors(self, uid: str) -> None:
        line: list[Run] = []
        with self._report.catching(self._chosen[uid]):
            next_uid = uid
            while next_uid not in self._seen:
                self._seen.add(next_uid)
                run = await self._storage.runs.get_by_uid(next_uid)
                line.append(run)
                has_left = run.definition.startswith(MOVED) and not run.deleted
                if run.parent is None or has_left:
                    break
                next_uid = run.parent.uid
        for run in reversed(line):
            with self._report.catching(run.id):
                await self._stage(run)

    async def _stage(self, run: Run) -> None:
        if run.definition.startswith(MOVED):
            [last] = await self._storage.events.read(run.uid, run.last_seq - 1, 1)
            moved = decode(last.payload)
            assert isinstance(moved, Moved)
            if await self._destination.find_staged(run.uid, moved.ticket):
                if run.uid in self._chosen:
                    self.staged.append((RunRecord.of(run, run.last_seq - 1, moved.due), moved))
                return
            if run.uid in self._chosen:
                self._report.elsewhere[moved.to] += 1
        if run.deleted:
            contents = partial(read_run, self._storage, run, 0)
            await self._destination.stage(RunRecord.of(run, run.last_seq, None), contents)
        elif run.definition.startswith(COPYING):
            raise NotMovable("it is still being copied to this World")
        elif run.uid in self._chosen and not run.definition.startswith(MOVED):
            await self._stage_live(run)

    async def _refuse_if_owner_waits(self, run: Run) -> None:
        owner_id = run.labels.get(OWNER)
        if owner_id is None or self._keep or not is_open(run):
            return
        with suppress(NotFound):
            owner = await self._storage.runs.get(owner_id)
            if is_under(run, owner) and is_open(owner):
                raise NotMovable(f"it is to reply to {owner_id!r}, which was not moved")

    async def _stage_live(self, before: Run) -> None:
        await self._refuse_if_owner_waits(before)
        was_begun = before.held and await self._destination.was_begun(before.uid, before.id)
        claimed = await claim(self._storage, before.id, outwait=was_begun)
        if claimed is None:
            raise NotMovable("a worker holds it")
        run, lease = claimed.run, claimed.lease
        # A claim overwrites the wake-up. In doubt the run is due, and its worker then finds the
        # timers in the log.
        due = before.due_at
        if before.held or (run.uid, run.last_seq) != (before.uid, before.last_seq):
            due = 0
        if self.wakes_open_runs and is_open(run):
            due = 0
        async with holding(self._storage, lease, Release(run.acknowledged, delay_until(due))):
            if (run.uid, run.definition) != (before.uid, before.definition):
                raise NotMovable("it was replaced or moved meanwhile")
            record = RunRecord.of(run, run.last_seq, due)
            contents = partial(read_run, self._storage, run, run.acknowledged)
            ticket = await self._destination.stage(record, contents)
            moved = Moved(self._destination.location, ticket, due, at=int(time.time() * 1000))
            if not self._keep:
                retirement = Batch(
                    lease,
                    run.last_seq,
                    [encode(moved)],
                    definition=MOVED + run.definition,
                    release=Release(run.inbox_length),
                )
                await self._storage.events.append(retirement)
        self.staged.append((record, moved))
