"""The LangGraph library with its Postgres checkpointer, and without the Agent Server.

Each effect has a node of its own, and so has the interrupt, because a resumed node starts again.
The library has no worker: a graph runs inside `ainvoke`, so a request is acknowledged only when
that call returns. The replacement repeats the request that was cut off. If the thread has got past
that request, it is invoked with `None`, which resumes it from its last checkpoint.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypedDict

import langsmith
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, interrupt

from benchmarks.crashes import outside
from benchmarks.crashes.setups import Application


class State(TypedDict, total=False):
    """The order, and a flag for each node that is done."""

    order: str
    approved: bool
    reserve: bool
    refund: bool
    mail: bool
    restock: bool


async def perform(state: State, config: RunnableConfig) -> dict[str, bool]:
    effect = config["metadata"]["langgraph_node"]
    await outside.perform(effect, f"{config['configurable']['thread_id']}-{effect}")
    return {effect: True}


async def approval(state: State) -> State:
    outside.reach("waiting")
    return {"approved": interrupt("Refund this order?")}


async def between(state: State) -> None:
    # This is a node, because an edge's function would run before the refund's result is stored.
    outside.reach("between steps")


@asynccontextmanager
async def application(address: str, run_id: str, **options: Any) -> AsyncIterator[Application]:
    langsmith.configure(enabled=False)
    builder = StateGraph(State)
    for effect in outside.EFFECTS:
        builder.add_node(effect, perform)
    builder.add_node(approval)
    builder.add_node(between)
    builder.add_edge(START, "reserve")
    builder.add_edge("reserve", "approval")
    builder.add_edge("approval", "refund")
    builder.add_edge("refund", "between")
    for effect in ("mail", "restock"):
        builder.add_edge("between", effect)
        builder.add_edge(effect, END)

    async with AsyncPostgresSaver.from_conn_string(address) as saver:
        await saver.setup()
        graph = builder.compile(checkpointer=saver)
        yield Client(graph, {"configurable": {"thread_id": run_id}}, options)


@dataclass
class Client:
    """Starts, approves and awaits one thread."""

    graph: CompiledStateGraph[Any, Any, Any, Any]
    thread: RunnableConfig
    options: dict[str, Any]

    async def start(self) -> None:
        await self.graph.ainvoke({"order": "o-1"}, self.thread, **self.options)

    async def approve(self) -> None:
        state = await self.graph.aget_state(self.thread)
        if "approval" in state.next:
            await self.graph.ainvoke(Command(resume=True), self.thread, **self.options)
        else:
            await self.graph.ainvoke(None, self.thread, **self.options)

    async def result(self) -> list[str]:
        # Polling sooner would hold the saver's one connection while the graph needs it.
        await outside.until_passed("approval acknowledged")
        while (await self.graph.aget_state(self.thread)).tasks:
            await asyncio.sleep(0.25)
        return []
