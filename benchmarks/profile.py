"""Where our steps' time goes.

A write in flight and the event loop's work overlap, so the parts need not add up.
"""

import asyncio
import cProfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders.ours import steps
from benchmarks.steps import SHAPES
from benchmarks.storage import world_at
from harness import Runtime
from world import Batch

_LAYERS = ("asyncio", "asyncpg", "backends", "engine", "log", "worker", "workflows", "world")


class _TimedAppends:
    """Stands in for a store's `append`, which takes one group at a time."""

    def __init__(self, store: Any) -> None:
        self._append, store.append = store.append, self
        self.seconds = 0.0
        self.count = 0

    async def __call__(self, group: Sequence[Batch]) -> object:
        began = time.perf_counter()
        outcomes = await self._append(group)
        self.seconds += time.perf_counter() - began
        self.count += 1
        return outcomes


async def measure(backend: str, url: str, shape: str, rounds: int) -> list[str]:
    """Microseconds a step: in all, with a write in flight, of the loop's CPU, of other threads'.

    Then steps a write.
    """
    (runs, count), samples = SHAPES[shape], []
    world: Any = world_at(backend, url)
    async with Runtime(steps, world=world) as runtime:
        appends = _TimedAppends(world.store)

        async def run() -> None:
            await (await runtime.start(steps, count)).result()

        def counters() -> list[float]:
            loop = time.thread_time()
            return [
                time.perf_counter(),
                appends.seconds,
                loop,
                time.process_time() - loop,
                appends.count,
            ]

        for _ in range(rounds + 1):
            before = counters()
            await asyncio.gather(*(run() for _ in range(runs)))
            samples.append(
                [
                    (end - start) / (runs * count)
                    for start, end in zip(before, counters(), strict=True)
                ]
            )
    *seconds, writes = map(median, zip(*samples[1:], strict=True))
    return [*(f"{max(each, 0) * 1e6:,.0f}" for each in seconds), f"{1 / writes:.0f}"]


async def calls(url: str) -> list[list[str]]:
    """Count the Python functions that a step of the fleet calls on Postgres, by their package.

    Unlike a time, the count is the same on any machine.
    """
    runs, count = SHAPES["fleet"]
    # The profiler slows the runs down, and they must not poll more for that.
    async with Runtime(steps, world=world_at("postgres", url), poll=60, lease=600) as runtime:

        async def run() -> None:
            await (await runtime.start(steps, count)).result()

        await run()
        with cProfile.Profile() as profiler:
            await asyncio.gather(*(run() for _ in range(runs)))
    by_layer: Counter[str] = Counter()
    entries = profiler.getstats()
    for entry in entries:
        if not isinstance(entry.code, str):
            folders = Path(entry.code.co_filename).parts[-3:-1]
            layer = next((name for name in reversed(folders) if name in _LAYERS), "other")
            by_layer[layer] += entry.callcount
    rows = [[layer, f"{total / (runs * count):.0f}"] for layer, total in by_layer.most_common()]
    times = [entry.inlinetime for entry in entries if "epoll" not in str(entry.code)]
    return [*rows, ["The dearest function's share of the time", f"{max(times) / sum(times):.0%}"]]
