"""Removing a run from its World, and with a session all of its sub-tasks.

A World deletes one run at a time. The session goes first, because that stops its worker from
starting more sub-tasks. Before it goes, a small run called an erasure record is stored, which says
whose sub-tasks are left to delete. If the process is killed, the next `delete` or `prune` finds
that record and finishes the work.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from harness.client.listing import all_runs
from harness.client.whereabouts import DOOMED, home_definition
from harness.kin.labels import PREFIX, under
from harness.log.patience import patiently
from harness.status import Status
from world import NewRun, NotFound, Run, RunQuery, World

ERASURE_RECORD = f"{DOOMED}sub-tasks"
"""The definition name of an erasure record. No worker has it."""

_SESSION_ID = f"{PREFIX}erased-id"
_SUBTASK_LABEL = f"{PREFIX}erased-label"


def is_session(run: Run) -> bool:
    return home_definition(run).removeprefix(DOOMED).startswith("agent:")


async def subtasks_of(world: World, run: Run) -> list[Run]:
    """Return a session's sub-tasks at any depth, owners first, without a user's forks."""
    if not is_session(run):
        return []
    return await _labelled(world, under(run))


async def erase(world: World, run: Run, subtasks: list[Run]) -> None:
    """Delete the run, and then these sub-tasks and any that were started meanwhile."""
    if not subtasks:
        await _delete(world, run)
        return
    [label] = under(run)
    labels = {_SESSION_ID: run.id, _SUBTASK_LABEL: label}
    new = NewRun(f"deleting-{run.uid}", ERASURE_RECORD, Status.PENDING.value, labels)
    created = await patiently(partial(world.runs.create, new))
    await _delete(world, run)
    await erase_subtasks(world, under(run))
    await _delete(world, created.run)


async def erase_subtasks(world: World, labels: Mapping[str, str]) -> None:
    """Delete the runs with the label of one owner, until no running one has started another."""
    while True:
        found = await _labelled(world, labels)
        if not found:
            return
        for subtask in found:
            await _delete(world, subtask)


async def finish_erasures(world: World, session_id: str | None = None) -> bool:
    """Finish interrupted deletions, of this id or of all. Return whether there was one."""
    labels = {}
    if session_id is not None:
        labels[_SESSION_ID] = session_id
    records = [run async for run in all_runs(world, RunQuery([ERASURE_RECORD], labels=labels))]
    for record in records:
        subtask_labels = {record.labels[_SUBTASK_LABEL]: "yes"}
        with suppress(NotFound):
            session = await patiently(partial(world.runs.get, record.labels[_SESSION_ID]))
            # A new session may have the id by now.
            if under(session) == subtask_labels:
                await _delete(world, session)
        await erase_subtasks(world, subtask_labels)
        await _delete(world, record)
    return bool(records)


async def _labelled(world: World, labels: Mapping[str, str]) -> list[Run]:
    """A sub-task has a label for each owner above it, so one listing finds every depth."""
    return [run async for run in all_runs(world, RunQuery(labels=labels))]


async def _delete(world: World, run: Run) -> None:
    await patiently(partial(world.runs.delete, run.uid))
