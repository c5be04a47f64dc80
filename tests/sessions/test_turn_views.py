"""`Session.turns`, `Turn.watch`, and the branches that `Session.edit` makes."""

import asyncio
from contextlib import aclosing

import pytest
from pydantic import BaseModel

from harness import Agent, TurnFailed, tool
from harness.client import session as session_module
from harness.runs.storage import QUIET_POLLS
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, pending
from tests.support.spies import drop_hints, intercept, record_calls
from tests.support.waiting import reaches, until
from world import Conflict, NotFound


def line(request):
    request.on_reasoning("Hm.")
    return call("pay") if request.messages[-1].text == "pay" else echo(request)


agent = Agent(
    "a", model=ScriptedModel(then=line), tools=[tool(name="pay", approval=True)(lambda: "paid")]
)


async def texts(session):
    return [turn.message.text for turn in await (await session.branches())[-1].turns()]


async def test_the_last_view_of_each_watched_turn_is_the_one_in_the_log(runtime):
    async def last_view(turn):
        return [view async for view in turn.watch()][-1]

    async with runtime(agent) as running:
        session = await running.session(agent)
        turns = [await session.send("pay")]
        [request] = await pending(session)
        turns += [await session.send("also", when_busy="steer"), await session.send("no")]
        turns.append(await session.send("next"))
        await session.send("later", delay=3600)
        await turns[2].cancel()
        watching = asyncio.gather(*map(last_view, turns))
        assert (await session.turns())[0].requests == (request,)
        await session.approve(request.call_id)
        views = await watching
        assert {view.id: view for view in await session.turns()} == {v.id: v for v in views}
        assert [view.status for view in views] == ["completed"] * 2 + ["cancelled", "completed"]
        [paid] = views[0].responses[0].calls
        assert (paid.state, paid.result, views[3].responses[0].reasoning) == ("done", "paid", "Hm.")
        assert {chunk.type async for chunk in turns[3].stream()} == {"text"}


async def test_a_reply_that_did_not_fit_the_output_type_is_not_shown(runtime):
    class Count(BaseModel):
        n: int

    counter = Agent("c", model=ScriptedModel("many", '{"n": 2}'), output=Count)
    async with runtime(counter) as running:
        session = await running.session(counter)
        await (await session.send("count")).result(30)
        await session.compact()
        [turn] = await session.turns()
        assert [response.text for response in turn.responses] == ['{"n": 2}']


async def test_quiet_streams_poll_as_a_few_do_and_still_wake_without_hints(runtime, world):
    async with runtime(agent, poll=0.01) as running:
        session = await running.session(agent)
        turn = await session.send("pay")
        [request] = await pending(session)
        await reaches(session, "waiting")

        async def read():
            async with aclosing(turn.stream()) as chunks:
                return [chunk.type async for chunk in chunks][-1]

        reads = record_calls(world.streams, "read")
        readers = asyncio.gather(*(read() for _ in range(1000)))
        loop = asyncio.get_running_loop()
        # By the eighth poll of each reader, its interval has doubled up to its share.
        await until(lambda: len(reads) > 9000)
        count, start = len(reads), loop.time()
        await until(lambda: len(reads) > count + 1500)
        polls = (loop.time() - start) / 0.01
        assert (len(reads) - count) / polls < 2 * QUIET_POLLS
        drop_hints(world)
        await session.approve(request.call_id)
        assert set(await readers) == {"text"}


async def test_an_edit_cancels_what_it_replaces_and_is_safe_to_repeat(runtime):
    async with runtime(agent) as running:
        session = await running.session(agent, labels={"user": "ada"})
        await session.send("one")
        old = await session.send("pay")
        await pending(session)
        new, again = [await session.edit(old.id, "two") for _ in range(2)]
        assert (new.id, (await new.result(30)).text) == (again.id, "re: two")
        with pytest.raises(TurnFailed, match="cancelled"):
            await old.result(30)
        with pytest.raises(Conflict):
            await session.edit(old.id, "three")
        with pytest.raises(NotFound):
            await session.edit("nothing")
        _, branch = await session.branches()
        assert (await texts(session), (await branch.info()).labels) == (
            ["one", "two"],
            {"user": "ada"},
        )


