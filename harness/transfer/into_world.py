"""A World as the destination of a transfer."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from harness.runs.labels import ORIGINAL_ID
from harness.runs.leasing import claim, holding
from harness.runs.lifecycle import COPYING, MOVED
from harness.runs.storage import Storage
from harness.transfer.transit import (
    PAGE,
    Checksum,
    Contents,
    Destination,
    NotMovable,
    Piece,
    RunRecord,
    checksum,
    read_run,
    read_unacknowledged,
)
from world import Batch, Lease, NewMessage, NewRun, NotFound, Parent, Release, Run, RunQuery, World

_ORIGIN = "durable-world.origin"
_STAND_IN = {"durable-world.deleted": "yes"}
_BATCH_BYTES = 8 * 2**20


def place(world: World) -> str:
    """Return the name of a World, for messages and for the logs of the runs that move to it."""
    return f"{world.location} (namespace {world.namespace})"


def delay_until(due_at: int | None) -> int | None:
    if due_at is None:
        return None
    return max(0, due_at - int(time.time() * 1000))


class IntoWorld(Destination):
    """A World that runs are moved into. A ticket is the uid of the copy."""

    def __init__(self, world: World) -> None:
        self.location = place(world)
        self._storage = Storage(world)
        self._uids: dict[str, str] = {}
        """The uid of each staged copy, by the uid of its source."""

    async def stage(self, record: RunRecord, contents: Contents, moved: bytes | None = None) -> str:
        run = await self._create(record, contents, moved)
        async with self._holding(run) as (run, lease):
            written = await self._write(run, lease, contents)
            run = await self._storage.runs.get_by_uid(run.uid)
            if await checksum(read_run(self._storage, run, record.acknowledged)) != written:
                raise NotMovable(f"what was written to {self.location} reads back differently")
        self._uids[record.uid] = run.uid
        return run.uid

    async def was_begun(self, uid: str, id: str) -> bool:
        run = await self._find(id)
        return run is not None and run.labels.get(_ORIGIN) == uid

    async def find_staged(self, uid: str, ticket: str) -> bool:
        try:
            run = await self._storage.runs.get_by_uid(ticket)
        except NotFound:
            return False
        if run.deleted:
            return False
        self._uids[uid] = ticket
        return True

    async def delivered_as(self, record: RunRecord, moved: bytes) -> str | None:
        """Return the ticket, if this very transfer has made the run live here before."""
        run = await self._find(record.id)
        if run is None:
            return None
        if run.definition.startswith(MOVED) and run.last_seq == record.last_seq + 1:
            # This is the retired source, whose log ends with the same event.
            return None
        events = await self._storage.events.read(run.uid, record.last_seq, 1)
        if [event.payload for event in events] != [moved]:
            return None
        return run.uid

    async def deliver(
        self, record: RunRecord, ticket: str, moved: bytes, messages: Sequence[Piece]
    ) -> bool:
        for piece in messages:
            await self._send(ticket, piece)
        run = await self._storage.runs.get_by_uid(ticket)
        if not run.definition.startswith(COPYING):
            return False
        async with self._holding(run) as (run, lease):
            batch = Batch(
                lease,
                record.last_seq,
                [moved],
                acknowledge=record.acknowledged,
                status=record.status,
                labels=record.labels,
                definition=record.definition,
                release=Release(record.acknowledged, delay_until(record.due_at)),
            )
            await self._storage.events.append(batch)
        return True

    async def receipts(self, id: str) -> set[str]:
        """Return the tickets that were imported from one archive.

        They are the keys in the inbox of a run of their own.
        """
        run = await self._find(id)
        if run is None:
            return set()
        return {piece.name for piece in await read_unacknowledged(self._storage, run)}

    async def add_receipt(self, id: str, ticket: str) -> None:
        created = await self._storage.runs.create(NewRun(id, "receipts:import", "completed"))
        await self._send(created.run.uid, Piece("message", 0, b"", ticket, "imported"))

    async def finish(self) -> None:
        async for run in self._storage.all_runs(RunQuery(labels=_STAND_IN)):
            await self._storage.runs.delete(run.uid)

    async def _create(self, record: RunRecord, contents: Contents, moved: bytes | None) -> Run:
        parent = None
        if record.parent is not None:
            if record.parent.uid not in self._uids:
                raise NotMovable("the run that it was forked from was not moved")
            parent = Parent(self._uids[record.parent.uid], record.parent.seq)
        id = record.id
        labels = {_ORIGIN: record.uid}
        if record.deleted:
            # A deleted ancestor is live until its forks have been made, and `finish` deletes it.
            id = f"deleted-{record.uid}"
            labels |= {**_STAND_IN, ORIGINAL_ID: record.labels.get(ORIGINAL_ID, record.id)}
        definition = COPYING + record.definition
        new = NewRun(
            id, definition, record.status, labels, parent=parent, created_at=record.created_at
        )
        run = (await self._storage.runs.create(new)).run
        if run.definition.startswith(MOVED) and await self._is_superseded(run, contents, moved):
            await self._storage.runs.delete(run.uid)
            run = (await self._storage.runs.create(new)).run
        if not run.definition.startswith(COPYING) or run.labels.get(_ORIGIN) != record.uid:
            raise NotMovable(f"{self.location} has another run with this id")
        return run

    async def _is_superseded(self, retired: Run, contents: Contents, moved: bytes | None) -> bool:
        """Return whether the run is coming back, and brings all that its retired record holds."""
        [last] = await self._storage.events.read(retired.uid, retired.last_seq - 1, 1)
        is_same = last.payload == moved
        keys = {
            piece.name
            async for piece in read_run(self._storage, retired, 0)
            if piece.kind == "message"
        }
        async for piece in contents():
            is_same |= piece[:3] == ("event", last.seq, last.payload)
            if piece.kind == "message":
                keys.discard(piece.name)
        if is_same and keys:
            raise NotMovable(
                f"its retired record in {self.location} has messages that came after it left; "
                "move them first"
            )
        return is_same

    async def _write(self, run: Run, lease: Lease, contents: Contents) -> str:
        """Write the pieces that the copy lacks, and return the checksum of all of them."""
        total = Checksum()
        streams = set()
        pending: list[Piece] = []
        size = 0
        async for piece in contents():
            total.add(piece)
            if pending and not _fits_batch(pending, size, piece):
                await self._store(lease, pending)
                pending = []
                size = 0
            if piece.kind in ("chunk", "close"):
                streams.add(piece.name)
            if not _is_stored(run, piece):
                pending.append(piece)
                size += len(piece.payload)
        if pending:
            await self._store(lease, pending)
        for name in run.streams.keys() - streams:
            await self._storage.streams.drop(lease, name)
        return str(total)

    async def _store(self, lease: Lease, pieces: Sequence[Piece]) -> None:
        first = pieces[0]
        payloads = [piece.payload for piece in pieces]
        if first.kind == "event":
            batch = Batch(lease, first.position - 1, payloads, hint=False)
            await self._storage.events.append(batch)
        elif first.kind == "chunk":
            await self._storage.streams.append(lease, first.name, first.position - 1, payloads)
        elif first.kind == "close":
            await self._storage.streams.close(lease, first.name)
        else:
            await self._send(lease.uid, first)

    async def _send(self, uid: str, piece: Piece) -> None:
        await self._storage.queue.send(uid, NewMessage(piece.name, piece.digest, piece.payload))

    @asynccontextmanager
    async def _holding(self, run: Run) -> AsyncIterator[tuple[Run, Lease]]:
        claimed = await claim(self._storage, run.id, outwait=True)
        if claimed is None:
            raise NotMovable(f"another transfer holds its copy in {self.location}")
        async with holding(self._storage, claimed.lease, Release(0, 0)):
            if claimed.run.uid != run.uid or not claimed.run.definition.startswith(COPYING):
                raise NotMovable(f"another transfer has changed its copy in {self.location}")
            yield claimed.run, claimed.lease

    async def _find(self, id: str) -> Run | None:
        try:
            return await self._storage.runs.get(id)
        except NotFound:
            return None


def _fits_batch(batch: Sequence[Piece], size: int, piece: Piece) -> bool:
    is_same_list = (piece.kind, piece.name) == (batch[0].kind, batch[0].name)
    return is_same_list and len(batch) < PAGE and size <= _BATCH_BYTES


def _is_stored(run: Run, piece: Piece) -> bool:
    """Return whether an earlier transfer wrote the piece. Closing a stream again does no harm."""
    lengths = {
        "event": run.last_seq,
        "message": run.inbox_length,
        "chunk": run.streams.get(piece.name, 0),
    }
    return piece.position <= lengths.get(piece.kind, -1)
