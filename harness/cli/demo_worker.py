"""The demo's on-call agent.

The "production system" that it acts on is a file, outside any World.
"""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from harness import Agent, Model, Runtime, current_call, tool
from harness.models import ModelRequest, ModelResponse
from harness.models.pool import ModelPool
from harness.testing import ScriptedModel, call

LEASE = 2.0
PROMPT = "Deployment d-42 is paging. Check it, and roll it back if it is unhealthy."


class Ledger:
    """What really happened, a word a line."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, what: str) -> None:
        with self.path.open("a") as file:
            file.write(what + "\n")

    def count(self, what: str) -> int:
        return self.path.read_text().split().count(what)


class Metered:
    def __init__(self, model: Model, ledger: Ledger) -> None:
        self.name = model.name
        self._model = model
        self._ledger = ledger

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        response = await self._model.respond(request, on_text)
        self._ledger.add("model")
        return response


@tool(replay="safe")
async def deployment_status(deployment_id: str) -> str:
    """The health of a deployment."""
    return (
        "rolled back, error rate 0.1%"
        if current_call().deps.count("rollback")
        else "live, error rate 34%"
    )


@tool(replay="never")
async def roll_back(deployment_id: str) -> str:
    """Go back one release. Each call goes back one more."""
    ledger = current_call().deps
    ledger.add("rollback")
    if ledger.count("rollback") == 1:
        await asyncio.sleep(
            60
        )  # The effect has happened and no result is stored: the demo kills the worker here.
    return "rolled back"


def _script() -> ScriptedModel:
    check = call("deployment_status", deployment_id="d-42")

    def last_result(request: ModelRequest) -> str:
        return request.messages[-1].tool_results[0].content

    return ScriptedModel(
        check,
        ["d-42 is failing. I am rolling it back.", call("roll_back", deployment_id="d-42")],
        lambda request: (
            ["The rollback possibly ran. I will check before I repeat it.", check]
            if "possibly ran" in last_result(request)
            else "d-42 is rolled back."
        ),
        lambda request: f"d-42 is {last_result(request)}. No second rollback is needed.",
    )


async def _work(name: str, ledger: Ledger, model: str) -> None:
    models = ModelPool()
    agent = Agent(
        name,
        model=Metered(models.get(model) if model else _script(), ledger),
        instructions="You are on call. Act without asking, and reply in one or two sentences.",
        tools=[deployment_status, roll_back],
        max_model_calls=10,
        model_retries=2,
    )
    try:
        async with Runtime(agent, lease=LEASE, poll=0.1, grace=0, deps=nullcontext(ledger)):
            # Standard input closes when the demo ends, however it ends, so no worker is left
            # behind.
            await asyncio.to_thread(os.read, 0, 1)
    finally:
        await models.close()


if __name__ == "__main__":
    asyncio.run(_work(sys.argv[1], Ledger(Path(sys.argv[2])), sys.argv[3]))
