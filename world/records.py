"""What a World returns. Times are milliseconds since the epoch on the storage server's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Parent:
    """The point in another run's log that a fork descends from."""

    uid: str
    seq: int


@dataclass(frozen=True, slots=True)
class Run:
    """A run as it was at one instant."""

    id: str
    """The caller's name for it. Free again once the run is deleted."""
    uid: str
    """The World's name for it: 32 lower-case hex digits, never reused."""
    definition: str
    status: str
    labels: Mapping[str, str]
    parent: Parent | None
    created_at: int
    updated_at: int
    """When it was created, or last got an event or a message."""
    last_seq: int
    streams: Mapping[str, int]
    """The length of each stream that was written or closed, and not dropped."""
    inbox_length: int
    acknowledged: int
    """Messages up to this position are acknowledged."""
    token: int
    """The token of its latest lease; 0 before the first."""
    held: bool
    """Whether that lease stands, expired or not."""
    due_at: int | None
    """When it can be claimed: the end of its lease if it is held, else its wake-up, if it has one.
    """
    deleted: bool = False


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write to a run, until it is released or a later claim takes it over."""

    uid: str
    token: int


@dataclass(frozen=True, slots=True)
class Claim:
    """A new lease, and the run as it was when the lease began."""

    run: Run
    lease: Lease


@dataclass(frozen=True, slots=True)
class Created:
    run: Run
    new: bool
    """False when a run had the id already. That run is returned, untouched."""
    lease: Lease | None = None
    """Set when a lease was asked for and the run is new."""


@dataclass(frozen=True, slots=True)
class RunPage:
    runs: Sequence[Run]
    cursor: str | None
    """Where the next page starts, or None at the end. Only the last page can be short or empty."""


@dataclass(frozen=True, slots=True)
class Event:
    seq: int
    token: int
    """The lease that wrote it."""
    payload: bytes


@dataclass(frozen=True, slots=True)
class Chunk:
    position: int
    token: int
    """The lease that wrote it."""
    payload: bytes


@dataclass(frozen=True, slots=True)
class ChunkPage:
    chunks: Sequence[Chunk]
    ended: bool
    """The stream is closed and nothing follows these chunks."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """Where the first message with a key went, and the digest that it came with."""

    position: int
    digest: str


@dataclass(frozen=True, slots=True)
class Message:
    position: int
    key: str
    digest: str
    payload: bytes | None
    """None once the message is acknowledged."""
