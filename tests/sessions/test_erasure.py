"""What `delete` and `prune` refuse, and what they leave in the store."""

import asyncio
import itertools
import os
from contextlib import suppress

import pytest
import redis.asyncio

from backends import open_world
from examples.ledger import Deposit, account
from harness import Agent, Runtime, projection, step, subtask, workflow
from harness.testing import ScriptedModel, call
from harness.transfer import IntoWorld, Report, move_runs
from tests.support.agents import said, texts
from tests.support.spies import intercept
from tests.support.stored import bytes_under
from tests.support.waiting import forever, until
from world import Conflict, NotFound

SECRET = "zebra-crossing"
DEEPEST = 15


async def line(request):
    """`nest N TEXT` hands TEXT down through N sub-tasks, and `hang` never answers."""
    verb, _, rest = request.messages[-1].text.partition(" ")
    if verb == "hang":
        await forever()
    if verb != "nest":
        return "done"
    depth, _, text = rest.partition(" ")
    task = text if depth == "1" else f"nest {int(depth) - 1} {text}"
    return call("subtask", tasks=[task], fork=int(depth) % 2 == 0)


lead = Agent("lead", model=ScriptedModel(then=line), tools=[subtask], max_subtask_depth=DEEPEST)


class Killed(BaseException):
    pass


async def ids(running):
    return {run.id for run in await running.list(limit=None)}


async def has_runs(running, count):
    return len(await ids(running)) == count


@pytest.fixture(params=["local", "turso-file"])
def store(request, tmp_path):
    """Return a World, and a function that gives all the bytes of its files."""

    def stored_bytes():
        return bytes_under(tmp_path)

    if request.param == "local":
        return open_world("local", data_dir=tmp_path / "data"), stored_bytes
    return open_world("turso", url=f"file:{tmp_path}/runs.db"), stored_bytes


@pytest.mark.parametrize("kind", ["session", "workflow"])
async def test_delete_does_not_wait_out_open_work(runtime, world, kind):
    began, may_end = asyncio.Event(), asyncio.Event()

    async def work(*_):
        began.set()
        await may_end.wait()
        return "done"

    async def ending_the_work(claim_run, *args):
        may_end.set()
        return await claim_run(*args)

    @workflow
    async def flow():
        return await step(name="work")(work)()

    agent = Agent("a", model=ScriptedModel(work))
    async with runtime(agent, flow) as running:
        if kind == "session":
            handle = await running.session(agent, id="open")
            waiting = await handle.send("Hello")
        else:
            handle = waiting = await running.start(flow, id="open")
        await began.wait()
        intercept(world.queue, "claim_run", ending_the_work)
        with pytest.raises(Conflict, match="it is open"):
            await handle.delete()
        assert await running.prune(older_than=0) == []
        may_end.set()
        await waiting.result(30)
        await handle.delete()
        assert await ids(running) == set()


async def test_delete_does_not_wait_out_the_projection_of_an_entity(runtime):
    began = asyncio.Event()

    @projection(account)
    async def balances(change):
        began.set()
        await forever()

    async with runtime(account, balances) as running:
        entity = await running.entity(account, "ada")
        await entity.execute(Deposit(1))
        await began.wait()
        with pytest.raises(Conflict, match="it is open"):
            await entity.delete()


@pytest.mark.parametrize("how", ["delete", "force", "prune"])
async def test_no_byte_of_a_session_or_its_sub_tasks_is_left(store, how):
    world, stored_bytes = store
    async with Runtime(lead, world=world, poll=0.02) as running:
        session = await running.session(lead, id="s")
        await said(session, "hello")
        await session.fork(id="fork")
        other = await running.session(lead, id="other")
        await said(other, f"nest 3 {SECRET}", key=SECRET)
        await running.drain(deadline=30)
        assert SECRET.encode() in stored_bytes()
        if how == "prune":
            assert len(await running.prune(older_than=0)) == 6
        else:
            await other.delete(force=how == "force")
            assert await ids(running) == {"s", "fork"}
    assert SECRET.encode() not in stored_bytes()


