"""One program that runs on 0.1.0 and on this code, as the two do side by side during a deploy.

It is run as a script, and imports nothing from the tests, which 0.1.0 does not have.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import harness
from harness import (
    Agent,
    Entity,
    PossiblyRan,
    Runtime,
    event,
    sleep,
    spawn,
    step,
    tool,
    wait_for_signal,
    workflow,
)
from harness.testing import ScriptedModel, call

IS_NEW = hasattr(harness, "continue_as_new")
RUNS = 6
STAGES = 4


def note(key):
    with Path(os.environ["EFFECTS"]).open("a") as file:
        file.write(json.dumps({"name": "effect", "key": key, "is_new": IS_NEW}) + "\n")


@dataclass
class Receipt:
    key: str
    amount: Decimal


@step
async def charge(key: str) -> tuple[str, Decimal]:
    note(key)
    await asyncio.sleep(0.01)
    return key, Decimal("1.50")


@step
async def hang(key: str) -> None:
    note(key)
    await asyncio.Event().wait()


@workflow
async def shipment(key: str) -> str:
    await sleep(0.15)
    return (await charge(key))[0]


@workflow
async def order(id: str) -> list[str]:
    done = []
    for stage in range(STAGES):
        done.append(await wait_for_signal("next"))
        receipts = await asyncio.gather(*(charge(f"{id} {stage} {part}") for part in "ab"))
        done += [f"{key}: {amount}" for key, amount in receipts]
        done.append(await (await spawn(shipment, f"{id} {stage} shipped")).result())
    return done


@workflow
async def cut_off(key: str) -> str:
    with suppress(PossiblyRan):
        await hang(key)
    return "possibly ran"


@tool(approval=True)
async def refund(key: str) -> str:
    note(key)
    return f"refunded {key}"


def answer(request):
    text = request.messages[-1].text
    if text.startswith("refund "):
        return call("refund", key=text.removeprefix("refund "))
    return text or request.messages[-1].tool_results[0].content


support = Agent("support", model=ScriptedModel(then=answer), tools=[refund])


@event("added")
@dataclass
class Added:
    amount: int


counter = Entity(
    "counter",
    initial=0,
    events=[Added],
    evolve=lambda total, added: total + added.amount,
    decide=lambda _, amount: Added(amount),
)


@workflow
async def endless(turn: int) -> int:
    """Only the new code can continue as new, and 0.1.0 does not know the event that says so."""
    await charge(f"endless {turn}")
    if turn == 0:
        await harness.continue_as_new(1)
    await wait_for_signal("next")
    await charge("endless ended")
    return turn


@step
async def unannotated(key):
    note(key)
    return Receipt(key, Decimal(2))


@workflow
async def classy() -> str:
    """The new code stores this object's class, where 0.1.0 would give the workflow a dict."""
    receipt = await unannotated("classy")
    await wait_for_signal("next")
    return (await charge(f"classy {type(receipt).__name__}"))[0]


def advise(request):
    note("advice")
    return "Refund it."


adviser_model = ScriptedModel(then=advise)
pricing = {}
if IS_NEW:
    pricing = {"prices": {adviser_model.name: harness.Price(input=3, output=15)}}
adviser = Agent("adviser", model=adviser_model, **pricing)


@workflow
async def consultation() -> str:
    """The new code stores the cost of a model call, in a reply that 0.1.0 cannot take in."""
    reply = await (await spawn(adviser, "What now?")).result()
    return (await charge(reply.text))[0]


DEFINITIONS = (order, shipment, cut_off, support, counter, endless, classy, adviser, consultation)


async def work_on(runtime, number, stage):
    """Take one order, one session and one entity through a stage, and wait for its end."""
    run = await runtime.start(order, f"order-{number}", id=f"order-{number}")
    await run.signal("next", f"stage {stage}", key=str(stage))
    session = await runtime.session(support, id=f"chat-{number}")
    if stage > 0:
        [request] = await session.approvals()
        await session.approve(request.call_id)
        reply = await (await session.turn(str(stage - 1))).result(60)
        assert reply.text == f"refunded chat-{number} {stage - 1}"
    if stage < STAGES - 1:
        await session.send(f"refund chat-{number} {stage}", key=str(stage))
        while not await session.approvals():
            await asyncio.sleep(0.02)
    entity = await runtime.entity(counter, f"counter-{number}")
    await entity.execute(10, key=str(stage))


async def outcome_of(runtime, number):
    session = await runtime.get(f"chat-{number}")
    return {
        "order": await (await runtime.run(f"order-{number}")).result(60),
        "messages": len(await session.messages()),
        "counter": await (await runtime.entity(counter, f"counter-{number}")).state(),
    }


async def main(command, argument=None):
    if command == "serve":
        served = [each for each in DEFINITIONS if argument in (None, each.name)]
        await Runtime(*served, lease=2, poll=0.05).serve()
        return
    async with Runtime(*DEFINITIONS, worker=False, poll=0.05) as runtime:
        if command == "stage":
            stage = int(argument)
            await asyncio.gather(*(work_on(runtime, number, stage) for number in range(RUNS)))
        elif command == "outcomes":
            print(json.dumps([await outcome_of(runtime, number) for number in range(RUNS)]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
