"""Scrubbing a namespace: removing at once the documents that nothing can read any more.

A delete or a drop frees pieces after its commit, so a crash can leave them. A writer in flight can
also store a piece after the others were freed. A scrub therefore looks at the `_id` of every piece.
It frees a piece only for a state that is durable and final, so it is safe beside any other process.
"""

import asyncio
import time
from collections.abc import Sequence

from backends.mongodb import logs, pieces, runs
from backends.mongodb.client import Document, Update
from backends.mongodb.documents import DELETED, DRAFT, DROPPED, GONE
from backends.mongodb.namespace import Namespace, under

CREATION_SECONDS = 5.0
"""How long a scrub waits for the creations in progress, before it takes them for abandoned."""
PIECES_PER_STEP = 500
_POLL_SECONDS = 0.02
_ID = {"_id": True}


async def scrub(namespace: Namespace) -> None:
    """Remove what is left of deleted runs, dropped streams and unfinished creations.

    The stubs stay. They hold only uids, and the sweep needs them for writers that are still late.
    """
    unswept = {"ns": namespace.name, "sweep_at": {"$gte": 0}}
    await _end_creations(namespace, {**unswept, "state": DRAFT})
    in_a_family = {"$or": [{"state": DELETED}, {"state": GONE, "parent_uid": {"$exists": True}}]}
    for document in await namespace.runs.find({**unswept, **in_a_family}, _ID, hint="sweep"):
        await runs.finish_deleting(namespace, document["_id"])
    remaining = under(namespace.name)
    while True:
        found = await namespace.pieces.find(
            remaining, _ID, sort=[("_id", 1)], limit=PIECES_PER_STEP
        )
        if not found:
            return
        ids = [document["_id"] for document in found]
        await _free_unreadable(namespace, list(filter(pieces.is_piece, ids)))
        remaining["_id"]["$gt"] = found[-1]["_id"]


async def _end_creations(namespace: Namespace, drafts: Document) -> None:
    """Wait for the creations in progress, and call off the rest."""
    found = await namespace.runs.find(drafts, _ID, hint="sweep")
    if not found:
        return
    waiting = {"_id": {"$in": [draft["_id"] for draft in found]}, "state": DRAFT}
    deadline = time.monotonic() + CREATION_SECONDS
    while time.monotonic() < deadline:
        if not await namespace.runs.exists(waiting):
            return
        await asyncio.sleep(_POLL_SECONDS)
    await namespace.runs.update_all(Update(waiting, {"$set": {"state": GONE}}))


async def _free_unreadable(namespace: Namespace, ids: Sequence[str]) -> None:
    """Free those of these pieces whose run, inbox or stream is gone, and all that lie with them."""
    streams_by_run: dict[str, set[str]] = {}
    for id in ids:
        key, stream_key = pieces.owner(id)
        stream_keys = streams_by_run.setdefault(key, set())
        if stream_key is not None:
            stream_keys.add(stream_key)
    documents = await namespace.read_all_durable(list(streams_by_run))
    for key, stream_keys in streams_by_run.items():
        # A read of many may lag behind a new run, so it does not prove that one is missing.
        document = documents.get(key) or await namespace.read_durable({"_id": key})
        if document is None or document["state"] == GONE:
            await namespace.delete_pieces(key)
            continue
        if document["state"] == DELETED:
            await namespace.delete_pieces(pieces.inbox_path(key))
        if document["state"] != DRAFT:
            await _free_dropped(namespace, document, stream_keys)


async def _free_dropped(namespace: Namespace, document: Document, stream_keys: set[str]) -> None:
    for stream_key in stream_keys:
        stream = await logs.stream_state(namespace, document, stream_key)
        if stream["state"] == DROPPED:
            await namespace.delete_pieces(pieces.stream_path(document["_id"], stream_key))
