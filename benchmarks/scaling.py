"""One backlog of runs on Postgres, worked off by more and more processes."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median

from benchmarks.child import Child
from benchmarks.storage import world_at
from benchmarks.work import PAYLOAD
from harness import Runtime, Status

PROCESSES = (1, 2, 4)
STEPS = 20


def measure(url: str, rounds: int, runs: int) -> Iterator[list[str]]:
    samples: dict[int, list[tuple[float, float]]] = {count: [] for count in PROCESSES}
    for number in range(rounds):
        for count, own in samples.items():
            own.append(asyncio.run(_work_off(url, f"round_{number}_{count}", count, runs)))
    for count, own in samples.items():
        rate, cores = map(median, zip(*own, strict=True))
        yield [str(count), f"{rate:,.0f}", f"{cores:.2f}"]


async def _work_off(url: str, namespace: str, processes: int, runs: int) -> tuple[float, float]:
    """Gives steps a second, and the cores that the workers used."""
    with ExitStack() as stack:
        arguments = (
            "benchmarks.workers:worker",
            "benchmarks.contenders.ours:steps",
            "postgres",
            url,
            namespace,
        )
        workers = [stack.enter_context(Child(*arguments)) for _ in range(processes)]
        cpu = sum(worker.ask("cpu") for worker in workers)
        for worker in workers:
            worker.pause()
        async with Runtime(world=world_at("postgres", url, namespace), worker=False) as client:
            started = await asyncio.gather(*(client.start("steps", STEPS) for _ in range(runs)))
            began = time.perf_counter()
            for worker in workers:
                worker.ask("cpu")
            while await client.list(status=[Status.PENDING, Status.RUNNING], limit=1):
                await asyncio.sleep(0.02)
            seconds = time.perf_counter() - began
            cpu = sum(worker.ask("cpu") for worker in workers) - cpu
            if set(await asyncio.gather(*(run.result() for run in started))) != {
                STEPS * len(PAYLOAD)
            }:
                raise RuntimeError("A run gave a wrong result.")
    return runs * STEPS / seconds, cpu / seconds
