import pytest

from harness import (
    Agent,
    Ancestor,
    RunFailed,
    current_call,
    spawn,
    step,
    tool,
    uuid,
    wait_for_signal,
    workflow,
)
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, pending, said, texts
from tests.support.spies import record_calls
from tests.support.waiting import events_of, logged, reaches
from world import Conflict, Invalid, NotFound

talker = Agent("talker", model=ScriptedModel(then=echo))


async def test_a_fork_sees_its_parents_past_only_and_changes_nothing(runtime, durable_world):
    other = Agent("other", model=ScriptedModel(then="other"), instructions=lambda context: context)
    async with runtime(talker, other, world=durable_world) as running:
        root = await running.session(talker, id="root", context="tenant", labels={"team": "a"})
        first = await (await root.send("one")).result(30)
        await said(root, "two")
        await reaches(root, "idle")
        before = await root.events()
        fork = await root.fork(at=first.seq, id="fork")
        assert (await fork.status(), await texts(fork)) == ("idle", ["one", "re: one"])
        reply = await (await fork.send("three")).result(30)
        leaf = await fork.fork(at=reply.seq, agent=other)
        assert await said(leaf, "four") == "other"
        assert await texts(leaf) == ["one", "re: one", "three", "re: three", "four", "other"]
        assert other.model.requests[0].instructions == "tenant"
        assert await leaf.ancestry() == [Ancestor("fork", reply.seq), Ancestor("root", first.seq)]
        assert [(child.id, child.labels) for child in await root.children()] == [
            ("fork", {"team": "a"})
        ]
        assert await root.events() == before
        assert (await fork.usage()).output_tokens == 1
        assert (await root.fork(at=first.seq, id="fork")).id == "fork"
        with pytest.raises(Conflict):
            await root.fork(at=0, id="fork")
        with pytest.raises(Invalid, match="seq to fork at"):
            await root.fork(at=999)


async def test_a_fork_knows_nothing_of_a_later_approval_and_outlives_its_parent(
    runtime, durable_world
):
    ran = []
    agent = Agent(
        "a",
        model=ScriptedModel(call("pay"), then=echo),
        tools=[tool(name="pay", approval=True)(lambda: ran.append(1))],
    )
    async with runtime(agent, world=durable_world) as running:
        parent = await running.session(agent, id="parent")
        turn = await parent.send("pay")
        [request] = await pending(parent)
        fork = await parent.fork()
        await parent.approve(request.call_id)
        await turn.result(30)
        await parent.delete()
        with pytest.raises(NotFound):
            await parent.status()
        assert await fork.approvals() == []
        with pytest.raises(NotFound):
            await fork.approve(request.call_id)
        assert await said(fork, "hello") == "re: hello"
        assert "forked from" in (await fork.messages())[2].tool_results[0].content
        assert [ancestor.id for ancestor in await fork.ancestry()] == ["parent"]
    assert ran == [1]


async def test_making_a_fork_reads_the_same_however_long_the_history(runtime, world):
    async with runtime(talker) as running:
        session = await running.session(talker)
        for _ in range(50):
            await said(session, "more")
    async with runtime(worker=False) as client:
        session, reads = await client.get(session.id), record_calls(world.events, "read")
        await session.fork()
    assert sum(len(events) for _, events in reads) <= 4


async def test_a_workflows_fork_goes_on_from_a_step_with_its_own_keys(runtime):
    keys = []

    @step
    async def first():
        keys.append("first")

    @step
    async def second():
        keys.append(current_call().idempotency_key)

    @workflow
    async def main():
        early = uuid()
        await first()
        await second()
        return early, uuid()

    async with runtime(main) as running:
        run = await running.start(main)
        early, late = await run.result(30)
        [_, intent] = await events_of(run, "intent")
        for at in ("second", intent.seq):
            again = await (await run.fork(at=at)).result(30)
            assert (again[0], again[1] != late) == (early, True)
        assert await (await run.fork()).result(30) == (early, late)
    assert (len(keys), len(set(keys))) == (4, 4)


async def test_a_workflows_fork_does_not_wait_for_or_touch_its_parents_child(runtime):
    @workflow
    async def slow():
        return await wait_for_signal("go")

    @workflow
    async def main():
        child = await spawn(slow, id="child")
        try:
            return await child.result()
        except RunFailed as error:
            await child.cancel()
            return error.type

    async with runtime(main, slow) as running:
        run = await running.start(main)
        await logged(run, "parked")
        assert await (await run.fork()).result(30) == "Forked"
        await (await running.run("child")).signal("go", 1)
        assert await run.result(30) == 1


async def test_a_fork_opens_with_the_context_that_it_inherited_and_no_other(runtime):
    async with runtime(agent := Agent("a", model=ScriptedModel(then="ok"))) as running:
        await (await running.session(agent, context={"user": 1})).fork(id="fork")
        assert (await running.session(agent, id="fork", context={"user": 1})).id == "fork"
        with pytest.raises(Conflict, match="another context"):
            await running.session(agent, id="fork", context={"user": 2})
