"""Claiming, renewing and releasing, on the server's clock."""

from collections.abc import Sequence

from backends import refusals
from backends.mongodb import records
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import IS_DUE, RECORD, from_now, held_by, new_mark, released, uid_of
from backends.mongodb.space import Space
from world import Claim, Lease, Release


async def claim(
    space: Space, definitions: Sequence[str], limit: int, lease_ms: int
) -> Sequence[Claim]:
    claimant = new_mark()
    # A short lease may expire before the last round, and must not be taken twice.
    due = {"definition": {"$in": definitions}, **IS_DUE, "claimant": {"$ne": claimant}}
    take = _taking(lease_ms, claimant)
    taken: list[Document] = []
    while wanted := limit - len(taken):
        found = await space.runs.find(
            {"ns": space.name, **due}, {"_id": True}, sort=[("due_at", 1)], limit=wanted, hint="due"
        )
        these = {"_id": {"$in": [document["_id"] for document in found]}}
        if len(found) == 1:
            if document := await space.runs.change(Update({**these, **due}, take), RECORD):
                taken.append(document)
        elif found and await space.runs.update_all(Update({**these, **due}, take)):
            mine = await space.runs.find({**these, "claimant": claimant, "held": True}, RECORD)
            places = {document["_id"]: place for place, document in enumerate(found)}
            taken += sorted(mine, key=lambda document: places[document["_id"]])
        if len(found) < wanted:
            break
    return [await _claim(space, document) for document in taken]


async def claim_run(space: Space, id: str, lease_ms: int) -> Claim | None:
    run = records.with_id(space, id)
    unheld = {**run, "$or": [{"held": False}, IS_DUE]}
    if document := await space.runs.change(Update(unheld, _taking(lease_ms, new_mark())), RECORD):
        return await _claim(space, document)
    if await space.runs.find_one(run, {"_id": True}) is None:
        raise refusals.no_run(id)
    return None


async def renew(space: Space, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
    extend = [{"$set": {"due_at": from_now(lease_ms)}}]
    keys = [space.key(lease.uid) for lease in leases]
    updates = (Update(held_by(key, lease), extend) for key, lease in zip(keys, leases, strict=True))
    if not await space.runs.update(*updates):
        return [None] * len(leases)
    # A lost lease never comes back, so one that stands now stood at the update.
    found = await space.runs.find(
        {"_id": {"$in": keys}, "held": True}, {"token": True, "inbox_length": True}
    )
    lengths = {
        Lease(uid_of(document), document["token"]): int(document["inbox_length"])
        for document in found
    }
    return [lengths.get(lease) for lease in leases]


async def release(space: Space, lease: Lease, release: Release) -> None:
    if not await space.runs.update(
        Update(held_by(space.key(lease.uid), lease), [{"$set": released(release)}])
    ):
        raise refusals.lease_lost(lease)


def _taking(lease_ms: int, claimant: str) -> list[Document]:
    fields = {
        "token": {"$add": ["$token", 1]},
        "held": True,
        "due_at": from_now(lease_ms),
        "claimant": claimant,
    }
    return [{"$set": fields}]


async def _claim(space: Space, document: Document) -> Claim:
    run = await records.describe(space, document)
    return Claim(run, Lease(run.uid, run.token))
