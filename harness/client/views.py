"""Runs and events as callers see them."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from harness.client.whereabouts import DOOMED
from harness.kin.labels import ASKING, LAGGING, OWNER, own_labels
from harness.log.codec import Packed, unpack
from harness.log.events import Intent, Started
from harness.log.reader import Entry
from harness.status import Status
from world import Run

_VALUE_FIELDS = frozenset({"value", "context", "text", "tasks", "partial", "details", "files"})


@dataclass(frozen=True, slots=True)
class Event:
    seq: int
    type: str
    at: datetime
    token: int
    """The lease that wrote it. It goes up with each claim."""
    data: Mapping[str, Any]
    """Its fields, with values as plain data."""

    @classmethod
    def of(cls, entry: Entry) -> "Event":
        data = {}
        for name, item in vars(entry.record).items():
            if name == "arguments":
                data[name] = arguments_of(entry.record)
            elif name in _VALUE_FIELDS:
                data[name] = unpack(item)
            elif name not in ("at", "state", "pinned"):
                data[name] = item
        return cls(entry.seq, entry.record.type, moment(entry.record.at), entry.token, data)


@dataclass(frozen=True, slots=True)
class RunInfo:
    id: str
    kind: str
    """`workflow`, `agent`, `entity` or `schedule`."""
    name: str
    status: Status
    labels: Mapping[str, str]
    created_at: datetime
    updated_at: datetime
    last_seq: int
    owner: str | None = None
    """The id of the run that it is a sub-task or child of."""
    is_asking: bool = False
    """It has a request that waits for a person."""
    failing_projections: str | None = None

    @classmethod
    def of(cls, run: Run) -> "RunInfo":
        kind, _, name = (
            run.definition.removeprefix(DOOMED) if run.deleted else run.definition
        ).partition(":")
        times = moment(run.created_at), moment(run.updated_at)
        return cls(
            run.id,
            kind,
            name,
            status_of(run),
            own_labels(run.labels),
            *times,
            run.last_seq,
            run.labels.get(OWNER),
            ASKING in run.labels,
            run.labels.get(LAGGING),
        )


@dataclass(frozen=True, slots=True)
class Ancestor:
    id: str
    """The id that it had. If it was deleted, another run may have that now."""
    seq: int
    """Its log counts up to here."""


def arguments_of(record: Any) -> Any:
    """The `arguments` of a record as plain data."""
    if isinstance(record, Started):
        return _unpack_pair(record.arguments)
    if (
        isinstance(record, Intent)
        and (record.kind, record.name) == ("message", "spawn")
        and record.arguments
    ):
        others = {name: tree for name, tree in record.arguments.items() if name != "input"}
        return {**unpack(others), "input": _unpack_pair(record.arguments.get("input"))}
    return unpack(record.arguments)


def _unpack_pair(stored: Packed) -> Any:
    """A workflow's `[args, kwargs]` is not one packed value: each argument is packed by itself."""
    match stored:
        case [list(args), dict(kwargs)]:
            return [list(map(unpack, args)), unpack(kwargs)]
    return unpack(stored)


def status_of(run: Run) -> Status:
    # Only a worker can write the status, but a session that was just sent a message is no longer
    # idle.
    has_mail = run.inbox_length > max(run.acknowledged, 1)
    return Status.PENDING if run.status == Status.IDLE and has_mail else Status(run.status)


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)
