"""Writing, closing, dropping and reading streams.

A stream's state is in the run's document while it is in use, and else on the shelf, a piece of its
own. To change a shelved or new one, an update puts it in the document, provided that nothing was
shelved since the shelf was read.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from backends import refusals, transitions
from backends.mongodb import paths, sequences
from backends.mongodb.collection import Document, Update
from backends.mongodb.commit import REFUSALS, Change, commit
from backends.mongodb.documents import CLOSED, DROPPED, OPEN, READABLE, live_run, stream_key
from backends.mongodb.errors import damaged
from backends.mongodb.payloads import Missing, Packed
from backends.mongodb.space import Space
from backends.store import StreamWrite
from world import Chunk, ChunkPage, Lease, Run, WorldError

_UNWRITTEN: Document = {"length": 0, "state": OPEN}


class _StreamChange(Change):
    def __init__(self, space: Space, lease: Lease, name: str) -> None:
        super().__init__(space, lease)
        self.name = name
        self.stream_key = stream_key(name)
        self.prefix = paths.stream(self.key, self.stream_key)
        self.field = f"streams.{self.stream_key}"
        self.weight = 128 + len(name.encode())
        self.shelved: Document | None = None
        """What the shelf has of the stream, if it is thought not to be in the document."""
        self.shelf_mark: str | None = None

    @abstractmethod
    def check(self, run: Run | None, state: int) -> None:
        """Raise the refusal, if there is one."""

    def admitted(self) -> Document:
        return {**self.fence, self.field: {"$exists": False}, "shelf_mark": self.shelf_mark}

    def put(self, length: int, state: int, weight: int) -> Document:
        stream = {"name": self.name, "length": length, "state": state}
        return {"$set": {self.field: stream, "mark": self.mark}, "$inc": {"carried": weight}}

    async def reconsider(self, document: Document | None) -> WorldError | None:
        run, state = live_run(document), OPEN
        if run is not None and document is not None:
            stream = await _state(self.space, document, self.stream_key)
            self.shelved = None if self.stream_key in document["streams"] else stream
            self.shelf_mark = document.get("shelf_mark")
            run, state = replace(run, streams={self.name: stream["length"]}), stream["state"]
        try:
            self.check(run, state)
        except REFUSALS as refusal:
            return refusal
        return None


class _Write(_StreamChange):
    packed: Packed

    def __init__(self, space: Space, write: StreamWrite) -> None:
        super().__init__(space, write.lease, write.name)
        self._write = write
        self.packed = Packed(write.payloads, self.prefix, self.mark)
        self.shelved = None if write.after else _UNWRITTEN

    def check(self, run: Run | None, state: int) -> None:
        transitions.written(run, self._write, closed=state == CLOSED, dropped=state == DROPPED)

    def update(self) -> Update:
        write, weight = self._write, self.packed.weight
        if self.shelved is None:
            where = {**self.fence, f"{self.field}.length": write.after, f"{self.field}.state": OPEN}
        else:
            where, weight = self.admitted(), weight + self.weight
        entry = sequences.entry(write.after, len(write.payloads), write.lease.token, self.packed)
        push = {"chunks": {"stream": self.stream_key, **entry}}
        return Update(where, {**self.put(entry["last"], OPEN, weight), "$push": push})


class _Close(_StreamChange):
    def check(self, run: Run | None, state: int) -> None:
        transitions.stream_closed(run, self.lease, self.name, dropped=state == DROPPED)

    def update(self) -> Update:
        if self.shelved is not None:
            return Update(self.admitted(), self.put(self.shelved["length"], CLOSED, self.weight))
        state = f"{self.field}.state"
        return Update(
            {**self.fence, state: {"$lt": DROPPED}}, {"$set": {state: CLOSED, "mark": self.mark}}
        )


class _Drop(_StreamChange):
    def check(self, run: Run | None, state: int) -> None:
        transitions.fenced(run, self.lease)

    def update(self) -> Update:
        pull = {"chunks": {"stream": self.stream_key}}
        return Update(self.fence, {**self.put(0, DROPPED, self.weight), "$pull": pull})


async def write(space: Space, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
    return await commit(space, [_Write(space, one) for one in group])


async def close(space: Space, lease: Lease, name: str) -> None:
    [refusal] = await commit(space, [_Close(space, lease, name)])
    if refusal:
        raise refusal


async def drop(space: Space, lease: Lease, name: str) -> None:
    change = _Drop(space, lease, name)
    [refusal] = await commit(space, [change])
    if refusal:
        raise refusal
    await space.free(change.prefix)


async def read(space: Space, uid: str, name: str, after: int, limit: int) -> ChunkPage:
    latest, stream = await _readable(space, uid, name, after)
    last = min(after + limit, stream["length"])
    try:
        rows = await sequences.read(
            space, paths.stream(space.key(uid), stream_key(name)), latest, after, last
        )
    except Missing:
        await _readable(space, uid, name, last)
        raise damaged(
            space.location, f"chunks of the stream {name!r} of the run {uid} are missing"
        ) from None
    return ChunkPage(
        [Chunk(*row) for row in rows], stream["state"] == CLOSED and last == stream["length"]
    )


async def _readable(
    space: Space, uid: str, name: str, after: int
) -> tuple[list[Document], Document]:
    """The stream's entries that the document carries, and its state."""
    key = stream_key(name)
    chunks = sequences.carried("chunks", after, {"$eq": ["$$this.stream", key]})
    fields = {f"streams.{key}": True, "shelf_mark": True, "chunks": chunks}
    where = {"_id": space.key(uid), "state": READABLE}
    document = await space.runs.find_one(where, fields)
    if document is None:
        raise refusals.no_run(uid)
    stream = await _state(space, document, key)
    if stream["state"] == DROPPED:
        raise refusals.stream_dropped(uid, name)
    # A purge takes the shelf too, and that must not look like a stream that was never written.
    if (
        stream is _UNWRITTEN
        and "shelf_mark" in document
        and not await space.runs.find_one(where, {"_id": True})
    ):
        raise refusals.no_run(uid)
    return document["chunks"], stream


async def _state(space: Space, document: Document, key: str) -> Document:
    stream: Document | None = document["streams"].get(key)
    if stream is None and "shelf_mark" in document:
        stream = await space.pieces.find_one({"_id": paths.shelved(document["_id"], key)})
    return stream or _UNWRITTEN
