import asyncio
import json

import pytest

from harness import (
    Agent,
    RunFailed,
    current_call,
    spawn,
    step,
    subtask,
    tool,
    wait_for_signal,
    workflow,
)
from harness.models import ModelResponse, Text, Usage
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, failure, pending, said
from tests.support.spies import crash_after
from tests.support.waiting import forever, logged, reaches, until
from world import Conflict, NotFound


def delegating(**options):
    """Says `split a b` to hand a and b over, `pay` to pay, and `hang` to hang."""

    async def line(request):
        verb, *words = request.messages[-1].text.split(" ") or [""]
        if verb in ("split", "fresh"):
            return call(
                "subtask", tasks=[word.replace("_", " ") for word in words], fork=verb == "split"
            )
        if verb == "hang":
            await forever()
        if verb == "count":
            return ModelResponse((Text(str(len(request.messages))),), Usage(100))
        return call(verb) if verb in ("pay", "who") else echo(request)

    tools = [
        subtask,
        tool(name="pay", approval=True)(lambda: "paid"),
        tool(name="who")(lambda: current_call().context),
    ]
    return Agent("lead", model=ScriptedModel(then=line), tools=tools, **options)


def answers(text):
    return [entry.get("answer") or entry["error"] for entry in json.loads(text)]


async def test_forked_and_fresh_sub_tasks_report_back_on_a_worker_with_one_slot(
    runtime, durable_world
):
    agent = delegating()
    async with runtime(agent, concurrency=1, world=durable_world) as running:
        session = await running.session(agent, context="tenant", labels={"team": "a"})
        reply = await (await session.send("split count who")).result(30)
        assert answers(reply.text) == ["4", "tenant"]
        assert answers(await said(session, "fresh count")) == ["1"]
        assert 100 < reply.usage.input_tokens < 200 < (await session.usage()).input_tokens
        assert (await session.usage(subtasks=False)).input_tokens < 100
        assert [(each.owner, each.labels) for each in await session.children()] == [
            (session.id, {"team": "a"})
        ] * 3


async def test_depth_and_width_are_limited(runtime):
    agent = delegating(max_subtasks=2, max_subtask_depth=1)
    async with runtime(agent) as running:
        session = await running.session(agent)
        assert "2 sub-tasks at most" in await said(session, "split a b c")
        assert "1 deep at most" in await said(session, "split split_a")


async def test_a_grandchilds_request_is_answered_at_the_root(runtime):
    agent = delegating()
    async with runtime(agent) as running:
        session, stranger = await running.session(agent), await running.session(agent)
        turn = await session.send("split split_pay")
        [request] = await pending(session)
        assert request.session_id != session.id
        with pytest.raises(NotFound):
            await stranger.approve(request.call_id)
        await session.approve(request.call_id)
        assert answers(answers((await turn.result(30)).text)[0]) == ["paid"]


async def test_cancelling_reaches_the_whole_tree(runtime):
    agent = delegating()
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("split hang split_pay")
        await pending(session)
        await session.cancel()
        assert (await failure(turn)).type == "Cancelled"
        await logged(session, "replied", 2)
        for info in await running.list():
            await reaches(await running.get(info.id), "idle")
        assert await said(session, "next") == "re: next"


@pytest.mark.parametrize("write", range(1, 16))
async def test_a_crash_after_any_write_doubles_no_child_and_loses_no_answer(runtime, world, write):
    agent = delegating()
    async with runtime(agent, worker=False) as client:
        session = await client.session(agent)
        turn = await session.send("split a b")

    crashed = crash_after(
        write, (world.runs, "create"), (world.queue, "send"), (world.events, "append")
    )
    async with runtime(agent):
        await crashed.wait()
    async with runtime(agent):
        assert answers((await turn.result(30)).text) == ["re: a", "re: b"]
    assert (len(await session.children()), len(await logged(session, "replied"))) == (2, 2)


