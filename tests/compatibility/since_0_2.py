"""What 0.2.0 was the first to store, left open in a World and then finished.

Add to it; never change what the fixtures already hold.
"""

from dataclasses import dataclass
from decimal import Decimal

from langchain_core.tools import tool as graph_tool
from langgraph.types import interrupt

from harness import (
    Agent,
    Budget,
    Limit,
    Memory,
    Price,
    Runtime,
    code_mode,
    continue_as_new,
    handoff,
    step,
    tool,
    wait_for_signal,
    webhook,
    workflow,
)
from harness.adapters.langgraph import WorldSaver, WorldStore, graph_agent
from harness.testing import ScriptedModel, call
from tests.langgraph import graphs
from tests.support.agents import echo, pending, said, texts
from tests.support.waiting import reaches, until

THIRTY_YEARS = 30 * 365 * 86_400
LABELS = {"tenant": "acme"}
THREAD = {"configurable": {"thread_id": "thread"}}
effects = []


@dataclass
class Quote:
    price: Decimal


@step
async def quote():
    effects.append("quote")
    return Quote(Decimal("9.50"))


@step
async def hand_out(url: str) -> str:
    effects.append(url)
    return url


@workflow
async def renewed(has_continued: bool):
    if not has_continued:
        await continue_as_new(True)
    quoted = await quote()
    hook = await webhook("https://shop.example", "payments")
    await hand_out(hook.url)
    return quoted, await hook.wait()


@workflow(limits=[Limit(starts=1, per=THIRTY_YEARS, by="tenant")])
async def rationed() -> None:
    effects.append("rationed")


@workflow
async def approval_flow() -> str:
    return await wait_for_signal("go")


@tool(approval=True)
async def ship(order: int) -> int:
    effects.append("ship")
    return order


@graph_tool
def refund(order: str) -> str:
    """Refund an order."""
    interrupt("Sure?")
    effects.append("refund")
    return f"refunded {order}"


def line(request):
    calls = {
        "remember": call("remember", key="seat", text="aisle"),
        "transfer": call("transfer_to_closer"),
        "program": call("run_code", code="[await ship(1), await approval_flow()]"),
    }
    return calls.get(request.messages[-1].text) or echo(request)


memory = Memory("notes", by="tenant")
closer = Agent("closer", model=ScriptedModel(then="Closed."))
model = ScriptedModel(then=line)
lead = Agent(
    "lead",
    model=model,
    tools=[*memory.tools, handoff(closer), code_mode([ship, approval_flow])],
    prices={model.name: Price(input=3, output=15)},
    budget=Budget(usd=100, per=THIRTY_YEARS, by="tenant"),
)
graph = graph_agent("graph", graphs.tutorial_graph(graphs.refunder(), [refund]))
DEFINITIONS = (renewed, rationed, lead, graph)


def saved_graph(world):
    return graphs.tutorial_graph(graphs.refunder(), [], checkpointer=WorldSaver(world))


async def leave_open(world):
    effects.clear()
    async with Runtime(*DEFINITIONS, world=world, poll=0.02) as runtime:
        await runtime.start(renewed, False, id="renewed")
        await until(lambda: len(effects) == 2)
        await (await runtime.start(rationed, labels=LABELS)).result(60)
        await until((await runtime.start(rationed, id="held back", labels=LABELS)).waits)
        sessions = {
            id: await runtime.session(lead, id=id, labels=LABELS)
            for id in ("edited", "handed off", "program")
        }
        await said(sessions["edited"], "remember")
        await said(sessions["edited"], "Monday", key="day")
        await (await sessions["edited"].edit("day", "Tuesday")).result(60)
        await said(sessions["handed off"], "transfer")
        await sessions["program"].send("program", key="open")
        await pending(sessions["program"])
        await (await runtime.session(graph, id="graph")).send("refund 7", key="open")
        await pending(await runtime.get("graph"))
        await runtime.drain(deadline=30)
    await saved_graph(world).ainvoke({"messages": ["one"]}, THREAD, durability="sync")
    await WorldStore(world).aput(("users",), "ada", {"seat": "aisle"})


async def finish(world, has_ledger):
    """An archive has no ledger, so the counts of limits start again."""
    effects.clear()
    async with Runtime(*DEFINITIONS, world=world, poll=0.02) as runtime:
        run = await runtime.run("renewed")
        [url] = [
            event.data["arguments"]["url"]
            for event in await run.events()
            if event.type == "intent" and event.data["name"] == "hand_out"
        ]
        await runtime.deliver_webhook("payments", url.rpartition("/")[2], "paid", delivery_id="1")
        assert await run.result(60) == (Quote(Decimal("9.50")), "paid")

        assert await runtime.notes(memory, labels=LABELS).all() == {"seat": "aisle"}
        branch = (await (await runtime.get("edited")).branches())[-1]
        assert (await texts(branch))[-1] == "re: Tuesday"
        assert (await branch.usage()).usd is not None
        assert await said(await runtime.get("handed off"), "And now?") == "Closed."

        for id in ("program", "graph"):
            [request] = await (await runtime.get(id)).approvals()
            await (await runtime.get(id)).approve(request.call_id)
        [flow] = await until(lambda: runtime.list(name="approval_flow"))
        await reaches(await runtime.run(flow.id), "waiting")
        await (await runtime.run(flow.id)).signal("go", "done")
        for id, text in (("program", "done"), ("graph", "refunded 7")):
            assert text in (await (await (await runtime.get(id)).turn("open")).result(60)).text
        held_back = await runtime.run("held back")
        if has_ledger:
            assert await held_back.waits()
        else:
            await held_back.result(60)
            effects.remove("rationed")
    state = await saved_graph(world).ainvoke({"messages": ["two"]}, THREAD, durability="sync")
    assert state["messages"][-1].text == "heard one, two"
    assert (await WorldStore(world).aget(("users",), "ada")).value == {"seat": "aisle"}
    assert sorted(effects) == ["refund", "ship"]
