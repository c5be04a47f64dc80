"""Taking runs out of a World.

All are staged before any is delivered, so that none wakes to find its kin missing.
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
from harness.runs.lifecycle import COPYING, MOVED, home_definition, is_open
from harness.runs.storage import Storage
from harness.transfer.into_world import delay_until
from harness.transfer.parcel import Destination, Head, Refused, read_mail, read_run
from harness.transfer.report import Report
from world import Batch, Conflict, NotFound, Release, Run, RunQuery, World


async def move_runs(
    world: World,
    destination: Destination,
    ids: Sequence[str],
    report: Report,
    *,
    keep: bool = False,
) -> None:
    """Move these runs with their sub-tasks, or all. With `keep` the source stays live."""
    storage = Storage(world)
    # What a user has deleted must not live on in the copy.
    await erasure.finish_erasures(storage)
    if ids:
        runs = [await storage.runs.get(id) for id in ids]
        chosen = {}
        for run in runs:
            # Sub-tasks that stayed behind would be out of reach when their session is deleted.
            for each in (run, *await erasure.subtasks_of(storage, run)):
                chosen[each.uid] = each.id
    else:
        chosen = {run.uid: run.id async for run in storage.all_runs(RunQuery())}
    mover = _Mover(storage, destination, chosen, report, keep)
    for done, uid in enumerate(chosen, 1):
        await mover.stage_with_ancestors(uid)
        report.progress("copying", done, len(chosen))
    for done, (head, moved) in enumerate(mover.staged, 1):
        with report.about(head.id):
            # Read after the retirement, so it has every message whose sender was not told that the
            # run had moved.
            run = await storage.runs.get_by_uid(head.uid)
            mail = [] if keep else await read_mail(storage, run)
            report.count(await destination.deliver(head, moved.ticket, encode(moved), mail))
        report.progress("delivering", done, len(mover.staged))
    await destination.finish()


async def revive(world: World, id: str) -> None:
    """Make a retired run live again. Only its owner can know that the copy is lost."""
    storage = Storage(world)
    claimed = await claim(storage, id, outwait=True)
    if claimed is None:
        raise Conflict(f"The run {id!r} is held.")
    async with holding(storage, claimed.lease, Release(0, 0)):
        if not (run := claimed.run).definition.startswith(MOVED):
            raise Conflict(f"The run {id!r} was not moved away.")
        note = encode(Note("revived", at=int(time.time() * 1000)))
        batch = Batch(claimed.lease, run.last_seq, [note], definition=home_definition(run))
        await storage.events.append(batch)


class _Mover:
    def __init__(
        self,
        storage: Storage,
        destination: Destination,
        chosen: dict[str, str],
        report: Report,
        keep: bool,
    ) -> None:
        self.staged: list[tuple[Head, Moved]] = []
        self._storage = storage
        self._destination = destination
        self._chosen = chosen
        self._report = report
        self._keep = keep
        self._seen: set[str] = set()

    async def stage_with_ancestors(self, uid: str) -> None:
        line: list[Run] = []
        with self._report.about(self._chosen[uid]):
            next_uid: str | None = uid
            while next_uid is not None and next_uid not in self._seen:
                self._seen.add(next_uid)
                line.append(run := await self._storage.runs.get_by_uid(next_uid))
                has_left = run.definition.startswith(MOVED) and not run.deleted
                next_uid = None if run.parent is None or has_left else run.parent.uid
        for run in reversed(line):
            with self._report.about(run.id):
                await self._stage(run)

    async def _stage(self, run: Run) -> None:
        if run.definition.startswith(MOVED):
            [last] = await self._storage.events.read(run.uid, run.last_seq - 1, 1)
            moved = decode(last.payload)
            assert isinstance(moved, Moved)
            if await self._destination.recall(run.uid, moved.ticket):
                if run.uid in self._chosen:
                    self.staged.append((Head.of(run, run.last_seq - 1, moved.due), moved))
                return
            if run.uid in self._chosen:
                self._report.elsewhere[moved.to] += 1
        if run.deleted:
            await self._destination.stage(
                Head.of(run, run.last_seq, None), partial(read_run, self._storage, run, 0)
            )
        elif run.definition.startswith(COPYING):
            raise Refused("it is still being copied to this World")
        elif run.uid in self._chosen and not run.definition.startswith(MOVED):
            await self._stage_live(run)

    async def _stage_live(self, before: Run) -> None:
        if (owner := before.labels.get(OWNER)) is not None and not self._keep and is_open(before):
            with suppress(NotFound):
                found = await self._storage.runs.get(owner)
                if is_under(before, found) and is_open(found):
                    raise Refused(f"it is to reply to {owner!r}, which was not moved")
        was_begun = before.held and await self._destination.was_begun(before.uid, before.id)
        claimed = await claim(self._storage, before.id, outwait=was_begun)
        if claimed is None:
            raise Refused("a worker holds it")
        run, lease = claimed.run, claimed.lease
        # A claim overwrites the wake-up. In doubt the run is due: its worker then finds the timers
        # in the log.
        due = (
            before.due_at
            if not before.held and (run.uid, run.last_seq) == (before.uid, before.last_seq)
            else 0
        )
        async with holding(self._storage, lease, Release(run.acknowledged, delay_until(due))):
            if (run.uid, run.definition) != (before.uid, before.definition):
                raise Refused("it was replaced or moved meanwhile")
            head = Head.of(run, run.last_seq, due)
            ticket = await self._destination.stage(
                head, partial(read_run, self._storage, run, run.acknowledged)
            )
            moved = Moved(self._destination.location, ticket, due, at=int(time.time() * 1000))
            if not self._keep:
                retired, release = MOVED + run.definition, Release(run.inbox_length)
                batch = Batch(
                    lease, run.last_seq, [encode(moved)], definition=retired, release=release
                )
                await self._storage.events.append(batch)
        self.staged.append((head, moved))
