"""All that the engine takes from outside itself, so that a test or a simulation can supply it."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from harness.log.cache import StateCache
from harness.models.pool import ModelPool
from world import World

logger = logging.getLogger("durable_world")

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
    definitions: Mapping[str, Any] = field(default_factory=dict)
    """By stored name."""
    projections: Mapping[str, list[Any]] = field(default_factory=dict)
    """By the stored name of their source."""
    deps: Any = None
    states: StateCache = field(default_factory=StateCache)
    models: ModelPool = field(default_factory=ModelPool)

    def now(self) -> int:
        return int(self.clock() * 1000)

    @property
    def lease_ms(self) -> int:
        return max(1, round(self.lease * 1000))
