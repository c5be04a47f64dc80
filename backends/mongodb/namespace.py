"""A namespace's share of the collections: reaching it, creating it and removing it."""

from collections.abc import Sequence
from typing import Any

from pymongo import IndexModel, UpdateOne
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from backends import refusals
from backends.mongodb.client import Collection, Document, Requests, Update
from backends.mongodb.documents import DROPPED, LIVE
from backends.mongodb.errors import NAMESPACE_EXISTS

NAMESPACES = "durable_world_namespaces"
RUNS = "durable_world_runs"
PIECES = "durable_world_pieces"
HINTS = "durable_world_hints"

FORMAT = 1
HINT_BYTES = 256 * 2**10


def _index(name: str, fields: str, only: Document, *, unique: bool = False) -> IndexModel:
    return IndexModel(
        [(field, 1) for field in fields.split()],
        name=name,
        partialFilterExpression=only,
        unique=unique,
    )


_RUN_INDEXES = [
    _index("id", "ns id", {"state": LIVE}, unique=True),
    _index("order", "ns ordinal", {"state": LIVE}),
    _index("labels", "ns labels ordinal", {"state": LIVE}),
    _index("forks", "ns parent_uid state ordinal", {"parent_uid": {"$exists": True}}),
    _index("due", "ns definition due_at", {"due_at": {"$gte": 0}}),
    _index("sweep", "ns sweep_at", {"sweep_at": {"$gte": 0}}),
]
_PIECE_INDEXES = [_index("streams", "run", {"state": {"$lt": DROPPED}})]


class Namespace:
    """The documents of one namespace, in the collections that all of a database's namespaces share.

    Every step of creating or removing it can be repeated, so processes may race or die in them.
    """

    def __init__(self, database: Any, requests: Requests, name: str) -> None:
        self.name = name
        self.database = database
        self.requests = requests
        self.location = requests.location
        self.namespaces = Collection(database[NAMESPACES], requests)
        self.runs = Collection(database[RUNS], requests)
        # A piece is read only because a committed run refers to it, and a new primary's majority
        # view may not include it yet.
        pieces = database.get_collection(PIECES, read_concern=ReadConcern("local"))
        self.pieces = Collection(pieces, requests)
        self._no_change = {"$set": {"ns": name}}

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

    async def migrate(self) -> None:
        """Create the namespace if it is new, and raise `Corrupt` if it has a newer format.

        Its document is written last, so whoever finds that has the indexes too, and writes nothing.
        """
        where = {"_id": self.name}
        while (found := await self.namespaces.find_one(where)) is None:
            await self.requests.send(self._create_collections)
            first = {"$setOnInsert": {"format": FORMAT, "ordinal": 0}}
            await self.namespaces.write_unique([UpdateOne(where, first, upsert=True)])
        if found["format"] > FORMAT:
            raise refusals.newer_format(self.location, found["format"], FORMAT)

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

    async def _create_collections(self) -> None:
        try:
            await self.database.create_collection(
                HINTS, capped=True, size=HINT_BYTES, check_exists=False
            )
        except OperationFailure as error:
            if error.code != NAMESPACE_EXISTS:
                raise
        # An empty collection cannot be tailed.
        await self.database[HINTS].insert_one({})
        await self.runs.driver.create_indexes(_RUN_INDEXES)
        await self.pieces.driver.create_indexes(_PIECE_INDEXES)


def under(prefix: str) -> Document:
    """Return the filter for every `_id` that starts with the prefix and a slash."""
    return {"_id": {"$gt": f"{prefix}/", "$lt": f"{prefix}0"}}
