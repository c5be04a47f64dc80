"""What a World returns. Times are milliseconds since the epoch on the storage server's clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Parent:
    """The point in another run's log that a fork descends from."""

    uid: str
    """The uid of the run that was forked."""
    seq: int
    """The seq of the last event of that run which the fork inherits, or 0 for none."""


@dataclass(frozen=True, slots=True)
class Run:
    """The record of a run, as it was at one instant.

    A run is one durable execution. It has a log of events, an inbox of messages, named streams, a
    due time and a lease. The record describes those, and holds none of their payloads.
    """

    id: str
    """The caller's name for the run. It is free again once the run is deleted."""
    uid: str
    """The World's name for the run: 32 lower-case hex digits, which are never reused."""
    definition: str
    """The name of the code that executes the run. Workers claim runs by this name."""
    status: str
    """A word that the caller sets and can list by. The World gives it no meaning."""
    labels: Mapping[str, str]
    """Names and values that the caller sets and can list by."""
    parent: Parent | None
    """Where the run was forked from, or None if it is not a fork."""
    created_at: int
    """When the run was created."""
    updated_at: int
    """When the run was created, or last got an event or a message."""
    last_seq: int
    """The seq of the last event in the run's own log, or 0 if it has none."""
    streams: Mapping[str, int]
    """The length of each stream that was written or closed, and not dropped."""
    inbox_length: int
    """How many messages the run has received, acknowledged or not."""
    acknowledged: int
    """The inbox position up to which messages are acknowledged, or 0 if none is."""
    token: int
    """The token of the run's latest lease, or 0 before the first."""
    held: bool
    """Whether that lease stands. An expired lease stands until a release or a claim ends it."""
    due_at: int | None
    """When the run can be claimed, or None if nothing is to wake it.

    For a held run this is the end of its lease, and for any other it is its wake-up.
    """
    deleted: bool = False
    """Whether the run is deleted, and is only kept readable for its forks."""


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to write to a run, until it is released or a later claim takes it over."""

    uid: str
    """The uid of the leased run."""
    token: int
    """A number that is higher for each new lease on the run. A write must carry the latest."""


@dataclass(frozen=True, slots=True)
class Claim:
    """A new lease, and the run as it was when the lease began."""

    run: Run
    """The run's record, which already shows the new lease."""
    lease: Lease
    """The lease to write to the run with."""


@dataclass(frozen=True, slots=True)
class Created:
    """The outcome of creating a run: the new run, or the one that already had its id."""

    run: Run
    """The run that has the id."""
    new: bool
    """Whether this request created the run. If not, the run was left untouched."""
    lease: Lease | None = None
    """The lease on the run, if one was asked for and the run is new."""


@dataclass(frozen=True, slots=True)
class RunPage:
    """One page of a listing of runs."""

    runs: Sequence[Run]
    """The runs, in the order of the query. Only the last page can be short or empty."""
    cursor: str | None
    """The value for `RunQuery.cursor` that gives the next page, or None on the last page."""
    unreadable: Mapping[str, str] = field(default_factory=dict)
    """What is wrong with each run that was passed over because its record is damaged, by uid."""


@dataclass(frozen=True, slots=True)
class Event:
    """One entry of a run's log."""

    seq: int
    """The event's place in the log. Seqs start at 1 and have no gaps."""
    token: int
    """The token of the lease that wrote the event."""
    payload: bytes
    """The bytes that were appended."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """One entry of a stream."""

    position: int
    """The chunk's place in its stream. Positions start at 1 and have no gaps."""
    token: int
    """The token of the lease that wrote the chunk."""
    payload: bytes
    """The bytes that were appended."""


@dataclass(frozen=True, slots=True)
class ChunkPage:
    """The result of one read of a stream."""

    chunks: Sequence[Chunk]
    """The chunks that were asked for, in order."""
    ended: bool
    """Whether the stream is closed and nothing follows these chunks."""


@dataclass(frozen=True, slots=True)
class Receipt:
    """The outcome of a send. It describes the first message that the inbox got with the key."""

    position: int
    """That message's place in the inbox."""
    digest: str
    """That message's digest. If it is not the sender's, the key was used for something else."""


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a run's inbox."""

    position: int
    """The message's place in the inbox. Positions start at 1 and have no gaps."""
    key: str
    """The key that the message was sent with, which is unique in this inbox."""
    digest: str
    """The digest that the message was sent with."""
    payload: bytes | None
    """The bytes that were sent, or None once the message is acknowledged."""
