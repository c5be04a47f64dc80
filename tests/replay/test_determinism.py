"""Replay sees what the first execution saw, however the code uses asyncio."""

import asyncio
import contextlib
import itertools
import random as chance
import time

import anyio
import pytest

from harness import (
    RunFailed,
    StepFailed,
    now,
    race,
    random,
    sleep,
    step,
    uuid,
    wait_for_signal,
    workflow,
)
from tests.support.waiting import events_of, forever, logged, reaches, until


async def live_and_replayed(runtime, code):
    """What `code` returned on its first execution and on a replay."""
    seen = []

    @workflow
    async def main():
        seen.append(await code())
        await wait_for_signal("again")

    async with runtime(main) as running:
        run = await running.start(main)
        await until(lambda: seen)
        await reaches(run, "waiting")
    async with runtime(main) as running:
        run = await running.run(run.id)
        await run.signal("again")
        await run.result(30)
    return seen[0], seen[-1]


@pytest.mark.parametrize("seed", range(25))
async def test_parallel_branches_survive_crashes_at_random_times(runtime, seed):
    dice, tickets, views, stored_views = chance.Random(seed), itertools.count(), [], []

    @step(replay="safe")
    async def square(number, view):
        # A body starts only after all that the code has seen is stored, so no later execution may
        # contradict it.
        stored_views.append(view)
        await asyncio.sleep(dice.random() / 200)
        return number**2

    @step(replay="safe")
    async def ticket():
        await asyncio.sleep(dice.random() / 200)
        return next(tickets)

    @workflow
    async def main():
        views.append(shared := [])

        async def branch(number):
            for _ in range(3):
                shared.append((number, await square(number, shared), await ticket()))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.003):
                        await ticket()
                        shared.append((number, number**2, "in time"))

        await asyncio.gather(*map(branch, range(6)))
        return shared

    for _ in range(4):
        async with runtime(main) as running:
            await running.start(main, id="r")
            await asyncio.sleep(dice.random() / 80)
    async with runtime(main) as running:
        final = await (await running.run("r")).result(30)
    assert all(result == number**2 for number, result, _ in final)
    assert len({ticket for _, _, ticket in final} - {"in time"}) == 18
    assert views[-1] == final
    assert all(view == final[: len(view)] for view in stored_views)


async def test_time_and_chance_replay(runtime):
    async def code():
        before = now()
        await sleep(0.01)
        return random(), random(), uuid(), uuid(), (now() - before).total_seconds(), now()

    live, replayed = await live_and_replayed(runtime, code)
    assert live == replayed
    assert 0 <= live[0] != live[1] < 1
    assert (live[2] != live[3], live[2].version) == (True, 4)
    assert live[4] >= 0.01
    assert live[5].timestamp() == pytest.approx(time.time(), abs=60)
    assert (await live_and_replayed(runtime, code))[0][:4] != live[:4]


async def test_a_task_group_cancels_its_tasks_in_the_same_order(runtime):
    async def code():
        order = []

        async def child(number):
            try:
                await sleep(3600)
            finally:
                order.append(number)

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.01), asyncio.TaskGroup() as group:
                for number in range(30):
                    group.create_task(child(number))
        return order

    live, replayed = await live_and_replayed(runtime, code)
    assert (live, len(live)) == (replayed, 30)


async def test_anyio_works_in_workflow_code(runtime):
    async def code():
        done = []

        async def child(number):
            with anyio.move_on_after(0.02 if number else 60):
                done.append(
                    await step(name="wait")(forever)() if number else await step(lambda: "quick")()
                )

        async with anyio.create_task_group() as group:
            for number in range(3):
                group.start_soon(child, number)
        return done

    assert await live_and_replayed(runtime, code) == (["quick"], ["quick"])


async def test_a_caught_error_takes_the_same_branch(runtime):
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    @step
    async def charge():
        raise Declined(code=51)

    async def code():
        try:
            await charge()
        except StepFailed as error:
            return error.type, error.message

    assert await live_and_replayed(runtime, code) == (("Declined", "code 51"),) * 2
    async with runtime() as running:
        assert [run.status for run in await running.list()] == ["completed"]


async def test_a_safe_step_that_a_task_group_cancelled_does_not_start_again(runtime):
    started = asyncio.Event()
    starts = []

    @step(replay="safe")
    async def slow():
        starts.append(1)
        started.set()
        await forever()

    @step
    async def fail():
        await started.wait()
        raise ValueError

    async def code():
        with contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as group:
                group.create_task(slow())
                group.create_task(fail())
        return "caught"

    assert await live_and_replayed(runtime, code) == ("caught", "caught")
    assert starts == [1]


async def test_an_open_call_is_not_restarted_if_settling_another_cancels_it(runtime):
    starts = []

    async def hang(name):
        starts.append(name)
        await forever()

    @workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(step(replay="safe")(hang)("safe"))
            group.create_task(step(hang)("never"))

    async with runtime(main) as running:
        await running.start(main, id="r")
        await until(lambda: len(starts) == 2)
    async with runtime(main) as running:
        with pytest.raises(RunFailed, match="possibly ran"):
            await (await running.run("r")).result(30)
    assert starts == ["safe", "never"]


async def test_parking_runs_no_clean_up_and_is_not_seen(runtime):
    cleaned = []

    @step
    async def clean_up():
        cleaned.append(1)

    async def wait():
        try:
            return await wait_for_signal("go")
        finally:
            await clean_up()

    @workflow
    async def main():
        return await asyncio.gather(wait(), return_exceptions=True)

    async with runtime(main) as running:
        run = await running.start(main)
        await reaches(run, "waiting")
        assert (cleaned, await events_of(run, "intent")) == ([], [])
        await run.signal("go", 7)
        assert await run.result(30) == [7]
    assert cleaned == [1]


async def test_a_wait_does_not_interrupt_a_sibling(runtime):
    proceed, ended = asyncio.Event(), []

    @step
    async def pay():
        await proceed.wait()
        ended.append(1)

    @workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(pay())
            group.create_task(wait_for_signal("go"))

    async with runtime(main) as running:
        run = await running.start(main)
        await run.signal("other")
        await logged(run, "signal")
        assert await run.status() == "running"
        proceed.set()
        await reaches(run, "waiting")
        await run.signal("go")
        await run.result(30)
    assert ended == [1]


async def test_race_gives_the_same_winner_and_cancels_the_rest(runtime):
    async def code():
        return await race(step(forever)(), step(lambda: "quick")(), sleep(3600))

    assert await live_and_replayed(runtime, code) == ("quick", "quick")


async def test_a_keyed_call_is_known_by_its_key(runtime):
    arguments = itertools.count()

    @step
    async def same(number):
        return number

    assert await live_and_replayed(runtime, lambda: same.keyed("only")(next(arguments))) == (0, 0)


async def spin():
    while True:
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: asyncio.to_thread(print),
        lambda: asyncio.create_subprocess_exec("true"),
        forever,
        spin,
    ],
    ids=["thread", "process", "foreign wait", "spin"],
)
async def test_what_cannot_replay_is_a_clear_error(runtime, misuse, monkeypatch):
    monkeypatch.setattr("harness.workflows.loop.MAX_CALLBACKS", 10_000)

    @workflow
    async def main():
        await misuse()

    # The watchdog waits for half a lease, so on no machine does it stop the spinning first.
    async with runtime(main, lease=3600) as running:
        with pytest.raises(RunFailed, match=r"NotReplayable: .*step"):
            await (await running.start(main)).result(60)
