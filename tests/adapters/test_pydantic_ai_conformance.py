"""Pydantic AI's own suite for durable engines. A run is recovered by forking its log."""

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from harness import workflow
from harness.adapters.pydantic_ai import Durability


class Engine:
    name = "durable-world"

    def __init__(self, runtime):
        self._runtime = runtime
        self._runs = {}
        self._output = None

    def durability(self):
        return Durability(model_retries=0)

    async def run(self, agent, prompt):
        @workflow
        async def main():
            try:
                self._output = (await agent.run(prompt)).output
            except Exception as error:
                self._output = error

        async with self._runtime(main) as running:
            return await self._report(main, await running.start(main), [])

    async def recover(self, run, *, after=None):
        main, events = self._runs[run.id]
        if after is None:
            last = max(event.seq for event in events if event.type != "finished")
        else:
            last = [event.seq for event in events if event.type == "result"][after - 1]
        async with self._runtime(main) as running:
            fork = await (await running.run(run.id)).fork(at=last)
            return await self._report(main, fork, [event for event in events if event.seq <= last])

    async def _report(self, main, handle, inherited):
        await handle.result(30)
        output, self._output = self._output, None
        events = inherited + await handle.events()
        self._runs[handle.id] = main, events
        names = {
            event.data["call"]: event.data["name"] for event in events if event.type == "intent"
        }
        units, failed = (
            [names[event.data["call"]] for event in events if event.type == type]
            for type in ("result", "failure")
        )
        return EngineRun(handle.id, output, units, failed=failed)


class TestDurability(DurableEngineSuite):
    pytestmark = (
        pytest.mark.asyncio
    )  # pytest-asyncio runs these, as it does the fixtures, in place of anyio's plugin.

    @pytest.fixture
    def engine(self, runtime):
        return Engine(runtime)
