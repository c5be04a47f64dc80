"""A run in transit: how it is read, what it is handed to, and the report of what became of it."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import orjson

from harness.runs.lifecycle import home_definition
from harness.runs.storage import Storage
from world import Conflict, Corrupt, Invalid, LeaseLost, Message, NotFound, Parent, Run

T = TypeVar("T")

PAGE = 100


class NotMovable(Exception):
    """One run must stay where it is. The transfer goes on with the others."""


@dataclass(slots=True)
class Report:
    """What became of each run in a transfer. The transfer fills it in as it goes."""

    progress: Callable[[str, int, int], None] = lambda phase, done, total: None
    delivered: int = 0
    earlier: int = 0
    """How many runs an earlier transfer had moved."""
    elsewhere: Counter[str] = field(default_factory=Counter)
    """The retired runs whose copy is not in this destination, counted by where they went."""
    refused: dict[str, str] = field(default_factory=dict)
    """Why each run that stayed behind did so, by its id."""

    @contextmanager
    def catching(self, id: str) -> Iterator[None]:
        """Note trouble with one run as its refusal. An outage still stops the whole transfer."""
        try:
            yield
        except (NotMovable, Conflict, Corrupt, Invalid, LeaseLost, NotFound) as error:
            self.refused[id] = str(error)

    def count(self, is_new: bool) -> None:
        if is_new:
            self.delivered += 1
        else:
            self.earlier += 1


@dataclass(frozen=True, slots=True)
class RunRecord:
    """All of a run except its contents. The uids are those of the World that it comes from."""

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
    """A deleted run travels only because forks descend from it."""

    @classmethod
    def of(cls, run: Run, last_seq: int, due_at: int | None) -> "RunRecord":
        acknowledged = run.acknowledged
        if run.deleted:
            acknowledged = 0
        return cls(
            uid=run.uid,
            id=run.id,
            definition=home_definition(run),
            status=run.status,
            labels=dict(run.labels),
            parent=run.parent,
            created_at=run.created_at,
            last_seq=last_seq,
            acknowledged=acknowledged,
            due_at=due_at,
            deleted=run.deleted,
        )


class Piece(NamedTuple):
    """One item of a run's contents: an event, a message, a chunk, or the close of a stream."""

    kind: Literal["event", "message", "chunk", "close"]
    position: int
    payload: bytes = b""
    name: str = ""
    """A message's key, or a stream's name."""
    digest: str = ""


Contents = Callable[[], AsyncIterator[Piece]]
"""Reads a run from the start: its events, its messages, then its streams by name."""


class Destination(ABC):
    """Where runs are moved to. It names each staged copy with a string, the copy's *ticket*."""

    location: str

    @abstractmethod
    async def stage(self, record: RunRecord, contents: Contents) -> str:
        """Store the run where nothing can claim it, verify it, and return its ticket.

        If an earlier transfer was cut off in this, its work is continued.
        """

    @abstractmethod
    async def was_begun(self, uid: str, id: str) -> bool:
        """Return whether an earlier transfer of this run was cut off."""

    @abstractmethod
    async def find_staged(self, uid: str, ticket: str) -> bool:
        """Return whether an earlier transfer staged the run here under this ticket.

        If so, forks can now descend from it.
        """

    @abstractmethod
    async def deliver(
        self, record: RunRecord, ticket: str, moved: bytes, messages: Sequence[Piece]
    ) -> bool:
        """Add unacknowledged messages, and make the run live with `moved` as its next event.

        Return False if it was live already.
        """

    async def finish(self) -> None:
        """Clear away what was needed only for staging."""


class Checksum:
    """A running SHA-256 of pieces. Archives store it, so its input is part of the format."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, piece: Piece) -> None:
        fields = [piece.kind, piece.position, piece.name, piece.digest, len(piece.payload)]
        self._hash.update(orjson.dumps(fields))
        self._hash.update(piece.payload)

    def __str__(self) -> str:
        return self._hash.hexdigest()


async def checksum(pieces: AsyncIterator[Piece]) -> str:
    total = Checksum()
    async for piece in pieces:
        total.add(piece)
    return str(total)


async def read_run(storage: Storage, run: Run, acknowledged: int) -> AsyncIterator[Piece]:
    """Yield the run's contents. Messages up to `acknowledged` have keys and no payloads."""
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


async def read_unacknowledged(storage: Storage, run: Run) -> list[Piece]:
    unread = _paged(partial(storage.queue.inbox, run.uid), run.acknowledged, run.inbox_length)
    return [_message(message, 0) async for message in unread]


def _message(message: Message, acknowledged: int) -> Piece:
    payload = b""
    if message.position > acknowledged and message.payload is not None:
        payload = message.payload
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
