"""Where our steps' time goes.

A write in flight and the event loop's work overlap, so the parts need not add up.
"""

import asyncio
import time
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.contenders.ours import steps
from benchmarks.steps import SHAPES
from benchmarks.storage import world_at
from harness import Runtime
from world import Batch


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
