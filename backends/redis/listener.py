"""Hints between processes, by publish and subscribe.

A message is its sender's name and then topics, with spaces.
"""

import asyncio
import logging
import secrets
from collections.abc import Sequence

from redis.asyncio.connection import AbstractConnection

from backends.redis.client import Client, disconnect
from backends.redis.errors import translate
from backends.redis.options import CONNECT_SECONDS
from world import Hints

logger = logging.getLogger("durable_world")

PING_SECONDS = 15.0
RETRY_SECONDS = (0.05, 5.0)


class Listener:
    def __init__(self, client: Client, channel: str, hints: Hints) -> None:
        self._client = client
        self._channel = channel
        self._hints = hints
        self._sender = secrets.token_hex(6)
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def message(self, topics: Sequence[str]) -> bytes:
        return " ".join((self._sender, *topics)).encode() if topics else b""

    async def start(self) -> None:
        """Return once it listens or has failed to."""
        self._task = asyncio.create_task(
            self._keep_listening(), name="durable-world redis listener"
        )
        await self._tried.wait()

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _keep_listening(self) -> None:
        shortest, longest = RETRY_SECONDS
        delay = shortest
        while True:
            try:
                connection = await self._client.connect()
                try:
                    async with asyncio.timeout(CONNECT_SECONDS):
                        await connection.send_command("SUBSCRIBE", self._channel)
                        await connection.read_response()
                    delay = shortest
                    self._hints.publish_all()
                    self._tried.set()
                    await self._listen(connection)
                finally:
                    await disconnect(connection)
            except Exception as error:
                level = logging.DEBUG if self._tried.is_set() else logging.WARNING
                logger.log(
                    level,
                    "Polling until Redis hints can be heard. %s",
                    translate(error, self._client.location),
                )
            self._tried.set()
            await asyncio.sleep(delay)
            delay = min(delay * 2, longest)

    async def _listen(self, connection: AbstractConnection) -> None:
        """Raises when the connection is lost.

        A link that died in silence shows only when something is sent.
        """
        while True:
            reply = await connection.read_response(timeout=PING_SECONDS)
            if reply is None:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await connection.send_command("PING")
                    reply = await connection.read_response()
            if reply[0] == b"message":
                sender, *topics = reply[2].decode(errors="replace").split(" ")
                # This World's own hints were published when its writes returned.
                if sender != self._sender:
                    for topic in topics:
                        self._hints.publish(topic)
