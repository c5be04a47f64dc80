"""Deleting runs, without breaking one that is open and without losing a message that was
acknowledged.
"""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from harness.agent.errands import TASK
from harness.agent.fold import SESSION
from harness.client import erasure
from harness.client.listing import all_runs
from harness.client.whereabouts import DOOMED, RETIRED, STAGED
from harness.host import Host
from harness.kin import effects
from harness.kin.labels import LAGGING, OWNER, is_under, under
from harness.log.encoding import decode, encode
from harness.log.envelope import WrongKey
from harness.log.events import CancelRequested, Command, Input, Note, Record, Replied, Started
from harness.log.holding import claim, holding
from harness.log.patience import patiently
from harness.log.reader import read_current
from harness.status import FINISHED, Status
from world import (
    MAX_BATCH,
    Batch,
    Conflict,
    Corrupt,
    LeaseLost,
    NotFound,
    Release,
    Run,
    RunQuery,
    World,
)


def is_open(run: Run) -> bool:
    if run.definition.startswith(RETIRED) or run.status in FINISHED:
        return False
    return run.status != Status.IDLE or LAGGING in run.labels or _has_unread_input(run)


async def delete(host: Host, run: Run, *, force: bool) -> None:
    """Delete the run, and a session's sub-tasks. Without `force`, an open one raises `Conflict`."""
    world = host.world
    if run.definition == erasure.ERASURE_RECORD:
        await erasure.finish_erasures(world)
        return
    subtasks = await erasure.subtasks_of(world, run)
    if force:
        await _notify_related_runs(host, run)
        await erasure.erase(world, run, subtasks)
        if erasure.is_session(run) and not subtasks:
            # Its worker may have started the first ones since they were listed.
            await erasure.erase_subtasks(world, under(run))
        return
    reason = await _delete_if_closed(host, run, subtasks, outwait=True)
    if reason is not None:
        raise Conflict(
            f"The run {run.id!r} was not deleted: {reason}. Cancel that first, or use force."
        )


async def prune(host: Host, before: int, query: RunQuery, *, dry_run: bool) -> AsyncIterator[Run]:
    """Delete and yield the closed runs with no activity since `before`, and their sub-tasks."""
    world = host.world
    if not dry_run:
        await erasure.finish_erasures(world)
    if query.definitions is not None:
        half_deleted = [DOOMED + name for name in query.definitions]
        query = replace(query, definitions=[*query.definitions, *half_deleted])
    runs = [run async for run in all_runs(world, query)]
    # Sub-tasks have their owner's agent and labels, so this listing shows which runs have any.
    label_names = {name for run in runs for name in run.labels}
    pruned: set[str] = set()
    for run in runs:
        if run.uid in pruned or not _has_expired(run, before):
            continue
        subtasks = []
        if not label_names.isdisjoint(under(run)):
            subtasks = await erasure.subtasks_of(world, run)
        try:
            if dry_run:
                reason = await _why_kept(world, run, subtasks)
            else:
                reason = await _delete_if_closed(host, run, subtasks, outwait=False)
        except NotFound:
            continue
        if reason is None:
            for each in (run, *subtasks):
                pruned.add(each.uid)
                yield each


def _has_expired(run: Run, before: int) -> bool:
    if run.definition.startswith(DOOMED):
        return run.definition != erasure.ERASURE_RECORD
    return run.updated_at < before and not run.definition.startswith(("entity:", STAGED))


def _has_unread_input(run: Run) -> bool:
    return run.inbox_length > max(run.acknowledged, 1)


async def _why_kept(world: World, run: Run, subtasks: list[Run]) -> str | None:
    """Return why the run may be deleted only by force, or None if nothing stands in the way."""
    if run.definition.startswith(RETIRED):
        for subtask in subtasks:
            if not subtask.definition.startswith(RETIRED):
                return f"its sub-task {subtask.id!r} was not moved with it"
        return None
    if not run.definition.startswith(DOOMED) and await _has_work(world, run):
        return "it is open"
    if OWNER in run.labels:
        with suppress(NotFound):
            owner = await patiently(partial(world.runs.get, run.labels[OWNER]))
            if is_under(run, owner) and is_open(owner):
                return f"it belongs to {owner.id!r}, which is open"
    for subtask in filter(is_open, subtasks):
        # Nobody waits for the task of a closed session, but a person may wait for another turn.
        if await _has_open_turn(world, subtask, apart_from=TASK):
            return f"its sub-task {subtask.id!r} has an open turn"
    return None


