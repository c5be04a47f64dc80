import asyncio
from contextlib import suppress

import pytest

from harness import StepFailed, spawn, step, wait_for_signal, workflow
from tests.support.agents import failure
from tests.support.waiting import forever, logged, reaches, until
from world import Conflict


def flaky(ran, name, failures, **options):
    async def body():
        ran.append(name)
        if ran.count(name) <= failures:
            raise OSError(name)
        return name

    return step(name=name, **options)(body)


async def test_a_failed_call_gets_new_attempts_and_no_other_runs_again(runtime):
    ran = []

    @workflow
    async def main():
        return [
            await flaky(ran, "a", 0)(),
            await flaky(ran, "b", 2, replay="safe")(),
            await wait_for_signal("go"),
        ]

    async with runtime(main) as running:
        run = await running.start(main)
        for _ in range(2):
            await failure(run)
            await run.signal("go", "sent while it had failed")
            await run.retry()
        assert await run.result(30) == ["a", "b", "sent while it had failed"]
        with pytest.raises(Conflict, match="is completed"):
            await run.retry()
    assert ran == ["a", "b", "b", "b"]


async def test_a_never_step_and_a_run_that_cleaned_up_need_force(runtime):
    ran = []

    @workflow
    async def once():
        return await flaky(ran, "a", 1)()

    @workflow
    async def cleans():
        try:
            return await flaky(ran, "b", 1, replay="safe")()
        finally:
            await flaky(ran, "clean", 0)()

    async with runtime(once, cleans) as running:
        for main, reason, result in (
            (once, "at most once", "a"),
            (cleans, "after the failure", "b"),
        ):
            await failure(run := await running.start(main))
            with pytest.raises(Conflict, match=reason):
                await run.retry()
            await run.retry(force=True)
            assert await run.result(30) == result
    assert ran == ["a", "a", "b", "clean", "b"]


async def test_a_never_sibling_that_the_failure_cut_off_possibly_ran(runtime):
    ran = []

    @step
    async def sibling():
        ran.append("sibling")
        await forever()

    @workflow
    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(sibling())
            group.create_task(flaky(ran, "a", 1, replay="safe")())

    async with runtime(main) as running:
        await failure(run := await running.start(main))
        await run.retry()
        assert "'sibling' possibly ran" in (await failure(run)).message
    assert ran.count("sibling") == 1


async def test_mended_code_gets_past_its_own_error(runtime):
    ran = []

    def version(divisor):
        @workflow
        async def main():
            with suppress(StepFailed):
                await flaky(ran, "a", 1)()
            return 1 / divisor

        return main

    async with runtime(version(0)) as running:
        await failure(run := await running.start("main"))
    async with runtime(version(1)):
        await run.retry()
        assert await run.result(30) == 1
    assert ran == ["a"]


async def test_checking_finds_what_would_block_and_touches_nothing(runtime, world):
    ran = []

    def version(name):
        @workflow
        async def main(changes):
            await flaky(ran, name if changes else "same", 0)()
            await wait_for_signal("go")
            await flaky(ran, "last", 0)()

        return main

    async with runtime(version("old")) as running:
        for id in ("fits", "breaks"):
            await reaches(run := await running.start("main", id == "breaks", id=id), "waiting")
    await run.signal("go")
    async with runtime(version("new"), worker=False) as client:
        await client.start("main", True, id="fresh")
        before = [await world.runs.get(id) for id in ("fits", "breaks", "fresh")]
        report = await client.check()
        [(blocked, reason)] = report.blocked
        assert (report.checked, blocked.id, "calls new()" in reason) == (3, "breaks", True)
        after = [await world.runs.get(id) for id in ("fits", "breaks", "fresh")]
        assert (after, ran) == (before, ["same", "old"])
    async with runtime(version("new")):
        await logged(run, "blocked")
        token = (await until(lambda: world.runs.get("breaks"))).token
    await run.retry()
    woken = await world.runs.get("breaks")
    assert (woken.token > token, woken.due_at <= woken.updated_at + 60_000) == (True, True)


async def test_one_retry_covers_all_the_safe_calls_that_an_outage_failed(runtime):
    ran = []

    @workflow
    async def main():
        return await asyncio.gather(*(flaky(ran, name, 1, replay="safe")() for name in "abc"))

    async with runtime(main) as running:
        await failure(run := await running.start(main))
        await run.retry()
        assert await run.result(30) == ["a", "b", "c"]


@pytest.mark.parametrize("order", [("parent", "child"), ("child", "parent")])
async def test_a_parent_and_the_child_that_it_died_of_are_retried_in_either_order(runtime, order):
    ran = []

    @workflow
    async def child():
        return await flaky(ran, "a", 1, replay="safe")()

    @workflow
    async def parent():
        return await (await spawn(child, id="child")).result()

    async with runtime(parent, child) as running:
        await failure(run := await running.start(parent, id="parent"))
        await reaches(await running.run("child"), "failed")
        for id in order:
            await (handle := await running.run(id)).retry()
            await reaches(
                handle, "waiting" if (id, order[0]) == ("parent", "parent") else "completed"
            )
        assert await run.result(30) == "a"
