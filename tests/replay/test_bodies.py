"""What a step's body may do to its worker: linger when cancelled, raise anything, and fork."""

import asyncio
import contextlib
import sys
import threading

import pytest

from harness import Runtime, current_call, step, uuid, wait_for_signal, workflow
from tests.support.agents import failure
from tests.support.waiting import forever, logged, reaches, until
from world import Invalid


@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_compensation_waits_for_the_cancelled_steps_clean_up(runtime, kind):
    order = []
    may_end = threading.Event()

    async def upload():
        order.append("started")
        try:
            await forever()
        finally:
            await until(may_end.is_set)
            order.append("cleaned up")

    def upload_in_thread():
        order.append("started")
        may_end.wait(60)
        order.append("cleaned up")

    @step
    async def compensate():
        order.append("compensated")

    @workflow
    async def main():
        try:
            await step(upload if kind == "async" else upload_in_thread)()
        finally:
            await compensate()

    async with runtime(main) as running:
        run = await running.start(main)
        await until(lambda: order)
        await run.cancel()
        await logged(run, "cancel_requested")
        # The worker stores this only after it has had its chance to start the compensation.
        await run.signal("nudge")
        await logged(run, "signal")
        may_end.set()
        assert (await failure(run)).type == "Cancelled"
    assert order == ["started", "cleaned up", "compensated"]


class Stray(BaseException):
    pass


@pytest.mark.parametrize("error", [asyncio.CancelledError, KeyboardInterrupt, GeneratorExit, Stray])
@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_stray_base_exception_is_a_failure_with_retries(runtime, error, kind):
    def body():
        if current_call().attempt < 3:
            raise error
        return "done"

    async def async_body():
        return body()

    @workflow
    async def main():
        return await step(replay="safe", retries=2, backoff=0.001)(
            async_body if kind == "async" else body
        )()

    async with runtime(main) as running:
        assert await (await running.start(main)).result(30) == "done"


async def test_as_completed_starts_coroutines_in_the_order_given(runtime):
    executions = []

    @step
    async def work(number, key):
        return number

    async def branch(number):
        executions[-1].append(number)
        return await work(number, uuid())

    @workflow
    async def main():
        executions.append([])
        done = [
            await each for each in asyncio.as_completed([branch(number) for number in range(30)])
        ]
        await wait_for_signal("go")
        return sorted(done)

    async with runtime(main) as running:
        await reaches(await running.start(main, id="r"), "waiting")
    async with runtime(main) as running:
        run = await running.run("r")
        await run.signal("go")
        assert await run.result(30) == list(range(30))
    assert executions == [list(range(30))] * 2


async def test_each_drain_enters_the_deps(world):
    entered = []

    @contextlib.asynccontextmanager
    async def pool(name):
        entered.append(name)
        yield len(entered)

    @step
    async def use():
        return current_call().deps

    @workflow
    async def main():
        return await use()

    worker = Runtime(main, world=world, deps=pool("pool"))
    async with Runtime(world=world, worker=False) as client:
        for number in (1, 2):
            run = await client.start("main")
            assert await worker.drain(deadline=30)
            assert await run.result(30) == number


async def test_deps_that_work_once_say_so_at_the_second_drain(world):
    class Client(contextlib.AbstractAsyncContextManager):
        is_closed = False

        async def __aenter__(self):
            assert not self.is_closed

        async def __aexit__(self, *error):
            self.is_closed = True

    @workflow
    async def main(): ...

    worker = Runtime(main, world=world, deps=Client())
    await worker.drain()
    with pytest.raises(Invalid, match="Pass a function"):
        await worker.drain()


FORKING = """
import asyncio, multiprocessing, time
from harness import Runtime, step, workflow

@step
def crunch():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return next(pool.imap_unordered(time.sleep, [0, 600]))

@workflow
async def flow():
    await crunch()
    return "done"

async def main():
    async with Runtime(flow, poll=0.05) as runtime:
        serving = asyncio.create_task(runtime.serve())
        for _ in range(3):
            print(await (await runtime.start(flow)).result(30), serving.done())
        serving.cancel()

asyncio.run(main())
"""


async def test_a_step_may_terminate_its_forked_children_under_serve(tmp_path):
    worker = await asyncio.create_subprocess_exec(
        sys.executable, "-c", FORKING, cwd=tmp_path, stdout=asyncio.subprocess.PIPE
    )
    output, _ = await worker.communicate()
    assert output.decode().splitlines() == ["done False"] * 3