async def delete_a_forked_parent_with_unread_input(world):
    async with Runtime(lead, world=world, poll=0.02) as running:
        parent = await running.session(lead, id="parent")
        await said(parent, "hello")
        fork = await parent.fork(id="fork")
        await running.drain(deadline=30)
        await parent.send(f"{SECRET} text", key=f"{SECRET} key")
        messages = await world.queue.inbox((await world.runs.get("parent")).uid)
        await parent.delete(force=True)
        assert await texts(fork) == ["hello", "done"]
    return [SECRET.encode(), *(each.key.encode() for each in messages[1:])]


async def test_a_parent_that_a_fork_keeps_loses_its_inbox(store):
    world, stored_bytes = store
    erased = await delete_a_forked_parent_with_unread_input(world)
    assert b"hello" in stored_bytes()
    assert [text for text in erased if text in stored_bytes()] == []
    async with Runtime(lead, world=world, poll=0.02) as running:
        fork = await running.get("fork")
        await said(fork, "again")
        assert await texts(fork) == ["hello", "done", "again", "done"]


async def test_a_parent_that_a_fork_keeps_on_redis_loses_its_inbox(redis_url):
    namespace = f"t{os.urandom(8).hex()}"
    world = open_world("redis", url=redis_url, namespace=namespace)
    erased = await delete_a_forked_parent_with_unread_input(world)
    stored = b""
    async with redis.asyncio.from_url(redis_url) as client:
        async for key in client.scan_iter(f"*{namespace}*", _type="hash"):
            stored += b"".join(itertools.chain(*(await client.hgetall(key)).items()))
    assert b"hello" in stored
    assert [text for text in erased if text in stored] == []


async def test_sub_tasks_go_at_any_depth_and_a_users_fork_of_one_stays(runtime):
    async with runtime(lead) as running:
        session = await running.session(lead)
        await said(session, f"nest {DEEPEST} deep")
        [child] = await session.children()
        fork = await (await running.get(child.id)).fork(id="fork")
        before = await texts(fork)
        await session.delete()
        assert (await ids(running), await texts(fork)) == ({"fork"}, before)


async def test_force_erases_sub_tasks_that_are_running(runtime):
    async with runtime(lead) as running:
        session = await running.session(lead)
        await session.send("nest 2 hang")
        await until(lambda: has_runs(running, 3))
        await session.delete(force=True)
        assert await ids(running) == set()


async def test_a_turn_that_a_person_opened_in_a_sub_task_keeps_the_session(runtime):
    async with runtime(lead) as running:
        session = await running.session(lead)
        await said(session, "nest 1 hello")
        [child] = await session.children()
        await (await running.get(child.id)).send("hang")
        with pytest.raises(Conflict, match="has an open turn"):
            await session.delete()


async def test_a_sub_task_that_starts_during_the_deletion_goes_too(runtime, world):
    created = asyncio.Event()

    async def deleting_first(create, new):
        if new.id.startswith("sub-"):
            await session.delete(force=True)
        result = await create(new)
        created.set()
        return result

    async with runtime(lead) as running:
        session = await running.session(lead)
        intercept(world.runs, "create", deleting_first)
        with suppress(NotFound):
            await session.send("nest 1 hello")
        await created.wait()
        await until(lambda: has_runs(running, 0))


@pytest.mark.parametrize("finisher", ["delete", "prune"])
@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("survived", range(5))
async def test_a_deletion_that_is_cut_off_is_finished(runtime, world, survived, force, finisher):
    async with runtime(lead) as running:
        session = await running.session(lead)
        await said(session, "nest 3 hello")
        await running.drain(deadline=30)
        deletions = itertools.count()

        async def dying(delete, uid):
            if next(deletions) == survived:
                raise Killed
            await delete(uid)

        intercept(world.runs, "delete", dying)
        with pytest.raises(Killed):
            await session.delete(force=force)
        assert await ids(running) != set()
        if finisher == "delete":
            await session.delete(force=force)
        else:
            await running.prune(older_than=3600, name="lead")
        assert await ids(running) == set()


async def test_a_session_moves_with_its_sub_tasks(runtime, world):
    async with runtime(lead) as running:
        session = await running.session(lead, id="s")
        await said(session, "nest 2 hello")
        await running.drain(deadline=30)
    async with open_world("memory") as target:
        await move_runs(world, IntoWorld(target), ["s"], Report())
        async with Runtime(world=target, worker=False) as moved:
            assert len(await ids(moved)) == 3
            await (await moved.get("s")).delete()
            assert await ids(moved) == set()
