"""The program whose stored data is kept as fixtures.

Add to it; never change what the fixtures already hold.
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from harness import (
    Agent,
    Entity,
    Schedule,
    event,
    projection,
    sleep,
    spawn,
    step,
    subtask,
    tool,
    virtual,
    wait_for_signal,
    workflow,
)
from harness.testing import ScriptedModel, call
from tests.support.agents import echo
from tests.support.waiting import forever

KEYS = "fixture:" + "A" * 43 + "="
VALUE = {"a": (1, 2**70, b"\0", "\ud800", Decimal("1.50"), {3}, datetime(2026, 1, 2, tzinfo=UTC))}
effects = []
hangs = []


@step
async def produce(name: str):
    effects.append(name)
    return await forever() if name in hangs else VALUE


@workflow
async def child(name: str):
    return await produce(name), await wait_for_signal("go")


@workflow
async def parent():
    await sleep(0.001)
    return await (await spawn(child, "in child", id="child")).result()


@tool(approval=True)
async def pay(amount: int) -> str:
    effects.append("pay")
    return f"paid {amount}"


def line(request):
    verb, _, rest = request.messages[-1].text.partition(" ")
    calls = {
        "pay": call("pay", amount=5),
        "split": call("subtask", tasks=["pay"]),
        "sh": call("bash", command=rest),
    }
    return calls.get(verb) or echo(request)


agent = Agent("agent", model=ScriptedModel(then=line), tools=[pay, subtask], workspace=virtual())


@event("added")
@dataclass
class Added:
    amount: int


counter = Entity(
    "counter",
    initial=0,
    events=[Added],
    evolve=lambda n, added: n + added.amount,
    decide=lambda _, n: Added(n),
)


@projection(counter)
async def totals(change):
    effects.append(f"{change.run_id} {change.seq}")


DEFINITIONS = (
    parent,
    child,
    agent,
    counter,
    totals,
    Schedule("leap", "0 0 29 2 *", child, "scheduled"),
)
