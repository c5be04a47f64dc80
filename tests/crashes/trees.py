"""A worker with an agent that fans out, and one that talks until it is cancelled."""

import asyncio
import itertools
import random

from harness import Agent, Runtime, current_call, subtask, tool
from harness.testing import ScriptedModel, call
from tests.support.agents import last_results
from tests.support.processes import note


@tool
async def work(item: str) -> str:
    note("work", item=item, run=current_call().run_id)
    await asyncio.sleep(random.uniform(0, 0.3))
    return item


def line(request):
    last = request.messages[-1]
    if last.text == "fan out":
        return call("subtask", tasks=[str(number) for number in range(50)])
    return last_results(request) or call("work", item=last.text)


class Endless:
    name = "endless"

    async def respond(self, request, on_text):
        if len(request.messages) > 1:
            return await ScriptedModel(then="Stopped.").respond(request, on_text)
        try:
            for number in itertools.count():
                on_text(f"{number} ")
                await asyncio.sleep(0.02)
        finally:
            note("stopped")


if __name__ == "__main__":
    lead = Agent("lead", model=ScriptedModel(then=line), tools=[subtask, work])
    note("worker")
    asyncio.run(
        Runtime(lead, Agent("endless", model=Endless()), lease=1, poll=0.05, concurrency=3).serve()
    )