async def _has_work(world: World, run: Run) -> bool:
    """Return whether the run is open, not counting a session that is held between turns."""
    if run.status == Status.RUNNING and erasure.is_session(run):
        return await _has_open_turn(world, run)
    return is_open(run)


async def _has_open_turn(world: World, session: Run, apart_from: str | None = None) -> bool:
    """Return whether a turn is running, queued or unread. An unreadable log may have one."""
    try:
        session, unread = await read_current(world, session)
        state = await SESSION.read(world, session)
    except Corrupt:
        return True
    except NotFound:
        return False
    turns = {*state.queued, *(record.turn for record in unread if isinstance(record, Input))}
    if state.turn is not None:
        turns.add(state.turn.id)
    return any(turn != apart_from for turn in turns)


async def _delete_if_closed(
    host: Host,
    before: Run,
    subtasks: list[Run],
    *,
    outwait: bool,
) -> str | None:
    """Delete the run, or return why not. `outwait` waits for the lease of a run that has no work.

    A lease does not fence senders, so the run is first renamed, which they see after sending.
    """
    world = host.world
    if reason := await _why_kept(world, before, subtasks):
        return reason
    if (claimed := await claim(world, before.id, outwait=outwait)) is None:
        return "a worker holds it"
    run, lease = claimed.run, claimed.lease
    async with holding(world, lease, Release(0, 0)):
        if run.uid != before.uid:
            return "it changed meanwhile"
        if run.inbox_length != before.inbox_length:
            return "it has just been sent a message"
        if is_open(run) and not run.definition.startswith(DOOMED):
            return "it is open"
        if run.last_seq != before.last_seq:
            # A turn may have ended since the sub-tasks were listed.
            subtasks = await erasure.subtasks_of(world, run)
        if reason := await _why_kept(world, run, subtasks):
            return reason
        home, seq = run.definition.removeprefix(DOOMED), run.last_seq

        async def rename(after: int, definition: str, why: str) -> None:
            batch = Batch(lease, after, [encode(Note(why, at=host.now()))], definition=definition)
            await patiently(partial(world.events.append, batch))

        try:
            if not home.startswith(RETIRED):
                await rename(seq, DOOMED + home, "deleting")
                if is_open(await patiently(partial(world.runs.get_by_uid, run.uid))):
                    await rename(seq + 1, home, "kept, as a message came")
                    return "it has just been sent a message"
        except LeaseLost:
            return "a worker holds it"
        await erasure.erase(world, run, subtasks)
    return None


async def _notify_related_runs(host: Host, run: Run) -> None:
    """Send a failure to whoever waits for the run, and cancel the open children of a workflow."""
    if run.definition.startswith(RETIRED):
        return
    if not erasure.is_session(run):
        async for child in all_runs(host.world, RunQuery(labels={**under(run), OWNER: run.id})):
            if is_open(child):
                with suppress(NotFound):
                    await effects.post(host, child, "owner deleted", CancelRequested())
    if OWNER in run.labels or run.definition.startswith("entity:"):
        # A reply that was sent has the same key, and stands.
        for record in await _readable(host.world, run):
            if isinstance(record, Started | Input | Command) and record.reply_to is not None:
                gone = Replied(
                    record.reply_to[2],
                    Status.FAILED,
                    None,
                    "Deleted",
                    f"The run {run.id!r} was deleted.",
                )
                await effects.reply(host, record.reply_to, gone)


async def _readable(world: World, run: Run) -> list[Record]:
    """Its mail and its events, less those that are damaged: deleting is the way to be rid of a
    damaged run.
    """
    payloads: list[bytes | None] = []
    run = await patiently(partial(world.runs.get_by_uid, run.uid))
    for after in range(run.acknowledged, run.inbox_length, MAX_BATCH):
        payloads += (
            each.payload for each in await patiently(partial(world.queue.inbox, run.uid, after))
        )
    # After the mail, so that a message that is acknowledged meanwhile is found here.
    run = await patiently(partial(world.runs.get_by_uid, run.uid))
    for after in range(0, run.last_seq, MAX_BATCH):
        payloads += (
            each.payload for each in await patiently(partial(world.events.read, run.uid, after))
        )
    records = []
    for payload in filter(None, payloads):
        try:
            records.append(decode(payload))
        except WrongKey:
            raise
        except Corrupt:
            continue
    return records
