"""What a conversation takes in storage once its chunks are dropped, beside its text's length."""

import asyncio
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import asyncpg
from pymongo import AsyncMongoClient
from redis.asyncio import Redis

from benchmarks import chat
from benchmarks.report import at_most
from benchmarks.storage import world_at
from harness import Runtime

AGENT = chat.agent()


async def measure(backend: str, url: str, turns: int) -> list[str]:
    ahead = 0.0
    async with Runtime(
        AGENT, world=world_at(backend, url), clock=lambda: time.time() + ahead
    ) as runtime:
        session = await runtime.session(AGENT)
        empty = await SIZES[backend](url)
        await chat.talk(session, turns)
        # The last turns' chunks outlast them by five minutes. Any message wakes the session, which
        # then drops them.
        ahead = 3600
        await session.cancel(queued=True)
        while (run := await runtime.world.runs.get(session.id)).streams or run.held:
            await asyncio.sleep(0.02)
        pages = [
            await runtime.world.events.read(run.uid, after)
            for after in range(0, run.last_seq, 1000)
        ]
    events = sum(len(event.payload) for page in pages for event in page)
    stored, text = await SIZES[backend](url) - empty, turns * 2 * chat.TEXT_BYTES
    return [f"{text:,}", f"{events:,}", f"{stored:,}", at_most(stored / text, 1.5)]


async def _postgres(url: str) -> int:
    """Tables and indexes, less the dead rows whose space later writes reuse."""
    connection = await asyncpg.connect(url)
    try:
        tables = [
            name
            for (name,) in await connection.fetch(
                "SELECT relid::regclass::text FROM pg_stat_user_tables"
            )
        ]
        await connection.execute(f"VACUUM FULL {', '.join(tables)}")
        return int(
            await connection.fetchval(
                "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
            )
        )
    finally:
        await connection.close()


async def _local(path: str) -> int:
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


async def _turso(path: str) -> int:
    """The pages in use."""
    with closing(sqlite3.connect(path)) as database:
        used = "(page_count - freelist_count) * page_size"
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(database.execute(f"SELECT {used} FROM {pragmas}").fetchone()[0])


async def _redis(url: str) -> int:
    async with Redis.from_url(url) as client:
        return sum([await client.memory_usage(key, samples=0) async for key in client.scan_iter()])


async def _mongodb(url: str) -> int:
    """Documents, before the server compresses them.

    Left out are indexes and the capped collection of hints.
    """
    client: AsyncMongoClient[Any] = AsyncMongoClient(url)
    async with client:
        names = ("durable_world_runs", "durable_world_pieces")
        return sum(
            [(await client["durable_world"].command("collStats", name))["size"] for name in names]
        )


SIZES = {
    "postgres": _postgres,
    "local": _local,
    "turso": _turso,
    "redis": _redis,
    "mongodb": _mongodb,
}
