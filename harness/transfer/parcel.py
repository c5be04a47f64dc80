"""A run in transit, and what it can be handed to."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import orjson

from harness.runs.lifecycle import home_definition
from harness.runs.storage import Storage
from world import Corrupt, Message, Parent, Run

T = TypeVar("T")

PAGE = 100


class Refused(Exception):
    """This run stays where it is. The others go on."""


@dataclass(frozen=True, slots=True)
class Head:
    """A run's record. Uids are those of the World that it comes from."""

    uid: str
    id: str
    definition: str
    status: str
    labels: dict[str, str]
    parent: Parent | None
    created_at: int
    last_seq: int
    acknowledged: int
    due_at: int | None
    deleted: bool
    """It travels only because forks descend from it."""

    @classmethod
    def of(cls, run: Run, last_seq: int, due_at: int | None) -> "Head":
        known = (
            run.uid,
            run.id,
            home_definition(run),
            run.status,
            dict(run.labels),
            run.parent,
            run.created_at,
        )
        return cls(*known, last_seq, 0 if run.deleted else run.acknowledged, due_at, run.deleted)


class Piece(NamedTuple):
    kind: Literal["event", "message", "chunk", "close"]
    position: int
    payload: bytes = b""
    name: str = ""
    """A message's key, or a stream's name."""
    digest: str = ""


Contents = Callable[[], AsyncIterator[Piece]]
"""Reads a run from the start: its events, its messages, then its streams by name."""


class Destination(ABC):
    location: str

    @abstractmethod
    async def stage(self, head: Head, contents: Contents) -> str:
        """Store the run where nothing can claim it, and verify it.

        Goes on from an earlier try. Returns a ticket.
        """

    @abstractmethod
    async def was_begun(self, uid: str, id: str) -> bool:
        """Whether an earlier transfer of this run was cut off."""

    @abstractmethod
    async def recall(self, uid: str, ticket: str) -> bool:
        """Whether an earlier transfer staged the run here under this ticket.

        If so, forks can now descend from it.
        """

    @abstractmethod
    async def deliver(self, head: Head, ticket: str, moved: bytes, mail: Sequence[Piece]) -> bool:
        """Add unacknowledged messages, and make the run live with `moved` as its next event.

        False if it was live.
        """

    async def finish(self) -> None:  # noqa: B027
        """Clear away what was needed only for staging."""


class Checksum:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, piece: Piece) -> None:
        self._hash.update(
            orjson.dumps([piece.kind, piece.position, piece.name, piece.digest, len(piece.payload)])
        )
        self._hash.update(piece.payload)

    def __str__(self) -> str:
        return self._hash.hexdigest()


async def checksum(pieces: AsyncIterator[Piece]) -> str:
    total = Checksum()
    async for piece in pieces:
        total.add(piece)
    return str(total)


async def read_run(storage: Storage, run: Run, acknowledged: int) -> AsyncIterator[Piece]:
    """All that `run` records. Messages up to `acknowledged` have keys and no payloads."""
    async for event in _paged(partial(storage.events.read, run.uid), 0, run.last_seq):
        yield Piece("event", event.seq, event.payload)
    if not run.deleted:
        async for message in _paged(partial(storage.queue.inbox, run.uid), 0, run.inbox_length):
            yield _message(message, acknowledged)
    for name, length in sorted(run.streams.items()):

        async def chunks(after: int, limit: int, name: str = name) -> Sequence[Piece]:
            page = await storage.streams.read(run.uid, name, after, limit)
            return [Piece("chunk", chunk.position, chunk.payload, name) for chunk in page.chunks]

        async for piece in _paged(chunks, 0, length):
            yield piece
        if (await storage.streams.read(run.uid, name, length, 1)).ended:
            yield Piece("close", length, name=name)


async def read_mail(storage: Storage, run: Run) -> list[Piece]:
    unread = _paged(partial(storage.queue.inbox, run.uid), run.acknowledged, run.inbox_length)
    return [_message(message, 0) async for message in unread]


def _message(message: Message, acknowledged: int) -> Piece:
    payload = b"" if message.position <= acknowledged else message.payload or b""
    return Piece("message", message.position, payload, message.key, message.digest)


async def _paged(
    read: Callable[[int, int], Awaitable[Sequence[T]]], after: int, end: int
) -> AsyncIterator[T]:
    while after < end:
        page = await read(after, min(PAGE, end - after))
        if not page:
            raise Corrupt("Its stored data is shorter than its record says.")
        for item in page:
            yield item
        after += len(page)
