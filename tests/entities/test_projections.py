import asyncio
from collections import Counter

import pytest

from examples.ledger import Deposit, account
from harness import Agent, Runtime, current_call, projection
from harness.testing import ScriptedModel
from tests.support.agents import said
from tests.support.waiting import forever, until
from world import Invalid


async def test_a_failing_handler_is_visible_holds_nothing_up_and_catches_up_in_order(
    runtime, clock
):
    seen, is_down = [], True

    @projection(account, backoff=200)
    async def model(change):
        if is_down and change.seq == 2:
            raise OSError("down")
        seen.append(change.seq)

    async with runtime(account, model) as running:
        ada = await running.entity(account, "ada")
        for _ in range(5):
            await ada.execute(Deposit(1))

        async def is_failing():
            return (await ada.info()).failing_projections == "model"

        await until(is_failing)
    is_down = False
    clock.skip(400)
    assert await runtime(account, model).drain(deadline=30)
    assert (seen, await is_failing()) == ([1, 2, 3, 4, 5], False)


async def test_a_handler_that_hangs_holds_up_no_command_and_the_next_worker_repeats_it(runtime):
    seen = []

    @projection(account)
    async def model(change):
        seen.append((change.seq, current_call().idempotency_key))
        if len(seen) == 1:
            await forever()

    async with runtime(account, model) as running:
        ada = await running.entity(account, "ada")
        await ada.execute(Deposit(1))
        await until(lambda: seen)
        await ada.execute(Deposit(1), timeout=30)
    await runtime(account, model).drain(deadline=30)
    assert ([seq for seq, _ in seen], seen[0] == seen[1]) == ([1, 1, 2], True)


async def test_a_new_projection_is_rebuilt_from_all_runs_forks_included(runtime, durable_world):
    seen, shown = {}, []

    @projection(account)
    def model(change):
        if change.run_id == "bad":
            raise ValueError("no")
        seen.setdefault(change.run_id, []).append(change.seq)

    async with runtime(account, world=durable_world) as running:
        for id in ("bad", "ada"):
            await (ada := await running.entity(account, id)).execute(Deposit(1))
        await (await ada.fork(id="fork")).execute(Deposit(1))
    async with runtime(account, model, world=durable_world) as running:
        for _ in range(2):
            seen.clear()
            assert await running.rebuild("model", lambda *counts: shown.append(counts)) == {
                "bad": "After seq 0: ValueError: no"
            }
            assert (seen, shown[-1]) == ({"ada": [1], "fork": [1, 2]}, (3, 3))


async def test_usage_by_tenant_from_sessions(runtime):
    agent, tokens = Agent("a", model=ScriptedModel(then="hi")), Counter()

    @projection(agent)
    async def usage(change):
        if change.event.type == "turn_ended":
            tokens[change.labels["tenant"]] += change.event.data["usage"]["output_tokens"]

    async with runtime(agent, usage) as running:
        for tenant in "aab":
            await said(session := await running.session(agent, labels={"tenant": tenant}), "hello")
        await said(await session.fork(), "hello")
        assert await running.drain(deadline=30)
    assert tokens == {"a": 2, "b": 2}
    with pytest.raises(Invalid, match="needs its source"):
        Runtime(usage)


async def test_handlers_that_hang_do_not_use_up_the_slots(runtime):
    gate, seen = asyncio.Event(), []

    @projection(account, timeout=3600)
    async def model(change):
        await gate.wait()
        seen.append(change.run_id)

    async with runtime(account, model, concurrency=2) as running:
        for id in "abcdef":
            await (await running.entity(account, id)).execute(Deposit(1), timeout=30)
        gate.set()
        assert await running.drain(deadline=60)
    assert sorted(seen) == list("abcdef")
