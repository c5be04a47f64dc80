"""A run's pieces: the documents that hold whatever does not fit in the run's own.

- A *blob* holds the large payloads of one write, end to end, cut into parts. It is staged before
  the commit, under a name that no other attempt has. So it overwrites nothing, and nobody can find
  it unless the entry that names it is committed.
- A *page* holds older entries of a log or a stream. Pages, older messages, their receipts and the
  states of shelved streams are all written by `spill`, when the run's document is full.

The `_id` of a piece is a path. Pieces that are freed together share a prefix, and so are one range
of the index.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from backends.mongodb.client import Collection, Document, Update
from backends.mongodb.documents import DROPPED, LIVE, READABLE, is_full, run_from
from backends.mongodb.namespace import Namespace, under
from world import Run

INLINE_BYTES = 8 * 2**10
PART_BYTES = 2**20
STREAMS_KEPT = 16
"""A spill leaves the states of this many streams in the run's document, and shelves the rest."""
_REQUEST_BYTES = 16 * 2**20
_PARTS_PER_READ = 64


class Missing(Exception):
    """A piece is not there: it was freed after the run's document was read, or it is lost."""


def log_path(key: str) -> str:
    return f"{key}/log"


def stream_path(key: str, stream_key: str) -> str:
    return f"{key}/stream/{stream_key}"


def shelf_path(key: str, stream_key: str) -> str:
    # This is outside the stream's own prefix, because the state outlives a drop.
    return f"{key}/shelf/{stream_key}"


def inbox_path(key: str) -> str:
    return f"{key}/inbox"


def messages_path(key: str) -> str:
    return f"{key}/inbox/message"


def receipt_path(key: str, message_key: str) -> str:
    return f"{key}/inbox/key/{message_key}"


def pages_path(prefix: str) -> str:
    """Return the prefix of a log's or stream's pages, each numbered by the position before it."""
    return f"{prefix}/page"


def is_piece(id: str) -> bool:
    """Return whether an `_id` is a piece's. A sharded namespace has its runs among its pieces."""
    return id.count("/") > 1


def owner(id: str) -> tuple[str, str | None]:
    """Return the key of a piece's run, and that of its stream if the piece holds chunks."""
    namespace, uid, kind, name, *_ = id.split("/")
    key = f"{namespace}/{uid}"
    if kind == "stream":
        return key, name
    return key, None


def numbered(prefix: str, number: int) -> str:
    """Return an `_id` that sorts by its number."""
    return f"{prefix}/{number:014}"


def between(prefix: str, after: int, last: int) -> Document:
    """Return the filter for the pieces that are numbered from `after + 1` to `last`."""
    return {"_id": {"$gt": numbered(prefix, after), "$lte": numbered(prefix, last)}}


class Packed:
    """The payloads of one write, as the `fields` of an entry in the run's document.

    Small payloads are in the field `payloads`. For large ones, the entry has only their `sizes` and
    the name of a `blob`, which `stage` must store before the commit.
    """

    def __init__(self, payloads: Sequence[bytes], prefix: str, mark: str) -> None:
        self._payloads = payloads
        self.weight = 256 + 16 * len(payloads)
        self.blob: str | None = None
        self.fields: Document
        size = sum(map(len, payloads))
        if size <= INLINE_BYTES:
            self.fields = {"payloads": list(payloads)}
            self.weight += size
        else:
            self.blob = f"{prefix}/blob/{mark}"
            self.fields = {"blob": self.blob, "sizes": list(map(len, payloads))}

    def parts(self) -> Iterator[Document]:
        if self.blob is not None:
            whole = b"".join(self._payloads)
            for number, start in enumerate(range(0, len(whole), PART_BYTES)):
                yield {
                    "_id": numbered(self.blob, number),
                    "data": whole[start : start + PART_BYTES],
                }

    async def discard(self, namespace: Namespace) -> None:
        """Delete the blob. Call this only when the entry is certain never to commit."""
        if self.blob is not None:
            await namespace.delete_pieces(self.blob)


async def stage(namespace: Namespace, group: Iterable[Packed]) -> None:
    """Store the blobs durably, so that no crash or failover can keep a commit without its blob."""
    parts: list[Document] = []
    size = 0
    for part in (part for packed in group for part in packed.parts()):
        parts.append(part)
        size += len(part["data"])
        if size >= _REQUEST_BYTES:
            await namespace.pieces.insert(parts)
            parts, size = [], 0
    if parts:
        await namespace.pieces.insert(parts)


async def load(
    namespace: Namespace, wanted: Sequence[tuple[Document, int, int]]
) -> list[list[bytes]]:
    """Return the payloads `[start:stop]` for each `(entry, start, stop)`, or raise `Missing`.

    Only the parts of blobs that hold those payloads are fetched.
    """
    spans = [_spans(entry, start, stop) for entry, start, stop in wanted]
    needed = list(dict.fromkeys(id for of_entry in spans for span in of_entry for id, _ in span))
    parts: dict[str, memoryview] = {}
    for first in range(0, len(needed), _PARTS_PER_READ):
        ids = needed[first : first + _PARTS_PER_READ]
        found = await namespace.pieces.find({"_id": {"$in": ids}})
        if len(found) < len(ids):
            raise Missing
        parts.update((part["_id"], memoryview(part["data"])) for part in found)
    loaded = []
    for (entry, start, stop), of_entry in zip(wanted, spans, strict=True):
        if "blob" in entry:
            loaded.append([b"".join(parts[id][cut] for id, cut in span) for span in of_entry])
        else:
            loaded.append(entry["payloads"][start:stop])
    return loaded


