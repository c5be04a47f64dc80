"""Riding out an outage. Every request of the contract is safe to repeat."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar

from harness.host import logger
from harness.replay.loop import refuse_workflow_code
from world import Unavailable

T = TypeVar("T")

CLIENT_PATIENCE = 20.0
FOREVER = math.inf
PATIENCE: ContextVar[float] = ContextVar("durable_world.patience", default=FOREVER)
"""Cuts the patience of a client's calls in this context."""


class Outage:
    """One request's failures. `patience` is counted from the first."""

    def __init__(self, first: Unavailable, patience: float) -> None:
        logger.info("Storage is unavailable; retrying. %s", first)
        self._loop = asyncio.get_running_loop()
        self._give_up = self._loop.time() + (
            patience if patience == FOREVER else min(patience, PATIENCE.get())
        )
        self._pause = 0.02

    @property
    def is_too_long(self) -> bool:
        return self._loop.time() >= self._give_up

    async def pause(self) -> None:
        await asyncio.sleep(self._pause)
        self._pause = min(self._pause * 2, 1.0)


async def patiently(request: Callable[[], Awaitable[T]], patience: float = CLIENT_PATIENCE) -> T:
    """Repeat the request while storage is unavailable, for `patience` seconds from its first
    failure.
    """
    refuse_workflow_code()
    outage = None
    while True:
        try:
            return await request()
        except Unavailable as error:
            outage = outage or Outage(error, patience)
            if outage.is_too_long:
                raise
        await outage.pause()
