"""`@projection`: a handler that builds a read model from the events of entities or sessions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from harness.durations import Duration
from harness.replay.policy import Policy
from harness.replay.program import Definition, stored_name
from harness.replay.steps import function_name
from world import Invalid


@dataclass(frozen=True, slots=True)
class Change:
    run_id: str
    seq: int
    """Rises within a run. Store it with what you write, and pass over one that you have had."""
    event: Any
    """An entity's own event, or an `Event` of a session's log."""
    at: datetime
    source: str
    """The name of the entity or agent."""
    labels: Mapping[str, str]


class Projection:
    """Pass it to every `Runtime` that has one of its sources."""

    def __init__(
        self,
        handler: Callable[[Change], object],
        sources: list[str],
        name: str | None,
        policy: Policy,
    ) -> None:
        self.name = function_name("projection", handler, name)
        self.handler, self.sources, self.policy = handler, sources, policy
        functools.update_wrapper(self, handler, updated=())

    def __call__(self, change: Change) -> Any:
        return self.handler(change)


def projection(
    *sources: Definition, name: str | None = None, backoff: Duration = 1.0, timeout: Duration = 60.0
) -> Callable[[Callable[[Change], object]], Projection]:
    """The handler gets each run's events in order, at least once. There is no order across runs.

    If it raises or outlasts `timeout`, it is given that event again after `backoff`, doubling, for
    as long as it takes.
    """
    if not sources or not all(
        isinstance(each, Definition) and each.kind in ("entity", "agent") for each in sources
    ):
        raise Invalid("@projection(...) takes the entities or agents whose events it is to get.")
    names = [stored_name(source.kind, source.name) for source in sources]
    policy = Policy.checked("safe", 10**9, backoff, timeout)
    return lambda handler: Projection(handler, names, name, policy)
