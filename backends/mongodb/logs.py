"""Writing and reading a run's event log and its streams.

Both are sequences of entries, with one entry for each write. The latest entries are in the run's
document, and older ones are in pages. A write is one conditional update of the run's document.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from backends import refusals, transitions
from backends.mongodb import pieces, queue
from backends.mongodb.client import Document, Update
from backends.mongodb.documents import (
    CLOSED,
    DROPPED,
    HAS_ROOM,
    OPEN,
    READABLE,
    held_by,
    label_list,
    live_run,
    new_mark,
    released,
    stream_key,
)
from backends.mongodb.errors import damaged
from backends.mongodb.namespace import Namespace
from backends.mongodb.pieces import Missing, Packed
from backends.store import StreamWrite
from world import (
    Batch,
    Chunk,
    ChunkPage,
    Conflict,
    Event,
    Invalid,
    Lease,
    LeaseLost,
    NotFound,
    Run,
    WorldError,
)

_REFUSALS = (LeaseLost, NotFound, Conflict, Invalid)
_UNWRITTEN: Document = {"length": 0, "state": OPEN}


class _Change(ABC):
    """A write under a lease, which `_commit` sends as an update of the run's document."""

    packed: Packed | None = None
    wanted: Document | None = None
    """The projection for `found`, if the change has a use for that."""
    found: Document | None = None
    """The document as the update left it. Only an update that is sent alone can tell."""

    def __init__(self, namespace: Namespace, lease: Lease) -> None:
        self.namespace = namespace
        self.lease = lease
        self.key = namespace.key(lease.uid)
        self.mark = new_mark()
        self.fence = {**held_by(self.key, lease), **HAS_ROOM}

    @abstractmethod
    def update(self) -> Update:
        """Return the update. Its filter must include `fence`, and it must set `mark`."""

    @abstractmethod
    async def refusal(self, document: Document | None) -> WorldError | None:
        """Return why the update matched nothing, or None if it should be sent again."""


class _Append(_Change):
    """Adds a batch to the event log, with everything else that the batch sets."""

    packed: Packed

    def __init__(self, namespace: Namespace, batch: Batch) -> None:
        super().__init__(namespace, batch.lease)
        self._batch = batch
        self.packed = Packed(batch.payloads, pieces.log_path(self.key), self.mark)
        if batch.acknowledge:
            self.wanted = {"freed": True, "spilled": True}

    @property
    def may_free_messages(self) -> bool:
        """Whether the batch may have acknowledged messages whose payloads are among the pieces."""
        if self.found is not None:
            return bool(self.found["freed"] < self.found["spilled"])
        return bool(self._batch.acknowledge)

    def update(self) -> Update:
        batch = self._batch
        where = {**self.fence, "last_seq": batch.after}
        entry = _entry(batch.after, len(batch.payloads), batch.lease.token, self.packed)
        values: Document = {"last_seq": entry["last"], "mark": self.mark}
        if batch.status is not None:
            values["status"] = batch.status
        if batch.labels is not None:
            values["labels"] = label_list(batch.labels)
        if batch.definition is not None:
            values["definition"] = batch.definition
        if not batch.acknowledge and batch.release is None:
            # Operators cost the server less than a pipeline, which rebuilds the document.
            operators = {"$push": {"log": entry}, "$inc": {"carried": self.packed.weight}}
            return Update(
                where, {"$set": values, "$currentDate": {"updated_at": True}, **operators}
            )
        fields = {
            **{name: {"$literal": value} for name, value in values.items()},
            "log": {"$concatArrays": ["$log", {"$literal": [entry]}]},
            "carried": {"$add": ["$carried", self.packed.weight]},
            "updated_at": "$$NOW",
        }
        if batch.acknowledge:
            where["inbox_length"] = {"$gte": batch.acknowledge}
            fields.update(queue.acknowledged(batch.acknowledge))
        if batch.release is not None:
            fields.update(released(batch.release))
        return Update(where, [{"$set": fields}])

    async def refusal(self, document: Document | None) -> WorldError | None:
        try:
            transitions.appended(live_run(document), self._batch, now=0)
        except _REFUSALS as refusal:
            return refusal
        return None


