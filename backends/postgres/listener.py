"""Hints between processes, by LISTEN and NOTIFY.

A notification is its sender's name and then topics, with spaces.
"""

import asyncio
import logging
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from backends.postgres.errors import translate
from backends.postgres.options import CLOSE_SECONDS, CONNECT_SECONDS, Options
from backends.postgres.pools import BorrowedPool, Connection, connect
from world import Hints, Invalid, WakeUp

logger = logging.getLogger("durable_world")

PING_SECONDS = 15.0
RETRY_SECONDS = (0.05, 5.0)
SPARE_CONNECTIONS = 4
"""The application's pool lends a connection for listening only if it has this many more to hand
out.
"""


class Listener:
    def __init__(self, options: Options, channel: str, hints: Hints) -> None:
        self._options = options
        self._channel = channel
        self._hints = hints
        self._sender = secrets.token_hex(6)
        self._task: asyncio.Task[None] | None = None

    def notification(self, topics: Sequence[str]) -> str | None:
        return " ".join((self._sender, *topics)) if topics else None

    async def start(self, *, behind_pooler: bool) -> None:
        """Return once it listens or has failed to. Only a wrong `listen_url` is an error."""
        # Through a pooler LISTEN succeeds, hears nothing, and stays behind in a session that others
        # get.
        if behind_pooler and self._options.listen_url is None:
            logger.info(
                "Postgres is behind a pooler, so workers poll. Set WORKFLOW_POSTGRES_LISTEN_URL "
                "for hints."
            )
            return
        first: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(
            self._keep_listening(first), name="durable-world postgres listener"
        )
        error = await first
        if isinstance(error, Invalid) and self._options.listen_url is not None:
            raise Invalid(f"WORKFLOW_POSTGRES_LISTEN_URL is wrong. {error}")

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_listening(self, first: "asyncio.Future[Exception | None]") -> None:
        shortest, longest = RETRY_SECONDS
        delay = shortest
        while True:
            failure = None
            try:
                async with AsyncExitStack() as stack:
                    lost = WakeUp()
                    async with asyncio.timeout(CONNECT_SECONDS):
                        connection = await self._listen(stack, lost)
                    if connection is not None:
                        delay = shortest
                        self._hints.publish_all()
                        if not first.done():
                            first.set_result(None)
                        await _watch(connection, lost)
            except Exception as error:
                failure = translate(error, self._options.location)
                level = logging.WARNING if not first.done() else logging.DEBUG
                logger.log(level, "Polling until Postgres hints can be heard. %s", failure)
            if not first.done():
                first.set_result(failure)
            await asyncio.sleep(delay)
            delay = min(delay * 2, longest)

    async def _listen(self, stack: AsyncExitStack, lost: WakeUp) -> "Connection | None":
        def on_loss(connection: object) -> None:
            lost.notify()

        if url := self._options.listen_url or self._options.url:
            connection = await connect(url, direct=False)
            stack.callback(connection.terminate)
        else:
            assert self._options.pool is not None
            pool = BorrowedPool(self._options.pool)
            if pool.room <= SPARE_CONNECTIONS:
                return None
            connection = await pool.acquire()
            stack.push_async_callback(pool.release, connection, reusable=True)
            if pool.room < SPARE_CONNECTIONS:
                return None
            # Ending the session is the one way to leave no LISTEN or callback behind, whatever the
            # pool's reset does.
            stack.push_async_callback(_end_borrowed, connection)
        connection.add_termination_listener(on_loss)
        await connection.add_listener(self._channel, self._on_notification)
        return connection

    def _on_notification(self, connection: object, pid: int, channel: str, payload: object) -> None:
        sender, *topics = str(payload).split(" ")
        # This World's own hints were published when its writes returned.
        if sender != self._sender:
            for topic in topics:
                self._hints.publish(topic)


async def _watch(connection: Connection, lost: WakeUp) -> None:
    """Raises when the connection is lost.

    A link that died in silence shows only when something is sent.
    """
    while True:
        await lost.wait(PING_SECONDS)
        await connection.execute("SELECT 1", timeout=CONNECT_SECONDS)


async def _end_borrowed(connection: Connection) -> None:
    with suppress(Exception):
        await connection.close(timeout=CLOSE_SECONDS)
