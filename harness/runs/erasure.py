"""Removing a run from its World, and with a session all of its sub-tasks.

A World deletes one run at a time. The session goes first, because that stops its worker from
starting more sub-tasks. Before it goes, a small run called an erasure record is stored, which says
whose sub-tasks are left to delete. If the process is killed, the next `delete` or `prune` finds
that record and finishes the work.
"""

from collections.abc import Mapping
from contextlib import suppress

from harness.log.events import Note
from harness.runs.labels import PREFIX, under
from harness.runs.lifecycle import DELETING, Status, is_session
from harness.runs.reading import last_of
from harness.runs.storage import Storage
from world import Corrupt, NewRun, Run, RunQuery

ERASURE_RECORD = f"{DELETING}sub-tasks"
"""The definition name of an erasure record. No worker has it."""

DECIDED_NOTE = "deleted"
"""The note with which a deleter settles that the run it has marked goes, whatever it is sent."""

_SESSION_ID = f"{PREFIX}erased-id"
_SUBTASK_LABEL = f"{PREFIX}erased-label"


async def subtasks_of(storage: Storage, run: Run) -> list[Run]:
    """Return a session's sub-tasks at any depth, owners first, without a user's forks."""
    if not is_session(run):
        return []
    return await _labelled(storage, under(run))


async def erase(storage: Storage, run: Run, subtasks: list[Run]) -> None:
    """Delete the run, and then these sub-tasks and any that were started meanwhile."""
    if not subtasks:
        await storage.runs.delete(run.uid)
        return
    [label] = under(run)
    labels = {_SESSION_ID: run.id, _SUBTASK_LABEL: label}
    record = NewRun(f"deleting-{run.uid}", ERASURE_RECORD, Status.PENDING.value, labels)
    created = await storage.runs.create(record)
    await storage.runs.delete(run.uid)
    await erase_subtasks(storage, under(run))
    await storage.runs.delete(created.run.uid)


async def erase_subtasks(storage: Storage, labels: Mapping[str, str]) -> None:
    """Delete the runs with the label of one owner, until no running one has started another."""
    while found := await _labelled(storage, labels):
        for subtask in found:
            await storage.runs.delete(subtask.uid)


async def finish_erasures(storage: Storage, session_id: str | None = None) -> bool:
    """Finish interrupted deletions, of this id or of all. Return whether there was one."""
    labels = {}
    if session_id is not None:
        labels[_SESSION_ID] = session_id
    records = [run async for run in storage.all_runs(RunQuery([ERASURE_RECORD], labels=labels))]
    for record in records:
        subtask_labels = {record.labels[_SUBTASK_LABEL]: "yes"}
        session = await storage.find(record.labels[_SESSION_ID])
        # A new session may have the id by now.
        if session is not None and under(session) == subtask_labels:
            await storage.runs.delete(session.uid)
        await erase_subtasks(storage, subtask_labels)
        await storage.runs.delete(record.uid)
    return bool(records)


async def is_being_erased(storage: Storage, run: Run) -> bool:
    """Return whether the run is a sub-task of a session whose erasure has begun."""
    async for record in storage.all_runs(RunQuery([ERASURE_RECORD])):
        if record.labels[_SUBTASK_LABEL] in run.labels:
            return True
    return False


async def mark_of(storage: Storage, run: Run) -> str | None:
    """Return the note that a deletion which has begun wrote last, if it can be read."""
    if run.definition.startswith(DELETING):
        with suppress(Corrupt):
            mark = await last_of(storage, run, Note)
            if mark is not None:
                return mark.text
    return None


async def _labelled(storage: Storage, labels: Mapping[str, str]) -> list[Run]:
    return [run async for run in storage.all_runs(RunQuery(labels=labels))]
