"""A LangGraph graph that only keeps its state in the World, with a saver and a store."""

import asyncio
import operator
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

from harness import current_call, step, workflow
from harness.adapters.langgraph import WorldSaver, WorldStore
from tests.support.processes import note
from tests.torture.features.effects import pass_point
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import noted
from tests.torture.insisting import insist

NODES = ("first", "quick", "slow", "last")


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


class Saver(Kind):
    def definitions(self):
        return [checkpointed]

    async def do(self, client, job):
        return await client.start("checkpointed", job)

    async def read_back(self, client, job):
        items = await insist(lambda: WorldStore(client.runtime.world).asearch((job,)))
        return {"items": [item.key for item in items]}

    def judge(self, job, effects, outcome):
        """A paused worker's graph can run beside the next one's, and each stores its own branch."""
        attempts = [effect["attempt"] for effect in effects if "attempt" in effect]
        has_branches = attempts != sorted(attempts)
        saved, is_repeated = set(), False
        for effect in effects:
            if effect["name"] == "saved":
                saved.add(effect["node"])
            elif effect["name"] == "node":
                is_repeated |= effect["node"] in saved
        lost = set(noted(effects, "put", "node")) - set(outcome["items"])
        return {
            "saved node run again": is_repeated and not has_branches,
            "wrong state": outcome["result"] != list(NODES) and not has_branches,
            "acknowledged item lost": bool(lost),
        }
