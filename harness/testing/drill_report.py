"""What a crash drill found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from harness.engine.held_run import Boundary

COLUMNS = ("call", "crash", "ran twice", "possibly ran", "outcome")


@dataclass(frozen=True, slots=True)
class Crash:
    """One run of a drill, whose worker died at one boundary of one call."""

    call: str
    """The name of the step, tool or model, with `#2` for its second start and so on."""
    boundary: Boundary
    was_reached: bool
    """False if this run took another path, and so did not crash."""
    ran_twice: tuple[str, ...]
    possibly_ran: tuple[str, ...]
    outcome: str
    """The result's repr, or `failed: ...`, `blocked: ...` or `stuck: ...`."""
    changed: bool
    """Whether the outcome differs from that with no crash."""


@dataclass(frozen=True, slots=True)
class DrillReport:
    """Printing it gives the table."""

    outcome: str
    """With no crash."""
    crashes: Sequence[Crash]
    problems: Sequence[str]
    """What needs mending. A test asserts that there are none."""
    notes: Sequence[str]
    """What the drill could not judge."""
    model_calls: int
    """The requests that were really sent to a model."""

    def __str__(self) -> str:
        rows = [COLUMNS, *map(_cells, self.crashes)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [f"With no crash: {brief(self.outcome)}", ""]
        lines += ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        lines += (
            "",
            f"{len(self.crashes)} runs with a crash; {self.model_calls} requests sent to a model.",
        )
        lines += (f"Note: {note}" for note in self.notes)
        lines += [f"Problem: {problem}" for problem in self.problems] or ["No problem found."]
        return "\n".join(lines)


def brief(text: str, most: int = 100) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 1] + "…"


def _cells(crash: Crash) -> tuple[str, ...]:
    outcome = f"changed: {brief(crash.outcome)}" if crash.changed else "same"
    where = crash.boundary.replace("_", " ") + ("" if crash.was_reached else " (not reached)")
    return crash.call, where, _listed(crash.ran_twice), _listed(crash.possibly_ran), outcome


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "-"
