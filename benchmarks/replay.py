"""Cold replay of a long workflow, beside the rate at which steps run live."""

import asyncio
import time
from contextlib import nullcontext
from statistics import median

from benchmarks import work
from benchmarks.contenders.ours import steps
from benchmarks.report import at_least
from benchmarks.storage import world_at
from harness import Runtime, Status, current_call, step, wait_for_signal, workflow


@step
async def arrive() -> None:
    current_call().deps.set()


@workflow
async def long_run(count: int) -> None:
    await steps(count)
    while True:
        await arrive()
        await wait_for_signal("again")


async def measure(backend: str, url: str, rounds: int, count: int) -> list[str]:
    replayed, live = [], []
    for number in range(rounds + 1):
        arrived = asyncio.Event()
        async with Runtime(
            steps, long_run, world=world_at(backend, url), deps=nullcontext(arrived)
        ) as runtime:
            run = await runtime.start(long_run, count, id="long")
            if number:
                work.effects, began = 0, time.perf_counter()
                await run.signal("again")
                await arrived.wait()
                replayed.append(count / (time.perf_counter() - began))
                if work.effects:
                    raise RuntimeError("A replay ran a step again.")
            while await run.status() != Status.WAITING:
                await asyncio.sleep(0.05)
            began = time.perf_counter()
            await (await runtime.start(steps, 500)).result()
            live.append(500 / (time.perf_counter() - began))
    return [
        f"{median(replayed):,.0f}",
        f"{median(live):,.0f}",
        at_least(median(replayed) / median(live), 10),
    ]
