"""Whether ten times the work costs about ten times the CPU, for work that tends to grow faster.

Each measure is the CPU time of this process, which is both the client and the worker.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from statistics import median

from benchmarks.report import at_most
from benchmarks.storage import world_at
from harness import Agent, Runtime, Status, spawn, wait_for_signal, workflow
from harness.models import ModelRequest, ModelResponse, Text


class Brief:
    """A model whose own cost does not depend on the length of the conversation."""

    name = "brief"

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        return ModelResponse((Text("ok"),))


AGENT = Agent("brief", model=Brief())


@workflow
async def child() -> None:
    pass


@workflow
async def parent(count: int) -> None:
    for _ in range(count):
        await (await spawn(child)).result()


@workflow
async def listener(count: int) -> None:
    for _ in range(count):
        await wait_for_signal("next")


async def children(runtime: Runtime, count: int) -> None:
    await (await runtime.start(parent, count)).result()


async def signals(runtime: Runtime, count: int) -> None:
    """Send each signal only once the workflow has parked, so that each one wakes it."""
    run = await runtime.start(listener, count)
    for _ in range(count):
        await runtime.drain()
        await run.signal("next")
    await runtime.drain()
    await run.result()


async def queued_messages(runtime: Runtime, count: int) -> None:
    """Queue all the messages while no worker runs, and then work them off."""
    await runtime.drain()
    session = await runtime.session(AGENT)
    for _ in range(count):
        await session.send("hello")
    await runtime.drain()
    if await session.status() != Status.IDLE:
        raise RuntimeError("The session has turns left.")


async def forks(runtime: Runtime, count: int) -> None:
    """Fork the latest fork, and give the new one a turn."""
    session = await runtime.session(AGENT)
    for _ in range(count):
        session = await session.fork()
        await (await session.send("hello")).result()


Work = Callable[[Runtime, int], Awaitable[None]]

WORK: list[tuple[str, Work, int]] = [
    ("Children, one after another", children, 80),
    ("Signals, one after another", signals, 80),
    ("Queued messages", queued_messages, 500),
    ("A chain of forks", forks, 40),
]


def measure(
    backend: str, new_url: Callable[[], str], rounds: int, scaled: Callable[[int], int]
) -> Iterator[list[str]]:
    for number, (title, work, size) in enumerate(WORK):
        size = scaled(size)
        times: dict[int, list[float]] = {size: [], size * 10: []}
        # The first round warms up the imports and the caches of classes, and is not counted.
        for turn, count in enumerate([size, *list(times) * rounds]):
            seconds = asyncio.run(_cpu(backend, new_url(), f"t{number}_{turn}", work, count))
            if turn:
                times[count].append(seconds)
        small, large = map(median, times.values())
        yield [title, f"{size:,}", f"{small:.2f} s", f"{large:.2f} s", at_most(large / small, 12)]


async def _cpu(backend: str, url: str, namespace: str, work: Work, count: int) -> float:
    world = world_at(backend, url, namespace)
    async with Runtime(AGENT, child, parent, listener, world=world) as runtime:
        began = time.process_time()
        await work(runtime, count)
        return time.process_time() - began
