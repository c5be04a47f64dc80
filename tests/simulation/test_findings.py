"""Engine bugs that the simulation found, each cut down to its cause."""

import asyncio

import pytest

from backends import open_world
from examples.ledger import Deposit, account
from harness import Agent, Runtime, projection, step, tool, wait_for_signal, workflow
from harness.engine.writer import LogWriter
from harness.testing import ScriptedModel, call
from tests.support.clock import SkippingClock
from tests.support.spies import intercept
from tests.support.waiting import reaches, until
from world import NotFound


async def test_a_stopping_worker_does_not_spin_while_a_projection_ends(monkeypatch):
    """The next model call is due at once and may not start, so it must not set the length of the
    wait.
    """
    working, feeding, commits, commit = asyncio.Event(), asyncio.Event(), [], LogWriter.commit

    async def counted(log):
        commits.append(log)
        await commit(log)

    @tool
    async def work() -> str:
        working.set()
        await asyncio.sleep(0.05)
        return "done"

    agent = Agent("agent", model=ScriptedModel(call("work"), "Done."), tools=[work])

    @projection(agent)
    async def slow(change):
        feeding.set()
        await asyncio.sleep(0.3)

    monkeypatch.setattr(LogWriter, "commit", counted)
    async with Runtime(agent, slow, world=open_world("memory")) as runtime:
        await (await runtime.session(agent)).send("Go")
        await working.wait()
        await feeding.wait()
    assert len(commits) < 20


async def test_a_run_that_loses_the_last_place_for_projections_during_a_commit_is_released():
    agent, gate, both = Agent("a", model=ScriptedModel()), asyncio.Event(), asyncio.Barrier(2)

    @projection(agent, account)
    async def slow(change):
        await gate.wait()

    async def in_step(append, batch):
        if batch.status == "running":
            await both.wait()
        await append(batch)

    async with Runtime(
        agent, account, slow, world=(world := open_world("memory")), concurrency=1, poll=0.02
    ) as runtime:
        await reaches(ada := await runtime.entity(account, "ada"), "idle")
        await until(lambda: world.events.read(ada._tracked.run.uid))
        intercept(world.events, "append", in_step)
        session = await runtime.session(agent)
        await ada.execute(Deposit(1))

        async def statuses():
            return sorted([await ada.status(), await session.status()]) == ["idle", "running"]

        await until(statuses, 10)
        world.events.__dict__.pop("append")
        gate.set()


async def test_a_worker_takes_the_blocked_run_that_it_woke_though_the_world_gives_no_hint():
    """If it waited for its next poll, a worker with the wrong code could win every time."""

    @step
    async def process(version: str) -> None:
        pass

    def order_in(version):
        @workflow(name="order")
        async def order() -> None:
            await process(version)
            await wait_for_signal("go")

        return order

    old, new, world = order_in("old"), order_in("new"), open_world("memory")
    world.publish = lambda topics: None
    async with world, Runtime(new, world=world, worker=False, poll=0.02) as client:
        run = await client.start(new)
        await Runtime(new, world=world).drain()
        await run.signal("go")
        await Runtime(old, world=world).drain()
        assert await run.status() == "blocked"
        has_polled = asyncio.Event()

        async def noted(claim, *args):
            claims = await claim(*args)
            has_polled.set()
            return claims

        async def after_the_poll(claim_run, *args):
            await has_polled.wait()
            return await claim_run(*args)

        intercept(world.queue, "claim", noted)
        intercept(world.queue, "claim_run", after_the_poll)
        async with Runtime(new, world=world, poll=600):
            await run.result(5)


@pytest.mark.parametrize("is_decided", [False, True])
async def test_a_pruner_that_was_paused_deletes_no_session_that_took_a_message(is_decided):
    """It is paused past its lease, just after it has marked the session or just before it deletes.

    A message comes, and the next pruner takes over.
    """
    agent, clock = Agent("agent", model=ScriptedModel(then="Hello.")), SkippingClock()
    is_paused, resumed = asyncio.Event(), asyncio.Event()

    async def pause_once():
        if not is_paused.is_set():
            is_paused.set()
            await resumed.wait()

    async def pause_after(write, *args):
        await write(*args)
        await pause_once()

    async def pause_before(write, *args):
        await pause_once()
        await write(*args)

    world = open_world("memory", clock=clock)
    async with Runtime(agent, world=world, worker=False, clock=clock) as client:
        session = await client.session(agent, id="chat")
        await Runtime(agent, world=world, clock=clock).drain()
        clock.skip(120)
        if is_decided:
            intercept(world.runs, "delete", pause_before)
        else:
            intercept(world.events, "append", pause_after)
        paused = asyncio.create_task(client.prune(older_than=60))
        await is_paused.wait()
        sending = asyncio.create_task(session.send("Are you there?"))

        async def has_arrived():
            return (await world.runs.get("chat")).inbox_length == 2

        await until(has_arrived)
        clock.skip(30)
        await client.prune(older_than=60)
        if is_decided:
            with pytest.raises(NotFound):
                await sending
        else:
            turn = await sending
            await Runtime(agent, world=world, clock=clock).drain()
        resumed.set()
        await paused
        if not is_decided:
            assert (await turn.result(5)).text == "Hello."
