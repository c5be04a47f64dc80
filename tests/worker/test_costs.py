"""Counts of the work that speed depends on. Times are for `make bench`."""

import asyncio
import gc

import pytest

from harness import Agent, step, wait_for_signal, workflow
from harness.models import ModelResponse, Text
from harness.workflows.code import WorkflowCode
from tests.support.spies import record_calls
from tests.support.waiting import events_of, reaches
from world import MAX_BATCH, WakeUp


@step
async def work(number):
    return "x" * 200


@workflow
async def steps(count):
    for number in range(count):
        await work(number)


async def test_a_step_is_one_commit_and_a_run_that_ends_here_is_never_read(runtime, world):
    appends = record_calls(world.events, "append")
    reads = [
        record_calls(*each)
        for each in ((world.events, "read"), (world.runs, "get_by_uid"), (world.queue, "inbox"))
    ]
    async with runtime(steps, poll=60) as running:
        await (await running.start(steps, 50)).result(30)
    assert (len(appends), reads) == (51, [[], [], []])


async def test_concurrent_runs_share_their_commits(runtime, world):
    async def run():
        await (await running.start(steps, 20)).result(30)

    async with runtime(steps) as running:
        groups = record_calls(world.store, "append")
        await asyncio.gather(*(run() for _ in range(100)))
    assert sum(len(group) for (group,), _ in groups) == 2100
    assert len(groups) < 210


async def test_a_finished_run_leaves_nothing_for_the_garbage_collector(runtime):
    def programs():
        return sum(type(each) is WorkflowCode for each in gc.get_objects())

    gc.disable()
    try:
        before = programs()
        async with runtime(steps) as running:
            for _ in range(10):
                await (await running.start(steps, 2)).result(30)
        assert programs() == before
    finally:
        gc.enable()


async def test_each_commit_acknowledges_just_the_messages_that_it_stores(runtime, world):
    @workflow
    async def counting(count):
        return [await wait_for_signal("next") for _ in range(count)]

    count = MAX_BATCH + 200
    async with runtime(counting, worker=False) as client:
        run = await client.start(counting, count)
        for number in range(count):
            await run.signal("next", number)
        appends = record_calls(world.events, "append")
        async with runtime(counting):
            assert await run.result(30) == list(range(count))
            await reaches(run, "completed")
        assert len(await events_of(run, "signal")) == count
    # The log begins with the claim, and the inbox does not.
    assert [batch.acknowledge for (batch,), _ in appends] == [MAX_BATCH - 1, count + 1]


async def test_a_follower_reads_the_stream_once_for_each_write(runtime, world):
    seen = asyncio.Queue()

    class Paced:
        name = "paced"

        async def respond(self, request, on_text):
            for _ in range(30):
                on_text("a")
                await seen.get()
                for _ in range(20):
                    await asyncio.sleep(0)
            return ModelResponse((Text("a" * 30),))

    reads = record_calls(world.streams, "read")
    async with runtime(agent := Agent("a", model=Paced()), poll=60) as running:
        async for chunk in (await (await running.session(agent)).send("go")).stream():
            seen.put_nowait(chunk)
    assert 30 <= len(reads) <= 35


async def test_an_eager_task_factory_neither_hangs_nor_splits_commits(runtime, world):
    if not hasattr(asyncio, "eager_task_factory"):
        pytest.skip("It needs Python 3.12.")
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    await test_concurrent_runs_share_their_commits(runtime, world)


async def test_a_follower_that_was_slower_than_the_poll_reads_on_at_once(runtime, monkeypatch):
    waited = asyncio.get_running_loop().create_future()

    class Stalling:
        name = "stalling"

        async def respond(self, request, on_text):
            on_text("a")
            await waited
            return ModelResponse((Text("a"),))

    async with runtime(agent := Agent("a", model=Stalling()), poll=0.02) as running:
        async for _ in (await (await running.session(agent)).send("go")).stream():
            await asyncio.sleep(0.03)
            follower, wait = asyncio.current_task(), WakeUp.wait

            async def spy(wake_up, timeout=None, follower=follower, wait=wait):
                if asyncio.current_task() is follower and not waited.done():
                    waited.set_result(timeout)
                await wait(wake_up, timeout)

            monkeypatch.setattr(WakeUp, "wait", spy)
    assert waited.result() == 0
