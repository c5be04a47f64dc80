import asyncio

import pytest

from harness import Agent, Runtime, TurnFailed, current_call, tool
from harness.models import ModelError, ModelResponse, Text
from harness.testing import ScriptedModel, call
from tests.support.spies import drop_hints, intercept
from tests.support.waiting import until
from world import Invalid


@tool
async def look() -> str:
    return "seen"


def looker():
    return Agent(
        "a",
        model=ScriptedModel(["Let me look.", call("look")], "It is all fine.", delay=0.005),
        tools=[look],
    )


async def chunks_of(turn, after=None):
    return [chunk async for chunk in turn.stream(after=after)]


async def test_with_no_listener_a_reader_resumes_from_every_cursor(durable_world):
    drop_hints(durable_world)
    async with Runtime(agent := looker(), world=durable_world, poll=0.02) as running:
        session = await running.session(agent)
        turn = await session.send("Go")
        live = await chunks_of(turn)
        assert "".join(chunk.text for chunk in live) == "Let me look.It is all fine."
        assert [chunk.type for chunk in live if chunk.type != "text"] == ["tool_start", "tool_end"]
        for index, chunk in enumerate(live):
            assert await chunks_of(await session.turn(turn.id), chunk.cursor) == live[index + 1 :]
        with pytest.raises(Invalid, match="not a cursor"):
            await chunks_of(turn, "-1")


class Stutter:
    name = "stutter"

    def __init__(self, good_attempt):
        self.good_attempt = good_attempt

    async def respond(self, request, on_text):
        if current_call().attempt == self.good_attempt:
            return ModelResponse((Text("Goodbye"),))
        on_text("Hel")
        raise ModelError("The stream was cut.", retryable=True)


async def test_a_retry_rewinds_and_a_model_that_streams_nothing_is_still_heard(runtime):
    async with runtime(agent := Agent("a", model=Stutter(2), model_backoff=0.001)) as running:
        chunks = await chunks_of(await (await running.session(agent)).send("Hi"))
    assert [(chunk.type, chunk.text) for chunk in chunks] == [
        ("text", "Hel"),
        ("rewind", ""),
        ("text", "Goodbye"),
    ]


async def test_a_failed_turn_leaves_no_partial_text(runtime):
    async with runtime(
        agent := Agent("a", model=Stutter(0), model_retries=1, model_backoff=0.001)
    ) as running:
        turn = await (await running.session(agent)).send("Hi")
        assert [chunk.type for chunk in await chunks_of(turn)] == ["text", "rewind"] * 2
        with pytest.raises(TurnFailed, match="was cut"):
            await turn.result()


async def test_chunks_go_after_a_grace_and_a_late_reader_gets_the_final_text(runtime, world, clock):
    async with runtime(agent := looker()) as running:
        session = await running.session(agent, id="s")
        turn = await session.send("Go")
        live = await chunks_of(turn)
        assert (await world.runs.get("s")).streams
        clock.skip(301)

        async def dropped():
            run = await world.runs.get("s")
            return not run.streams and run.due_at is None

        await until(dropped)
        late = await chunks_of(await session.turn(turn.id), live[0].cursor)
        assert [(chunk.type, chunk.text) for chunk in late] == [
            ("rewind", ""),
            ("text", "It is all fine."),
        ]
        assert [await chunks_of(turn, chunk.cursor) for chunk in late] == [late[1:], []]
        assert await session.status() == "idle"


async def test_the_stream_never_runs_ahead_of_the_log_nor_the_log_of_the_stream(runtime, world):
    stored = []

    def slowly(payloads_of):
        async def around(append, *args):
            await asyncio.sleep(0.01)
            await append(*args)
            stored.extend(payloads_of(*args))

        return around

    intercept(world.events, "append", slowly(lambda batch: batch.payloads))
    intercept(world.streams, "append", slowly(lambda lease, name, after, payloads: payloads))
    async with runtime(agent := looker()) as running:
        await (await (await running.session(agent)).send("Go")).result(30)

    def first(*marks):
        return next(
            index for index, payload in enumerate(stored) if all(mark in payload for mark in marks)
        )

    assert first(b'"intent"', b"tool:1:1") < first(b"tool_start")
    assert first(b'"result"', b"tool:1:1") < first(b"tool_end")
    assert first(b'"attempt"', b"fine.") < first(b'"result"', b"model:2")
