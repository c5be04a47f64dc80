"""Hints between processes, through a small capped collection that each World tails."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pymongo import CursorType, WriteConcern
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from backends.mongodb.documents import new_mark
from backends.mongodb.errors import BAD_VALUE, translate
from backends.mongodb.options import CLOSE_SECONDS, CONNECT_SECONDS
from backends.mongodb.requests import end
from backends.mongodb.space import HINTS, Space
from world import Hints, WorldError

logger = logging.getLogger("durable_world")

AWAIT_SECONDS = 2.0
RETRY_SECONDS = (0.05, 5.0)
SMALLEST_POOL = 5
"""Listening holds a connection, which a smaller pool cannot spare."""
_TOPICS_AT_ONCE = 500


class Relay:
    def __init__(self, space: Space, hints: Hints) -> None:
        self._space = space
        self._hints = hints
        self._collection = space.database.get_collection(
            HINTS, write_concern=WriteConcern(1, j=False), read_concern=ReadConcern("local")
        )
        self._name = new_mark()
        self._unsent: set[str] = set()
        self._is_capped = True
        self._sender: asyncio.Task[None] | None = None
        self._listener: asyncio.Task[None] | None = None

    def start(self) -> None:
        if (
            self._space.database.client.options.pool_options.max_pool_size or SMALLEST_POOL
        ) >= SMALLEST_POOL:
            self._listener = asyncio.create_task(
                self._keep_listening(), name="durable-world mongodb listener"
            )

    async def close(self) -> None:
        """The last hints get a moment to leave, so that a process that sends and exits still wakes
        a worker.
        """
        try:
            if self._sender is not None:
                await asyncio.wait([self._sender], timeout=CLOSE_SECONDS)
        finally:
            await end([self._sender, self._listener])

    def tell(self, topics: Iterable[str]) -> None:
        """Never waits. Hints that arrive while an insert is in flight share the next."""
        if self._is_capped and not self._space.requests.closed:
            self._unsent.update(topics)
            if self._unsent and self._sender is None:
                self._sender = asyncio.create_task(
                    self._send_all(), name="durable-world mongodb hints"
                )

    async def _send_all(self) -> None:
        try:
            while self._unsent:
                await self._send(
                    [self._unsent.pop() for _ in range(min(len(self._unsent), _TOPICS_AT_ONCE))]
                )
        except WorldError:
            self._unsent.clear()
        finally:
            self._sender = None

    async def _send(self, topics: list[str]) -> None:
        hint = {"ns": self._space.name, "sender": self._name, "topics": topics}
        await self._space.requests.send(lambda: self._collection.insert_one(hint))

    async def _keep_listening(self) -> None:
        shortest, longest = RETRY_SECONDS
        delay = shortest
        # This World's own hints were published when its writes returned.
        others = {"ns": self._space.name, "sender": {"$ne": self._name}}
        while self._is_capped:
            # A cursor starts at the oldest hint that is kept, which covers a short gap and does no
            # harm.
            cursor = self._collection.find(
                others, cursor_type=CursorType.TAILABLE_AWAIT, batch_size=10_000
            )
            try:
                await self._hear(cursor.max_await_time_ms(int(AWAIT_SECONDS * 1000)))
                while cursor.alive:
                    delay = shortest
                    await self._hear(cursor)
            except Exception as error:
                if isinstance(error, OperationFailure) and error.code == BAD_VALUE:
                    self._is_capped = False
                    logger.warning(
                        "Workers poll, as the collection %s is not capped. Run convertToCapped.",
                        HINTS,
                    )
                logger.debug(
                    "Polling until MongoDB hints can be heard. %s",
                    translate(error, self._space.location),
                )
            finally:
                with suppress(Exception):
                    async with asyncio.timeout(CLOSE_SECONDS):
                        await cursor.close()
            self._hints.publish_all()
            await asyncio.sleep(delay)
            delay = min(delay * 2, longest)

    async def _hear(self, cursor: Any) -> None:
        """The server answers within `AWAIT_SECONDS` even with no news, so silence means a dead
        link.
        """
        async with asyncio.timeout(AWAIT_SECONDS + CONNECT_SECONDS):
            hint = await anext(cursor, None)
        for topic in hint["topics"] if hint else ():
            self._hints.publish(topic)
