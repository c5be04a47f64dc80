"""A World as the destination of a transfer."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from harness.runs.labels import ORIGINAL_ID
from harness.runs.leasing import claim, holding
from harness.runs.lifecycle import COPYING, MOVED
from harness.runs.storage import Storage
from harness.transfer.parcel import (
    PAGE,
    Checksum,
    Contents,
    Destination,
    Head,
    Piece,
    Refused,
    checksum,
    read_mail,
    read_run,
)
from world import Batch, Lease, NewMessage, NewRun, NotFound, Parent, Release, Run, RunQuery, World

_ORIGIN = "durable-world.origin"
_STAND_IN = {"durable-world.deleted": "yes"}
_BATCH_BYTES = 8 * 2**20


def place(world: World) -> str:
    return f"{world.location} (namespace {world.namespace})"


def delay_until(due_at: int | None) -> int | None:
    return None if due_at is None else max(0, due_at - int(time.time() * 1000))


class IntoWorld(Destination):
    """A ticket is the uid of the copy."""

    def __init__(self, world: World) -> None:
        self.location = place(world)
        self._storage = Storage(world)
        self._uids: dict[str, str] = {}

    async def stage(self, head: Head, contents: Contents, moved: bytes | None = None) -> str:
        run = await self._create(head, contents, moved)
        async with self._holding(run) as (run, lease):
            written = await self._write(run, lease, contents)
            run = await self._storage.runs.get_by_uid(run.uid)
            if await checksum(read_run(self._storage, run, head.acknowledged)) != written:
                raise Refused(f"what was written to {self.location} reads back differently")
        self._uids[head.uid] = run.uid
        return run.uid

    async def was_begun(self, uid: str, id: str) -> bool:
        run = await self._find(id)
        return run is not None and run.labels.get(_ORIGIN) == uid

    async def recall(self, uid: str, ticket: str) -> bool:
        try:
            run = await self._storage.runs.get_by_uid(ticket)
        except NotFound:
            return False
        if not run.deleted:
            self._uids[uid] = ticket
        return not run.deleted

    async def delivered_as(self, head: Head, moved: bytes) -> str | None:
        """The ticket, if this very transfer has made the run live here before."""
        run = await self._find(head.id)
        if run is None or (run.definition.startswith(MOVED) and run.last_seq == head.last_seq + 1):
            return None
        events = await self._storage.events.read(run.uid, head.last_seq, 1)
        return run.uid if [event.payload for event in events] == [moved] else None

    async def deliver(self, head: Head, ticket: str, moved: bytes, mail: Sequence[Piece]) -> bool:
        for piece in mail:
            await self._send(ticket, piece)
        run = await self._storage.runs.get_by_uid(ticket)
        if not run.definition.startswith(COPYING):
            return False
        async with self._holding(run) as (run, lease):
            release = Release(head.acknowledged, delay_until(head.due_at))
            changes = head.acknowledged, head.status, head.labels, head.definition, release
            await self._storage.events.append(Batch(lease, head.last_seq, [moved], *changes))
        return True

    async def receipts(self, id: str) -> set[str]:
        """The tickets that were imported from one archive.

        They are the keys in the inbox of a run of their own.
        """
        run = await self._find(id)
        return (
            set() if run is None else {piece.name for piece in await read_mail(self._storage, run)}
        )

    async def add_receipt(self, id: str, ticket: str) -> None:
        created = await self._storage.runs.create(NewRun(id, "receipts:import", "completed"))
        await self._send(created.run.uid, Piece("message", 0, b"", ticket, "imported"))

    async def finish(self) -> None:
        async for run in self._storage.all_runs(RunQuery(labels=_STAND_IN)):
            await self._storage.runs.delete(run.uid)

    async def _create(self, head: Head, contents: Contents, moved: bytes | None) -> Run:
        parent = None
        if head.parent is not None:
            if head.parent.uid not in self._uids:
                raise Refused("the run that it was forked from was not moved")
            parent = Parent(self._uids[head.parent.uid], head.parent.seq)
        new = NewRun(
            head.id, COPYING + head.definition, head.status, {_ORIGIN: head.uid}, None, parent
        )
        new = replace(new, created_at=head.created_at)
        if head.deleted:
            labels = {**new.labels, **_STAND_IN, ORIGINAL_ID: head.labels.get(ORIGINAL_ID, head.id)}
            new = replace(new, id=f"deleted-{head.uid}", labels=labels)
        run = (await self._storage.runs.create(new)).run
        if run.definition.startswith(MOVED) and await self._is_outgrown(run, contents, moved):
            await self._storage.runs.delete(run.uid)
            run = (await self._storage.runs.create(new)).run
        if not run.definition.startswith(COPYING) or run.labels.get(_ORIGIN) != head.uid:
            raise Refused(f"{self.location} has another run with this id")
        return run

    async def _is_outgrown(self, retired: Run, contents: Contents, moved: bytes | None) -> bool:
        """Whether the run is coming back, and brings all that its retired record holds."""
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
            raise Refused(
                f"its retired record in {self.location} has messages that came after it left; "
                "move them first"
            )
        return is_same

    async def _write(self, run: Run, lease: Lease, contents: Contents) -> str:
        total, names, size = Checksum(), set(), 0
        pending: list[Piece] = []
        async for piece in contents():
            total.add(piece)
            if pending and (
                (piece.kind, piece.name) != (pending[0].kind, pending[0].name)
                or len(pending) == PAGE
                or size > _BATCH_BYTES
            ):
                await self._store(lease, pending)
                pending, size = [], 0
            if piece.kind in ("chunk", "close"):
                names.add(piece.name)
            stored = {
                "event": run.last_seq,
                "message": run.inbox_length,
                "chunk": run.streams.get(piece.name, 0),
            }
            if piece.position > stored.get(piece.kind, -1):
                pending.append(piece)
                size += len(piece.payload)
        if pending:
            await self._store(lease, pending)
        for name in run.streams.keys() - names:
            await self._storage.streams.drop(lease, name)
        return str(total)

    async def _store(self, lease: Lease, pieces: Sequence[Piece]) -> None:
        first, payloads = pieces[0], [piece.payload for piece in pieces]
        if first.kind == "event":
            await self._storage.events.append(
                Batch(lease, first.position - 1, payloads, hint=False),
            )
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
            raise Refused(f"another transfer holds its copy in {self.location}")
        async with holding(self._storage, claimed.lease, Release(0, 0)):
            if claimed.run.uid != run.uid or not claimed.run.definition.startswith(COPYING):
                raise Refused(f"another transfer has changed its copy in {self.location}")
            yield claimed.run, claimed.lease

    async def _find(self, id: str) -> Run | None:
        try:
            return await self._storage.runs.get(id)
        except NotFound:
            return None