class _StreamChange(_Change):
    """A change to one stream, whose state may be in the run's document or shelved as a piece.

    To change a shelved or new stream, the update puts its state in the document, on condition that
    no spill has shelved anything since that state was read.
    """

    def __init__(self, namespace: Namespace, lease: Lease, name: str) -> None:
        super().__init__(namespace, lease)
        self.name = name
        self.stream_key = stream_key(name)
        self.prefix = pieces.stream_path(self.key, self.stream_key)
        self.field = f"streams.{self.stream_key}"
        self.weight = 128 + len(name.encode())
        self.shelved: Document | None = None
        """The stream's state, if it is thought not to be in the run's document."""
        self.shelf_mark: str | None = None

    @abstractmethod
    def check(self, run: Run | None, state: int) -> None:
        """Raise the refusal, if there is one."""

    def where_not_in_document(self) -> Document:
        return {**self.fence, self.field: {"$exists": False}, "shelf_mark": self.shelf_mark}

    def put(self, length: int, state: int, weight: int) -> Document:
        """Return the operators that store the stream's state in the run's document."""
        stream = {"name": self.name, "length": length, "state": state}
        return {"$set": {self.field: stream, "mark": self.mark}, "$inc": {"carried": weight}}

    async def refusal(self, document: Document | None) -> WorldError | None:
        run, state = live_run(document), OPEN
        if run is not None and document is not None:
            stream = await stream_state(self.namespace, document, self.stream_key)
            self.shelved = None
            if self.stream_key not in document["streams"]:
                self.shelved = stream
            self.shelf_mark = document.get("shelf_mark")
            self.namespace.guesses.note(document)
            run, state = replace(run, streams={self.name: stream["length"]}), stream["state"]
        try:
            self.check(run, state)
        except _REFUSALS as refusal:
            return refusal
        return None


class _Write(_StreamChange):
    """Adds chunks to a stream."""

    packed: Packed

    def __init__(self, namespace: Namespace, write: StreamWrite) -> None:
        super().__init__(namespace, write.lease, write.name)
        self._write = write
        self.packed = Packed(write.payloads, self.prefix, self.mark)
        if write.after == 0:
            self.shelved = _UNWRITTEN

    def check(self, run: Run | None, state: int) -> None:
        transitions.written(run, self._write, closed=state == CLOSED, dropped=state == DROPPED)

    def update(self) -> Update:
        write, weight = self._write, self.packed.weight
        if self.shelved is None:
            where = {**self.fence, f"{self.field}.length": write.after, f"{self.field}.state": OPEN}
        else:
            where, weight = self.where_not_in_document(), weight + self.weight
        entry = _entry(write.after, len(write.payloads), write.lease.token, self.packed)
        push = {"chunks": {"stream": self.stream_key, **entry}}
        return Update(where, {**self.put(entry["last"], OPEN, weight), "$push": push})


class _Close(_StreamChange):
    """Closes a stream to further writes."""

    def check(self, run: Run | None, state: int) -> None:
        transitions.stream_closed(run, self.lease, self.name, dropped=state == DROPPED)

    def update(self) -> Update:
        if self.shelved is not None:
            return Update(
                self.where_not_in_document(), self.put(self.shelved["length"], CLOSED, self.weight)
            )
        state = f"{self.field}.state"
        return Update(
            {**self.fence, state: {"$lt": DROPPED}}, {"$set": {state: CLOSED, "mark": self.mark}}
        )


class _Drop(_StreamChange):
    """Marks a stream as dropped, and removes the chunks that the run's document carries."""

    def check(self, run: Run | None, state: int) -> None:
        transitions.fenced(run, self.lease)

    def update(self) -> Update:
        pull = {"chunks": {"stream": self.stream_key}}
        return Update(self.fence, {**self.put(0, DROPPED, self.weight), "$pull": pull})


async def append(namespace: Namespace, group: Sequence[Batch]) -> Sequence[WorldError | None]:
    changes = [_Append(namespace, batch) for batch in group]
    outcomes = await _commit(namespace, changes)
    keys = [change.key for change in changes if change.may_free_messages]
    if keys:
        await queue.free_acknowledged(namespace, keys)
    return outcomes


async def write_streams(
    namespace: Namespace, group: Sequence[StreamWrite]
) -> Sequence[WorldError | None]:
    changes = [_Write(namespace, write) for write in group]
    await _check_shelves(namespace, [change for change in changes if change.shelved is not None])
    return await _commit(namespace, changes)


