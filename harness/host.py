"""All that the engine takes from outside itself, so that a test or a simulation can supply it."""

import logging
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from harness.log.cache import StateCache
from harness.models.pool import ModelPool
from world import World

logger = logging.getLogger("durable_world")

RUN_ID: ContextVar[str | None] = ContextVar("durable_world.run_id", default=None)


def _with_run_id(record: logging.LogRecord) -> bool:
    record.run_id = RUN_ID.get()
    return True


logger.addFilter(_with_run_id)

T = TypeVar("T")

Boundary: TypeAlias = Literal["before_intent", "after_intent", "after_effect", "after_result"]
CrashPoint: TypeAlias = Callable[[Boundary, str], None]
"""Called with a boundary and the name of the step, tool or model."""


def random_id() -> str:
    return os.urandom(16).hex()


@dataclass(slots=True)
class Host:
    world: World
    clock: Callable[[], float]
    """Seconds since the epoch. Leases and polls use the event loop's monotonic clock instead."""
    ids: Callable[[], str]
    crash_point: CrashPoint | None
    name: str
    lease: float
    poll: float
    concurrency: int = 100
    definitions: Mapping[str, Any] = field(default_factory=dict)
    """By stored name."""
    projections: Mapping[str, list[Any]] = field(default_factory=dict)
    """By the stored name of their source."""
    telemetry: Any = None
    deps: Any = None
    states: StateCache = field(default_factory=StateCache)
    models: ModelPool = field(default_factory=ModelPool)

    resources: dict[type, Any] = field(default_factory=dict)

    def shared(self, kind: type[T]) -> T:
        """The worker's one instance of a class, whose `close` is awaited when the worker has
        stopped.
        """
        if kind not in self.resources:
            self.resources[kind] = kind()
        resource: T = self.resources[kind]
        return resource

    async def close(self) -> None:
        while self.resources:
            await self.resources.popitem()[1].close()
        await self.models.close()

    def measure(self, what: str, amount: float, definition: str) -> None:
        if self.telemetry is not None:
            self.telemetry._measure(what, amount, definition)

    def now(self) -> int:
        return int(self.clock() * 1000)

    @property
    def lease_ms(self) -> int:
        return max(1, round(self.lease * 1000))
