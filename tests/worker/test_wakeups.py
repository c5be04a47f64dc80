import asyncio
import gc

import asyncpg
import pytest

from backends import open_world
from harness import Agent, Runtime, step, wait_for_signal, workflow
from harness.engine.driver import Driver
from harness.log.encoding import encode
from harness.log.events import Blocked
from harness.testing import ScriptedModel
from harness.workflows.code import WorkflowCode
from tests.support.spies import drop_hints, intercept, record_calls
from tests.support.waiting import forever, logged, reaches, until
from world import Batch, Release, Unavailable


@workflow
async def waits():
    return await wait_for_signal("go")


@pytest.mark.parametrize("when", ["before", "during", "after"])
async def test_with_no_hints_a_message_sent_around_parking_wakes_the_run(durable_world, when):
    drop_hints(durable_world)
    async with Runtime(waits, world=durable_world, poll=0.05) as running:

        async def around(append, batch):
            send = (await running.run("r")).signal("go", when, key="once")
            if when == "before":
                await send
                await append(batch)
            elif when == "during":
                await asyncio.gather(send, append(batch))
            else:
                await append(batch)
                await send

        intercept(durable_world.events, "append", around)
        assert await (await running.start(waits, id="r")).result(30) == when


async def test_with_no_hints_a_message_reaches_a_run_that_is_held(durable_world):
    @workflow
    async def main():
        await asyncio.gather(step(forever)(), wait_for_signal("go"))

    drop_hints(durable_world)
    async with Runtime(main, world=durable_world, poll=0.05, grace=0) as running:
        run = await running.start(main)
        await logged(run, "intent")
        await run.signal("go")
        assert await logged(run, "signal")


async def test_hints_alone_carry_a_turn_between_connections(postgres_url):
    agent = Agent("a", model=ScriptedModel(then="Hello"))
    first, second = (
        open_world("postgres", url=postgres_url, namespace="hints_alone") for _ in range(2)
    )
    async with Runtime(agent, world=first, poll=600), Runtime(world=second, poll=600) as client:
        session = await client.session("a")
        for _ in range(10):
            assert (await (await session.send("Hi")).result(30)).text == "Hello"


async def test_a_signal_that_nobody_waits_for_causes_no_loop_of_claims(runtime, world):
    async with runtime(waits) as running:
        run = await running.start(waits)
        await reaches(run, "waiting")
        claims = record_calls(world.queue, "claim")
        await run.signal("other")
        await until(lambda: len(claims) > 20)
        assert sum(len(claimed) for _, claimed in claims) == 1


def in_memory(kind):
    gc.collect()
    return {id(each) for each in gc.get_objects() if issubclass(type(each), kind)}


@pytest.mark.parametrize("cached", [0, 5])
async def test_waiting_runs_hold_no_task_or_slot_and_no_memory_past_the_cache(runtime, cached):
    drivers, code = in_memory(Driver), in_memory(WorkflowCode)
    async with runtime(waits, concurrency=2, cached_workflows=cached) as running:
        tasks = len(asyncio.all_tasks())
        runs = [await running.start(waits) for _ in range(200)]
        for run in runs:
            await reaches(run, "waiting")
        await until(lambda: len(asyncio.all_tasks()) <= tasks)
        await until(lambda: in_memory(Driver) <= drivers)
        await until(lambda: len(in_memory(WorkflowCode) - code) == cached)
    assert in_memory(WorkflowCode) <= code


async def test_a_new_session_runs_at_once_beside_1000_parked_ones(postgres_url):
    agent = Agent("a", model=ScriptedModel(then="Hello"))
    async with Runtime(
        agent, world=open_world("postgres", url=postgres_url, namespace="parked")
    ) as running:
        sessions = await asyncio.gather(*(running.session(agent) for _ in range(1000)))
        for turn in await asyncio.gather(*(session.send("Hi") for session in sessions)):
            await turn.result(120)
    async with asyncpg.create_pool(postgres_url, min_size=2, max_size=2) as pool:
        world = open_world("postgres", pool=pool, namespace="parked")
        claims = record_calls(world.queue, "claim")
        async with Runtime(agent, world=world, concurrency=2) as running:
            session = await running.session(agent)
            assert (await (await session.send("Hi")).result(30)).text == "Hello"
    assert {claim.run.id for _, claimed in claims for claim in claimed} == {session.id}


