"""Committing a group of writes under leases, each as one conditional update of its run's document.

The updates are sent unread, in one round trip. Only if one matches nothing is its document read, to
learn whether it is full, or holds a reason to refuse.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from backends.mongodb import payloads
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import HAS_ROOM, held_by, new_mark
from backends.mongodb.space import Space
from backends.mongodb.spill import spill
from world import Conflict, Invalid, Lease, LeaseLost, NotFound, WorldError

REFUSALS = (LeaseLost, NotFound, Conflict, Invalid)


class Change(ABC):
    packed: payloads.Packed | None = None

    def __init__(self, space: Space, lease: Lease) -> None:
        self.space = space
        self.lease = lease
        self.key = space.key(lease.uid)
        self.mark = new_mark()
        self.fence = {**held_by(self.key, lease), **HAS_ROOM}

    @abstractmethod
    def update(self) -> Update:
        """It must hold `fence`, and set `mark`."""

    @abstractmethod
    async def reconsider(self, document: Document | None) -> WorldError | None:
        """The refusal, or None to send `update` again."""


async def commit(space: Space, changes: Sequence[Change]) -> list[WorldError | None]:
    """The outcome of each.

    One that landed may be refused as stale, if a later write has hidden its mark already.
    """
    await payloads.stage(space, (change.packed for change in changes if change.packed))
    refused: dict[Change, WorldError] = {}
    in_doubt: set[Change] = set()
    pending = list(changes)
    while pending:
        missed = len(pending) - await space.runs.update(*(change.update() for change in pending))
        if not missed:
            break
        if missed < len(pending):
            pending = await _unmarked(space, pending)
            if missed != len(pending):
                in_doubt.update(pending)
        documents = await space.all_durable([change.key for change in pending])
        await spill(space, list(documents.values()))
        for change in pending:
            if refusal := await change.reconsider(documents.get(change.key)):
                refused[change] = refusal
                if change.packed and change not in in_doubt:
                    await change.packed.discard(space)
        pending = [change for change in pending if change not in refused]
    return [refused.get(change) for change in changes]


async def _unmarked(space: Space, changes: Sequence[Change]) -> list[Change]:
    """A bulk write says how many of its updates matched, and not which."""
    found = await space.runs.find(
        {"_id": {"$in": [change.key for change in changes]}}, {"mark": True}
    )
    marks = {document.get("mark") for document in found}
    return [change for change in changes if change.mark not in marks]
