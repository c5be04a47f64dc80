"""Where connections come from: our own pool, or the application's."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, cast

import asyncpg

from backends.postgres.errors import translate_connect
from backends.postgres.options import CLOSE_SECONDS, CONNECT_SECONDS
from backends.settings import redact
from world import Unavailable

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

# A firewall may forget an idle connection in silence, and the next request on it would hang until
# its timeout.
IDLE_SECONDS = 240


async def connect(url: str, *, direct: bool, synchronous_commit: str = "on") -> Connection:
    """Unless `direct`, the connection has no named statements, and no start-up settings that a
    pooler refuses.
    """
    settings = {
        "default_transaction_isolation": "read committed",
        "synchronous_commit": synchronous_commit,
    }
    try:
        return await asyncpg.connect(
            url,
            timeout=CONNECT_SECONDS,
            statement_cache_size=100 if direct else 0,
            max_cached_statement_lifetime=0,
            server_settings=settings if direct else None,
        )
    except Exception as error:
        raise translate_connect(error, redact(url)) from None


async def disconnect(connection: Connection) -> None:
    """Closing also cancels a query that was given up on, which would otherwise keep its place in a
    lock's queue.
    """
    try:
        with suppress(Exception):
            await connection.close(timeout=CLOSE_SECONDS)
    finally:
        connection.terminate()


class OwnPool:
    """Connects on demand. asyncpg's pool starts a task for each release, which a lone writer would
    wait for.
    """

    def __init__(self, url: str, size: int, *, direct: bool, synchronous_commit: str) -> None:
        self._dial = partial(connect, url, direct=direct, synchronous_commit=synchronous_commit)
        self._slots = asyncio.Semaphore(size)
        self._idle: list[tuple[Connection, float]] = []
        self._busy: set[Connection] = set()
        self._retiring: set[asyncio.Task[None]] = set()
        self._closed = False

    async def acquire(self) -> Connection:
        await self._slots.acquire()
        try:
            connection = self._take_idle() or await self._connect()
        except BaseException:
            self._slots.release()
            raise
        self._busy.add(connection)
        return connection

    async def release(self, connection: Connection, *, reusable: bool) -> None:
        self._busy.discard(connection)
        if self._closed:
            self._slots.release()
        elif reusable:
            self._idle.append((connection, time.monotonic()))
            self._slots.release()
        else:
            task = asyncio.create_task(
                self._retire(connection), name="durable-world postgres disconnect"
            )
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)

    def drop_idle(self) -> None:
        """After one connection failed, the others are likely to: each would cost a request to find
        out.
        """
        while self._idle:
            self._idle.pop()[0].terminate()

    async def close(self) -> None:
        self._closed = True
        self.drop_idle()
        for connection in self._busy:
            connection.terminate()
        await asyncio.gather(*self._retiring)

    def _take_idle(self) -> "Connection | None":
        while self._idle:
            connection, since = self._idle.pop()
            if not connection.is_closed() and time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.terminate()
        return None

    async def _connect(self) -> Connection:
        if not self._closed:
            connection = await self._dial()
            if not self._closed:
                return connection
            connection.terminate()
        raise Unavailable("The World was closed before the request was sent.")

    async def _retire(self, connection: Connection) -> None:
        try:
            await disconnect(connection)
        finally:
            self._slots.release()


class BorrowedPool:
    """The application's pool, which resets, replaces and closes its connections by its own rules."""

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    @property
    def room(self) -> int:
        """How many more connections it could hand out now."""
        return self._pool.get_max_size() - self._pool.get_size() + self._pool.get_idle_size()

    async def acquire(self) -> Connection:
        return cast(Connection, await self._pool.acquire())

    async def release(self, connection: Connection, *, reusable: bool) -> None:
        # The request's outcome is known by now, and the pool discards a connection that it cannot
        # reset.
        with suppress(Exception):
            await self._pool.release(cast(Any, connection), timeout=CLOSE_SECONDS)

    def drop_idle(self) -> None:
        """They are not ours to drop."""

    async def close(self) -> None:
        """It is not ours to close."""
