import asyncio
import threading

import pytest

from harness import Agent, NotRun, PossiblyRan, Ran, Unknown, current_call, step, tool, workflow
from harness.testing import ScriptedModel, call
from tests.support.agents import echo, failure
from tests.support.waiting import forever, until

VERDICTS = [
    (Ran("found"), "found", 1),
    (NotRun(), "done", 2),
    (Unknown(), "possibly ran", 1),
    (OSError("down"), "possibly ran", 1),
    (True, "possibly ran", 1),
]


@pytest.mark.parametrize(("verdict", "expected", "starts"), VERDICTS, ids=repr)
@pytest.mark.parametrize("cause", ["crash", "timeout", "raised"])
@pytest.mark.parametrize("kind", [step, tool])
async def test_verify_settles_a_call_that_possibly_ran(
    runtime, kind, cause, verdict, expected, starts
):
    keys, asked = [], []

    def verify(order):
        asked.append((order, current_call().idempotency_key))
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    @kind(verify=verify, timeout=0.05 if cause == "timeout" else None)
    async def refund(order: str):
        keys.append(current_call().idempotency_key)
        if len(keys) == 1 and cause == "raised":
            raise PossiblyRan("no reply")
        return "done" if len(keys) > 1 else await forever()

    @workflow
    async def main():
        try:
            return await refund("o-1")
        except PossiblyRan as error:
            return str(error)

    agent = Agent(
        "a", model=ScriptedModel(call("refund", order="o-1"), echo), tools=[refund] * (kind is tool)
    )
    async with runtime(main, agent) as running:
        handle = await (
            running.start(main) if kind is step else (await running.session(agent)).send("go")
        )
        await (until(lambda: keys) if cause == "crash" else handle.result(30))
    async with runtime(main, agent):
        result = await handle.result(30)
    assert expected in getattr(result, "text", result)
    assert (keys, asked) == ([keys[0]] * starts, [("o-1", keys[0])])


async def test_not_run_is_not_believed_while_the_thread_still_runs(runtime):
    release, starts = threading.Event(), []

    @step(timeout=0.05, verify=NotRun)
    def slow():
        starts.append(1)
        release.wait()

    @workflow
    async def main():
        await slow()

    async with runtime(main) as running:
        error = await failure(await running.start(main))
        release.set()
    assert (error.type, len(starts) <= 1) == ("PossiblyRan", True)


async def test_not_run_does_not_loop_for_ever(runtime):
    starts = []

    @step(verify=NotRun)
    async def flaky():
        starts.append(1)
        raise PossiblyRan

    @workflow
    async def main():
        await flaky()

    async with runtime(main) as running:
        assert (await failure(await running.start(main))).type == "PossiblyRan"
    assert len(starts) == 10


@pytest.mark.parametrize(
    ("verdict", "told"), [(Ran("sent"), "sent"), (NotRun(), "did not take effect")], ids=repr
)
async def test_a_cancelled_tool_is_verified_and_not_run_again(runtime, verdict, told):
    starts = []

    @tool(verify=lambda: verdict)
    async def mail():
        starts.append(1)
        await asyncio.Event().wait()

    agent = Agent("a", model=ScriptedModel(call("mail")), tools=[mail])
    async with runtime(agent) as running:
        session = await running.session(agent)
        turn = await session.send("go")
        await until(lambda: starts)
        await turn.cancel()
        await failure(turn)
        assert (told in (await session.messages())[2].tool_results[0].content, starts) == (
            True,
            [1],
        )
