"""Creating, finding and deleting runs, and sweeping up after processes that died meanwhile.

The unique index on the id decides which of two creations wins. A fork, or a run whose first message
is a blob, begins as a draft that no reader sees, and commits by replacing that draft. The draft
lets a deletion of the parent call the fork off, and lets the sweep find a dead creator's blob.

A delete commits by making the run `gone`, or `deleted` if it was ever forked. Anyone can repeat the
steps that follow. The run leaves a stub, and once the stub's grace period is over, the sweep does
repeat them, in case the deleter died or a writer in flight stored pieces late.
"""

import asyncio
import logging
from collections.abc import Sequence

from pymongo import InsertOne, ReplaceOne

from backends import refusals, transitions
from backends.mongodb import pieces
from backends.mongodb.client import Document, Update
from backends.mongodb.documents import (
    DELETED,
    DRAFT,
    GONE,
    LIVE,
    NOW,
    READABLE,
    RECORD,
    document_of,
    from_now,
    live_run,
    uid_of,
)
from backends.mongodb.namespace import Namespace
from backends.mongodb.queue import PackedMessage
from world import (
    Corrupt,
    Created,
    Invalid,
    Lease,
    NewRun,
    NotFound,
    Run,
    Unavailable,
    WorldError,
)

logger = logging.getLogger("durable_world")

GRACE_MS = 600_000
SWEEP_SECONDS = 60.0
_STATE_AND_PARENT = {"state": True, "parent_uid": True}

_Outcome = Created | WorldError | None
"""The outcome of one attempt to create a run. None means that the id was taken."""


class _Creation:
    """One attempt to create a run, with the uid and the place in the listing that it would get."""

    def __init__(self, namespace: Namespace, new: NewRun, ordinal: int, now: int) -> None:
        self._namespace = namespace
        self._new = new
        self._ordinal = ordinal
        self._now = now
        self._uid = namespace.new_uid(new.id)
        self._key = namespace.key(self._uid)
        self._message = None
        if new.message is not None:
            self._message = PackedMessage(self._key, new.message)

    @property
    def needs_draft(self) -> bool:
        has_blob = self._message is not None and self._message.packed.blob is not None
        return has_blob or self._new.parent is not None

    def build(self, parent: Run | None = None) -> tuple[Document, Created]:
        """Return the run's document, and the outcome if that document is stored."""
        run = transitions.created(self._new, self._uid, parent, self._now)
        document = document_of(run, self._key, self._namespace.name, self._ordinal)
        if self._message is not None:
            document["inbox"] = [{"position": 1, **self._message.fields}]
            document["carried"] = self._message.weight
        document = self._namespace.runs.routed(document)
        self._namespace.guesses.note(document)
        if run.held:
            return document, Created(run, new=True, lease=Lease(run.uid, run.token))
        return document, Created(run, new=True)

    async def create_through_draft(self) -> _Outcome:
        namespace = self._namespace
        if await namespace.runs.exists(namespace.with_id(self._new.id)):
            return None
        sweep_at = self._now + GRACE_MS
        draft = {"_id": self._key, "ns": namespace.name, "state": DRAFT, "sweep_at": sweep_at}
        if self._new.parent is not None:
            draft["parent_uid"] = self._new.parent.uid
        await namespace.runs.insert([draft])
        if self._message is not None:
            await pieces.stage(namespace, [self._message.packed])
        outcome = await self._replace_draft()
        if not isinstance(outcome, Created):
            await namespace.delete_pieces(self._key)
            await namespace.runs.delete_all({"_id": self._key})
        return outcome

    async def _replace_draft(self) -> _Outcome:
        namespace, parent = self._namespace, self._new.parent
        found = None
        if parent is not None:
            # If the parent is live now, whoever deletes it will find this flag, and then the draft
            # or the fork.
            live_parent = {"_id": namespace.key(parent.uid), "state": LIVE}
            flag = Update(live_parent, {"$set": {"forked": True}})
            found = await namespace.runs.update_and_get(flag, RECORD)
        try:
            document, created = self.build(live_run(found))
        except (NotFound, Invalid) as refusal:
            return refusal
        draft = namespace.runs.routed({"_id": self._key, "state": DRAFT})
        replacement = ReplaceOne(draft, document, hint=namespace.runs.index_for(draft))
        matched, taken = await namespace.runs.write_unique([replacement])
        if taken:
            return None
        if matched:
            return created
        # The draft was called off, by a deletion of the parent or by the sweep.
        if parent is not None and not await namespace.runs.exists(live_parent):
            return refusals.no_parent(parent)
        return Unavailable(
            f"Creating the run {self._new.id!r} took so long that it was given up. Send it again."
        )


async def create(namespace: Namespace, group: Sequence[NewRun]) -> list[Created | WorldError]:
    first, now = await _reserve_ordinals(namespace, len(group))
    creations = [
        _Creation(namespace, new, ordinal, now) for ordinal, new in enumerate(group, first)
    ]
    inserted = await _insert(namespace, [each for each in creations if not each.needs_draft])
    outcomes = []
    for new, creation in zip(group, creations, strict=True):
        outcome: _Outcome = inserted.get(creation)
        if creation.needs_draft:
            outcome = await creation.create_through_draft()
        if not isinstance(outcome, Created):
            outcome = await _after_failure(namespace, new, outcome)
        outcomes.append(outcome)
    return outcomes