async def test_budgets_stop_a_session_and_a_tree(runtime):
    async with runtime(delegating(token_budget=150)) as running:
        session = await running.session("lead")
        for _ in range(2):
            await said(session, "count")
        assert (await failure(await session.send("count"))).type == "BudgetExceeded"
    async with runtime(delegating(tree_token_budget=150)) as running:
        session = await running.session("lead")
        assert (await failure(await session.send("split count count"))).type == "BudgetExceeded"
    async with runtime(delegating(tree_token_budget=16)) as running:
        await said(session := await running.session("lead"), "split who who")
        assert [event.data["error"] for event in await logged(session, "replied", 2)] == [
            "BudgetExceeded"
        ] * 2


async def test_an_open_sub_task_is_deleted_only_by_force_and_then_its_owner_goes_on(runtime):
    agent = delegating()
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("split pay")
        child = await running.get((await pending(session))[0].session_id)
        await reaches(child, "waiting")
        with pytest.raises(Conflict, match="it is open"):
            await child.delete()
        await child.delete(force=True)
        assert "was deleted" in (await turn.result(30)).text


@workflow
async def double(number: int) -> int:
    if number < 0:
        raise ValueError("negative")
    return 2 * (number or await wait_for_signal("number"))


async def test_a_workflow_spawns_workflows_agents_and_forks(runtime, durable_world):
    agent = delegating()

    @workflow
    async def main():
        children = [await spawn(double, number) for number in (1, 1, 0, -1)]
        await children[2].signal("number", 4)
        doubled = await asyncio.gather(
            *(child.result() for child in children), return_exceptions=True
        )
        fresh = await spawn(agent, "count", id="fresh")
        counts = [await fresh.result(), await (await spawn(agent, "count", fork_of=fresh)).result()]
        await fresh.send("who")
        counts.append(await fresh.result())
        return doubled[:3], doubled[3].type, [reply.text for reply in counts]

    async with runtime(main, double, agent, concurrency=1, world=durable_world) as running:
        run = await running.start(main, context="tenant")
        assert await run.result(60) == ([2, 2, 8], "ValueError", ["1", "3", "tenant"])
        assert (await run.usage()).input_tokens > 200
        assert len(await run.children()) == 6


@pytest.mark.parametrize("blocked", [False, True])
async def test_cancelling_a_workflow_cancels_its_children_and_tells_its_owner(runtime, blocked):
    def version(number):
        @workflow
        async def middle():
            await (await spawn(double, number, id="leaf")).result()

        return middle

    @workflow
    async def top():
        try:
            await (await spawn("middle", id="middle")).result()
        except RunFailed as error:
            return error.type

    async with runtime(top, version(0), double) as running:
        run = await running.start(top)
        await until(lambda: running.list(name="double", status="waiting"))
    async with runtime(top, version(5 * blocked), double) as running:
        await (await running.run("middle")).cancel()
        assert await run.result(30) == "Cancelled"
        await reaches(await running.run("leaf"), "cancelled")


async def test_a_definition_caps_its_own_concurrency(runtime):
    gate, inside = asyncio.Event(), []

    @step
    async def hold():
        inside.append(1)
        await gate.wait()

    @workflow(concurrency=2)
    async def heavy():
        await hold()

    async with runtime(heavy, double) as running:
        runs = [await running.start(heavy) for _ in range(6)]
        await until(lambda: len(inside) >= 2)
        async with runtime(worker=False) as client:
            assert await (await client.start("double", 1)).result(30) == 2
        assert len(inside) == 2
        gate.set()
        await asyncio.gather(*(run.result(30) for run in runs))


async def test_a_workflow_forks_its_childs_latest_turn_and_its_handle_answers_requests(runtime):
    agent = delegating()

    @workflow
    async def main():
        child = await spawn(agent, "one")
        await child.result()
        await (await child.send("pay")).result()
        return (await (await spawn(agent, "count", fork_of=child)).result()).text

    async with runtime(main, agent) as running:
        run = await running.start(main)
        await run.approve((await pending(run))[0].call_id)
        assert await run.result(30) == "7"
