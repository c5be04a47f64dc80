"""Hints between processes, through a small capped collection that each World tails."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pymongo import CursorType, WriteConcern
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from backends.listener import Listener
from backends.mongodb.client import CLOSE_SECONDS, CONNECT_SECONDS
from backends.mongodb.errors import BAD_VALUE, translate
from backends.mongodb.namespace import HINTS, Namespace
from backends.notifier import Notifier
from world import Hints, WorldError

logger = logging.getLogger("durable_world")

AWAIT_SECONDS = 2.0
SMALLEST_POOL = 5
"""Listening holds a connection, which a smaller pool cannot spare."""
_TOPICS_AT_ONCE = 500


class MongoListener(Listener):
    """Tails the collection of hints, and inserts this World's hints into it in the background."""

    def __init__(self, namespace: Namespace, hints: Hints) -> None:
        super().__init__("MongoDB", hints)
        self._namespace = namespace
        self._collection = namespace.database.get_collection(
            HINTS, write_concern=WriteConcern(1, j=False), read_concern=ReadConcern("local")
        )
        self.notifier = Notifier(self._send, _TOPICS_AT_ONCE)

    def start(self) -> None:
        pool_size = self._namespace.database.client.options.pool_options.max_pool_size
        if not pool_size or pool_size >= SMALLEST_POOL:
            super().start()

    async def close(self) -> None:
        try:
            await self.notifier.close(CLOSE_SECONDS)
        finally:
            await super().close()

    def notify(self, topics: Iterable[str]) -> None:
        if not self._has_given_up and not self._namespace.requests.closed:
            self.notifier.notify(topics)

    async def _send(self, topics: list[str]) -> None:
        hint = {"ns": self._namespace.name, "sender": self.sender, "topics": topics}
        await self._namespace.requests.send(lambda: self._collection.insert_one(hint))

    async def _listen(self) -> None:
        # This World's own hints were published when its writes returned.
        others = {"ns": self._namespace.name, "sender": {"$ne": self.sender}}
        # A cursor starts at the oldest hint that is kept, which does no harm.
        cursor = self._collection.find(
            others, cursor_type=CursorType.TAILABLE_AWAIT, batch_size=10_000
        )
        try:
            await self._receive(cursor.max_await_time_ms(int(AWAIT_SECONDS * 1000)))
            if cursor.alive:
                self._on_connected()
            while cursor.alive:
                await self._receive(cursor)
        except OperationFailure as error:
            if error.code != BAD_VALUE:
                raise
            self._has_given_up = True
            logger.warning(
                "Workers poll, as the collection %s is not capped. Run convertToCapped.", HINTS
            )
        finally:
            with suppress(Exception):
                async with asyncio.timeout(CLOSE_SECONDS):
                    await cursor.close()

    def _translate(self, error: Exception) -> WorldError:
        return translate(error, self._namespace.location)

    async def _receive(self, cursor: Any) -> None:
        # The server answers within `AWAIT_SECONDS` even with no news, so silence means a dead link.
        async with asyncio.timeout(AWAIT_SECONDS + CONNECT_SECONDS):
            hint = await anext(cursor, None)
        if hint is not None:
            for topic in hint["topics"]:
                self._hints.publish(topic)
