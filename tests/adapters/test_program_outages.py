"""A program's sandbox ends with its lease. That is no failure of the program."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from harness import tool
from harness.adapters.process.turns import MAX_FAILED_STARTS
from harness.drivers import Bubblewrap
from tests.adapters import test_pi
from tests.support.model_server import Call, ModelServer, Reply, by_position
from tests.support.spies import intercept
from tests.support.waiting import until
from world import Unavailable


@pytest.fixture
def programs(monkeypatch, bubblewrap):
    """The process of each start of a sandbox."""
    started, process = [], Bubblewrap.process

    @asynccontextmanager
    async def noting(*args):
        async with process(*args) as running:
            started.append(running)
            yield running

    monkeypatch.setattr(Bubblewrap, "process", noting)
    return started


class Outage:
    """While it is on, no lease can be renewed. No claim ever takes the place of a lease."""

    def __init__(self, world):
        self.is_on = False
        self._refusals = 0
        intercept(world.queue, "renew", self._renew)
        intercept(world.queue, "claim", self._claim)

    async def go_on_for(self, renewals):
        wanted = self._refusals + renewals
        await until(lambda: self._refusals >= wanted)

    async def _renew(self, renew, *args):
        if self.is_on:
            self._refusals += 1
            raise Unavailable("It is down.")
        return await renew(*args)

    async def _claim(self, claim, *args, **options):
        return []


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_turn_outlasts_outages_that_are_longer_than_the_lease(
    runtime, programs, monkeypatch, tmp_path
):
    calls = []

    @tool(replay="safe")
    async def wait() -> str:
        calls.append(asyncio.Event())
        await calls[-1].wait()
        return "waited"

    agent = test_pi.make("coder", tools=[wait], any_version=True)
    script = by_position(*[Reply(Call("wait"))] * MAX_FAILED_STARTS, "Done.")
    with ModelServer(then=script) as server:
        server.install(monkeypatch, tmp_path)
        async with runtime(agent, lease=3) as running:
            turn = await (await running.session(agent)).send("Go")
            await until(lambda: calls, 120)
            outage = Outage(running.world)
            for number in range(MAX_FAILED_STARTS):
                await until(lambda number=number: calls[number:], 120)
                outage.is_on = True
                await programs[-1].wait()
                starts = len(programs)
                calls[number].set()
                await outage.go_on_for(renewals=4)
                assert len(programs) == starts, "It was started with no time left on its lease."
                outage.is_on = False
            assert (await turn.result(120)).text == "Done."
