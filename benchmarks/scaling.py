"""What limits several workers on Postgres: their rate, their waits, and the pages they share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Iterator
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple, TypeVar

import asyncpg

from benchmarks.child import Child
from benchmarks.storage import world_at
from benchmarks.work import PAYLOAD
from harness import Runtime, Status
from world import MAX_BATCH, Batch, NewMessage, NewRun, Release

T = TypeVar("T")

PROCESSES = (1, 2, 4)
STEPS = 20
STATES = ("Running", "Its worker", "Write-ahead log", "Rows and locks", "Pages", "Other")
"""What a connection that is in a request can be doing, or waiting for."""

_ACTIVITY = """
SELECT CASE
    WHEN wait_event IS NULL THEN 'Running'
    WHEN wait_event_type = 'Client' THEN 'Its worker'
    WHEN wait_event ILIKE 'wal%' THEN 'Write-ahead log'
    WHEN wait_event_type = 'Lock' THEN 'Rows and locks'
    WHEN wait_event ILIKE 'buffer%' THEN 'Pages'
    ELSE 'Other'
END
FROM pg_stat_activity
WHERE state = 'active' AND datname = current_database() AND pid <> pg_backend_pid()
    AND backend_type = 'client backend'
"""


class _Round(NamedTuple):
    steps_a_second: float
    cores: float
    """How many cores the workers used."""
    states: Counter[str]
    """How often a connection was found in each of `STATES`."""


def measure(url: str, rounds: int, runs: int) -> Iterator[list[str]]:
    """Have one backlog worked off by more and more processes."""
    samples: dict[int, list[_Round]] = {count: [] for count in PROCESSES}
    for number in range(rounds):
        for count, own in samples.items():
            own.append(asyncio.run(_work_off(url, f"round_{number}_{count}", count, runs)))
    for count, own in samples.items():
        rate = median(each.steps_a_second for each in own)
        cores = median(each.cores for each in own)
        states = sum((each.states for each in own), Counter[str]())
        shares = [f"{states[state] / max(states.total(), 1):.0%}" for state in STATES]
        yield [str(count), f"{rate:,.0f}", f"{cores:.2f}", f"{states.total():,}", *shares]


async def _work_off(url: str, namespace: str, processes: int, runs: int) -> _Round:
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
            observer = await asyncpg.connect(url)
            states: Counter[str] = Counter()
            began = time.perf_counter()
            for worker in workers:
                worker.ask("cpu")
            while await client.list(status=[Status.PENDING, Status.RUNNING], limit=1):
                for _ in range(5):
                    await asyncio.sleep(0.01)
                    states.update(state for (state,) in await observer.fetch(_ACTIVITY))
            seconds = time.perf_counter() - began
            cpu = sum(worker.ask("cpu") for worker in workers) - cpu
            await observer.close()
            results = await asyncio.gather(*(run.result() for run in started))
            if set(results) != {STEPS * len(PAYLOAD)}:
                raise RuntimeError("A run gave a wrong result.")
    return _Round(runs * STEPS / seconds, cpu / seconds, states)


async def shared_work(url: str, rounds: int, runs: int) -> list[str]:
    """Return the microseconds a run that creating, claiming, renewing and finishing take.

    Only these touch pages that all runs share. They hold those pages for a small part of this time,
    which also has the driver's work and the commit in it.
    """
    seconds: list[list[float]] = []

    async def timed(requests: Awaitable[T]) -> T:
        began = time.perf_counter()
        replies = await requests
        seconds[-1].append(time.perf_counter() - began)
        return replies

    runs = min(runs, MAX_BATCH)
    message = NewMessage("started", "digest", PAYLOAD.encode())
    async with world_at("postgres", url) as world:
        for number in range(rounds):
            seconds.append([])
            new = [NewRun(f"{number}-{n}", "flow", "pending", {}, message) for n in range(runs)]
            await timed(asyncio.gather(*map(world.runs.create, new)))
            leases = [each.lease for each in await timed(world.queue.claim(["flow"], runs, 60_000))]
            await timed(world.queue.renew(leases, 60_000))
            ends = [
                Batch(lease, 0, [b"end"], acknowledge=1, status="completed", release=Release(1))
                for lease in leases
            ]
            await timed(asyncio.gather(*map(world.events.append, ends)))
            if len(leases) != runs:
                raise RuntimeError("The claim left some runs.")
    return [f"{median(each) / runs * 1e6:,.0f}" for each in zip(*seconds, strict=True)]
