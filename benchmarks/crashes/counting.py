"""What a trial's record says about repeated, lost and doubtful effects."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

from benchmarks.crashes.outside import EFFECTS
from benchmarks.crashes.record import Record


@dataclass
class Counts:
    """The effects and the runs of one trial, or of several."""

    repeated: int = 0
    """Times that an effect happened again."""
    repeated_despite_key: int = 0
    """Repeats with a new idempotency key, which even a service that honours keys would accept."""
    lost: int = 0
    """Effects that never happened, with no report of doubt and no report that the run stopped."""
    in_doubt: int = 0
    """Effects of which the workflow was told that they may or may not have happened."""
    in_doubt_undone: int = 0
    """Effects in doubt that never happened."""
    finished: int = 0
    """Runs that reached their end with no help from a person."""
    stopped: int = 0
    """Runs that the system gave up on, saying so."""
    stuck: int = 0
    """Runs that neither finished nor stopped in time."""


def count(record: Record) -> Counts:
    counts = Counts()
    in_doubt = []
    ends = record.find("end")
    if not ends:
        counts.stuck = 1
    elif ends[0]["state"] == "stopped":
        counts.stopped = 1
    else:
        counts.finished = 1
        in_doubt = ends[0]["in_doubt"]

    for effect in EFFECTS:
        keys = [entry["key"] for entry in record.find("effect", name=effect)]
        if effect in in_doubt:
            counts.in_doubt += 1
        if keys:
            counts.repeated += len(keys) - 1
            counts.repeated_despite_key += len(set(keys)) - 1
        elif effect in in_doubt:
            counts.in_doubt_undone += 1
        elif not counts.stopped:
            counts.lost += 1
    return counts


def total(trials: Iterable[Counts]) -> Counts:
    columns = zip(*map(astuple, trials), strict=True)
    return Counts(*map(sum, columns))
