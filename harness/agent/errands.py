"""Doing what a session owes to other runs.

An errand is stored before it is done, and noted after.
"""

import asyncio

from harness.agent.state import Cancel, Report, SessionState, Spawn
from harness.errors import describe
from harness.kin import effects
from harness.kin.labels import address
from harness.log.codec import digest, pack
from harness.log.events import Delivered, Input, Replied, Started
from harness.replay.journal import Journal
from harness.status import Status
from world import Conflict, Invalid, NotFound, Parent

TASK = "task"
"""The id of a sub-task's turn."""


async def run_errands(journal: Journal, state: SessionState) -> None:
    await journal.log.commit()
    errands, host, run = dict(state.errands), journal.tenure.host, journal.tenure.run
    spawns = [each for each in errands.values() if isinstance(each, Spawn)]
    failures = await asyncio.gather(*(_spawn(journal, state, each) for each in spawns))
    for key, errand in errands.items():
        if isinstance(errand, Cancel):
            await effects.cancel_child(host, run, errand.child, key)
        elif isinstance(errand, Report):
            await effects.reply(host, errand.reply_to, errand.reply)
    journal.record(Delivered(list(errands)))
    for failure in filter(None, failures):
        journal.record(failure)


async def _spawn(journal: Journal, state: SessionState, spawn: Spawn) -> Replied | None:
    host, run = journal.tenure.host, journal.tenure.run
    started = Started(
        digest([journal.seed, spawn.child]),
        journal.context,
        depth=state.depth + 1,
        files_only=spawn.files_only,
    )
    parent = None if spawn.fork_at is None else Parent(run.uid, spawn.fork_at)
    task = Input(
        TASK, pack(spawn.text), reply_to=[*address(run), spawn.child], allowance=spawn.allowance
    )
    try:
        child = await effects.create_child(host, run, spawn.child, run.definition, started, parent)
        await effects.post(host, child, TASK, task)
    except (Conflict, Invalid, NotFound) as error:
        return Replied(spawn.child, Status.FAILED, None, type(error).__name__, describe(error))
    return None