async def test_an_edit_that_was_cut_off_changes_nothing(runtime, monkeypatch):
    async with runtime(agent) as running:
        session = await running.session(agent)
        await (turn := await session.send("one")).result(30)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(session_module.Session, "_begin", lambda *_: 1 / 0)
            await session.edit(turn.id, "two")
        assert await texts(session) == ["one"]
        await session.edit(turn.id, "three")
        assert await texts(session) == ["three"]


@pytest.mark.parametrize("is_cut_off", [False, True])
async def test_a_branch_that_is_used_during_pruning_is_kept(runtime, world, clock, is_cut_off):
    async def talk_first(claim_run, *args):
        if not late:
            late.append(await branch.send("three"))
            await late[0].result(30)
            await reaches(branch, "idle")
        return await claim_run(*args)

    async def die_after_the_mark(append, batch):
        await append(batch)
        if is_cut_off and (batch.definition or "").startswith("deleting:") and not marks:
            marks.append(batch)
            raise InterruptedError

    late, marks = [], []
    async with runtime(agent) as running:
        session = await running.session(agent)
        await (turn := await session.send("one")).result(30)
        await (await session.edit(turn.id, "two")).result(30)
        branch = (await session.branches())[-1]
        await reaches(branch, "idle")
        clock.skip(7200)
        intercept(world.queue, "claim_run", talk_first)
        intercept(world.events, "append", die_after_the_mark)
        if is_cut_off:
            with pytest.raises(InterruptedError):
                await running.prune(older_than=3600)
        assert await running.prune(older_than=3600) == []
        assert [run.kind for run in await running.list()] == ["agent", "agent"]
        assert (await branch.messages())[-1].text == "re: three"


async def test_branches_are_pruned_together_once_the_last_is_old(runtime, clock):
    async with runtime(agent) as running:
        session = await running.session(agent)
        await (turn := await session.send("one")).result(30)
        await (turn := await session.edit(turn.id, "two")).result(30)
        await (turn := await session.edit(turn.id, "three")).result(30)
        latest = (await session.branches())[-1]
        clock.skip(7200)
        await (await latest.send("four")).result(30)
        await reaches(latest, "idle")
        assert await running.prune(older_than=3600) == []
        clock.skip(7200)
        assert len(await running.prune(older_than=3600)) == 3
        assert await running.list() == []


async def test_a_message_to_a_branch_keeps_its_session_from_being_deleted(runtime, world):
    async with runtime(agent) as running:
        session = await running.session(agent, id="s")
        await (turn := await session.send("one")).result(30)
        await (await session.edit(turn.id, "two")).result(30)
        await reaches((await session.branches())[-1], "idle")
    async with runtime(agent, worker=False) as running:
        session = await running.get("s")
        branch, sent = (await session.branches())[-1], []

        async def send_just_before_the_mark(original, batch):
            if not sent:
                sent.append(await branch.send("three"))
            return await original(batch)

        intercept(world.events, "append", send_just_before_the_mark)
        with pytest.raises(Conflict, match="just been sent a message"):
            await session.delete()
        assert await texts(session) == ["two", "three"]


async def test_of_two_edits_at_once_one_is_refused(runtime, world):
    async with runtime(agent) as running:
        session = await running.session(agent)
        for key in "12":
            await (await session.send(key, key=key)).result(30)
        together = asyncio.Barrier(2)
        create = world.runs.create

        async def create_together(*arguments):
            await together.wait()
            return await create(*arguments)

        world.runs.create = create_together
        edits = session.edit("1", "one"), session.edit("2", "two")
        outcomes = await asyncio.gather(*edits, return_exceptions=True)
        assert sum(isinstance(each, Conflict) for each in outcomes) == 1
        assert len(await session.branches()) == 2
