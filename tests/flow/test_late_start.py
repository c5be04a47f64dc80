"""A start is counted when its body begins, which can be long after its intent is stored."""

import asyncio
import time

from backends import open_world
from harness import Limit, Runtime, step, workflow
from harness.engine.held_run import HeldRun


async def test_a_start_that_waits_for_its_lease_to_be_renewed_keeps_the_limit(monkeypatch):
    starts, is_renewing = [], asyncio.Event()

    @step(limits=[Limit(starts=1, per=0.3)])
    async def knock():
        starts.append(time.time())

    @workflow
    async def visit():
        await knock()

    async def renew_slowly(held):
        if held.run.id == "slow" and not is_renewing.is_set():
            is_renewing.set()
            await asyncio.sleep(0.4)

    monkeypatch.setattr(HeldRun, "is_doubtful", lambda held: not is_renewing.is_set())
    monkeypatch.setattr(HeldRun, "confirm", renew_slowly)
    async with Runtime(visit, world=open_world("memory")) as runtime:
        slow = await runtime.start(visit, id="slow")
        await is_renewing.wait()
        await (await runtime.start(visit)).result(30)
        await slow.result(30)
    assert starts[1] - starts[0] > 0.29
