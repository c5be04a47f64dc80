"""Nothing leaks between workflow code and what is around it: no effect, no I/O, no changed
argument.
"""

import asyncio
import contextlib
import gc
from dataclasses import dataclass

import pytest

from harness import Agent, RunFailed, step, tool, wait_for_signal, workflow
from harness.testing import ScriptedModel, call
from tests.support.spies import intercept, record_calls
from tests.support.waiting import events_of, logged, reaches, until
from world import Invalid


async def test_parking_runs_none_of_many_compensations(runtime):
    undone = []

    @step
    async def undo(number):
        undone.append(number)

    @workflow
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            for number in range(200):
                stack.push_async_callback(undo, number)
            await wait_for_signal("go")

    async with runtime(main) as running:
        run = await running.start(main)
        await reaches(run, "waiting")
    gc.collect()
    assert undone == []


async def test_code_that_swallows_every_cancellation_runs_no_step_once_parked(runtime, caplog):
    ran = []

    @step
    async def report():
        ran.append(1)

    @workflow
    async def main():
        while True:
            try:
                return await wait_for_signal("go")
            except BaseException:
                with contextlib.suppress(BaseException):
                    await report()

    async with runtime(main, cached_workflows=0) as running:
        run = await running.start(main)
        await until(lambda: "cannot be freed" in caplog.text)
        gc.collect()
        await run.signal("go", 5)
        assert await run.result(30) == 5
    assert ran == []


@pytest.mark.parametrize("use", ["start", "list", "status", "signal", "result"])
async def test_workflow_code_cannot_use_the_runtime(runtime, use):
    @workflow
    async def other():
        await wait_for_signal("go")

    @workflow
    async def main():
        await uses[use]()

    async with runtime(main, other) as running:
        handle = await running.start(other)
        uses = {
            "start": lambda: running.start(other),
            "list": running.list,
            "status": handle.status,
            "signal": lambda: handle.signal("go"),
            "result": handle.result,
        }
        with pytest.raises(RunFailed, match=r"NotReplayable.*cannot use a Runtime"):
            await (await running.start(main)).result(30)
        assert len(await running.list()) == 2
        assert await events_of(handle, "signal") == []


async def test_a_retry_gets_unspoiled_arguments(runtime):
    seen = []

    async def drain(items: list[int]):
        seen.append(items.pop())
        if len(seen) % 2:
            raise OSError

    as_step, as_tool = (
        make(replay="safe", retries=1, backoff=0.001)(drain) for make in (step, tool)
    )
    agent = Agent("a", model=ScriptedModel(call("drain", items=[3, 4]), "ok"), tools=[as_tool])

    @workflow
    async def main():
        await as_step([1, 2])

    async with runtime(main, agent) as running:
        await (await running.start(main)).result(30)
        await (await (await running.session(agent)).send("go")).result(30)
    assert seen == [2, 2, 4, 4]


async def test_a_run_that_blocks_while_it_cleans_up_can_be_cancelled_again(runtime):
    def version(name):
        @workflow(name="main")
        async def main():
            try:
                await wait_for_signal("never")
            finally:
                await step(name=name)(lambda: None)()
                await wait_for_signal("cleaned")

        return main

    async with runtime(version("old")) as running:
        run = await running.start("main", id="r")
        await run.cancel()
        await run.cancel()
        await logged(run, "cancel_requested", 2)
        await logged(run, "result")
        await reaches(run, "waiting")
    async with runtime(version("new")) as running:
        run = await running.run("r")
        await run.signal("other")
        await reaches(run, "blocked")
        await run.cancel()
        await reaches(run, "cancelled")


@dataclass(frozen=True)
class Point:
    x: int


async def test_unannotated_objects_in_sets_and_keys_come_back_as_they_were(runtime):
    @step
    async def points():
        return {Point(1)}, {(Point(2),): "two"}

    @workflow
    async def main():
        members, keyed = await points()
        return list(members), list(keyed)

    async with runtime(main) as running:
        run = await running.start(main)
        assert await run.result(30) == ([Point(1)], [(Point(2),)])
        assert len(await events_of(run, "result")) == 1


async def test_a_flood_of_late_signals_leaves_a_finished_run_finished(runtime, world):
    @workflow
    async def main():
        return 1

    async with runtime(main) as running:
        await (await running.start(main, id="r")).result(30)
    async with runtime(main, worker=False) as client:
        run = await client.run("r")
        for _ in range(1001):
            await run.signal("late")
        appends = record_calls(world.events, "append")
        async with runtime(main):
            await logged(run, "signal", 1001)
    assert [batch.status for (batch,), _ in appends] == [None, None]


async def test_a_cancelled_start_leaves_no_run_leased_to_nobody(runtime, world):
    stored, replied = asyncio.Event(), asyncio.Event()

    async def slow_reply(original, new):
        created = await original(new)
        stored.set()
        await replied.wait()
        return created

    @workflow
    async def main():
        return 1

    intercept(world.runs, "create", slow_reply)
    async with runtime(main, lease=3600) as running:
        starting = asyncio.create_task(running.start(main, id="r"))
        await stored.wait()
        starting.cancel()
        await asyncio.wait([starting])
        replied.set()
        assert await (await running.run("r")).result(30) == 1


def test_a_method_cannot_be_a_step():
    with pytest.raises((Invalid, RuntimeError)) as raised:

        class Mailer:
            @step
            async def send(self): ...

    assert "Make it a function" in str(raised.value.__cause__ or raised.value)


async def test_a_status_of_the_wrong_type_is_invalid(runtime):
    async with runtime() as running:
        with pytest.raises(Invalid, match="The statuses are"):
            await running.list(status=3)
