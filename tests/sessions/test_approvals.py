import asyncio

import pytest

from harness import Agent, ask_user, tool
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, failure, pending
from tests.support.spies import record_calls
from tests.support.waiting import events_of, forever, logged, reaches, until
from world import Conflict, Invalid, NotFound


def payer(paid, *first, **options):
    @tool(approval=lambda amount: amount > 10, approval_timeout=options.pop("timeout", None))
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    @tool
    async def mail() -> str:
        paid.append("mail")
        return "mailed"

    model = ScriptedModel(list(first) or call("pay", amount=50), then=echo)
    return Agent("payer", model=model, tools=[pay, mail, ask_user], **options)


async def test_after_a_restart_the_reviewed_arguments_run_and_the_mail_went_once(
    runtime, durable_world
):
    paid = []
    async with runtime(
        payer(paid, call("mail"), call("pay", amount=50), call("pay", amount=1)),
        world=durable_world,
    ) as running:
        session = await running.session("payer", labels={"team": "a"})
        turn = await session.send("go")
        await reaches(session, "waiting")
    async with runtime(worker=False, world=durable_world) as client:
        [request] = await client.approvals(labels={"team": "a"})
        assert (request.tool, request.arguments, request.session_id) == (
            "pay",
            {"amount": 50},
            session.id,
        )
        assert await client.approvals(labels={"team": "b"}) == []
        await session.approve(request.call_id, by="ada")
        assert await session.approvals() == []
    async with runtime(payer(paid, call("pay", amount=999)), world=durable_world):
        assert (await turn.result(30)).text == "mailed | paid | paid"
        assert [event.data["by"] for event in await events_of(session, "answered")] == ["ada"]
        assert not (await session.info()).is_asking
        assert [chunk.call_id async for chunk in turn.stream() if chunk.type == "approval"] == [
            request.call_id
        ]
    assert paid == ["mail", 1, 50]


@pytest.mark.parametrize("taken_in", [False, True])
async def test_the_first_answer_wins(runtime, taken_in):
    agent = payer(paid := [])
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        [request] = await pending(session)
    await session.deny(request.call_id, "too much", by="ada")
    if taken_in:
        async with runtime(agent):
            assert "denied, and did not run. The reason: too much" in (await turn.result(30)).text
    await session.deny(request.call_id, by="bob")
    with pytest.raises(Conflict, match="was denied by ada first"):
        await session.approve(request.call_id)
    with pytest.raises(NotFound):
        await session.approve("tool:1:1")
    assert paid == []


async def test_racing_answers_agree_on_the_winner(runtime, durable_world):
    agent = payer(paid := [])
    async with runtime(agent, world=durable_world) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        [request] = await pending(session)
        answers = session.approve(request.call_id), session.deny(request.call_id)
        approved, denied = await asyncio.gather(*answers, return_exceptions=True)
        assert {type(approved), type(denied)} == {type(None), Conflict}
        await turn.result(30)
    assert paid == [50] * (approved is None)


@pytest.mark.parametrize("noticed_by", ["worker", "client"])
async def test_an_expiry_denies(runtime, clock, noticed_by):
    agent = payer(paid := [], timeout=3600)
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        [request] = await pending(session)
        await reaches(session, "waiting")
    clock.skip(3601)
    if noticed_by == "worker":
        async with runtime(agent):
            await turn.result(30)
    with pytest.raises(Conflict, match="has expired"):
        await session.approve(request.call_id)
    async with runtime(agent):
        assert "nobody answered in time" in (await turn.result(30)).text
    assert paid == []


async def test_a_message_queues_behind_an_approval_with_no_loop_of_claims(runtime, world):
    agent = payer([])
    async with runtime(agent) as running:
        session = await running.session(agent)
        await session.send("go")
        [request] = await pending(session)
        later = await session.send("later", when_busy="queue")
        await logged(session, "input", 2)
        await reaches(session, "waiting")
        claims = record_calls(world.queue, "claim")
        await until(lambda: len(claims) >= 5)
        assert not any(got for _, got in claims)
        await session.approve(request.call_id)
        assert (await later.result(30)).text == "re: later"


async def test_the_hook_is_told_again_only_if_it_was_cut_off(runtime):
    told = []

    async def hook(request):
        told.append(request.call_id)
        if len(told) == 1:
            await forever()

    agent = payer([], on_approval=hook)
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        await until(lambda: told)
    async with runtime(agent):
        await reaches(session, "waiting")
    async with runtime(agent):
        await session.send("wake up")
        await logged(session, "input", 2)
        await session.approve(told[0])
        await turn.result(30)
    assert told == [told[0]] * 2


async def test_a_question_takes_an_answer(runtime):
    agent = payer([], call("ask_user", question="Which?"))
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        [request] = await pending(session)
        assert request.question == "Which?"
        with pytest.raises(Invalid, match="takes answer"):
            await session.approve(request.call_id)
        await session.answer(request.call_id, "Blue")
        await session.answer(request.call_id, "Blue")
        with pytest.raises(Conflict):
            await session.answer(request.call_id, "Red")
        assert (await turn.result(30)).text == "Blue"


async def test_a_cancelled_request_cannot_be_approved(runtime):
    agent = payer(paid := [])
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        [request] = await pending(session)
        await session.cancel()
        with pytest.raises(Conflict, match="cancelled"):
            await session.approve(request.call_id)
        assert (await failure(turn)).type == "Cancelled"
        assert (await running.approvals(), paid) == ([], [])


async def test_an_answer_for_a_deleted_session_does_not_fit_its_namesake(runtime):
    agent = payer([])
    async with runtime(agent) as running:
        ids = []
        for _ in range(2):
            session = await running.session(agent, id="s")
            await session.send("go")
            ids += [request.call_id for request in await pending(session)]
            await session.delete(force=True)
    assert len(set(ids)) == 2
