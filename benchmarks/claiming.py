"""Whether runs that are parked or finished slow a claim down, or take a worker's memory."""

import asyncio
import time
import uuid
from statistics import median

import asyncpg

from benchmarks.child import Child
from benchmarks.report import at_most, ms
from benchmarks.storage import NAMES, world_at
from world import Batch, NewMessage, NewRun, Release, World

DEFINITION = "workflow:steps"
DUE = 10
DAY_MS = 86_400_000


async def measure(backend: str, urls: tuple[str, str], rounds: int, count: int) -> list[list[str]]:
    """Where the two URLs are the same, the namespaces keep the Worlds apart."""
    async with world_at(backend, urls[1], "full") as filling:
        for start in range(0, count, 500):
            await asyncio.gather(
                *(_add_resting(filling, number) for number in range(start, min(start + 500, count)))
            )
    rows = [[NAMES[backend], *await _compare(backend, urls, rounds)]]
    if backend == "postgres":
        # Autovacuum does this within a minute or so.
        async with asyncpg.create_pool(urls[1], min_size=1) as pool:
            await pool.execute("VACUUM durable_world_full.runs")
        rows.append([f"{NAMES[backend]}, vacuumed", *await _compare(backend, urls, rounds)])
    return rows


async def _compare(backend: str, urls: tuple[str, str], rounds: int) -> list[str]:
    empty, full = world_at(backend, urls[0], "empty"), world_at(backend, urls[1], "full")
    seconds: dict[World, list[float]] = {empty: [], full: []}
    async with empty, full:
        for _ in range(rounds * 5):
            for world, own in seconds.items():
                own.append(await _claim(world))
    megabytes = []
    for world, url in zip(seconds, urls, strict=True):
        with Child(
            "benchmarks.workers:worker",
            "benchmarks.contenders.ours:steps",
            backend,
            url,
            world.namespace,
        ) as it:
            scan = it.ask("seconds")
            megabytes.append(it.ask("megabytes"))
    peaks = [f"{each:.1f} MB" for each in megabytes]
    without, among = map(median, seconds.values())
    return [ms(without), ms(among), at_most(among / without, 1.5), *peaks, f"{scan:.2f} s"]


async def _add_resting(world: World, number: int) -> None:
    """Each was held once.

    Half are finished, and half wait for a timer. They have the definition that is claimed.
    """
    status, release = (
        ("completed", Release(0)) if number % 2 else ("waiting", Release(0, DAY_MS + number))
    )
    created = await world.runs.create(
        NewRun(f"resting-{number}", DEFINITION, "running", lease_ms=10_000)
    )
    assert created.lease is not None
    await world.events.append(
        Batch(created.lease, 0, [status.encode()], status=status, release=release, hint=False)
    )


async def _claim(world: World) -> float:
    news = [
        NewRun(uuid.uuid4().hex, DEFINITION, "pending", message=NewMessage("k", "d", b""))
        for _ in range(DUE)
    ]
    await asyncio.gather(*map(world.runs.create, news))
    began = time.perf_counter()
    claims = await world.queue.claim([DEFINITION], 100, 10_000)
    seconds = time.perf_counter() - began
    if len(claims) != DUE:
        raise RuntimeError(f"A claim took {len(claims)} runs, of {DUE} that were due.")
    await asyncio.gather(*(world.queue.release(claim.lease, Release(1)) for claim in claims))
    return seconds
