"""Deleting runs, without breaking one that is open or losing a message that was acknowledged."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace

from harness.agents.fold import SESSION
from harness.agents.subtasks import TASK
from harness.errors import logger
from harness.flow.store import note_deleted
from harness.log.encoding import decode, encode
from harness.log.envelope import WrongKey
from harness.log.events import CancelRequested, Command, Input, Note, Record, Replied, Started
from harness.runs import erasure
from harness.runs.delivery import Address, deliver, send_reply
from harness.runs.labels import BRANCH_OF, OWNER, is_under, owned_by, under
from harness.runs.leasing import claim, holding, wake
from harness.runs.ledger_run import LEDGER
from harness.runs.lifecycle import COPYING, DATA, DELETING, MOVED, Status, is_open, is_session
from harness.runs.reading import read_current, unread_payloads
from harness.runs.storage import Storage
from world import (
    MAX_BATCH,
    Batch,
    Claim,
    Conflict,
    Corrupt,
    LeaseLost,
    NotFound,
    Release,
    Run,
    RunQuery,
    WorldError,
)

_NEVER_PRUNED = ("entity:", f"{DATA}:", COPYING)
_PRUNED_AT_ONCE = 8
_DELETING_NOTE = "deleting"


async def delete(storage: Storage, run: Run, *, force: bool) -> None:
    """Delete the run, and a session's sub-tasks. Without `force`, an open one raises `Conflict`."""
    if run.definition == erasure.ERASURE_RECORD:
        await erasure.finish_erasures(storage)
        return
    if run.definition == LEDGER:
        await _delete_ledger(storage, run)
        return
    subtasks = await erasure.subtasks_of(storage, run)
    if force:
        await _notify_related_runs(storage, run)
        await erasure.erase(storage, run, subtasks)
        if is_session(run) and not subtasks:
            # Its worker may have started the first ones since they were listed.
            await erasure.erase_subtasks(storage, under(run))
        open_runs = [each.uid for each in (run, *subtasks) if is_open(each)]
        if open_runs:
            await note_deleted(storage, open_runs)
        return
    reason = await _delete_if_closed(storage, run, subtasks, outwait=True)
    if reason is not None:
        raise Conflict(
            f"The run {run.id!r} was not deleted: {reason}. Cancel that first, or use force."
        )


async def delete_unreadable(storage: Storage, uid: str) -> bool:
    """Delete the run with this uid if its record is damaged, and return whether it was."""
    try:
        with suppress(NotFound):
            await storage.runs.get_by_uid(uid)
    except Corrupt:
        await storage.runs.delete(uid)
        return True
    return False


async def _delete_ledger(storage: Storage, ledger: Run) -> None:
    """Start every count again. Nothing else would wake the runs that wait in its queues."""

    async def wake_when_free(id: str) -> None:
        # A worker may be about to park the run in the old ledger's queue. One that holds it for
        # longer finds its tickets gone, and enters them again.
        with suppress(NotFound):
            await wake(storage, id, outwait=True)

    await storage.runs.delete(ledger.uid)
    runs = storage.all_runs(RunQuery(limit=MAX_BATCH))
    ids = [run.id async for run in runs if run.definition != LEDGER and is_open(run)]
    for start in range(0, len(ids), MAX_BATCH):
        await asyncio.gather(*map(wake_when_free, ids[start : start + MAX_BATCH]))


async def prune(
    storage: Storage, before: int, query: RunQuery, *, dry_run: bool
) -> AsyncIterator[Run]:
    """Delete and yield the closed runs with no activity since `before`, and their sub-tasks."""
    if not dry_run:
        await erasure.finish_erasures(storage)
    if query.definitions is not None:
        half_deleted = [DELETING + name for name in query.definitions]
        query = replace(query, definitions=[*query.definitions, *half_deleted])
    runs = [run async for run in storage.all_runs(query)]
    # Sub-tasks have their owner's labels, so unless it is by name, this listing shows who has any.
    label_names = {name for run in runs for name in run.labels}
    pruned: set[str] = set()
    for run in runs:
        if run.uid in pruned or not _has_expired(run, before):
            continue
        subtasks = []
        if query.definitions is not None or not label_names.isdisjoint(under(run)):
            subtasks = await erasure.subtasks_of(storage, run)
        if _goes_on_below(run, subtasks, before):
            continue
        try:
            if dry_run:
                reason = await _why_kept(storage, run, subtasks)
            else:
                reason = await _prune_if_closed(storage, run, subtasks, before)
        except NotFound:
            continue
        if reason is None:
            for each in (run, *subtasks):
                pruned.add(each.uid)
                yield each


