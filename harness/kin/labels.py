"""The labels that the engine keeps on runs.

Ownership is in them, so that a tree is found with one listing.
"""

from collections.abc import Mapping
from typing import Any

from harness.log.codec import digest
from world import Conflict, Invalid, Run
from world.limits import check_labels

PREFIX = "durable-world."
OWNER = f"{PREFIX}owner"
ASKING = f"{PREFIX}asking"
"""Set while a request waits for a person."""
LAGGING = f"{PREFIX}lagging"
"""Names the projections that fail on the run."""
_UNDER = f"{PREFIX}under."

MAX_OWN_LABELS = 40
MAX_REACH = 16
"""How many owners up a run can be found from."""


def address(run: Run) -> list[Any]:
    """Unlike the uid it survives a move, and unlike the id alone it never fits a later run."""
    return [run.id, run.created_at]


def under(owner: Run) -> dict[str, str]:
    """The label that all of this run's sub-tasks have, and theirs."""
    return {f"{_UNDER}{digest(address(owner))}": "yes"}


def is_under(run: Run, owner: Run) -> bool:
    return under(owner).items() <= run.labels.items()


def child_labels(owner: Run, depth: int) -> dict[str, str]:
    """In a chain deeper than `MAX_REACH`, the count of owners starts again."""
    above = {
        name: value
        for name, value in owner.labels.items()
        if name.startswith(_UNDER) and depth % MAX_REACH
    }
    return {**own_labels(owner.labels), **above, **under(owner), OWNER: owner.id}


def own_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in labels.items() if not name.startswith(PREFIX)}


def checked_labels(labels: Mapping[str, str] | None) -> Mapping[str, str]:
    if labels is None:
        return {}
    check_labels(labels)
    if len(labels) > MAX_OWN_LABELS:
        raise Invalid(f"A run can have {MAX_OWN_LABELS} labels, not {len(labels)}.")
    if len(own_labels(labels)) < len(labels):
        raise Invalid(f"Labels that start with {PREFIX!r} are the engine's. Choose another name.")
    return labels


def check_same_labels(run: Run, labels: Mapping[str, str]) -> None:
    """Refuse to hand a run to a caller who names other labels, such as another tenant's."""
    if labels and dict(labels) != own_labels(run.labels):
        raise Conflict(f"The id {run.id!r} was used with other labels. Use another id.")
