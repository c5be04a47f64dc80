import asyncio
from datetime import timedelta

import pytest
from pydantic import BaseModel

from harness import RunFailed, race, sleep, step, wait_for_signal, workflow
from tests.support.waiting import events_of, forever, logged, reaches
from world import Conflict


@workflow
async def decide():
    try:
        answer = await wait_for_signal("go", timeout=3600)
    except TimeoutError:
        answer = "timed out"
    await wait_for_signal("end")
    return answer


@pytest.mark.parametrize(("sent_after", "winner"), [(3590, "in time"), (3610, "timed out")])
async def test_the_earlier_of_a_signal_and_its_timeout_wins_with_no_worker_running(
    runtime, clock, sent_after, winner
):
    async with runtime(decide) as running:
        await reaches(await running.start(decide, id="r"), "waiting")
    async with runtime(worker=False) as client:
        clock.skip(sent_after)
        await (await client.run("r")).signal("go", "in time")
        clock.skip(1000)
    async with runtime(decide) as running:
        run = await running.run("r")
        await logged(run, "parked", 2)
        await run.signal("end")
        assert await run.result(30) == winner


async def test_a_timer_that_came_due_with_no_worker_fires_once(runtime, clock):
    woke = []

    @workflow
    async def main():
        await sleep(timedelta(days=3))
        await step(lambda: woke.append(1))()

    async with runtime(main) as running:
        await reaches(await running.start(main, id="r"), "waiting")
    clock.skip(4 * 86400)
    async with runtime(main) as running, runtime(main):
        run = await running.run("r")
        await run.result(30)
        assert (len(await events_of(run, "timer")), woke) == (1, [1])


async def test_a_worker_is_on_time_for_its_own_timers_without_polling(runtime):
    @workflow
    async def main():
        await sleep(0.3)

    async with runtime(main, poll=600) as running:
        run = await running.start(main)
        await reaches(run, "completed")
        assert await events_of(run, "parked")


async def test_signals_queue_in_order_and_keys_dedupe(runtime):
    @workflow
    async def main():
        await wait_for_signal("begin")
        return [await wait_for_signal("n", timeout=0) for _ in range(3)]

    async with runtime(main) as running:
        run = await running.start(main)
        for number in (1, 1, 2, 1, 3):
            await run.signal("n", number, key=f"key-{number}")
        with pytest.raises(Conflict, match="key-1"):
            await run.signal("n", 9, key="key-1")
        await run.signal("begin")
        assert await run.result(30) == [1, 2, 3]


async def test_the_loser_of_a_race_between_signals_keeps_its_signal(runtime):
    @workflow
    async def main():
        await wait_for_signal("begin")
        return [await race(wait_for_signal("a"), wait_for_signal("b")) for _ in range(2)]

    async with runtime(main) as running:
        run = await running.start(main)
        for name in ("b", "a", "begin"):
            await run.signal(name, name)
        assert await run.result(30) == ["b", "a"]


class Verdict(BaseModel):
    ok: bool


async def test_typed_signals_and_arguments_take_objects_or_plain_data(runtime):
    @workflow
    async def main(first: Verdict) -> list[Verdict]:
        verdicts = [first]
        while len(verdicts) < 3:
            try:
                verdicts.append(await wait_for_signal("v", type=Verdict))
            except ValueError:
                continue
        return verdicts

    async with runtime(main) as running:
        run = await running.start("main", {"ok": True})
        for value in (Verdict(ok=True), {"ok": "perhaps"}, {"ok": False}):
            await run.signal("v", value)
        assert await run.result(30) == [Verdict(ok=True), Verdict(ok=True), Verdict(ok=False)]


async def test_a_signal_to_a_finished_run_is_kept_and_changes_nothing(runtime):
    @workflow
    async def main():
        return 1

    async with runtime(main) as running:
        await (await running.start(main, id="r")).result(30)
        run = await running.run("r")
        await run.signal("late")
        await run.cancel()
        await logged(run, "cancel_requested")
        assert (await run.status(), await run.result(30)) == ("completed", 1)


async def test_cancel_interrupts_the_call_and_lets_the_workflow_clean_up(runtime):
    cleaned = []

    @workflow
    async def main():
        try:
            await step(forever)()
        except asyncio.CancelledError:
            await step(lambda: cleaned.append(1))()
            raise

    async with runtime(main) as running:
        run = await running.start(main)
        await logged(run, "intent")
        await run.cancel()
        await run.cancel()
        with pytest.raises(RunFailed, match="Cancelled"):
            await run.result(30)
        assert (await run.status(), cleaned, len(await events_of(run, "abandoned"))) == (
            "cancelled",
            [1],
            1,
        )


async def test_primitives_outside_a_workflow():
    with pytest.raises(RuntimeError, match="only in the code of a @workflow"):
        await sleep(1)
