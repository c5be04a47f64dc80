"""What a World is asked to store or find.

Each request checks itself, and raises `Invalid` when it is built.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from world.errors import Invalid
from world.limits import MAX_BATCH, check_labels, check_name, check_number, check_payloads
from world.records import Lease, Parent


@dataclass(frozen=True, slots=True)
class NewMessage:
    key: str
    digest: str
    """The sender's short summary of the payload, by which it can tell a repeat from a reused key.
    """
    payload: bytes

    def __post_init__(self) -> None:
        check_name("message key", self.key)
        check_name("message digest", self.digest)
        check_payloads([self.payload])


@dataclass(frozen=True, slots=True)
class NewRun:
    id: str
    definition: str
    status: str
    labels: Mapping[str, str] = field(default_factory=dict)
    message: NewMessage | None = None
    """The first message. With one, the run is due at once; without, it has no wake-up."""
    parent: Parent | None = None
    lease_ms: int | None = None
    """Create the run already leased, for this long."""
    created_at: int | None = None
    """Keeps the creation time of a run that is moved here.

    It does not change the order of listing.
    """

    def __post_init__(self) -> None:
        check_name("run id", self.id)
        check_name("definition name", self.definition)
        check_name("status", self.status)
        check_labels(self.labels)
        if self.parent is not None:
            check_name("parent's uid", self.parent.uid)
            check_number("parent's seq", self.parent.seq)
        if self.lease_ms is not None:
            check_number("lease length", self.lease_ms, 1)
        if self.created_at is not None:
            check_number("creation time", self.created_at)


@dataclass(frozen=True, slots=True)
class Release:
    """How to leave a run.

    It is due at once if its inbox has a message past `seen`, and else after `delay_ms`.
    """

    seen: int
    """The last inbox position that the holder knows of, acknowledged or not.

    A higher one loses wake-ups.
    """
    delay_ms: int | None = None
    """None means no wake-up.

    A delay, not a time, so that skew between clocks cannot cause a loop of claims.
    """

    def __post_init__(self) -> None:
        check_number("last position seen", self.seen)
        if self.delay_ms is not None:
            check_number("delay", self.delay_ms)


@dataclass(frozen=True, slots=True)
class Batch:
    """One or more events, and all that changes with them. A field left at None changes nothing."""

    lease: Lease
    after: int
    """The seq that the writer expects to be the last."""
    payloads: Sequence[bytes]
    acknowledge: int | None = None
    """Acknowledge the inbox up to this position. A lower one than before changes nothing."""
    status: str | None = None
    labels: Mapping[str, str] | None = None
    """Replaces all the labels."""
    definition: str | None = None
    release: Release | None = None
    hint: bool = True
    """False spares the notification, when no reader is in a hurry for these events."""

    def __post_init__(self) -> None:
        check_number("expected seq", self.after)
        check_payloads(self.payloads)
        if self.acknowledge is not None:
            check_number("position to acknowledge", self.acknowledge)
        if self.status is not None:
            check_name("status", self.status)
        if self.labels is not None:
            check_labels(self.labels)
        if self.definition is not None:
            check_name("definition name", self.definition)


@dataclass(frozen=True, slots=True)
class RunQuery:
    """Which runs to list.

    A run must pass every filter that is set, so an empty list matches nothing.
    """

    definitions: Sequence[str] | None = None
    statuses: Sequence[str] | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """The run has all of these."""
    parent_uid: str | None = None
    created_before: int | None = None
    """Exclusive, like `updated_before`."""
    updated_before: int | None = None
    newest_first: bool = False
    limit: int = 100
    cursor: str | None = None
    """From the previous page of the same query."""

    def __post_init__(self) -> None:
        for what, names in (("definition name", self.definitions), ("status", self.statuses)):
            if isinstance(names, str):
                raise Invalid(f"Filter by a list, not by one {what}: [{names!r}].")
            for name in names or ():
                check_name(what, name)
        check_labels(self.labels)
        for what, text in (("parent's uid", self.parent_uid), ("cursor", self.cursor)):
            if text is not None:
                check_name(what, text)
        for time in (self.created_before, self.updated_before):
            if time is not None:
                check_number("time to filter by", time)
        check_number("limit", self.limit, 1, MAX_BATCH)
