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


async def patiently(request: Callable[[], Awaitable[T]], patience: float = CLIENT_PATIENCE) -> T:
    """Repeat the request while storage is unavailable, for `patience` seconds from its first failure."""
    refuse_workflow_code()
    pause, give_up = 0.02, None
    while True:
        try:
            return await request()
        except Unavailable as error:
            now = asyncio.get_running_loop().time()
            if give_up is None:
                give_up = now + (patience if patience == FOREVER else min(patience, PATIENCE.get()))
                logger.info("Storage is unavailable; retrying. %s", error)
            if now >= give_up:
                raise
        await asyncio.sleep(pause)
        pause = min(pause * 2, 1.0)
