"""Deleting runs, and sweeping up after processes that died.

A delete commits by making the run `gone`, or `deleted` if it was ever forked. All that follows can
be repeated by anyone. The run leaves a stub, and once the stub's grace period is over the sweep
does it all again, for a deleter that died and for pieces that writers in flight stored late.
"""

import asyncio
import logging

from backends.mongodb import paths
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import DELETED, DRAFT, GONE, LIVE, NOW, READABLE, from_now, uid_of
from backends.mongodb.space import Space
from world import WorldError

logger = logging.getLogger("durable_world")

GRACE_MS = 600_000
SWEEP_SECONDS = 60.0
_STANDING = {"state": True, "parent_uid": True}


async def delete(space: Space, uid: str) -> None:
    voided = {
        "state": DELETED,
        "held": False,
        "due_at": None,
        "inbox": [],
        "sweep_at": from_now(GRACE_MS),
    }
    change = [
        {"$replaceWith": {"$cond": ["$forked", {"$mergeObjects": ["$$ROOT", voided]}, _stub()]}}
    ]
    key = space.key(uid)
    document = await space.runs.change(Update({"_id": key, "state": LIVE}, change), _STANDING)
    await _purge(space, document or await space.durable({"_id": key}, _STANDING))


async def _purge(space: Space, document: Document | None) -> None:
    """Free this run and then each deleted ancestor, up to one that is live or that a fork keeps.

    Each deleter writes before it looks at the other generation, so of two that race, one sees both
    writes.
    """
    while document is not None and document["state"] in (DELETED, GONE):
        key = document["_id"]
        if document["state"] == DELETED:
            forks = {"ns": space.name, "parent_uid": uid_of(document)}
            await space.runs.update_all(
                Update({**forks, "state": DRAFT}, {"$set": {"state": GONE}})
            )
            if await space.durable({**forks, "state": READABLE}, {"_id": True}):
                await space.free(paths.inbox(key))
                return
            await space.runs.update(
                Update({"_id": key, "state": DELETED}, [{"$replaceWith": _stub()}])
            )
        await space.free(key)
        parent = document.get("parent_uid")
        document = (
            None if parent is None else await space.durable({"_id": space.key(parent)}, _STANDING)
        )


def _stub() -> Document:
    return {
        "_id": "$_id",
        "ns": "$ns",
        "state": GONE,
        "parent_uid": "$parent_uid",
        "sweep_at": from_now(GRACE_MS),
    }


async def sweep(space: Space) -> None:
    """Finish with every draft, deleted run and stub whose grace period is over."""
    over = {"sweep_at": {"$gte": 0}, "$expr": {"$lte": ["$sweep_at", NOW]}}
    while found := await space.runs.find(
        {"ns": space.name, **over}, {"_id": True}, limit=500, hint="sweep"
    ):
        these = {"_id": {"$in": [document["_id"] for document in found]}, **over}
        await space.runs.update_all(Update({**these, "state": DRAFT}, {"$set": {"state": GONE}}))
        for document in found:
            await _purge(space, await space.durable({"_id": document["_id"]}, _STANDING))
        await space.runs.delete_all({**these, "state": GONE})
        await space.runs.update_all(
            Update({**these, "state": DELETED}, {"$unset": {"sweep_at": ""}})
        )


async def keep_sweeping(space: Space) -> None:
    while True:
        try:
            await sweep(space)
        except WorldError as error:
            logger.debug("The sweep will be tried again. %s", error)
        await asyncio.sleep(SWEEP_SECONDS)
