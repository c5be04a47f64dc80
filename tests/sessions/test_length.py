import asyncio

import pytest

from harness import Agent, tool
from harness.agents.fold import SESSION
from harness.models import ModelError
from harness.runs.storage import Storage
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, failure, said, texts
from tests.support.logs import whole_history
from tests.support.spies import intercept, record_calls
from tests.support.waiting import events_of, logged, reaches, until


def size(request):
    return sum(len(message.text) + len(str(message.tool_results)) for message in request.messages)


async def test_compaction_bounds_requests_and_deletes_nothing(runtime):
    def line(request):
        return call("read") if request.messages[-1].role == "user" else "done"

    model = ScriptedModel(then=line)
    agent = Agent("a", model=model, tools=[tool(name="read")(lambda: "x" * 400)], compact_after=500)
    async with runtime(agent) as running:
        session = await running.session(agent)
        for number in range(30):
            await said(session, f"turn {number}")
        assert (await session.messages())[0].summarises > 40
        assert len(await session.messages(full=True)) == 120
    assert max(map(size, model.requests)) < 4000
    assert 3 < sum(request.purpose == "summary" for request in model.requests) < 15


async def test_a_manual_compaction_keeps_a_scripts_place_and_an_earlier_fork_whole(runtime):
    model = ScriptedModel("one", "two", summary=lambda request: request.messages[0].text.upper())
    agent = Agent("a", model=model)
    async with runtime(agent) as running:
        session = await running.session(agent)
        await session.compact(timeout=30)
        reply = await (await session.send("hello")).result(30)
        await session.compact(timeout=30)
        assert await said(session, "again") == "two"
        assert (await texts(session))[0].endswith("USER: HELLO\n\nASSISTANT: ONE")
        assert await texts(await session.fork(at=reply.seq)) == ["hello", "one"]


async def test_an_overflow_is_recovered_from_unless_the_message_itself_is_too_long(runtime):
    def limited(answer):
        return lambda request: (
            ModelError("prompt is too long", too_long=True) if size(request) > 2500 else answer
        )

    agent = Agent(
        "a",
        model=ScriptedModel(then=limited("y" * 1000), summary=limited("short")),
        compact_after=None,
    )
    async with runtime(agent) as running:
        session = await running.session(agent)
        for _ in range(6):
            await said(session, "x" * 1000)
        assert (await failure(await session.send("x" * 3000))).type == "ContextOverflow"
        await said(session, "still usable")


async def test_a_failed_summary_fails_only_a_manual_compaction(runtime):
    agent = Agent(
        "a", model=ScriptedModel(then="y" * 400, summary=ModelError("no")), compact_after=50
    )
    async with runtime(agent) as running:
        session = await running.session(agent)
        for _ in range(3):
            await said(session, "go")
        with pytest.raises(Exception, match="no"):
            await session.compact(timeout=30)
        assert len(await session.messages()) == 6


@pytest.mark.parametrize("crash", [None, "before", "after"])
async def test_a_message_during_a_slow_compaction_is_not_lost(runtime, world, crash):
    gate, crashed = asyncio.Event(), asyncio.Event()

    async def slow(request):
        await gate.wait()
        return "THE GIST"

    async def crashing(append, batch):
        if (
            crash
            and not crashed.is_set()
            and any(b"THE GIST" in payload for payload in batch.payloads)
        ):
            if crash == "after":
                await append(batch)
            crashed.set()
            await asyncio.Event().wait()
        await append(batch)

    intercept(world.events, "append", crashing)
    model = ScriptedModel(call("read"), call("read"), then=echo, summary=slow)
    agent = Agent("a", model=model, tools=[tool(name="read")(lambda: "x" * 300)], compact_after=120)
    async with runtime(agent) as running:
        session = await running.session(agent)
        await session.send("go")
        await logged(session, "compaction_started")
        later = await session.send("meanwhile")
        await logged(session, "input", 2)
        gate.set()
        await (crashed.wait() if crash else later.result(30))
    async with runtime(agent):
        assert (await later.result(30)).text == "re: meanwhile"
    assert "THE GIST" in (await texts(session))[0]
    assert len(await session.messages(full=True)) == 8


@pytest.mark.parametrize("compact_after", [None, 5000])
async def test_twice_the_turns_cost_twice_the_bytes_and_reads(runtime, world, compact_after):
    agent = Agent("a", model=ScriptedModel(then="y" * 1000), compact_after=compact_after)
    appends, reads, costs = (
        record_calls(world.events, "append"),
        record_calls(world.events, "read"),
        [],
    )
    async with runtime(agent, poll=5) as running:
        session = await running.session(agent)
        for _ in range(2):
            for _ in range(200):
                await said(session, "x" * 1000)
            written = sum(len(payload) for (batch,), _ in appends for payload in batch.payloads)
            costs.append((written, sum(len(events) for _, events in reads)))
        assert len((await world.runs.get(session.id)).streams) <= 9
    assert [later / earlier < 2.1 for earlier, later in zip(*costs, strict=True)] == [True, True]


async def test_a_snapshot_and_its_tail_equal_the_whole_fold_and_bound_the_reads(
    runtime, world, monkeypatch
):
    agent = Agent("a", model=ScriptedModel(then=echo), compact_after=100)
    async with runtime(agent) as running:
        session = await running.session(agent)
        await session.send("someday", delay=3600)
        for number in range(300):
            await said(session, f"turn {number}")
        assert len(await events_of(session, "snapshot")) > 5
        fork = await session.fork(at=1500)
        await reaches(fork, "idle")
        await until(lambda: fork.events())
    for handle in (session, fork):
        run, whole = await world.runs.get(handle.id), SESSION.initial()
        for record in await whole_history(world, run):
            SESSION.apply(whole, record)
        reads = record_calls(world.events, "read")
        assert await SESSION.read(Storage(world), run) == whole
        async with runtime(agent):
            assert await said(handle, "cold") == "re: cold"
        assert sum(len(events) for _, events in reads) < 2 * 350
    expected = await texts(session)
    monkeypatch.setattr(type(SESSION), "version", "another")
    assert await texts(session) == expected


async def test_a_steer_does_not_get_an_unanswered_result_summarised(runtime):
    @tool
    async def read():
        await session.send("by the way", when_busy="steer")
        await logged(session, "input", 3)
        return "x" * 200

    model = ScriptedModel("y" * 300, call("read"), "done")
    async with runtime(
        agent := Agent("a", model=model, tools=[read], compact_after=120)
    ) as running:
        await said(session := await running.session(agent), "first")
        await said(session, "second")
    assert [message.role for message in model.requests[-1].messages] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]
