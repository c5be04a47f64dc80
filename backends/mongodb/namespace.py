"""A namespace's share of the collections: reaching it and removing it."""

import uuid
from collections.abc import Sequence
from typing import Any

from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from backends.mongodb.client import Collection, Document, Requests, Update
from backends.mongodb.documents import LIVE
from backends.mongodb.guesses import Guesses
from backends.mongodb.sharding import ShardedCollection, slot_of_id

NAMESPACES = "durable_world_namespaces"
RUNS = "durable_world_runs"
PIECES = "durable_world_pieces"
SHARDED = "durable_world_sharded"
"""The collection that holds both the runs and the pieces of sharded namespaces."""
HINTS = "durable_world_hints"

# A piece is read only because a committed run refers to it, and a new primary's majority view may
# not include it yet.
_PIECE_READS = ReadConcern("local")


class Namespace:
    """The documents of one namespace, in collections that a database's namespaces share."""

    def __init__(self, database: Any, requests: Requests, name: str) -> None:
        self.name = name
        self.database = database
        self.requests = requests
        self.location = requests.location
        self.namespaces = Collection(database[NAMESPACES], requests)
        self.runs = Collection(database[RUNS], requests)
        pieces = database.get_collection(PIECES, read_concern=_PIECE_READS)
        self.pieces = Collection(pieces, requests)
        self.guesses = Guesses()
        self.has_filter_indexes = False
        """Whether the indexes for listing by status and by definition are ready."""
        self._no_change = {"$set": {"ns": name}}

    def use_sharded_layout(self) -> None:
        self.runs = ShardedCollection(self.database[SHARDED], self.requests)
        pieces = self.database.get_collection(SHARDED, read_concern=_PIECE_READS)
        self.pieces = ShardedCollection(pieces, self.requests)

    def new_uid(self, id: str) -> str:
        uid = uuid.uuid4().hex
        if not isinstance(self.runs, ShardedCollection):
            return uid
        slot = slot_of_id(self.name, id)
        return slot + uid[len(slot) :]

    def key(self, uid: str) -> str:
        """Return the `_id` of a run's document, with which the `_id` of each piece also starts."""
        return f"{self.name}/{uid}"

    def with_id(self, id: str) -> Document:
        """Return the filter for the undeleted run that has this id."""
        return {"ns": self.name, "id": id, "state": LIVE}

    async def delete_pieces(self, prefix: str) -> None:
        await self.pieces.delete_all(under(prefix))

    async def read_durable(
        self, where: Document, fields: Document | None = None
    ) -> Document | None:
        """Find a run's document, for a decision that must outlast a crash of the server.

        A standalone server shows a write before it is journalled. An update that changes nothing
        waits for its write concern like any other, and so for every write that it saw.
        """
        return await self.runs.update_and_get(Update(where, self._no_change), fields)

    async def exists_durable(self, where: Document) -> bool:
        """Return whether `read_durable` would find any run, for a filter that names no one run."""
        if isinstance(self.runs, ShardedCollection):
            return bool(await self.runs.find_durable(where, limit=1))
        return await self.read_durable(where, {"_id": True}) is not None

    async def read_all_durable(self, keys: Sequence[str]) -> dict[str, Document]:
        """Return, by key, what `read_durable` finds for each of these runs that exists.

        This takes two round trips, unless the runs are being written to.
        """
        if len(keys) > 1:
            these = {"_id": {"$in": keys}}
            found = await self.runs.find(these)
            unchanged = {**these, "mark": {"$in": [document.get("mark") for document in found]}}
            if await self.runs.update_all(Update(unchanged, self._no_change)) == len(found):
                return {document["_id"]: document for document in found}
        documents = {}
        for key in keys:
            document = await self.read_durable({"_id": key})
            if document is not None:
                documents[key] = document
        return documents

    async def destroy(self) -> None:
        # The runs go first, so that an interruption leaves none without its pieces.
        await self.runs.delete_all(under(self.name))
        await self.delete_pieces(self.name)
        await self.namespaces.delete_all({"_id": self.name})

    async def warnings(self) -> list[str]:
        """Return a sentence for each unsafe setting that a write concern cannot make up for."""
        found = []
        status = await self.requests.send(lambda: self._admin_command("serverStatus"))
        engine = status.get("storageEngine", {})
        if not engine.get("persistent", True):
            found.append(
                f"MongoDB's storage engine is {engine['name']}, so a restart loses everything; use "
                "wiredTiger."
            )
        replica_set = await self.requests.send(lambda: self._admin_command("replSetGetConfig"))
        if not replica_set.get("config", {}).get("writeConcernMajorityJournalDefault", True):
            found.append(
                "MongoDB has writeConcernMajorityJournalDefault off, so a crash of most members "
                "can roll back writes that were read as committed; set it to true in the replica "
                "set's configuration."
            )
        return found

    async def _admin_command(self, command: str) -> Document:
        """Return the reply, which is empty if the command does not apply or is forbidden."""
        try:
            return dict(await self.database.client.admin.command(command))
        except OperationFailure:
            return {}


def under(prefix: str) -> Document:
    """Return the filter for every `_id` that starts with the prefix and a slash."""
    return {"_id": {"$gt": f"{prefix}/", "$lt": f"{prefix}0"}}