async def _check_shelves(namespace: Namespace, first_writes: Sequence[_Write]) -> None:
    """Prepare the first writes of streams in runs that are known to have shelved other streams.

    Without its run's `shelf_mark`, such a write would match nothing at its first attempt.
    """
    guessed: dict[str, tuple[_Write, str]] = {}
    for write in first_writes:
        guess = namespace.guesses.get(write.key)
        if guess is not None and guess.shelf_mark is not None:
            guessed[pieces.shelf_path(write.key, write.stream_key)] = write, guess.shelf_mark
    if not guessed:
        return
    for shelf in await namespace.pieces.find({"_id": {"$in": list(guessed)}}, {"_id": True}):
        del guessed[shelf["_id"]]
    for write, shelf_mark in guessed.values():
        write.shelf_mark = shelf_mark


async def close_stream(namespace: Namespace, lease: Lease, name: str) -> None:
    [refusal] = await _commit(namespace, [_Close(namespace, lease, name)])
    if refusal:
        raise refusal


async def drop_stream(namespace: Namespace, lease: Lease, name: str) -> None:
    change = _Drop(namespace, lease, name)
    [refusal] = await _commit(namespace, [change])
    if refusal:
        raise refusal
    await namespace.delete_pieces(change.prefix)


async def _commit(namespace: Namespace, changes: Sequence[_Change]) -> list[WorldError | None]:
    """Apply the changes, and return the refusal of each, or None where it was stored.

    The updates are sent in one round trip, with no read before. Only if one matches nothing is its
    document read, to learn whether it is full or holds a reason to refuse. A change that was stored
    may still be refused as stale, if a later write has replaced its mark already.
    """
    await pieces.stage(namespace, (change.packed for change in changes if change.packed))
    refused: dict[_Change, WorldError] = {}
    in_doubt: set[_Change] = set()
    pending = list(changes)
    while pending:
        missed = len(pending) - await _send(namespace, pending)
        if not missed:
            break
        if missed < len(pending):
            pending = await _unmarked(namespace, pending)
            if missed != len(pending):
                # Some of these were stored, so none may have its blob deleted.
                in_doubt.update(pending)
        documents = await namespace.read_all_durable([change.key for change in pending])
        await pieces.spill(namespace, list(documents.values()))
        for change in pending:
            refusal = await change.refusal(documents.get(change.key))
            if refusal is not None:
                refused[change] = refusal
                if change.packed and change not in in_doubt:
                    await change.packed.discard(namespace)
        pending = [change for change in pending if change not in refused]
    return [refused.get(change) for change in changes]


async def _send(namespace: Namespace, changes: Sequence[_Change]) -> int:
    """Send the updates in one round trip, and return how many matched."""
    first = changes[0]
    if len(changes) > 1 or first.wanted is None:
        return await namespace.runs.update(*(change.update() for change in changes))
    first.found = await namespace.runs.update_and_get(first.update(), first.wanted)
    return int(first.found is not None)


async def _unmarked(namespace: Namespace, changes: Sequence[_Change]) -> list[_Change]:
    """Return the changes whose marks are not stored. A bulk write does not say which matched."""
    keys = [change.key for change in changes]
    found = await namespace.runs.find({"_id": {"$in": keys}}, {"mark": True})
    marks = {document.get("mark") for document in found}
    return [change for change in changes if change.mark not in marks]


def _entry(after: int, count: int, token: int, packed: Packed) -> Document:
    return {"after": after, "last": after + count, "token": token, **packed.fields}


async def read_events(namespace: Namespace, uid: str, after: int, limit: int) -> Sequence[Event]:
    key = namespace.key(uid)
    where = {"_id": key, "state": READABLE}
    fields = {"last_seq": True, "log": _entries_after("log", after)}
    document = await namespace.runs.find_one(where, fields)
    if document is None:
        raise refusals.no_run(uid)
    last = min(after + limit, document["last_seq"])
    try:
        rows = await _read(namespace, pieces.log_path(key), document["log"], after, last)
    except Missing:
        if await namespace.runs.exists(where):
            raise damaged(namespace.location, f"events of the run {uid} are missing") from None
        raise refusals.no_run(uid) from None
    return [Event(*row) for row in rows]


