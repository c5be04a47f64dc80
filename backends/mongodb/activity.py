"""Asking the server whether it is at work on silent requests, for `backends.stalls`."""

import asyncio
import inspect
import re
from collections.abc import Sequence
from typing import Any

from pymongo import AsyncMongoClient, ReadPreference
from pymongo.errors import OperationFailure

from backends.stalls import ASK_SECONDS, Request

_ANSWER_SECONDS = 1.0
_TRIPS_TO_CONNECT = 8
"""The question may have to open a connection first, with TLS and a login."""
_MOST_OPERATIONS = 10_000
# Any user may list its own operations. A mongos lists its own, and so waits for no shard.
_SLOW_OPERATIONS = [
    {"$currentOp": {"truncateOps": True, "localOps": True}},
    {"$match": {"microsecs_running": {"$gte": 1_000_000}}},
    {"$project": {"ns": True, "command": True}},
]
# A listener's wait for hints is always slow, so that collection is left out.
_OURS = re.compile("durable_world_(runs|pieces|sharded|namespaces)")


async def find_idle(client: Any, requests: Sequence[Request]) -> Sequence[Request]:
    """Return the requests, unless the server has a slow operation that may be one of them."""
    limit = None
    # A request's `detail` says that the connections were replaced since it began.
    if not all(request.detail for request in requests):
        limit = _ANSWER_SECONDS + _TRIPS_TO_CONNECT * _round_trip_seconds(client)
        # If the caller's limit came first, no connection would ever be replaced.
        limit = min(limit, ASK_SECONDS - _ANSWER_SECONDS)
    try:
        async with asyncio.timeout(limit):
            operations = await _slow_operations(client)
    except TimeoutError:
        # The question may have got a pooled connection that has stalled too.
        await replace_connections(client)
        for request in requests:
            request.detail = True
        operations = await _slow_operations(client)
    if _OURS.search(str(operations)):
        return []
    return requests


def _round_trip_seconds(client: Any) -> float:
    servers = client.topology_description.server_descriptions().values()
    return max((each.round_trip_time or 0 for each in servers if each.is_writable), default=0)


async def _slow_operations(client: Any) -> list[object]:
    admin = client.get_database("admin", read_preference=ReadPreference.PRIMARY)
    try:
        reply = await admin.command(
            "aggregate", 1, pipeline=_SLOW_OPERATIONS, cursor={"batchSize": _MOST_OPERATIONS}
        )
    except OperationFailure:
        # The server does not tell, but it has shown that it answers.
        return []
    return list(reply["cursor"]["firstBatch"])


async def replace_connections(client: Any) -> None:
    """Close the client's idle connections, and each of the others when its request ends.

    PyMongo does this by itself after a network error, and has no public way to ask for it.
    """
    if not isinstance(client, AsyncMongoClient):
        client = client.delegate  # Motor wraps PyMongo's blocking client.
    for server in list(client._topology._servers.values()):
        reset = server.pool.reset_without_pause
        if inspect.iscoroutinefunction(reset):
            await reset()
        else:
            await asyncio.to_thread(reset)
