"""No library: each step is one synced write of its result, through the database's usual async
driver.
"""

import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from typing import Any

from benchmarks.work import Run, effect

Write = Callable[[bytes], Awaitable[object]]


@asynccontextmanager
async def contender(backend: str, url: str) -> AsyncIterator[Run]:
    async with WRITERS[backend](url) as write:

        async def run(count: int) -> int:
            total = 0
            for _ in range(count):
                await write(result := effect().encode())
                total += len(result)
            return total

        yield run


@asynccontextmanager
async def _postgres(url: str) -> AsyncIterator[Write]:
    import asyncpg

    async def keep_session(connection: object) -> None:
        """Replaces the pool's reset query, which would cost a second round trip."""

    async with asyncpg.create_pool(url, min_size=10, max_size=10, reset=keep_session) as pool:
        await pool.execute("CREATE TABLE bare (id bigserial PRIMARY KEY, payload bytea NOT NULL)")
        yield lambda payload: pool.execute("INSERT INTO bare (payload) VALUES ($1)", payload)


@asynccontextmanager
async def _sqlite(path: str) -> AsyncIterator[Write]:
    """It blocks the event loop, which no library may do, and so saves the hop to a thread."""
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE bare (payload)"
        )

        async def write(payload: bytes) -> None:
            database.execute("INSERT INTO bare VALUES (?)", (payload,))

        yield write


@asynccontextmanager
async def _redis(url: str) -> AsyncIterator[Write]:
    from redis.asyncio import Redis

    async with Redis.from_url(url) as client:
        yield lambda payload: client.xadd("bare", {"payload": payload})


@asynccontextmanager
async def _mongodb(url: str) -> AsyncIterator[Write]:
    from pymongo import AsyncMongoClient

    client: AsyncMongoClient[Any] = AsyncMongoClient(url, w=1, journal=True)
    async with client:
        collection = client["bare"]["bare"]
        yield lambda payload: collection.insert_one({"payload": payload})


WRITERS = {"postgres": _postgres, "sqlite": _sqlite, "redis": _redis, "mongodb": _mongodb}