async def read_stream(
    namespace: Namespace, uid: str, name: str, after: int, limit: int
) -> ChunkPage:
    latest, stream = await _find_stream(namespace, uid, name, after)
    last = min(after + limit, stream["length"])
    prefix = pieces.stream_path(namespace.key(uid), stream_key(name))
    try:
        rows = await _read(namespace, prefix, latest, after, last)
    except Missing:
        # This raises `NotFound` if a drop or a delete explains the missing piece.
        await _find_stream(namespace, uid, name, last)
        what = f"chunks of the stream {name!r} of the run {uid} are missing"
        raise damaged(namespace.location, what) from None
    ended = stream["state"] == CLOSED and last == stream["length"]
    return ChunkPage([Chunk(*row) for row in rows], ended)


async def _find_stream(
    namespace: Namespace, uid: str, name: str, after: int
) -> tuple[list[Document], Document]:
    """Return the stream's entries in the run's document, and its state. Raises `NotFound`."""
    key = stream_key(name)
    chunks = _entries_after("chunks", after, {"$eq": ["$$this.stream", key]})
    fields = {f"streams.{key}": True, "shelf_mark": True, "chunks": chunks}
    where = {"_id": namespace.key(uid), "state": READABLE}
    document = await namespace.runs.find_one(where, fields)
    if document is None:
        raise refusals.no_run(uid)
    stream = await stream_state(namespace, document, key)
    if stream["state"] == DROPPED:
        raise refusals.stream_dropped(uid, name)
    # Purging a run deletes its shelved states, which must not look like a stream never written.
    may_be_purged = stream is _UNWRITTEN and "shelf_mark" in document
    if may_be_purged and not await namespace.runs.exists(where):
        raise refusals.no_run(uid)
    return document["chunks"], stream


async def stream_state(namespace: Namespace, document: Document, key: str) -> Document:
    """Return a stream's state from the run's document, or else from its shelf."""
    stream: Document | None = document["streams"].get(key)
    if stream is None and "shelf_mark" in document:
        stream = await namespace.pieces.find_one({"_id": pieces.shelf_path(document["_id"], key)})
    return stream or _UNWRITTEN


def _entries_after(field: str, after: int, *conditions: Document) -> Document:
    """Return a projection of the entries in a field that reach past a position."""
    condition = {"$and": [{"$gt": ["$$this.last", after]}, *conditions]}
    return {"$filter": {"input": f"${field}", "cond": condition}}


async def _read(
    namespace: Namespace, prefix: str, latest: list[Document], after: int, last: int
) -> list[tuple[int, int, bytes]]:
    """Return the position, token and payload of each item from `after + 1` to `last`.

    `latest` has the entries from the run's document. Raises `Missing` rather than leave a gap.
    """
    if after >= last:
        return []
    last_in_pages = last
    if latest:
        last_in_pages = min(last, latest[0]["after"])
    older = await _read_pages(namespace, pieces.pages_path(prefix), after, last_in_pages)
    wanted = [
        (entry, max(after - entry["after"], 0), last - entry["after"])
        for entry in (*older, *latest)
        if entry["last"] > after and entry["after"] < last
    ]
    loaded = await pieces.load(namespace, wanted)
    found = [
        (position, int(entry["token"]), payload)
        for (entry, start, _), payloads in zip(wanted, loaded, strict=True)
        for position, payload in enumerate(payloads, entry["after"] + start + 1)
    ]
    if len(found) != last - after:
        raise Missing
    return found


async def _read_pages(namespace: Namespace, prefix: str, after: int, last: int) -> list[Document]:
    """Return the entries of the pages that hold the positions from `after + 1` to `last`."""
    if after >= last:
        return []
    pages = []
    if after:
        # The first position may lie in the middle of the page before.
        before = {"_id": {"$gt": f"{prefix}/", "$lt": pieces.numbered(prefix, after)}}
        pages += await namespace.pieces.find(before, sort=[("_id", -1)], limit=1)
    within = pieces.between(prefix, after - 1, last - 1)
    pages += await namespace.pieces.find(within, sort=[("_id", 1)])
    return [entry for page in pages for entry in page["entries"]]
