"""A worker keeps parked workflows in memory. That must save the replay and change nothing else."""

import subprocess
import sys

import pytest

from harness import patched, spawn, step, wait_for_signal, workflow
from tests.support.processes import clean_environment
from tests.support.spies import record_calls
from tests.support.waiting import logged, reaches


def collector(starts, ran):
    @step
    async def note(value):
        ran.append(value)
        return value

    @workflow(name="collect")
    async def collect(count):
        starts.append(1)
        return [await note(await wait_for_signal("next")) for _ in range(count)]

    return collect


async def feed(run, values):
    for value in values:
        await logged(run, "parked", value + 1)
        await run.signal("next", value)


@pytest.mark.parametrize(("cached", "replays"), [(1, 1), (0, 6)])
async def test_a_cached_workflow_is_not_replayed(runtime, cached, replays):
    starts, ran = [], []
    async with runtime(collect := collector(starts, ran), cached_workflows=cached) as running:
        run = await running.start(collect, 5)
        await feed(run, range(5))
        assert await run.result(30) == ran == list(range(5))
    assert len(starts) == replays


async def test_children_one_after_another_read_no_event_twice(runtime, world):
    @workflow
    async def child(number):
        return number

    @workflow
    async def parent():
        return sum([await (await spawn(child, number)).result() for number in range(40)])

    async with runtime(parent, child) as running:
        reads = record_calls(world.events, "read")
        run = await running.start(parent)
        assert await run.result(30) == 780
        assert sum(len(events) for _, events in reads) < 10


async def test_two_workers_that_take_turns_each_catch_up_without_a_replay(runtime):
    starts, ran = [], []
    collect = collector(starts, ran)
    async with runtime(collect) as first, runtime(collect) as second:
        await first.drain()
        await second.drain()
        run = await first.start(collect, 6)
        await first.drain()
        for value, worker in enumerate([second, first] * 3):
            await run.signal("next", value)
            await worker.drain()
        assert await run.result(30) == ran == list(range(6))
    assert len(starts) == 2


async def test_an_evicted_workflow_is_replayed_and_its_clean_up_runs_no_step(runtime):
    ran = []

    @step
    async def clean_up(id):
        ran.append(id)

    @workflow
    async def main(name):
        try:
            return await wait_for_signal("go")
        finally:
            await clean_up(name)

    async with runtime(main, cached_workflows=1) as running:
        runs = []
        for name in "abc":
            runs.append(await running.start(main, name))
            await reaches(runs[-1], "waiting")
        assert ran == []
        for run in runs:
            await run.signal("go", 1)
            assert await run.result(30) == 1
    assert ran == ["a", "b", "c"]


async def test_a_retry_that_is_pending_survives_in_the_cache(runtime):
    starts, attempts = [], []

    @step(replay="safe", retries=2, backoff=0.15)
    async def flaky():
        attempts.append(1)
        if len(attempts) < 3:
            raise OSError("down")
        return "up"

    @workflow
    async def main():
        starts.append(1)
        return await flaky()

    async with runtime(main) as running:
        run = await running.start(main)
        assert await run.result(30) == "up"
        assert await logged(run, "parked")
    assert (len(starts), len(attempts)) == (1, 3)


async def test_a_patch_that_another_worker_took_is_taken_here_too(runtime):
    def version(is_new):
        @workflow(name="main")
        async def main():
            await wait_for_signal("next")
            branch = is_new and patched("new")
            await wait_for_signal("next")
            return branch

        return main

    async with runtime(version(True)) as first, runtime(version(True)) as second:
        await second.drain()
        run = await first.start("main")
        await first.drain()
        await run.signal("next")
        await second.drain()
        await run.signal("next")
        await first.drain()
        assert await run.result(30) is True


async def test_a_run_that_failed_elsewhere_and_was_retried_is_replayed(runtime):
    attempts = []

    @step(replay="safe")
    async def flaky():
        attempts.append(1)
        if len(attempts) == 1:
            raise OSError("down")
        return "up"

    @workflow
    async def main():
        await wait_for_signal("go")
        return await flaky()

    async with runtime(main) as first, runtime(main) as second:
        await second.drain()
        run = await first.start(main)
        await first.drain()
        await run.signal("go")
        await second.drain()
        assert await run.status() == "failed"
        await run.retry()
        await first.drain()
        assert (await run.result(30), len(attempts)) == ("up", 2)


NEVER_LEFT = """
import asyncio, gc
from harness import Runtime, step, wait_for_signal, workflow

@step
async def refund():
    print("refunded", flush=True)

@workflow
async def main():
    try:
        await wait_for_signal("go")
    finally:
        await refund()

async def start():
    runtime = await Runtime(main).__aenter__()
    await runtime.start(main)
    await runtime.drain()
    print("parked", flush=True)

asyncio.run(start())
gc.collect()
"""


def test_a_process_that_never_leaves_its_runtime_runs_no_step_as_it_exits(tmp_path):
    environment = clean_environment(WORKFLOW_TARGET_WORLD="memory")
    command = [sys.executable, "-c", NEVER_LEFT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("parked\n", "")
