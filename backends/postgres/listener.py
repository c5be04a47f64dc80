"""Hints between processes, by LISTEN and NOTIFY.

A transaction that has run NOTIFY holds a server-wide lock from before its commit until that is on
disk. Writes that sent their own hints would therefore commit one at a time, across all workers. So
hints go in a transaction of their own, which writes nothing and holds the lock for an instant.
"""

import asyncio
import logging
import secrets
from contextlib import AsyncExitStack, suppress

from backends.listener import Listener
from backends.notifier import Notifier
from backends.postgres.connecting import CONNECT_SECONDS, Connection
from backends.postgres.database import (
    CLOSE_SECONDS,
    Database,
    Options,
    Pool,
    PooledConnection,
    disconnect,
    release,
)
from backends.postgres.errors import translate
from world import Hints, Invalid, WakeUp, WorldError

logger = logging.getLogger("durable_world")

PING_SECONDS = 15.0
TRIAL_SECONDS = 2.0
SPARE_CONNECTIONS = 4
"""The listener borrows from the application's pool only if that leaves this many connections."""
_TOPICS_A_NOTIFICATION = 200
"""A notification holds less than 8,000 bytes, and a topic with its space takes at most 39."""
_DEAF = (
    "WORKFLOW_POSTGRES_LISTEN_URL leads to a pooler that passes no notifications on, so workers "
    "poll; set it to the address of the server itself, or of a pooler in session mode."
)


class PostgresListener(Listener):
    """Listens on the namespace's channel, over its own connection or one of the application's."""

    def __init__(self, options: Options, channel: str, hints: Hints) -> None:
        super().__init__("Postgres", hints)
        self._options = options
        self._channel = channel
        self._connector = options.listen_connector or options.connector
        self.notifier = Notifier(self._send, _TOPICS_A_NOTIFICATION)

    async def open(self, database: Database) -> None:
        """Start listening, and wait for the first attempt. Only a wrong `listen_url` raises."""
        self._database = database
        # Through a pooler, LISTEN succeeds, hears nothing, and stays behind in a shared session.
        if database.behind_pooler and self._options.listen_connector is None:
            logger.info(
                "Postgres is behind a pooler, so workers poll. Set WORKFLOW_POSTGRES_LISTEN_URL "
                "for hints."
            )
            return
        self.start()
        error = await self.first_attempt()
        if isinstance(error, Invalid) and self._options.listen_connector is not None:
            raise Invalid(f"WORKFLOW_POSTGRES_LISTEN_URL is wrong. {error}")

    async def close(self) -> None:
        try:
            await self.notifier.close(CLOSE_SECONDS)
        finally:
            await super().close()

    async def _send(self, topics: list[str]) -> None:
        text = self.notification(topics)
        await self._database.fetch("SELECT pg_notify($1, $2)", self._channel, text)

    async def _listen(self) -> None:
        lost = WakeUp()
        async with AsyncExitStack() as stack:
            connection = await self._connect(stack)
            if connection is None:
                return
            if self._options.listen_connector is not None and not await self._can_hear(connection):
                self._has_given_up = True
                logger.warning(_DEAF)
                return
            async with asyncio.timeout(CONNECT_SECONDS):
                connection.add_termination_listener(lambda _: lost.notify())
                await connection.add_listener(self._channel, self._on_notify)
            self._on_connected()
            while True:
                await lost.wait(PING_SECONDS)
                # A link that has died silently shows only when something is sent.
                await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)

    async def _can_hear(self, connection: "Connection | PooledConnection") -> bool:
        """Return whether notifications reach this connection.

        A proxy shows by its process id, but one that gives its client a whole session works. So a
        notification is tried, on a channel that it does no harm to leave in a shared session.
        """
        channel = f"durable_world_trial_{secrets.token_hex(8)}"
        heard = asyncio.Event()
        async with asyncio.timeout(CONNECT_SECONDS):
            is_direct = f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
            if await connection.execute(is_direct) == "SELECT 1":
                return True
            await connection.add_listener(channel, lambda *_: heard.set())
        await self._database.fetch(f"NOTIFY {channel}", mode="script")
        with suppress(TimeoutError):
            await asyncio.wait_for(heard.wait(), TRIAL_SECONDS)
        if heard.is_set():
            return True
        # A link that was lost meanwhile raises here, and so is not taken for a pooler.
        await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)
        return heard.is_set()

    def _translate(self, error: Exception) -> WorldError:
        return translate(error, self._options.location)

    def _on_notify(self, connection: object, pid: int, channel: str, payload: object) -> None:
        self._on_notification(str(payload))

    async def _connect(self, stack: AsyncExitStack) -> "Connection | PooledConnection | None":
        """Return a connection that `stack` closes, or None if the pool cannot spare one."""
        if self._connector is not None:
            connection = await self._connector.connect()
            stack.callback(connection.terminate)
            return connection
        pool = self._options.pool
        assert pool is not None
        if _available(pool) <= SPARE_CONNECTIONS:
            return None
        borrowed = await pool.acquire(timeout=CONNECT_SECONDS)
        stack.push_async_callback(release, pool, borrowed)
        if _available(pool) < SPARE_CONNECTIONS:
            return None
        # Only ending the session leaves no LISTEN or callback behind, whatever the pool resets.
        stack.push_async_callback(disconnect, borrowed)
        return borrowed


def _available(pool: Pool) -> int:
    """Return how many more connections the pool could hand out now."""
    return pool.get_max_size() - pool.get_size() + pool.get_idle_size()
