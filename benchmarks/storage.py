"""Throwaway storage for each backend, with every commit synced."""

import asyncio
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import asyncpg

from backends import open_world
from conformance.servers import MongoDB, Postgres, Redis
from world import World

NAMES = {
    "postgres": "Postgres",
    "local": "Local files",
    "turso": "Turso file",
    "redis": "Redis",
    "mongodb": "MongoDB",
}


@contextmanager
def storage(backend: str) -> Iterator[Callable[[], str]]:
    """Yields a function that gives the URL or path of a new database.

    On Redis and MongoDB it is always the same.
    """
    numbers = itertools.count()
    if backend == "postgres":
        with Postgres() as postgres:
            yield lambda: asyncio.run(_new_database(postgres.url, f"bench_{next(numbers)}"))
    elif backend in ("redis", "mongodb"):
        with Redis() if backend == "redis" else MongoDB() as server:
            yield lambda: server.url
    else:
        # Beside the servers' data, on the disk that TMPDIR names.
        with tempfile.TemporaryDirectory(prefix="durable-world-bench-") as directory:
            yield lambda: f"{directory}/{next(numbers)}"


def world_at(backend: str, url: str, namespace: str = "bench") -> World:
    return open_world(
        backend, namespace=namespace, **{"data_dir" if backend == "local" else "url": url}
    )


async def _new_database(url: str, name: str) -> str:
    connection = await asyncpg.connect(url)
    try:
        await connection.execute(f"CREATE DATABASE {name}")
    finally:
        await connection.close()
    return f"{url.rpartition('/')[0]}/{name}"