async def test_concurrency_is_a_limit_and_a_freed_slot_is_used_without_a_poll(runtime):
    running_now, most = 0, 0

    @step
    async def work():
        nonlocal running_now, most
        running_now += 1
        most = max(most, running_now)
        await asyncio.sleep(0.005)
        running_now -= 1

    @workflow
    async def main():
        await work()

    async with runtime(main, concurrency=3, poll=600) as running:
        for run in await asyncio.gather(*(running.start(main) for _ in range(30))):
            await run.result(30)
    assert most == 3


async def test_no_body_starts_on_a_lease_that_passed_on_while_its_intent_was_stored(runtime, world):
    ran = []

    @workflow
    async def main():
        await step(lambda: ran.append(1))()

    renewals_work = False

    async def renew(original, *args):
        if not renewals_work:
            raise Unavailable("Partitioned.")
        return await original(*args)

    async def slow_reply(append, batch):
        nonlocal renewals_work
        await append(batch)
        await until(lambda: world.queue.claim_run("r", 60_000))
        renewals_work = True

    intercept(world.queue, "renew", renew)
    intercept(world.events, "append", slow_reply)
    async with runtime(main, lease=0.1, grace=30) as running:
        await running.start(main, id="r")
        await until(lambda: renewals_work)
    assert ran == []


async def test_after_an_outage_longer_than_the_lease_a_worker_keeps_its_own_call(
    runtime, world, clock
):
    down, proceed, refused = False, asyncio.Event(), []

    @step
    async def pay():
        await proceed.wait()
        return "paid"

    @workflow
    async def main():
        return await pay()

    async def outage(original, *args):
        if down:
            refused.append(1)
            raise Unavailable("Down.")
        return await original(*args)

    async with runtime(main, lease=0.2) as running:
        run = await running.start(main, id="r")
        await logged(run, "intent")
        for facet, name in (
            (world.queue, "claim"),
            (world.queue, "renew"),
            (world.events, "append"),
        ):
            intercept(facet, name, outage)
        down = True
        proceed.set()
        expiry = (await world.runs.get("r")).due_at
        await until(lambda: clock() * 1000 > expiry + 100)
        down = False
        assert await run.result(30) == "paid"
    assert refused


async def test_a_claim_that_fails_for_one_definition_does_not_hold_up_another(runtime, world):
    @workflow(concurrency=1)
    async def unlucky():
        return None

    async def around(claim, definitions, *args):
        if definitions == ["workflow:unlucky"]:
            raise Unavailable("Its shard is down.")
        return await claim(definitions, *args)

    intercept(world.queue, "claim", around)
    async with runtime(unlucky, waits) as running:
        run = await running.start(waits)
        await reaches(run, "waiting")
        await run.signal("go", 1)
        assert await run.result(30) == 1


async def test_a_worker_takes_a_run_that_another_blocks_later_and_tries_a_hopeless_one_once(
    runtime, world
):
    def flow(name, first_step):
        async def main():
            await step(name=first_step)(asyncio.sleep)(0)
            return await wait_for_signal("go")

        return workflow(name=name)(main)

    async def parked(name, first_step):
        async with runtime(flow(name, first_step)) as running:
            await reaches(await running.start(name, id=name), "waiting")

    async def block(id):
        """Leave the run as an old worker does, which keeps every later try for itself."""
        claim = await until(lambda: world.queue.claim_run(id, 10_000))
        blocked = [encode(Blocked("An old worker cannot read it."))]
        release = Release(claim.run.inbox_length)
        await world.events.append(
            Batch(claim.lease, claim.run.last_seq, blocked, status="blocked", release=release)
        )

    await parked("fits", "new")
    await parked("hopeless", "old")
    listings = record_calls(world.runs, "list")
    wakes = record_calls(world.queue, "claim_run")
    async with runtime(flow("fits", "new"), flow("hopeless", "new"), lease=0.2) as running:
        await until(lambda: listings)
        for id in ("hopeless", "fits"):
            await block(id)
        await reaches(await running.run("fits"), "waiting")
        await logged(await running.run("hopeless"), "blocked", 2)
        looks = len(listings)
        await until(lambda: len(listings) > looks + 1)
        wakes.clear()
        await until(lambda: len(listings) > looks + 3)
        assert wakes == []
