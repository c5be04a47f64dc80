"""Sending hints to other processes in the background, after the commits that they tell of."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable

from backends.listener import cancel_and_wait
from world import WorldError


class Notifier:
    """Passes topics to `send`, up to `batch` at a time, without delaying the writer.

    The topics that come up during one request share the next. A hint may be lost, as every waiter
    also polls.
    """

    def __init__(self, send: Callable[[list[str]], Awaitable[object]], batch: int) -> None:
        self._send = send
        self._batch = batch
        self._topics: dict[str, None] = {}
        self._sender: asyncio.Task[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._sender is None

    def notify(self, topics: Iterable[str]) -> None:
        for topic in topics:
            self._topics[topic] = None
        if self._topics and self._sender is None:
            # This bypasses the loop's task factory, as an eager task could end before it is noted.
            self._sender = asyncio.Task(self._send_all(), name="durable-world notifier")

    async def close(self, seconds: float) -> None:
        """Wait for the last hints, so that a process which writes and exits wakes a worker."""
        sender = self._sender
        if sender is not None:
            try:
                await asyncio.wait([sender], timeout=seconds)
            finally:
                await cancel_and_wait([sender])

    async def _send_all(self) -> None:
        try:
            while self._topics:
                topics = list(itertools.islice(self._topics, self._batch))
                for topic in topics:
                    del self._topics[topic]
                await self._send(topics)
        except WorldError:
            self._topics.clear()
        finally:
            self._sender = None
