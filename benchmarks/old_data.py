"""Whether runs that are parked, finished or deleted slow down the work on the others."""

import asyncio
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from statistics import median
from typing import TypeVar

import asyncpg

from benchmarks.child import Child
from benchmarks.report import ms
from benchmarks.storage import NAMES, world_at
from harness import Agent, Runtime, Status, tool
from harness.testing import ScriptedModel, call
from world import MAX_BATCH, Batch, NewMessage, NewRun, Release, World

T = TypeVar("T")

DEFINITION = "workflow:steps"
DUE = 10
DAY_MS = 86_400_000
OPERATIONS = ["Claim", "Newest page", "Blocked runs", "Approvals"]
_LEASE_MS = 60_000
_CHURN_REPORTS = 5


@tool(approval=True)
async def refund() -> str:
    return "refunded"


ASKER = Agent("asker", model=ScriptedModel(call("refund")), tools=[refund])


async def measure(backend: str, url: str, rounds: int, sizes: list[int]) -> list[list[str]]:
    """Grow one namespace to each size in turn, and time the operations and a worker's start."""
    rows = []
    async with _client(backend, url) as client:
        for before, size in zip([0, *sizes], sizes, strict=False):
            for start in range(before, size, MAX_BATCH):
                numbers = range(start, min(start + MAX_BATCH, size))
                await asyncio.gather(*(_add_resting(client.world, each) for each in numbers))
            if backend == "postgres":
                # Autovacuum does this within a minute. The churn measure leaves it to that.
                async with asyncpg.create_pool(url, min_size=1) as pool:
                    await pool.execute("VACUUM ANALYZE durable_world_bench.runs")
            # The client that made the runs may have the newest ones cached.
            async with Runtime(world=world_at(backend, url), worker=False) as reader:
                samples = [await _time_operations(reader) for _ in range(rounds * 5)]
            starts = [_start_worker(backend, url) for _ in range(min(rounds, 3))]
            seconds, megabytes = map(median, zip(*starts, strict=True))
            latencies = map(ms, map(median, zip(*samples, strict=True)))
            rows.append(
                [NAMES[backend], f"{size:,}", *latencies, ms(seconds), f"{megabytes:.0f} MB"]
            )
    return rows


async def churn(url: str, count: int, kept: int) -> list[list[str]]:
    """Pass `count` runs through Postgres as fast as it goes, keeping only the latest `kept`."""
    rows = []
    finished: deque[str] = deque()
    async with _client("postgres", url) as client, asyncpg.create_pool(url, min_size=1) as pool:
        world = client.world
        began = time.perf_counter()
        passed = 0
        for report in range(1, _CHURN_REPORTS + 1):
            samples = []
            while passed < count * report // _CHURN_REPORTS or not samples:
                uids = await _live_through(world, min(MAX_BATCH, kept))
                finished.extend(uids)
                passed += len(uids)
                expired = [finished.popleft() for _ in range(len(finished) - kept)]
                await asyncio.gather(*map(world.runs.delete, expired))
                samples.append(await _time_operations(client))
            size = await pool.fetchval("SELECT pg_indexes_size('durable_world_bench.runs')")
            latencies = map(ms, map(median, zip(*samples, strict=True)))
            seconds = time.perf_counter() - began
            rows.append([f"{passed:,}", f"{seconds:.0f} s", *latencies, f"{size / 1e6:.0f} MB"])
    return rows


@asynccontextmanager
async def _client(backend: str, url: str) -> AsyncIterator[Runtime]:
    """Yield a client of a namespace whose oldest run is a session that waits for an approval."""
    async with Runtime(ASKER, world=world_at(backend, url)) as runtime:
        await (await runtime.session(ASKER)).send("Please refund.")
        await runtime.drain()
    async with Runtime(world=world_at(backend, url), worker=False) as client:
        yield client


async def _add_resting(world: World, number: int) -> None:
    """Add a run of the definition that is claimed. One in ten waits, and the rest are finished."""
    status, release = "completed", Release(0)
    if number % 10 == 0:
        status, release = "waiting", Release(0, DAY_MS + number)
    labels = {"tenant": str(number % 100)}
    new = NewRun(f"resting-{number}", DEFINITION, "running", labels, lease_ms=_LEASE_MS)
    created = await world.runs.create(new)
    assert created.lease is not None
    await world.events.append(
        Batch(created.lease, 0, [status.encode()], status=status, release=release, hint=False)
    )


async def _live_through(world: World, count: int) -> list[str]:
    """Make the writes that short workflows make, from their start to their end."""
    await _add_due(world, count)
    claims = await world.queue.claim([DEFINITION], count, _LEASE_MS)
    leases = [claim.lease for claim in claims]
    begun = [Batch(each, 0, [b"intent"], acknowledge=1, status="running") for each in leases]
    await asyncio.gather(*map(world.events.append, begun))
    await world.queue.renew(leases, _LEASE_MS)
    ended = [Batch(each, 1, [b"result"], status="completed", release=Release(1)) for each in leases]
    await asyncio.gather(*map(world.events.append, ended))
    return [lease.uid for lease in leases]


async def _add_due(world: World, count: int) -> None:
    message = NewMessage("key", "digest", b"")
    news = [
        NewRun(uuid.uuid4().hex, DEFINITION, "pending", {"tenant": str(number % 100)}, message)
        for number in range(count)
    ]
    await asyncio.gather(*map(world.runs.create, news))


async def _time_operations(client: Runtime) -> list[float]:
    """Return the seconds that each of `OPERATIONS` takes, and check what each finds."""
    world = client.world
    await _add_due(world, DUE)
    claim, claims = await _timed(world.queue.claim([DEFINITION], 100, _LEASE_MS))
    await asyncio.gather(*(world.runs.delete(each.run.uid) for each in claims))
    page, newest = await _timed(client.list())
    search, blocked = await _timed(client.list(status=Status.BLOCKED))
    inbox, requests = await _timed(client.approvals())
    found = (len(claims), bool(newest), len(blocked), len(requests))
    if found != (DUE, True, 0, 1):
        raise RuntimeError(f"The operations found {found}.")
    return [claim, page, search, inbox]


async def _timed(operation: Awaitable[T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = await operation
    return time.perf_counter() - began, result


def _start_worker(backend: str, url: str) -> tuple[float, float]:
    """Return the seconds until a new worker has opened the store and is idle, and its memory."""
    definition = "benchmarks.contenders.ours:steps"
    with Child("benchmarks.workers:worker", definition, backend, url) as worker:
        return worker.ask("seconds"), worker.ask("megabytes")
