"""Counts that show a turn costs the same behind a long queue, or at the end of a chain of forks."""

from hypothesis import given
from hypothesis import strategies as st

from harness import Agent
from harness.agents.driver import MAX_STREAMS
from harness.agents.queue import TurnQueue
from harness.log.events import Input
from harness.models import File, files
from harness.testing import ScriptedModel
from tests.support.spies import record_calls
from tests.support.waiting import reaches

agent = Agent("a", model=ScriptedModel(then="ok"))

moves = st.tuples(st.sampled_from(["add", "steer", "pop", "look"]), st.integers(0, 9))


@given(st.lists(moves, max_size=40))
def test_the_queue_agrees_with_a_plain_list(moves):
    queue, plain = TurnQueue(), []
    for number, (move, value) in enumerate(moves):
        if move in ("add", "steer"):
            plain.append(Input(str(number), "x", when_busy=move, not_before=value))
            queue.add(plain[-1])
        elif move == "pop" and plain:
            message = plain.pop(value % len(plain))
            assert queue.pop(message.turn) is message
        else:
            due = [each for each in plain if each.not_before <= value]
            assert list(queue.ready(value)) == due
            steering = [each.turn for each in due if each.when_busy == "steer"]
            assert queue.ready_to_steer(value) == steering
    for message in plain:
        queue.pop(message.turn)
    assert (queue.weight, queue.due, queue.delayed, queue.steering) == (0, [], [], [])


async def test_a_session_that_is_never_released_keeps_few_streams(runtime, world):
    async with runtime(agent, worker=False) as client:
        session = await client.session(agent)
        turns = [await session.send("hello") for _ in range(3 * MAX_STREAMS)]
        uid = (await world.runs.get(session.id)).uid
        most = 0

        async def count_streams(request, on_text):
            nonlocal most
            most = max(most, len((await world.runs.get_by_uid(uid)).streams))
            return await ScriptedModel(then="ok").respond(request, on_text)

        counting = ScriptedModel()
        counting.respond = count_streams
        async with runtime(Agent("a", model=counting)):
            await turns[-1].result(60)
        assert MAX_STREAMS // 2 < most <= MAX_STREAMS
        assert [chunk.text async for chunk in turns[0].stream()] == ["", "ok"]


async def test_a_fork_of_a_fork_reads_no_further_than_its_parent(runtime, world):
    async with runtime(agent) as running:
        sessions = [await running.session(agent)]
        for number in range(30):
            await (await sessions[-1].send(f"m{number}")).result(30)
            await reaches(sessions[-1], "idle")
            reads = record_calls(world.events, "read")
            sessions.append(await sessions[-1].fork())
        await (await sessions[-1].send("last")).result(30)
        assert len({arguments[0] for arguments, _ in reads}) <= 2
        await (await sessions[3].send("aside")).result(30)
        asked = [each.text for each in agent.model.requests[-1].messages if each.role == "user"]
        assert asked == ["m0", "m1", "m2", "m3", "aside"]


async def test_a_turn_does_not_search_a_conversation_that_has_no_files(runtime, monkeypatch):
    searched = []
    monkeypatch.setattr(files, "files_in", searched.append)
    async with runtime(agent) as running:
        session = await running.session(agent)
        await (await session.send("hello")).result(30)
        assert searched == []
        await (await session.send("this", files=[File(b"a,b", "text/csv", "a.csv")])).result(30)
        await (await session.send("and again")).result(30)
    assert [len(messages) for messages in searched] == [3, 5]
