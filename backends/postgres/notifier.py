"""Sending hints to other processes, after the commits that they tell of.

A transaction that has run NOTIFY holds a server-wide lock from before its commit until that is on
disk. Writes that sent their own hints would therefore commit one at a time, across all workers. A
transaction that only notifies writes nothing to disk, and holds the lock for an instant.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from backends.listener import Listener, cancel_and_wait
from backends.postgres.database import CLOSE_SECONDS, Database
from world import WorldError

_TOPICS_A_NOTIFICATION = 200
"""A notification holds less than 8,000 bytes, and a topic with its space takes at most 39."""


class Notifier:
    """Sends topics in the background. Those that come up during one request share the next."""

    def __init__(self, database: Database, channel: str, listener: Listener) -> None:
        self._database = database
        self._channel = channel
        self._listener = listener
        self._topics: dict[str, None] = {}
        self._sender: asyncio.Task[None] | None = None

    def notify(self, topics: Iterable[str]) -> None:
        for topic in topics:
            self._topics[topic] = None
        if self._topics and self._sender is None:
            self._sender = asyncio.Task(self._send_all(), name="durable-world postgres notifier")

    async def close(self) -> None:
        """Send what is left, so that a process which writes and exits still wakes a worker."""
        sender = self._sender
        if sender is not None:
            try:
                await asyncio.wait([sender], timeout=CLOSE_SECONDS)
            finally:
                await cancel_and_wait([sender])

    async def _send_all(self) -> None:
        try:
            while self._topics:
                topics, self._topics = list(self._topics), {}
                texts = [
                    self._listener.notification(topics[start : start + _TOPICS_A_NOTIFICATION])
                    for start in range(0, len(topics), _TOPICS_A_NOTIFICATION)
                ]
                # A hint may be lost, as every waiter also polls.
                with suppress(WorldError):
                    await self._database.fetch(
                        "SELECT pg_notify($1, each) FROM unnest($2::text[]) each",
                        self._channel,
                        texts,
                    )
        finally:
            self._sender = None
