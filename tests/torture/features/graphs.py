"""A LangGraph graph that runs as a session, and one that only keeps its state in the World."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode

from harness import current_call, step, workflow
from harness.adapters.langgraph import WorldSaver, WorldStore, graph_agent
from tests.langgraph.graphs import calls, model_of
from tests.support.processes import note
from tests.torture.features.effects import charge, confirm, pass_point

NODES = ("first", "quick", "slow", "last")

# As a session

_model = model_of(lambda messages: calls("charge", {"job": messages[0].text}))


async def _plan(state):
    return {"messages": [await _model.ainvoke(state["messages"])]}


async def _reply(state):
    first, *_, last = state["messages"]
    return {"messages": [AIMessage(await confirm(first.text, last.text))]}


_builder = StateGraph(MessagesState).add_edge(START, "plan")
_builder.add_sequence([("plan", _plan), ("tools", ToolNode([tool(charge)])), ("reply", _reply)])
graph = graph_agent("graph", _builder.compile())

# On a saver and a store


class State(TypedDict):
    log: Annotated[list, operator.add]


class _NotingSaver(WorldSaver):
    """Tells the outside of each node whose writes it has acknowledged."""

    def __init__(self, world, tell):
        super().__init__(world)
        self.has_quick = asyncio.Event()
        self._tell = tell

    async def aput_writes(self, config, writes, *args, **kwargs):
        await super().aput_writes(config, writes, *args, **kwargs)
        for channel, value in writes:
            if channel == "log" and value[0] in NODES:
                self._tell("saved", node=value[0])
                if value[0] == "quick":
                    self.has_quick.set()


@step(replay="safe", retries=20, backoff=0.1)
async def run_graph(job: str) -> list:
    """Go on from the thread's last checkpoint. The nodes `quick` and `slow` run side by side."""
    world, attempt = current_call().deps, current_call().attempt

    def tell(name, **details):
        note(name, job=job, attempt=attempt, **details)

    saver, store = _NotingSaver(world, tell), WorldStore(world)

    def node(name):
        async def run(state):
            tell("node", node=name)
            await store.aput((job,), name, {"node": name})
            tell("put", node=name)
            if name == "slow" and attempt == 1:
                await saver.has_quick.wait()
                await pass_point(job, 0)
            elif name == "last":
                await pass_point(job, 1)
            return {"log": [name]}

        return run

    builder = StateGraph(State)
    for name in NODES:
        builder.add_node(name, node(name))
    builder.add_edge(START, "first").add_edge("first", "quick").add_edge("first", "slow")
    compiled = builder.add_edge(["quick", "slow"], "last").compile(saver)
    config, given = {"configurable": {"thread_id": job}}, None
    tell("resumed")
    if await saver.aget_tuple(config) is None:
        given = {"log": []}
    return (await compiled.ainvoke(given, config, durability="sync"))["log"]


@workflow
async def checkpointed(job: str) -> list:
    return await run_graph(job)