async def prune_oldest(storage: Storage, definitions: Iterable[str], age_ms: int) -> None:
    """Prune these definitions' runs as `prune` does, but read none that is younger than the age."""
    await erasure.finish_erasures(storage)
    before = storage.now() - age_ms
    names = [name for name in definitions if not name.startswith(_NEVER_PRUNED)]
    if not names:
        return
    half_deleted = [DELETING + name for name in names]
    expired = []
    async for run in storage.all_runs(RunQuery([*names, *half_deleted])):
        # Runs are listed in the order of their creation, so all the rest are younger.
        if run.created_at >= before:
            break
        if _has_expired(run, before) and (run.definition in half_deleted or not is_open(run)):
            expired.append(run)
        if len(expired) == _PRUNED_AT_ONCE:
            await _prune_together(storage, expired, before)
            expired = []
    await _prune_together(storage, expired, before)


async def _prune_together(storage: Storage, runs: list[Run], before: int) -> None:
    async def prune_one(run: Run) -> None:
        try:
            subtasks = await erasure.subtasks_of(storage, run)
            if not _goes_on_below(run, subtasks, before):
                await _prune_if_closed(storage, run, subtasks, before)
        except NotFound:
            return
        except WorldError as error:
            logger.warning("The run %r is past its retention, but is kept. %s", run.id, error)

    async with asyncio.TaskGroup() as group:
        for run in runs:
            group.create_task(prune_one(run))


def _has_expired(run: Run, before: int) -> bool:
    if run.definition.startswith(DELETING):
        return run.definition != erasure.ERASURE_RECORD
    if BRANCH_OF in run.labels:
        # It goes with the session that owns it, as later branches can be forked from it.
        return False
    return run.updated_at < before and not run.definition.startswith(_NEVER_PRUNED)


def _goes_on_below(run: Run, subtasks: list[Run], before: int) -> bool:
    if run.definition.startswith(DELETING):
        return False
    return any(_was_used_since(each, before) for each in subtasks)


def _was_used_since(subtask: Run, time: int) -> bool:
    """Return whether a person may have used this branch or sub-task. A deleter's mark is no use."""
    is_marked = subtask.definition.startswith(DELETING)
    return is_session(subtask) and subtask.updated_at >= time and not is_marked


async def _why_kept(storage: Storage, run: Run, subtasks: list[Run]) -> str | None:
    """Return why the run may be deleted only by force, or None if nothing stands in the way."""
    if run.definition.startswith(MOVED):
        for subtask in subtasks:
            if not subtask.definition.startswith(MOVED):
                return f"its sub-task {subtask.id!r} was not moved with it"
        return None
    if not run.definition.startswith(DELETING) and await _has_work(storage, run):
        return "it is open"
    if OWNER in run.labels:
        owner = await storage.find(run.labels[OWNER])
        if owner is not None and is_under(run, owner) and is_open(owner):
            return f"it belongs to {owner.id!r}, which is open"
    for subtask in subtasks:
        if await _is_awaited(storage, subtask):
            return f"its sub-task {subtask.id!r} has an open turn"
    return None


async def _is_awaited(storage: Storage, subtask: Run) -> bool:
    # Nobody waits for the task of a closed session, but a person may wait for another turn.
    return is_open(subtask) and await _has_open_turn(storage, subtask, apart_from=TASK)


async def _has_work(storage: Storage, run: Run) -> bool:
    """Return whether the run is open, not counting a session that is held between turns."""
    if run.status == Status.RUNNING and is_session(run):
        return await _has_open_turn(storage, run)
    return is_open(run)


async def _has_open_turn(storage: Storage, session: Run, apart_from: str | None = None) -> bool:
    """Return whether a turn is running, queued or unread. An unreadable log may have one."""
    try:
        session, unread = await read_current(storage, session)
        state = await SESSION.read(storage, session)
    except Corrupt:
        return True
    except NotFound:
        return False
    turns = {*state.queue.messages, *(each.turn for each in unread if isinstance(each, Input))}
    if state.turn is not None:
        turns.add(state.turn.id)
    return any(turn != apart_from for turn in turns)


async def _prune_if_closed(
    storage: Storage, run: Run, subtasks: list[Run], cutoff: int
) -> str | None:
    """Delete the run for its age, or finish a deletion that was cut off, or return why not."""
    if await erasure.mark_of(storage, run) == _DELETING_NOTE:
        # Somebody asked for this deletion, so it does not matter how old the run is.
        return await _delete_if_closed(storage, run, subtasks, outwait=False)
    return await _delete_if_closed(storage, run, subtasks, outwait=False, cutoff=cutoff)


