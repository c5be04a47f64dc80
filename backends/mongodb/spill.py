"""Making room in a full document: copy what it carries to the run's pieces, and then empty it.

A full document cannot change in what it carries, so everyone who spills it writes the same pieces.
They are copies of what is committed, and anyone may write them, with no lease, at any time, however
late. Readers look in the document first, so they see the same before, between and after the two
steps.
"""

from collections.abc import Iterator, Sequence

from pymongo import DeleteMany, UpdateOne

from backends.mongodb import paths
from backends.mongodb.collection import Document, Update
from backends.mongodb.documents import DROPPED, LIVE, READABLE, is_full
from backends.mongodb.space import Space, numbered, under

STREAMS_KEPT = 16


async def spill(space: Space, documents: Sequence[Document]) -> None:
    """Spill those that are full, and change them to match. They must come from a durable read."""
    full = [document for document in documents if is_full(document)]
    if not full:
        return
    emptied = list(map(_emptied, full))
    pairs = list(zip(full, emptied, strict=True))
    await space.pieces.write(
        [write for document, fields in pairs for write in _pieces(document, fields["streams"])]
    )
    matched = await space.runs.update(
        *(
            Update({"_id": d["_id"], "state": LIVE, "mark": d["mark"]}, {"$set": fields})
            for d, fields in pairs
        )
    )
    for document, fields in pairs:
        document.update(fields)
        # If the run was purged meanwhile, the copies came too late for that.
        if matched < len(full) and not await space.durable(
            {"_id": document["_id"], "state": READABLE}, {"_id": True}
        ):
            await space.free(document["_id"])


def _emptied(document: Document) -> Document:
    written = {entry["stream"]: index for index, entry in enumerate(document["chunks"])}
    undropped = [key for key, stream in document["streams"].items() if stream["state"] != DROPPED]
    kept = sorted(undropped, key=lambda key: written.get(key, -1))[-STREAMS_KEPT:]
    fields = {
        "log": [],
        "chunks": [],
        "inbox": [],
        "spilled": document["inbox_length"],
        "carried": 0,
        "streams": {key: document["streams"][key] for key in kept},
    }
    if len(kept) < len(document["streams"]):
        fields["shelf_mark"] = document["mark"]
    if len(kept) < len(undropped):
        fields["shelf_has_lengths"] = True
    return fields


def _pieces(document: Document, kept: Document) -> Iterator[object]:
    key = document["_id"]
    sequences = {paths.log(key): document["log"]}
    for entry in document["chunks"]:
        sequences.setdefault(paths.stream(key, entry["stream"]), []).append(entry)
    for prefix, entries in sequences.items():
        if entries:
            yield _once(numbered(paths.pages(prefix), entries[0]["after"]), {"entries": entries})
    for message in document["inbox"]:
        yield _once(numbered(paths.messages(key), message["position"]), message)
        yield _once(
            paths.receipt(key, message["key"]),
            {"position": message["position"], "digest": message["digest"]},
        )
    # After the pages, so that a shelved length never runs ahead of them.
    for stream_key, stream in document["streams"].items():
        if stream_key not in kept:
            fixed = {"run": key, "key": stream_key, "name": stream["name"]}
            rising = {"length": stream["length"], "state": stream["state"]}
            yield UpdateOne(
                {"_id": paths.shelved(key, stream_key)},
                {"$setOnInsert": fixed, "$max": rising},
                True,
            )
        if stream["state"] == DROPPED:
            # Whoever dropped it may have died before freeing it.
            yield DeleteMany(under(paths.stream(key, stream_key)))


def _once(id: str, fields: Document) -> UpdateOne:
    return UpdateOne({"_id": id}, {"$setOnInsert": fields}, upsert=True)
