"""The loop that keeps a backend listening for the hints of other processes."""

import asyncio
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from world import Hints, WorldError

logger = logging.getLogger("durable_world")

SHORTEST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 5.0
_CANCEL_AGAIN_SECONDS = 1.0


class Listener(ABC):
    """A task that passes a database's notifications on to `Hints`, and reconnects with backoff.

    A subclass says how to listen on one connection. Hints only cut latency, so a failure here is
    logged and never fails a request: waiters poll until the connection is back.
    """

    def __init__(self, database_name: str, hints: Hints) -> None:
        self.sender = secrets.token_hex(6)
        """This World's name in the notifications that it sends."""
        self._database_name = database_name
        self._hints = hints
        self._task: asyncio.Task[None] | None = None
        self._delay = SHORTEST_RETRY_SECONDS
        self._has_tried = asyncio.Event()
        self._first_error: WorldError | None = None
        self._has_given_up = False

    @abstractmethod
    async def _listen(self) -> None:
        """Connect, call `_on_connected`, and pass hints on until the connection is lost.

        The loop calls this again after a delay, whether it returned or raised.
        """

    @abstractmethod
    def _translate(self, error: Exception) -> WorldError:
        """Return the contract's error for one that `_listen` raised, with no secret in it."""

    def start(self) -> None:
        name = f"durable-world {self._database_name.lower()} listener"
        self._task = asyncio.create_task(self._keep_listening(), name=name)

    async def first_attempt(self) -> WorldError | None:
        """Wait until the first attempt has connected or ended, and return its error, if any."""
        await self._has_tried.wait()
        return self._first_error

    async def close(self) -> None:
        await cancel_and_wait([self._task])

    def notification(self, topics: Sequence[str]) -> str | None:
        """Return the text that tells other Worlds of these topics, or None if there are none."""
        if not topics:
            return None
        return " ".join((self.sender, *topics))

    def _on_notification(self, text: str) -> None:
        sender, *topics = text.split(" ")
        # This World's own hints were published when its writes returned.
        if sender != self.sender:
            for topic in topics:
                self._hints.publish(topic)

    def _on_connected(self) -> None:
        self._delay = SHORTEST_RETRY_SECONDS
        if self._has_tried.is_set():
            # Hints were lost while there was no connection.
            self._hints.publish_all()
        self._has_tried.set()

    async def _keep_listening(self) -> None:
        while not self._has_given_up:
            try:
                await self._listen()
            except Exception as error:
                self._on_failure(self._translate(error))
            self._has_tried.set()
            await asyncio.sleep(self._delay)
            self._delay = min(self._delay * 2, LONGEST_RETRY_SECONDS)

    def _on_failure(self, error: WorldError) -> None:
        level = logging.DEBUG
        if not self._has_tried.is_set():
            level = logging.WARNING
            self._first_error = error
        logger.log(level, "Polling until %s hints can be heard. %s", self._database_name, error)


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any] | None]) -> None:
    """Cancel the tasks again and again until they have ended.

    Once is not enough: on Python 3.11, a driver's `wait_for` can swallow a cancellation.
    """
    running = {task for task in tasks if task is not None}
    while running:
        for task in running:
            task.cancel()
        _, running = await asyncio.wait(running, timeout=_CANCEL_AGAIN_SECONDS)
