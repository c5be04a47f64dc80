"""The systems with their settings, and what a system's module gives to a trial."""

from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass(frozen=True)
class Setup:
    """A module of `systems`, and the keywords for its `application(address, run_id, ...)`."""

    system: str
    title: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def module(self) -> str:
        return f"benchmarks.crashes.systems.with_{self.system}"


SETUPS = [
    Setup("ours", "durable-world"),
    Setup("ours", 'durable-world, `replay="safe"`', {"replay": "safe"}),
    Setup("dbos", "DBOS"),
    Setup("dbos", "DBOS, `max_recovery_attempts=0`", {"max_recovery_attempts": 0}),
    Setup("langgraph", "LangGraph"),
    Setup("langgraph", 'LangGraph, `durability="sync"`', {"durability": "sync"}),
    Setup("temporal", "Temporal"),
    Setup("temporal", "Temporal, `maximum_attempts=1`", {"maximum_attempts": 1}),
]

PACKAGES = {
    "ours": ["durable-world"],
    "dbos": ["dbos"],
    "langgraph": ["langgraph", "langgraph-checkpoint-postgres"],
    "temporal": ["temporalio"],
}


class Stopped(Exception):
    """The system gave up on the run, and says so in the run's status."""


class Application(Protocol):
    """A running worker, and a client for its one run. A call that returns is acknowledged."""

    async def start(self) -> None: ...

    async def approve(self) -> None: ...

    async def result(self) -> list[str]:
        """Wait for the run's end, and return the effects that it was told are in doubt.

        Raises `Stopped` if the system gave up on the run.
        """
