"""Hints between processes, by LISTEN and NOTIFY. The functions in sql/ send the notifications."""

import asyncio
import logging
from contextlib import AsyncExitStack

from backends.listener import Listener
from backends.postgres.database import (
    CONNECT_SECONDS,
    Connection,
    Options,
    Pool,
    PooledConnection,
    connect,
    disconnect,
    release,
)
from backends.postgres.errors import translate
from world import Hints, Invalid, WakeUp, WorldError

logger = logging.getLogger("durable_world")

PING_SECONDS = 15.0
SPARE_CONNECTIONS = 4
"""The listener borrows from the application's pool only if that leaves this many connections."""


class PostgresListener(Listener):
    """Listens on the namespace's channel, over its own connection or one of the application's."""

    def __init__(self, options: Options, channel: str, hints: Hints) -> None:
        super().__init__("Postgres", hints)
        self._options = options
        self._channel = channel

    async def open(self, *, behind_pooler: bool) -> None:
        """Start listening, and wait for the first attempt. Only a wrong `listen_url` raises."""
        # Through a pooler, LISTEN succeeds, hears nothing, and stays behind in a shared session.
        if behind_pooler and self._options.listen_url is None:
            logger.info(
                "Postgres is behind a pooler, so workers poll. Set WORKFLOW_POSTGRES_LISTEN_URL "
                "for hints."
            )
            return
        self.start()
        error = await self.first_attempt()
        if isinstance(error, Invalid) and self._options.listen_url is not None:
            raise Invalid(f"WORKFLOW_POSTGRES_LISTEN_URL is wrong. {error}")

    async def _listen(self) -> None:
        lost = WakeUp()
        async with AsyncExitStack() as stack:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._connect(stack)
                if connection is None:
                    return
                connection.add_termination_listener(lambda _: lost.notify())
                await connection.add_listener(self._channel, self._on_notify)
            self._on_connected()
            while True:
                await lost.wait(PING_SECONDS)
                # A link that has died silently shows only when something is sent.
                await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)

    def _translate(self, error: Exception) -> WorldError:
        return translate(error, self._options.location)

    def _on_notify(self, connection: object, pid: int, channel: str, payload: object) -> None:
        self._on_notification(str(payload))

    async def _connect(self, stack: AsyncExitStack) -> "Connection | PooledConnection | None":
        """Return a connection that `stack` closes, or None if the pool cannot spare one."""
        url = self._options.listen_url or self._options.url
        if url:
            connection = await connect(url)
            stack.callback(connection.terminate)
            return connection
        pool = self._options.pool
        assert pool is not None
        if _available(pool) <= SPARE_CONNECTIONS:
            return None
        borrowed = await pool.acquire()
        stack.push_async_callback(release, pool, borrowed)
        if _available(pool) < SPARE_CONNECTIONS:
            return None
        # Only ending the session leaves no LISTEN or callback behind, whatever the pool resets.
        stack.push_async_callback(disconnect, borrowed)
        return borrowed


def _available(pool: Pool) -> int:
    """Return how many more connections the pool could hand out now."""
    return pool.get_max_size() - pool.get_size() + pool.get_idle_size()