async def _delete_if_closed(
    storage: Storage, before: Run, subtasks: list[Run], *, outwait: bool, cutoff: int | None = None
) -> str | None:
    """Delete the run, or return why not.

    `outwait` waits for the lease of a run with no work. With a `cutoff`, a session is kept if one
    of its branches or sub-tasks has been used since that time.
    """
    reason = await _why_kept(storage, before, subtasks)
    if reason is not None:
        return reason
    claimed = await claim(storage, before.id, outwait=outwait)
    if claimed is None:
        return "a worker holds it"
    run = claimed.run
    async with holding(storage, claimed.lease, Release(0, 0)):
        if run.uid != before.uid:
            return "it changed meanwhile"
        if run.inbox_length != before.inbox_length:
            return "it has just been sent a message"
        if is_open(run) and not run.definition.startswith(DELETING):
            return "it is open"
        if run.last_seq != before.last_seq:
            # A turn may have ended since the sub-tasks were listed.
            subtasks = await erasure.subtasks_of(storage, run)
        reason = await _why_kept(storage, run, subtasks)
        if reason is None:
            reason = await _fence_senders(storage, claimed, cutoff)
        if reason is None:
            await erasure.erase(storage, run, subtasks)
        return reason


async def _fence_senders(storage: Storage, claimed: Claim, cutoff: int | None) -> str | None:
    """Mark the run as being deleted, or return why it must stay.

    A lease does not stop senders. They see this mark after sending, and a message that came before
    the mark is seen here.

    Nor does a lease stop a deletion, which a paused process may carry out long after. So the
    decision to delete is written under the lease, and whoever comes next does not take it back.
    """
    run = claimed.run
    definition = run.definition.removeprefix(DELETING)
    if definition.startswith(MOVED) or await erasure.mark_of(storage, run) == erasure.DECIDED_NOTE:
        return None

    async def rename(after: int, name: str, why: str) -> None:
        note = encode(Note(why, at=storage.now()))
        await storage.events.append(Batch(claimed.lease, after, [note], definition=name))

    why = _DELETING_NOTE
    if cutoff is not None:
        why = "pruning"
    try:
        await rename(run.last_seq, DELETING + definition, why)
        if await _is_in_use(storage, run, cutoff):
            await rename(run.last_seq + 1, definition, "kept, as a message came")
            return "it has just been sent a message"
        await rename(run.last_seq + 1, DELETING + definition, erasure.DECIDED_NOTE)
    except LeaseLost:
        return "a worker holds it"
    return None


async def _is_in_use(storage: Storage, run: Run, cutoff: int | None) -> bool:
    """Read the run and its sub-tasks afresh, and return whether a message keeps them."""
    if is_open(await storage.runs.get_by_uid(run.uid)):
        return True
    for subtask in await erasure.subtasks_of(storage, run):
        is_recent = cutoff is not None and _was_used_since(subtask, cutoff)
        if is_recent or await _is_awaited(storage, subtask):
            return True
        # A branch is the conversation itself, so any work keeps it, such as a lagging projection.
        if BRANCH_OF in subtask.labels and await _has_work(storage, subtask):
            return True
    return False


async def _notify_related_runs(storage: Storage, run: Run) -> None:
    """Send a failure to whoever waits for the run, and cancel the open children of a workflow."""
    if run.definition.startswith(MOVED):
        return
    if not is_session(run):
        async for child in storage.all_runs(owned_by(run)):
            if is_open(child):
                with suppress(NotFound):
                    await deliver(storage, child, "owner deleted", CancelRequested())
    if OWNER not in run.labels and not run.definition.startswith("entity:"):
        return
    await fail_callers(storage, run, await _readable_records(storage, run))


async def fail_callers(storage: Storage, run: Run, records: Iterable[Record]) -> None:
    """Tell the runs that wait for the outcome of these messages that there will be none."""
    message = f"The run {run.id!r} was deleted."
    for record in records:
        if isinstance(record, Started | Input | Command):
            caller = Address.from_stored(record.reply_to)
            # A reply that was sent earlier has the same key, and stands.
            if caller is not None:
                gone = Replied(caller.token, Status.FAILED, None, "Deleted", message)
                await send_reply(storage, caller, gone)


async def _readable_records(storage: Storage, run: Run) -> list[Record]:
    """Return the run's messages and events, less any that are damaged: that must not keep it."""
    payloads = await unread_payloads(storage, await storage.runs.get_by_uid(run.uid))
    # The log is read after the inbox, so a message that is acknowledged meanwhile is found here.
    run = await storage.runs.get_by_uid(run.uid)
    for after in range(0, run.last_seq, MAX_BATCH):
        payloads += (event.payload for event in await storage.events.read(run.uid, after))
    records = []
    for payload in filter(None, payloads):
        try:
            records.append(decode(payload))
        except WrongKey:
            raise
        except Corrupt:
            continue
    return records
