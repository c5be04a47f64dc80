import asyncio

import pytest

from harness import RunFailed, patched, sleep, step, wait_for_signal, workflow
from tests.support.spies import record_calls
from tests.support.waiting import events_of, logged, reaches, until
from world import Batch, Release


@pytest.fixture
def effects():
    return []


@pytest.fixture
def do(effects):
    @step
    async def do(what, note=""):
        effects.append(what)
        return what

    return do


def version(code):
    """A workflow that runs `code` and then waits."""

    @workflow
    async def main():
        value = await code()
        await wait_for_signal("go")
        return value

    return main


async def park(runtime, main, id="r"):
    async with runtime(main) as running:
        await reaches(await running.start(main, id=id), "waiting")


async def resume(runtime, main, id="r"):
    async with runtime(main) as running:
        run = await running.run(id)
        await run.signal("go", key="once")
        return await run.result(30)


async def block(runtime, main):
    async with runtime(main) as running:
        run = await running.run("r")
        await run.signal("go", key="once")
        await reaches(run, "blocked")
        return (await events_of(run, "blocked"))[-1].data["reason"]


async def test_a_harmless_edit_resumes(runtime, do, effects):
    async def edited():
        async with asyncio.timeout(60):
            return await asyncio.gather(do("new"), do(what="a"))

    await park(runtime, version(lambda: do("a")))
    assert await resume(runtime, version(edited)) == ["new", "a"]
    assert effects == ["a", "new"]


async def nothing():
    pass


async def broken():
    raise KeyError("bug")


@pytest.mark.parametrize(
    ("edit", "instead"),
    [
        (lambda do: do("b"), "calls do(what='b')"),
        (lambda do: nothing(), "is waiting"),
        (lambda do: broken(), "raised KeyError"),
    ],
)
async def test_a_breaking_edit_blocks_until_it_is_rolled_back(runtime, do, effects, edit, instead):
    original = version(lambda: do("a"))
    await park(runtime, original)
    reason = await block(runtime, version(lambda: edit(do)))
    assert f"The log has a call of do(what='a'), where the code {instead}" in reason
    assert await resume(runtime, original) == "a"
    assert effects == ["a"]


async def test_code_that_raises_where_the_old_code_went_on_to_wait_blocks(runtime):
    await park(runtime, version(nothing))
    assert "raised KeyError" in await block(runtime, version(broken))


async def test_a_changed_sleep_blocks(runtime):
    await park(runtime, version(lambda: sleep(0.01)))
    assert "sleep or a timeout" in await block(runtime, version(lambda: sleep(0.02)))


async def test_a_changed_signature_blocks(runtime):
    @workflow
    async def main(needed):
        pass

    await park(runtime, version(nothing))
    assert "needed" in await block(runtime, main)


async def test_patched_keeps_old_runs_on_the_old_path(runtime, do, effects):
    async def guarded():
        return await do("b" if patched("use-b") else "a"), patched("use-b")

    await park(runtime, version(lambda: do("a")), "old")
    await park(runtime, version(guarded), "new")
    assert await resume(runtime, version(guarded), "old") == ("a", False)
    assert await resume(runtime, version(guarded), "new") == ("b", True)
    assert effects == ["a", "b"]


async def test_mail_for_a_blocked_run_causes_no_loop_of_claims(runtime, world, do, clock):
    await park(runtime, version(lambda: do("a")))
    await block(runtime, version(nothing))
    clock.skip(3600)
    claims = record_calls(world.queue, "claim")
    async with runtime(version(nothing)) as running:
        run = await running.run("r")
        await run.signal("more")
        await until(lambda: len(claims) > 20)
        assert 1 <= sum(len(claimed) for _, claimed in claims) <= 3
        assert len(await events_of(run, "blocked")) == 1


async def test_a_blocked_run_is_tried_again_without_a_restart(runtime, do, clock):
    what = ["a"]
    main = version(lambda: do(what[0]))
    await park(runtime, main)
    what[0] = "b"
    async with runtime(main) as running:
        run = await running.run("r")
        await run.signal("go")
        await logged(run, "blocked")
        what[0] = "a"
        clock.skip(301)
        assert await run.result(30) == "a"


async def test_a_blocked_run_can_be_cancelled(runtime, do):
    await park(runtime, version(lambda: do("a")))
    await block(runtime, version(nothing))
    async with runtime(version(nothing)) as running:
        run = await running.run("r")
        await run.cancel()
        with pytest.raises(RunFailed, match="Cancelled"):
            await run.result(30)


async def test_an_unreadable_event_blocks_its_own_run_only(runtime, world, do):
    main = version(lambda: do("a"))
    await park(runtime, main, "damaged")
    await park(runtime, main, "sound")
    claim = await world.queue.claim_run("damaged", 1000)
    await world.events.append(
        Batch(claim.lease, claim.run.last_seq, [b"\x09\0{}"], release=Release(0, 0))
    )
    async with runtime(main) as running:
        await reaches(await running.run("damaged"), "blocked")
    assert await resume(runtime, main, "sound") == "a"
