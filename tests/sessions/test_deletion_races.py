"""A message that meets a deletion is either run or refused, and its sender is told which."""

import asyncio

import pytest

from harness import Status
from harness.runs import tracking
from tests.sessions.test_erasure import Killed, ids, lead
from tests.support.agents import said
from tests.support.spies import intercept, record_calls
from tests.support.waiting import reaches
from world import Conflict, NotFound, Unavailable

DAY = 86400


@pytest.fixture(autouse=True)
def short_wait_for_a_deleter(monkeypatch):
    monkeypatch.setattr(tracking, "LEASE_MS", 100)


async def tree(runtime, depth):
    """Return an idle session, and its idle sub-task at this depth."""
    async with runtime(lead) as running:
        await said(root := await running.session(lead, id="root"), f"nest {depth} hello")
        for id in await ids(running):
            await reaches(await running.get(id), Status.IDLE)
        [deepest] = await running.list(limit=1)
        return root, await running.session(lead, id=deepest.id)


@pytest.mark.parametrize("depth", [1, 3])
async def test_a_message_to_a_subtask_just_before_the_mark_keeps_its_owner(runtime, world, depth):
    root, subtask = await tree(runtime, depth)
    turns = []

    async def sending_first(append, batch):
        if not turns:
            turns.append(await subtask.send("just in time"))
        await append(batch)

    intercept(world.events, "append", sending_first)
    with pytest.raises(Conflict, match="just been sent"):
        await root.delete()
    async with runtime(lead):
        assert (await turns[0].result(30)).text == "done"


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("deleted_so_far", [0, 1])
async def test_a_message_to_a_subtask_of_a_session_that_is_going_is_refused(
    runtime, world, depth, deleted_so_far
):
    root, subtask = await tree(runtime, depth)
    sending, deletes = [], record_calls(world.runs, "delete")

    async def sending_first(delete, uid):
        if len(deletes) == deleted_so_far and not sending:
            sending.append(asyncio.create_task(subtask.send("too late")))
            await asyncio.wait(sending)
        await delete(uid)

    intercept(world.runs, "delete", sending_first)
    await root.delete()
    with pytest.raises(NotFound, match="was deleted"):
        await sending[0]


async def test_a_subtask_that_was_used_lately_keeps_its_quiet_owner(runtime, clock):
    _, subtask = await tree(runtime, 2)
    clock.skip(2 * DAY)
    async with runtime(lead) as running:
        await said(subtask, "fresh")
        await running.drain()
        assert await running.prune(older_than=DAY) == []
    async with runtime(lead, retention=DAY) as running:
        await running.drain()
        assert len(await ids(running)) == 3
    clock.skip(2 * DAY)
    async with runtime(lead, retention=DAY) as running:
        await running.drain()
        assert await ids(running) == set()


async def test_a_sender_is_not_told_of_a_deletion_that_was_cut_off_undecided(runtime, world):
    root, _ = await tree(runtime, 1)
    appends = record_calls(world.events, "append")

    async def dying_after_the_mark(append, batch):
        await append(batch)
        if len(appends) == 1:
            raise Killed

    intercept(world.events, "append", dying_after_the_mark)
    with pytest.raises(Killed):
        await root.delete()
    with pytest.raises(Unavailable, match="may or may not run"):
        await root.send("refund", key="k")
    async with runtime(lead) as running:
        assert await running.prune(older_than=DAY) == []
        assert (await (await root.send("refund", key="k")).result(30)).text == "done"
        assert [each.text for each in await root.messages()].count("refund") == 1
