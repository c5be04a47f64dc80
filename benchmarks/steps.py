"""Steps a second on Postgres, beside a bare committed INSERT with the same concurrency.

Starts a throwaway server with its default durability. The two sides take turns, and the medians are printed.
"""

import argparse
import asyncio
import os
import platform
import statistics
import time
from collections.abc import Awaitable, Callable

import asyncpg

from backends import open_world
from conformance.servers import Postgres
from harness import Runtime, step, workflow

PAYLOAD = "x" * 200
SHAPES = {"chain": (1, 500), "fleet": (100, 20)}
"""How many runs at once, and how many steps in each."""


@step
async def work(number: int) -> str:
    return PAYLOAD


@workflow
async def steps(count: int) -> int:
    return sum([len(await work(number)) for number in range(count)])


async def rate(one: Callable[[int], Awaitable[None]], runs: int, count: int) -> float:
    began = time.perf_counter()
    await asyncio.gather(*(one(count) for _ in range(runs)))
    return runs * count / (time.perf_counter() - began)


async def keep_session(connection: object) -> None:
    """Replaces the pool's reset query, which would cost the bare side a second round trip."""


async def measure(url: str, rounds: int) -> None:
    async with (
        asyncpg.create_pool(url, min_size=10, max_size=10, reset=keep_session) as pool,
        Runtime(steps, world=open_world("postgres", url=url, namespace="bench")) as runtime,
    ):
        await pool.execute("CREATE TABLE bare (id bigserial PRIMARY KEY, payload bytea NOT NULL)")

        async def bare(count: int) -> None:
            for _ in range(count):
                await pool.execute("INSERT INTO bare (payload) VALUES ($1)", PAYLOAD.encode())

        async def durable(count: int) -> None:
            if await (await runtime.start(steps, count)).result() != count * len(PAYLOAD):
                raise RuntimeError("A run gave a wrong result.")

        version = await pool.fetchval("SHOW server_version")
        print(f"Postgres {version}, Python {platform.python_version()}, {os.cpu_count()} cores, {rounds} rounds")
        print(f"{'':6}{'INSERT/s':>10}{'steps/s':>10}{'ratio':>8}  range of ratios")
        for name, shape in SHAPES.items():
            # The first round warms the connections and their plans.
            pairs = [(await rate(bare, *shape), await rate(durable, *shape)) for _ in range(rounds + 1)][1:]
            floor, ours = map(statistics.median, zip(*pairs, strict=True))
            ratios = [second / first for first, second in pairs]
            print(
                f"{name:6}{floor:10,.0f}{ours:10,.0f}{statistics.median(ratios):8.2f}"
                f"  {min(ratios):.2f} to {max(ratios):.2f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with Postgres() as server:
        asyncio.run(measure(server.url, rounds))
