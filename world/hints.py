"""Hints cut latency and nothing else: any of them may be lost, so every waiter also polls.

One `Hints` serves a whole World, so a backend needs one listener however many tasks wait.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DUE = "due"
"""The topic that says that some run may be claimable now."""


def inbox_topic(uid: str) -> str:
    """Return the topic that says that this run got a message."""
    return f"inbox:{uid}"


def run_topic(uid: str) -> str:
    """Return the topic that says that this run's log or a stream changed, or it was deleted."""
    return f"run:{uid}"


class WakeUp:
    """A wake-up for one task.

    A notification while nobody waits is kept for the next wait, so none is missed.
    """

    __slots__ = ("_is_pending", "_waiter")

    def __init__(self) -> None:
        self._is_pending = False
        self._waiter: asyncio.Future[None] | None = None

    def notify(self) -> None:
        self._is_pending = True
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        """Return at the next notification, or after `timeout` seconds."""
        if not self._is_pending:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = None
            if timeout is not None:
                timer = loop.call_later(timeout, self.notify)
            try:
                await self._waiter
            finally:
                self._waiter = None
                if timer is not None:
                    timer.cancel()
        self._is_pending = False


class Hints:
    """Passes hints from a backend to the listeners in this process.

    Use it on the event loop's thread only.
    """

    def __init__(self) -> None:
        self._listeners: dict[str, list[Callable[[], None]]] = {}

    def publish(self, topic: str) -> None:
        for listener in self._listeners.get(topic, ()):
            listener()

    def publish_all(self) -> None:
        """Wake everyone, as after a gap in which hints were lost."""
        for topic in self.topics():
            self.publish(topic)

    def topics(self) -> list[str]:
        """Return the topics that have a listener now."""
        return list(self._listeners)

    @contextmanager
    def listen(self, topic: str, listener: Callable[[], None]) -> Iterator[None]:
        """Call `listener` at each hint.

        Start to listen before you read, or a change between the two is missed.
        """
        listeners = self._listeners.setdefault(topic, [])
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[topic]
