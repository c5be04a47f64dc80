import asyncio
from datetime import datetime

import pytest
from pydantic import BaseModel

from harness import Agent, Busy, Image, tool
from harness.models import ModelResponse, Text
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, failure, said, texts
from tests.support.spies import intercept
from tests.support.waiting import forever, logged, reaches
from world import Invalid

PNG = Image(b"\x89PNG\r\n\x1a\n\0\xff")


def gated():
    gate = asyncio.Event()

    @tool
    async def wait():
        await gate.wait()

    return Agent("a", model=ScriptedModel(call("wait"), then=echo), tools=[wait]), gate


async def test_queue_steer_reject_and_withdraw(runtime, durable_world):
    agent, gate = gated()
    async with runtime(agent, world=durable_world) as running:
        session = await running.session(agent)
        first = await session.send("go", key="first", when_busy="reject")
        await logged(session, "intent", 2)
        queued, unwanted = await session.send("queued"), await session.send("unwanted")
        steer = await session.send("steer", when_busy="steer")
        with pytest.raises(Busy):
            await session.send("no", when_busy="reject")
        assert (await session.send("go", key="first", when_busy="reject")).id == "first"
        await unwanted.withdraw()
        await first.withdraw()
        assert [turn.id for turn in await session.open_turns()] == ["first", queued.id, steer.id]
        assert (await failure(unwanted)).type == "Withdrawn"
        gate.set()
        assert [chunk.text async for chunk in steer.stream()][-1].endswith("steer")
        assert await steer.result(30) == await first.result(30)
        await queued.result(30)
        assert await texts(session) == ["go", "", "", "steer", "re: steer", "queued", "re: queued"]


async def test_of_two_rejecting_messages_that_race_one_runs(runtime, world):
    agent, gate = gated()
    both = asyncio.Barrier(2)

    async def in_step(send, *args):
        await both.wait()
        return await send(*args)

    intercept(world.queue, "send", in_step)
    async with runtime(agent, worker=False) as client:
        session = await client.session(agent)
        turns = await asyncio.gather(*(session.send(text, when_busy="reject") for text in "ab"))
    async with runtime(agent):
        gate.set()
        ends = await asyncio.gather(*(turn.result(30) for turn in turns), return_exceptions=True)
    assert {getattr(end, "type", "replied") for end in ends} == {"Busy", "replied"}


async def test_a_steer_during_the_last_model_call_keeps_that_text(runtime):
    sent = asyncio.Event()

    async def slow(request):
        await sent.wait()
        return "first"

    agent = Agent("a", model=ScriptedModel(slow, "second"))
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        await logged(session, "intent")
        await session.send("and", when_busy="steer")
        await logged(session, "input", 2)
        sent.set()
        assert [chunk.text or chunk.type async for chunk in turn.stream()] == [
            "first",
            "steer",
            "second",
        ]


class Stalling:
    name = "stalling"

    async def respond(self, request, on_text):
        if len(request.messages) > 1:
            return ModelResponse((Text("fine"),))
        for number in range(5):
            on_text(str(number))
        return await forever()


@pytest.mark.parametrize("restart", [False, True])
async def test_a_cancelled_turn_keeps_its_partial_text(runtime, clock, restart):
    agent = Agent("a", model=Stalling())
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        async for _ in turn.stream():
            break
        if not restart:
            await session.cancel()
            await failure(turn)
    await session.cancel()
    async with runtime(agent):
        error = await failure(turn)
        assert (error.type, error.partial) == ("Cancelled", "01234")
        assert await said(session, "next") == "fine"
    partial = (await session.messages())[1]
    assert (partial.text, partial.interrupted) == ("01234", True)


async def test_cancelling_stops_a_tool_and_leaves_the_queue_unless_asked(runtime):
    agent, _ = gated()
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn, queued = await session.send("go"), await session.send("queued")
        later = await session.send("later", delay=3600)
        await logged(session, "intent", 2)
        await session.cancel()
        await failure(turn)
        assert (await queued.result(30)).text == "re: queued"
        assert "possibly ran" in (await session.messages())[2].tool_results[0].content
        await session.cancel(queued=True)
        assert (await failure(later)).type == "Cancelled"


async def test_a_delayed_message_waits_and_lets_others_by(runtime, clock):
    agent = Agent("a", model=ScriptedModel(then=echo))
    async with runtime(agent) as running:
        session = await running.session(agent)
        later, never = (
            await session.send("later", delay=3600),
            await session.send("never", delay=3600),
        )
        assert await said(session, "now", when_busy="reject") == "re: now"
        await reaches(session, "waiting")
        with pytest.raises(Invalid, match="time zone"):
            await session.send("naive", delay=datetime(2030, 1, 1))
    await never.withdraw()
    clock.skip(3601)
    async with runtime(agent):
        await later.result(30)
        assert await texts(session) == ["now", "re: now", "later", "re: later"]


async def test_images_go_in_and_come_from_tools(runtime):
    model = ScriptedModel(call("shot"), "seen")
    agent = Agent("a", model=model, tools=[tool(name="shot")(lambda: ["Here:", PNG])])
    async with runtime(agent) as running:
        await said(await running.session(agent), "", images=[PNG])
    user, _, results = model.requests[-1].messages
    assert (user.parts, results.parts[0].content, results.parts[0].images) == (
        (PNG,),
        "Here:",
        (PNG,),
    )
    with pytest.raises(Invalid, match="not a PNG"):
        Image(b"text")


class Verdict(BaseModel):
    score: int


async def test_a_typed_reply_is_corrected_a_few_times(runtime):
    model = ScriptedModel('{"score": "high"}', '```json\n{"score": 3}\n```', then="no")
    agent = Agent("a", model=model, output=Verdict)
    async with runtime(agent) as running:
        session = await running.session(agent)
        assert (await (await session.send("rate")).result(30)).output == Verdict(score=3)
        assert (
            "score" in model.requests[0].instructions,
            "score: Input" in (await texts(session))[2],
        ) == (True, True)
        assert (await failure(await session.send("again"))).type == "InvalidOutput"
    assert len(model.requests) == 5


async def test_a_cancelled_message_is_marked_and_does_not_make_the_session_busy(runtime):
    agent = Agent(
        "a",
        model=ScriptedModel(then=lambda request: "ok" if len(request.messages) > 1 else forever()),
    )
    async with runtime(agent) as running:
        session = await running.session(agent)
        await session.send("drop the database")
        await logged(session, "intent")
    await session.cancel()
    turn = await session.send("hello", when_busy="reject")
    async with runtime(agent):
        await turn.result(30)
    assert [message.interrupted for message in await session.messages()] == [True, False, False]


async def test_a_client_gets_typed_replies_of_the_agent_that_it_names(runtime):
    agent = Agent("a", model=ScriptedModel('{"score": 3}'), output=Verdict)
    async with runtime(agent), runtime(worker=False) as client:
        assert (
            await (await (await client.session(agent)).send("rate")).result(30)
        ).output == Verdict(score=3)
