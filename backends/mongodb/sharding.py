"""The layout of a namespace on a sharded cluster, where each run lies whole on one shard.

The shard key is a run's *slot*: four hex digits of a hash of its id, with which its uid also
starts. So the id and the uid both lead to the run's shard, and an index that starts with the slot
can keep ids unique.

Runs and their pieces share one collection, because a cluster places the chunks of two collections
independently. A piece has the slot of its run, so the balancer can only move them together.
"""

import hashlib
from typing import Any

from pymongo.read_concern import ReadConcern

from backends.mongodb.client import Collection, Document, Requests, Update

SHARD_KEY = {"slot": "hashed"}
_SLOT_DIGITS = 4


def slot_of_id(namespace: str, id: str) -> str:
    return hashlib.sha256(f"{namespace}/{id}".encode()).hexdigest()[:_SLOT_DIGITS]


def _slot_of_path(path: str) -> str:
    """Return the slot in the `_id` of a run or a piece. It is empty if the path has no uid."""
    return path.partition("/")[2][:_SLOT_DIGITS]


def _slot_of(where: Document) -> str:
    """Return the one slot that a filter or a document is about. It is empty if there is none."""
    path = where.get("_id", where.get("run"))
    if isinstance(path, str):
        return _slot_of_path(path)
    if path is not None:
        # A range that ends within a run also starts there.
        return _slot_of_path(path.get("$lt") or path.get("$lte") or "")
    if "id" in where:
        return slot_of_id(where["ns"], where["id"])
    return ""


def _listed_ids(where: Document) -> list[str] | None:
    """Return the `_id`s that a filter lists, or None if it has no such list."""
    condition = where.get("_id")
    if isinstance(condition, dict):
        return condition.get("$in")
    return None


class ShardedCollection(Collection):
    """A collection that adds the shard key to each request, so that only its shard gets it.

    A write that is sent to several shards can miss a document that the balancer is moving, or
    change it twice. Such a write is therefore made one document at a time, or is checked.
    """

    def __init__(self, driver: Any, requests: Requests) -> None:
        super().__init__(driver, requests)
        # Each shard answers such a read only once a majority has all that the read saw.
        linearizable = driver.with_options(read_concern=ReadConcern("linearizable"))
        self._durable = Collection(linearizable, requests)

    def routed(self, document: Document) -> Document:
        ids = _listed_ids(document)
        if ids is not None:
            return {**document, "slot": {"$in": sorted(set(map(_slot_of_path, ids)))}}
        slot = _slot_of(document)
        if slot:
            return {**document, "slot": slot}
        return document

    def index_for(self, where: Document) -> str | None:
        # The index of the shard key would lead to every document in the slot.
        if "_id" in where:
            return "_id_"
        return super().index_for(where)

    async def find_durable(self, where: Document, limit: int = 0) -> list[str]:
        """Return the `_id`s that match on any shard, as of a state that outlasts a failover."""
        found = await self._durable.find(where, {"_id": True}, limit=limit)
        return [document["_id"] for document in found]

    async def update_all(self, update: Update) -> int:
        if _slot_of(update.where):
            return await super().update_all(update)
        ids = _listed_ids(update.where)
        if ids is None:
            ids = await self.find_durable(update.where)
        if not ids:
            return 0
        return await self.update(
            *(Update({**update.where, "_id": id}, update.change) for id in ids)
        )

    async def delete_all(self, where: Document) -> None:
        await super().delete_all(where)
        while not _slot_of(where) and await self.exists(where):
            await super().delete_all(where)
