"""Creating a namespace in the layout that suits the server, and adding indexes to an older one.

Every step can be repeated, so processes may race or die in them.
"""

import asyncio
import logging
from functools import partial
from typing import Any

from pymongo import IndexModel, UpdateOne
from pymongo.errors import OperationFailure

from backends import refusals
from backends.mongodb.client import Document, Update
from backends.mongodb.documents import DROPPED, LIVE
from backends.mongodb.errors import NAMESPACE_EXISTS, NAMESPACE_NOT_FOUND, UNAUTHORIZED
from backends.mongodb.namespace import HINTS, SHARDED, Namespace
from backends.mongodb.sharding import SHARD_KEY
from world import Invalid, WorldError

logger = logging.getLogger("durable_world")

PLAIN_FORMAT = 1
SHARDED_FORMAT = 2
"""The format of a namespace that has the layout of `sharding`. 0.1.0 refuses it as too new."""
HINT_BYTES = 256 * 2**10
INDEX_WAIT_SECONDS = 2.0
INDEX_RETRY_SECONDS = 30.0


def _index(name: str, fields: str, only: Document, *, unique: bool = False) -> IndexModel:
    return IndexModel(
        [(field, 1) for field in fields.split()],
        name=name,
        partialFilterExpression=only,
        unique=unique,
    )


_PLAIN_ID_INDEX = _index("id", "ns id", {"state": LIVE}, unique=True)
_SHARDED_ID_INDEX = _index("id", "slot ns id", {"state": LIVE}, unique=True)
_RUN_INDEXES = [
    _index("order", "ns ordinal", {"state": LIVE}),
    _index("labels", "ns labels ordinal", {"state": LIVE}),
    _index("forks", "ns parent_uid state ordinal", {"parent_uid": {"$exists": True}}),
    _index("due", "ns definition due_at", {"due_at": {"$gte": 0}}),
    _index("sweep", "ns sweep_at", {"sweep_at": {"$gte": 0}}),
]
_PIECE_INDEXES = [_index("streams", "run", {"state": {"$lt": DROPPED}})]
# 0.1.0 made none of these. A step changes none of their fields, so it does not write to them.
_FILTER_INDEXES = [
    _index("status", "ns status ordinal", {"state": LIVE}),
    _index("definition", "ns definition ordinal", {"state": LIVE}),
    _index("definition_status", "ns definition status ordinal", {"state": LIVE}),
]


async def migrate(namespace: Namespace, *, is_cluster: bool) -> None:
    """Create the namespace if it is new, and set `namespace` up for the layout that it has.

    Its document is written last, so whoever finds that has the indexes that a write relies on. If
    two processes create it at once, the first document decides the layout. Raises `Corrupt` for a
    newer format.
    """
    where = {"_id": namespace.name}
    found = await namespace.namespaces.find_one(where)
    while found is None:
        format = await _create_collections(namespace, is_cluster)
        first = {"$setOnInsert": {"format": format, "ordinal": 0}}
        await namespace.namespaces.write_unique([UpdateOne(where, first, upsert=True)])
        found = await namespace.namespaces.find_one(where)
    if found["format"] > SHARDED_FORMAT:
        raise refusals.newer_format(namespace.location, found["format"], SHARDED_FORMAT)
    if found["format"] == SHARDED_FORMAT:
        if not is_cluster:
            raise Invalid(
                f"The namespace {namespace.name} is sharded, and this server is not a mongos "
                f"({namespace.location}). Connect through the cluster's mongos."
            )
        namespace.use_sharded_layout()
    namespace.has_filter_indexes = found.get("has_filter_indexes", False)
    if not namespace.has_filter_indexes:
        await _try_to_add_indexes(namespace, logging.WARNING)


async def finish_adding_indexes(namespace: Namespace) -> None:
    """Keep asking for the indexes that `migrate` did not get in time, until they are ready."""
    while not namespace.has_filter_indexes:
        await asyncio.sleep(INDEX_RETRY_SECONDS)
        await _try_to_add_indexes(namespace, logging.DEBUG)


async def _try_to_add_indexes(namespace: Namespace, log_level: int) -> None:
    """Ask for the indexes of filtered listings, and record them if they are ready in a moment.

    The server goes on building after the request is given up, and takes writes meanwhile. A later
    request from any process joins that build.
    """
    build = partial(namespace.runs.driver.create_indexes, _FILTER_INDEXES)
    ready = Update({"_id": namespace.name}, {"$set": {"has_filter_indexes": True}})
    try:
        await namespace.requests.send_unwatched(build, INDEX_WAIT_SECONDS)
        await namespace.namespaces.update(ready)
    except WorldError as error:
        message = "The indexes for listing by status or definition are not ready, so it scans. %s"
        logger.log(log_level, message, error)
    else:
        namespace.has_filter_indexes = True


async def _create_collections(namespace: Namespace, is_cluster: bool) -> int:
    """Create the collections for a new namespace, and return the format that they are for."""
    database, requests = namespace.database, namespace.requests
    # These can be slow in ways that the watch for stalls does not recognise.
    send = partial(requests.send_unwatched, timeout=requests.timeout)
    await send(partial(_create_hints, database))
    if is_cluster and await send(partial(_shard, database)):
        indexes = [_SHARDED_ID_INDEX, *_RUN_INDEXES, *_PIECE_INDEXES]
        await send(partial(database[SHARDED].create_indexes, indexes))
        return SHARDED_FORMAT
    await send(partial(namespace.runs.driver.create_indexes, [_PLAIN_ID_INDEX, *_RUN_INDEXES]))
    await send(partial(namespace.pieces.driver.create_indexes, _PIECE_INDEXES))
    return PLAIN_FORMAT


async def _create_hints(database: Any) -> None:
    try:
        await database.create_collection(HINTS, capped=True, size=HINT_BYTES, check_exists=False)
    except OperationFailure as error:
        if error.code != NAMESPACE_EXISTS:
            raise
    # An empty collection cannot be tailed.
    await database[HINTS].insert_one({})


async def _shard(database: Any) -> bool:
    """Shard the collection unless that is done, and return False if the user may not."""
    if await _is_sharded(database):
        return True
    name = f"{database.name}.{SHARDED}"
    try:
        await database.client.admin.command("shardCollection", name, key=SHARD_KEY)
    except OperationFailure as error:
        if error.code != UNAUTHORIZED:
            raise
        logger.warning(
            "This user may not shard a collection, so the new namespace stays on one shard. For "
            'later namespaces, have an administrator run sh.shardCollection("%s", %s).',
            name,
            SHARD_KEY,
        )
        return False
    return True


async def _is_sharded(database: Any) -> bool:
    try:
        statistics = await database.command("collStats", SHARDED)
    except OperationFailure as error:
        if error.code != NAMESPACE_NOT_FOUND:
            raise
        return False
    return bool(statistics.get("sharded"))