async def _insert(namespace: Namespace, creations: Sequence[_Creation]) -> dict[_Creation, Created]:
    """Insert the runs in one round trip, and return the outcomes of those whose ids were free."""
    if not creations:
        return {}
    documents, outcomes = zip(*(creation.build() for creation in creations), strict=True)
    _, taken = await namespace.runs.write_unique([InsertOne(document) for document in documents])
    return {
        creation: outcomes[index] for index, creation in enumerate(creations) if index not in taken
    }


async def _after_failure(
    namespace: Namespace, new: NewRun, refusal: WorldError | None
) -> Created | WorldError:
    """Return the run that has the id, which the contract puts before any refusal."""
    existing = await namespace.read_durable(namespace.with_id(new.id), RECORD)
    if existing is not None:
        return Created(await pieces.describe(namespace, existing), new=False)
    if refusal is not None:
        return refusal
    # The run that had the id has been deleted since.
    [outcome] = await create(namespace, [new])
    return outcome


async def _reserve_ordinals(namespace: Namespace, count: int) -> tuple[int, int]:
    """Return the first of `count` new places in the order of creation, and the server's time."""
    change = {"$inc": {"ordinal": count}, "$currentDate": {"drawn_at": True}}
    counter = await namespace.namespaces.update_and_get(Update({"_id": namespace.name}, change))
    if counter is None:
        raise Corrupt(
            f"The namespace {namespace.name} was destroyed ({namespace.location}). Open the "
            "World again."
        )
    return int(counter["ordinal"]) - count + 1, int(counter["drawn_at"])


async def get(namespace: Namespace, where: Document) -> Run | None:
    document = await namespace.runs.find_one(where, RECORD)
    if document is None:
        return None
    return await pieces.describe(namespace, document)


async def delete(namespace: Namespace, uid: str) -> None:
    voided = {
        "state": DELETED,
        "held": False,
        "due_at": None,
        "inbox": [],
        "sweep_at": from_now(GRACE_MS),
    }
    kept_for_forks = {"$mergeObjects": ["$$ROOT", voided]}
    change = [{"$replaceWith": {"$cond": ["$forked", kept_for_forks, _stub()]}}]
    key = namespace.key(uid)
    document = await namespace.runs.update_and_get(
        Update({"_id": key, "state": LIVE}, change), _STATE_AND_PARENT
    )
    if document is None:
        # An earlier delete may have committed, and died before it purged.
        await finish_deleting(namespace, key)
    else:
        await _purge(namespace, document)


async def finish_deleting(namespace: Namespace, key: str) -> None:
    """Repeat the steps that follow the commit of a delete. Do nothing to an undeleted run."""
    await _purge(namespace, await namespace.read_durable({"_id": key}, _STATE_AND_PARENT))


async def _purge(namespace: Namespace, document: Document | None) -> None:
    """Free this run and then each deleted ancestor, up to one that is live or that a fork keeps.

    A deleter writes before it looks at the run's parent or forks. So if a parent and its fork are
    deleted at once, at least one of the two deleters sees both writes.
    """
    while document is not None and document["state"] in (DELETED, GONE):
        key = document["_id"]
        if document["state"] == DELETED:
            forks = {"ns": namespace.name, "parent_uid": uid_of(document)}
            await namespace.runs.update_all(
                Update({**forks, "state": DRAFT}, {"$set": {"state": GONE}})
            )
            if await namespace.exists_durable({**forks, "state": READABLE}):
                await namespace.delete_pieces(pieces.inbox_path(key))
                return
            await namespace.runs.update(
                Update({"_id": key, "state": DELETED}, [{"$replaceWith": _stub()}])
            )
        await namespace.delete_pieces(key)
        parent = document.get("parent_uid")
        if parent is None:
            return
        document = await namespace.read_durable({"_id": namespace.key(parent)}, _STATE_AND_PARENT)


def _stub() -> Document:
    return {
        "_id": "$_id",
        "ns": "$ns",
        "slot": "$slot",
        "state": GONE,
        "parent_uid": "$parent_uid",
        "sweep_at": from_now(GRACE_MS),
    }


async def sweep(namespace: Namespace) -> None:
    """Clean up after every draft, deleted run and stub whose grace period is over."""
    over = {"sweep_at": {"$gte": 0}, "$expr": {"$lte": ["$sweep_at", NOW]}}
    where = {"ns": namespace.name, **over}
    while True:
        found = await namespace.runs.find(where, {"_id": True}, limit=500, hint="sweep")
        if not found:
            return
        these = {"_id": {"$in": [document["_id"] for document in found]}, **over}
        await namespace.runs.update_all(
            Update({**these, "state": DRAFT}, {"$set": {"state": GONE}})
        )
        for document in found:
            await finish_deleting(namespace, document["_id"])
        await namespace.runs.delete_all({**these, "state": GONE})
        await namespace.runs.update_all(
            Update({**these, "state": DELETED}, {"$unset": {"sweep_at": ""}})
        )


async def keep_sweeping(namespace: Namespace) -> None:
    while True:
        try:
            await sweep(namespace)
        except WorldError as error:
            logger.debug("The sweep will be tried again. %s", error)
        await asyncio.sleep(SWEEP_SECONDS)
