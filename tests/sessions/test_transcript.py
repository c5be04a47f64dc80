"""A strict provider, here the scripted model, sees one result for each call whatever happens in a
three-tool turn.
"""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest

from harness import Agent, TurnFailed, tool
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, said
from tests.support.spies import intercept
from world import Conflict


def three_tools():
    ran = Counter()

    def counting(name, **options):
        async def body():
            ran[name] += 1
            await asyncio.sleep(0.002 * len(name))

        return tool(name=name, **options)(body)

    tools = [counting("a", replay="safe"), counting("bbb"), counting("c", approval=True)]
    return Agent(
        "a", model=ScriptedModel([call("a"), call("bbb"), call("c")], then=echo), tools=tools
    ), ran


async def answer_all(session, verb):
    while True:
        for request in await session.approvals():
            with suppress(Conflict):
                await getattr(session, verb)(request.call_id)
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("commit", range(1, 9))
@pytest.mark.parametrize("action", ["crash", "cancel", "deny", "queue", "steer"])
async def test_at_each_commit(runtime, world, action, commit):
    agent, ran = three_tools()
    reached, resume, count = asyncio.Event(), asyncio.Event(), 0

    async def pausing(append, batch):
        nonlocal count
        await append(batch)
        if (count := count + 1) == commit:
            reached.set()
            await resume.wait()

    intercept(world.events, "append", pausing)
    async with runtime(agent, worker=False) as client:
        session = await client.session(agent)
        turn = await session.send("go")
        async with asyncio.TaskGroup() as group:
            answering = group.create_task(
                answer_all(session, "deny" if action == "deny" else "approve")
            )
            async with runtime(agent):
                ending = asyncio.create_task(turn.result(30))
                await asyncio.wait(
                    [ending, waiting := asyncio.create_task(reached.wait())],
                    return_when="FIRST_COMPLETED",
                )
                if action == "cancel":
                    await session.cancel()
                elif action in ("queue", "steer"):
                    await session.send("also", when_busy=action)
                if action != "crash":
                    resume.set()
                    await asyncio.wait([ending])
            resume.set()
            async with runtime(agent):
                try:
                    await ending
                except TurnFailed as error:
                    assert (action, error.type) == ("cancel", "Cancelled")
                last = await said(session, "next")
            waiting.cancel()
            answering.cancel()
        messages = await session.messages()
    assert last == "re: next" or len(messages) == 5
    assert [len(message.tool_results) for message in messages if message.role == "tool"] == [3]
    assert (ran["bbb"] <= 1, ran["c"] <= (action != "deny")) == (True, True)
    assert sum(message.text == "also" for message in messages) == (action in ("queue", "steer"))


async def test_a_fork_at_each_seq(runtime):
    agent, ran = three_tools()
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn, answering = (
            await session.send("go"),
            asyncio.create_task(answer_all(session, "approve")),
        )
        reply = await turn.result(30)
        answering.cancel()
        [response, *_] = [event.seq for event in await session.events() if event.type == "result"]
        for seq in range(response, reply.seq + 1):
            assert await said(await session.fork(at=seq), "next") == "re: next"
        for seq in range(response):
            assert len(await (await session.fork(at=seq)).messages()) <= 1
    assert ran == {"a": 1, "bbb": 1, "c": 1}
