"""LangGraph, in the fastest set-up that we found with durability="sync", which stores a step before
the next starts.

The graph is one node that loops with a Command, and its state does not grow. On Postgres, runs are
spread over several AsyncPostgresSavers with a connection each, because a saver does one operation
at a time, even over a pool. On SQLite (WAL, synchronous=FULL), SqliteSaver on a few threads beat
AsyncSqliteSaver.
"""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypedDict

import langsmith
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command

from benchmarks.work import Run, effect


class State(TypedDict):
    left: int
    total: int
    payload: str


def work(state: State) -> Command:
    payload = effect()
    left = state["left"] - 1
    update = State(left=left, total=state["total"] + len(payload), payload=payload)
    return Command(update=update, goto="work" if left else END)


async def async_work(state: State) -> Command:
    return work(state)


@asynccontextmanager
async def contender(backend: str, url: str, width: int) -> AsyncIterator[Run]:
    langsmith.configure(enabled=False)
    async with _on_postgres(url, width) if backend == "postgres" else _on_sqlite(url, width) as run:
        yield run


@asynccontextmanager
async def _on_postgres(url: str, width: int) -> AsyncIterator[Run]:
    async with AsyncExitStack() as stack:
        savers = [
            await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(url))
            for _ in range(width)
        ]
        await savers[0].setup()
        graphs = itertools.cycle([_graph(async_work, saver) for saver in savers])

        async def run(count: int) -> int:
            return (await next(graphs).ainvoke(**_arguments(count)))["total"]

        yield run


@asynccontextmanager
async def _on_sqlite(path: str, width: int) -> AsyncIterator[Run]:
    with SqliteSaver.from_conn_string(path) as saver, ThreadPoolExecutor(width) as threads:
        saver.setup()
        saver.conn.execute("PRAGMA synchronous=FULL")
        graph = _graph(work, saver)

        async def run(count: int) -> int:
            return (await asyncio.wrap_future(threads.submit(graph.invoke, **_arguments(count))))[
                "total"
            ]

        yield run


def _graph(node: Callable[[State], Any], saver: BaseCheckpointSaver) -> CompiledStateGraph:
    return (
        StateGraph(State).add_node("work", node).add_edge(START, "work").compile(checkpointer=saver)
    )


def _arguments(count: int) -> dict[str, Any]:
    return {
        "input": State(left=count, total=0, payload=""),
        "config": {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": count + 1},
        "durability": "sync",
    }