def _spans(entry: Document, start: int, stop: int) -> list[list[tuple[str, slice]]]:
    """Return the `_id` and slice of each part that holds each of a blob's wanted payloads."""
    if "blob" not in entry:
        return []
    offsets = [0, *accumulate(entry["sizes"])]
    return [
        [
            (numbered(entry["blob"], at // PART_BYTES), slice(max(begin - at, 0), end - at))
            for at in range(begin - begin % PART_BYTES, end, PART_BYTES)
        ]
        for begin, end in zip(offsets[start:stop], offsets[start + 1 : stop + 1], strict=False)
    ]


async def describe(namespace: Namespace, document: Document) -> Run:
    """Return the whole record of the run in a document.

    Shelved streams take a second read, so their lengths may be those of a later instant.
    """
    if not document.get("shelf_has_lengths"):
        return run_from(document)
    undropped = {"run": document["_id"], "state": {"$lt": DROPPED}}
    shelved = await namespace.pieces.find(undropped, hint="streams")
    return run_from(document, {stream["key"]: stream for stream in shelved})


async def spill(namespace: Namespace, documents: Sequence[Document]) -> None:
    """Make room in each full document: copy what it carries to pieces, and then empty it.

    The documents must come from a durable read, and are changed in place to match the server's.

    What a full document carries cannot change, so everyone who spills it writes the same pieces.
    They are copies of committed data, which anyone may write, with no lease and however late.
    Readers look in the document first, so they see the same before, between and after the steps.
    """
    full = [(document, _emptied(document)) for document in documents if is_full(document)]
    if not full:
        return
    copies: list[object] = []
    lengths: list[object] = []
    updates = []
    for document, emptied in full:
        copies += _copies(namespace.pieces, document)
        lengths += (
            _shelved(namespace.pieces, document, stream_key)
            for stream_key, stream in document["streams"].items()
            if stream["state"] != DROPPED and stream_key not in emptied["streams"]
        )
        unchanged = {"_id": document["_id"], "state": LIVE, "mark": document["mark"]}
        updates.append(Update(unchanged, {"$set": emptied}))
    await namespace.pieces.write(copies)
    # These follow the pages, so that a shelved length never runs ahead of them.
    await namespace.pieces.write(lengths)
    matched = await namespace.runs.update(*updates)
    for document, emptied in full:
        document.update(emptied)
        namespace.guesses.note(document)
        # If the run was purged meanwhile, the copies came too late to be purged with it.
        readable = {"_id": document["_id"], "state": READABLE}
        if matched < len(full) and not await namespace.read_durable(readable, {"_id": True}):
            await namespace.delete_pieces(document["_id"])


def _emptied(document: Document) -> Document:
    """Return the fields that a spill sets. The streams that were written last stay."""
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
    if document["freed"] == document["spilled"]:
        # The acknowledged messages in the document have lost their payloads already.
        fields["freed"] = document["acknowledged"]
    if len(kept) < len(document["streams"]):
        fields["shelf_mark"] = document["mark"]
    if len(kept) < len(undropped):
        fields["shelf_has_lengths"] = True
    return fields


def _copies(pieces: Collection, document: Document) -> Iterator[object]:
    """Yield the writes that copy a document's entries and messages, and shelve dropped streams."""
    key = document["_id"]
    sequences = {log_path(key): document["log"]}
    for entry in document["chunks"]:
        sequences.setdefault(stream_path(key, entry["stream"]), []).append(entry)
    for prefix, entries in sequences.items():
        if entries:
            page = numbered(pages_path(prefix), entries[0]["after"])
            yield pieces.upsert(page, {"$setOnInsert": {"entries": entries}})
    for message in document["inbox"]:
        path = numbered(messages_path(key), message["position"])
        yield pieces.upsert(path, {"$setOnInsert": message})
        receipt = {"position": message["position"], "digest": message["digest"]}
        yield pieces.upsert(receipt_path(key, message["key"]), {"$setOnInsert": receipt})
    for stream_key, stream in document["streams"].items():
        if stream["state"] == DROPPED:
            yield _shelved(pieces, document, stream_key)
            # Whoever dropped it may have died before freeing it.
            yield pieces.deletion(under(stream_path(key, stream_key)))


def _shelved(pieces: Collection, document: Document, stream_key: str) -> object:
    """Return the write that copies the state of a stream from a run's document to its shelf."""
    key, stream = document["_id"], document["streams"][stream_key]
    fixed = {"run": key, "key": stream_key, "name": stream["name"]}
    rising = {"length": stream["length"], "state": stream["state"]}
    return pieces.upsert(shelf_path(key, stream_key), {"$setOnInsert": fixed, "$max": rising})
