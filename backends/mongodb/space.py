"""One namespace's share of the collections, which all namespaces of a database have in common."""

from collections.abc import Sequence
from typing import Any

from pymongo.read_concern import ReadConcern

from backends.mongodb.collection import Collection, Document, Update
from backends.mongodb.requests import Requests

NAMESPACES = "durable_world_namespaces"
RUNS = "durable_world_runs"
PIECES = "durable_world_pieces"
HINTS = "durable_world_hints"


class Space:
    def __init__(self, database: Any, requests: Requests, name: str) -> None:
        self.name = name
        self.database = database
        self.requests = requests
        self.location = requests.location
        self.namespaces = Collection(database[NAMESPACES], requests)
        self.runs = Collection(database[RUNS], requests)
        # A committed run vouches for its pieces, and a new primary's majority view may not reach
        # them yet.
        self.pieces = Collection(
            database.get_collection(PIECES, read_concern=ReadConcern("local")), requests
        )
        self._no_change = {"$set": {"ns": name}}

    def key(self, uid: str) -> str:
        """The `_id` of a run's document, and the start of the `_id` of each of its pieces."""
        return f"{self.name}/{uid}"

    async def free(self, prefix: str) -> None:
        await self.pieces.delete_all(under(prefix))

    async def durable(self, where: Document, fields: Document | None = None) -> Document | None:
        """Find a run's document, for a decision that must outlast a crash of the server.

        A standalone server shows a write before it is journalled. An update that changes nothing
        waits for its write concern like any other, and so for all that it saw.
        """
        return await self.runs.change(Update(where, self._no_change), fields)

    async def all_durable(self, keys: Sequence[str]) -> dict[str, Document]:
        """As `durable`, for each of these runs that exists.

        Two round trips, unless they are being written to.
        """
        if len(keys) > 1:
            found = await self.runs.find({"_id": {"$in": keys}})
            same = {
                "_id": {"$in": keys},
                "mark": {"$in": [document.get("mark") for document in found]},
            }
            if await self.runs.update_all(Update(same, self._no_change)) == len(found):
                return {document["_id"]: document for document in found}
        return {key: document for key in keys if (document := await self.durable({"_id": key}))}


def under(prefix: str) -> Document:
    """Matches each `_id` that starts with the prefix and a slash."""
    return {"_id": {"$gt": f"{prefix}/", "$lt": f"{prefix}0"}}


def numbered(prefix: str, number: int) -> str:
    """An `_id` that sorts by its number."""
    return f"{prefix}/{number:014}"


def between(prefix: str, after: int, last: int) -> Document:
    return {"_id": {"$gt": numbered(prefix, after), "$lte": numbered(prefix, last)}}
