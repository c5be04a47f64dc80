"""The worker that the crash tests kill.

`KILL_AT=boundary:name:n` makes it SIGKILL itself the nth time it is there.
"""

import asyncio
import logging
import os
import signal
from collections import Counter
from pathlib import Path

from harness import Agent, PossiblyRan, Runtime, current_call, step, tool, wait_for_signal, workflow
from harness.models import ModelResponse, Text
from harness.testing import ScriptedModel, call
from tests.support.processes import note

reached = Counter()


def crash_point(boundary, name):
    reached[boundary, name] += 1
    if os.environ.get("KILL_AT") == f"{boundary}:{name}:{reached[boundary, name]}":
        os.kill(os.getpid(), signal.SIGKILL)


def effect(name, **details):
    note(name, key=current_call().idempotency_key, run=current_call().run_id, **details)
    crash_point("inside", name)


async def gate(name):
    while not (Path(os.environ["GATES"]) / name).exists():
        await asyncio.sleep(0.02)


@step(replay="safe", retries=3)
async def export(report: str) -> str:
    effect("export")
    return f"/exports/{report}"


@step
async def notify(path: str) -> None:
    effect("notify", path=path)


@workflow
async def publish(report: str) -> str:
    path = await export(report)
    await wait_for_signal("go", timeout=3600)
    try:
        await notify(path)
    except PossiblyRan:
        return "check whether it was sent"
    return "sent"


@tool(replay="safe")
async def look_up(order: str) -> str:
    effect("look_up")
    return "paid"


@tool
def refund(order: str) -> str:
    effect("refund")
    return "refunded"


def billed(number, answer):
    def line(request):
        effect("scripted", number=number)
        return answer(request) if callable(answer) else answer

    return line


support = Agent(
    "support",
    model=ScriptedModel(
        billed(1, ["Let me look.", call("look_up", order="o-1")]),
        billed(2, call("refund", order="o-1")),
        billed(3, lambda request: request.messages[-1].tool_results[0].content),
    ),
    tools=[look_up, refund],
)


@step
async def slow(name: str) -> str:
    effect("slow")
    await gate(name)
    effect("slow_done")
    return name


@step(replay="safe")
async def slow_safe() -> int:
    effect("slow_safe")
    await gate("safe")
    return os.getpid()


@workflow
async def two_slow() -> list[str]:
    return [await slow("first"), await slow("second")]


@workflow
async def one_slow_safe() -> int:
    return await slow_safe()


@step(replay="safe")
async def poison() -> None:
    effect("poison")
    os.kill(os.getpid(), signal.SIGKILL)


@workflow
async def poisoned() -> None:
    await poison()


class Interrupted:
    """Its first attempt says "Hel" and waits at a gate; any later one says "Goodbye"."""

    name = "interrupted"

    async def respond(self, request, on_text):
        if current_call().attempt > 1:
            return await ScriptedModel("Goodbye").respond(request, on_text)
        on_text("Hel")
        await gate("lo")
        on_text("lo")
        return ModelResponse((Text("Hello"),))


talker = Agent("talker", model=Interrupted())

if __name__ == "__main__":
    runtime = Runtime(
        *(publish, support, two_slow, one_slow_safe, poisoned, talker),
        lease=float(os.environ.get("LEASE", 0.5)),
        grace=float(os.environ.get("GRACE", 60)),
        poll=0.05,
        concurrency=300,
        # With no hook, results share their commits with intents as they do in production.
        crash_point=None
        if os.environ.get("KILL_AT", "inside").startswith("inside")
        else crash_point,
    )
    logging.basicConfig(filename="workers.log", level=logging.INFO)
    note("worker")
    asyncio.run(runtime.serve())
