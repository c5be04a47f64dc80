"""Creating and removing a namespace.

Every step can be repeated, so any number of processes may race or die in it.
"""

from pymongo import IndexModel, UpdateOne
from pymongo.errors import OperationFailure

from backends import refusals
from backends.mongodb.collection import Document
from backends.mongodb.documents import DROPPED, LIVE
from backends.mongodb.errors import NAMESPACE_EXISTS
from backends.mongodb.space import HINTS, Space, under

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


async def migrate(space: Space) -> None:
    """The namespace's document is written last, so whoever finds it finds the indexes too, and
    writes nothing.
    """
    while (found := await space.namespaces.find_one({"_id": space.name})) is None:
        await space.requests.send(lambda: _create_collections(space))
        first = {"$setOnInsert": {"format": FORMAT, "ordinal": 0}}
        await space.namespaces.write_unique([UpdateOne({"_id": space.name}, first, upsert=True)])
    if found["format"] > FORMAT:
        raise refusals.newer_format(space.location, found["format"], FORMAT)


async def destroy(space: Space) -> None:
    """Runs go first, so that an interruption leaves none without its pieces."""
    await space.runs.delete_all(under(space.name))
    await space.free(space.name)
    await space.namespaces.delete_all({"_id": space.name})


async def _create_collections(space: Space) -> None:
    try:
        await space.database.create_collection(
            HINTS, capped=True, size=HINT_BYTES, check_exists=False
        )
    except OperationFailure as error:
        if error.code != NAMESPACE_EXISTS:
            raise
    # An empty collection cannot be tailed.
    await space.database[HINTS].insert_one({})
    await space.runs.driver.create_indexes(_RUN_INDEXES)
    await space.pieces.driver.create_indexes(_PIECE_INDEXES)
