"""DBOS, in the fastest set-up that we found with every commit synced.

Workflows are sync and called directly, so there is no queue and no polling. A few threads take the
runs in turn, which beat both a thread for each run and async workflows. The pool does not ping
before each use, which saves a round trip. SQLite is moved from its rollback journal, which DBOS
leaves on, to WAL with synchronous=FULL.
"""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from dbos import DBOS
from sqlalchemy import Engine, event

from benchmarks.work import Run, effect


@DBOS.step()
def work(number: int) -> str:
    return effect()


@DBOS.workflow()
def steps(count: int) -> int:
    return sum(len(work(number)) for number in range(count))


@event.listens_for(Engine, "connect")
def _use_synced_wal(connection: object, record: object) -> None:
    if isinstance(connection, sqlite3.Connection):
        connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL")


@asynccontextmanager
async def contender(backend: str, url: str, width: int) -> AsyncIterator[Run]:
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url if backend == "postgres" else f"sqlite:///{url}",
            "db_engine_kwargs": {"pool_pre_ping": False},
            "sys_db_pool_size": max(width, 20),
            "enable_otlp": False,
            "log_level": "ERROR",
        }
    )
    try:
        DBOS.launch()
        with ThreadPoolExecutor(width) as threads:

            async def run(count: int) -> int:
                return await asyncio.wrap_future(threads.submit(steps, count))

            yield run
    finally:
        DBOS.destroy()
