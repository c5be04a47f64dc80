"""Requests as the scripts read them, and their replies as the contract's records and errors.

A request is JSON. What is not set is left out, as Lua would take a null for a value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from backends import refusals
from backends.redis.scripts import FORMAT
from world import Batch, Corrupt, Invalid, Lease, NewRun, Parent, Release, Run, RunQuery, WorldError

Request = dict[str, Any]

_LAST_NUMBER = 10**14 - 2


def lease_request(lease: Lease) -> Request:
    return {"uid": lease.uid, "token": str(lease.token)}


def release_request(release: Release) -> Request:
    return _without_none(seen=release.seen, delay=release.delay_ms)


def create_request(new: NewRun, uid: str) -> Request:
    return _without_none(
        uid=uid,
        id=new.id,
        definition=new.definition,
        status=new.status,
        labels=_joined(new.labels),
        parent=new.parent.uid if new.parent else "",
        parent_seq=new.parent.seq if new.parent else 0,
        message=new.message and {"key": new.message.key, "digest": new.message.digest},
        count=int(new.message is not None),
        lease_ms=new.lease_ms,
        created_at=new.created_at,
    )


def append_request(batch: Batch) -> Request:
    lease = batch.lease
    request: Request = {
        "uid": lease.uid,
        "token": lease.token,
        "after": batch.after,
        "count": len(batch.payloads),
    }
    if batch.acknowledge is not None:
        request["acknowledge"] = batch.acknowledge
    if batch.status is not None:
        request["status"] = batch.status
    if batch.labels is not None:
        request["labels"] = _joined(batch.labels)
    if batch.definition is not None:
        request["definition"] = batch.definition
    if batch.release is not None:
        request["release"] = release_request(batch.release)
    return request


def list_request(query: RunQuery, last: int | None, wanted: int) -> Request:
    return _without_none(
        definitions=None if query.definitions is None else list(query.definitions),
        statuses=None if query.statuses is None else list(query.statuses),
        labels=_joined(query.labels),
        parent=query.parent_uid or "",
        created_before=query.created_before,
        updated_before=query.updated_before,
        newest_first=bool(query.newest_first),
        last=None if last is None else min(last, _LAST_NUMBER),
        wanted=wanted,
    )


def entries(lease: Lease, payloads: Sequence[bytes]) -> list[bytes]:
    """Events or chunks as they are stored."""
    return [b"%d:%b" % (lease.token, payload) for payload in payloads]


def token_and_payload(entry: bytes) -> tuple[int, bytes]:
    token, _, payload = entry.partition(b":")
    return int(token), payload


def key_and_digest(message: bytes) -> tuple[str, str]:
    key, _, digest = message.decode().partition("\n")
    return key, digest


def run_from(fields: Sequence[Any]) -> Run:
    streams, id, definition, status, labels, parent, parent_seq, created, updated, *rest = fields
    seq, inbox, acknowledged, token, held, due, deleted, uid = rest
    streams = streams or []
    return Run(
        id=id,
        uid=uid,
        definition=definition,
        status=status,
        labels=dict(label.split("\t") for label in labels.split("\n") if label),
        parent=Parent(parent, int(parent_seq)) if parent else None,
        created_at=int(created),
        updated_at=int(updated),
        last_seq=int(seq),
        streams={
            name: int(state.rstrip("."))
            for name, state in zip(streams[::2], streams[1::2], strict=True)
        },
        inbox_length=int(inbox),
        acknowledged=int(acknowledged),
        token=int(token),
        held=held == "1",
        due_at=int(due) if due else None,
        deleted=deleted == "1",
    )


def refusal(text: str, location: str) -> WorldError:
    """The error for what a script passed to `refuse`."""
    match text[1:].split("\n"):
        case ["lease_lost", uid, token]:
            return refusals.lease_lost(Lease(uid, int(token)))
        case ["wrong_seq", uid, after]:
            return refusals.wrong_seq(uid, int(after))
        case ["past_inbox", uid]:
            return refusals.past_inbox(uid)
        case ["no_run", name]:
            return refusals.no_run(name)
        case ["no_parent", uid, seq]:
            return refusals.no_parent(Parent(uid, int(seq)))
        case ["past_parent", uid, seq]:
            return refusals.past_parent(Parent(uid, int(seq)))
        case ["stream_dropped", uid, name]:
            return refusals.stream_dropped(uid, name)
        case ["stream_closed", uid, name]:
            return refusals.stream_closed(uid, name)
        case ["wrong_position", uid, name, after]:
            return refusals.wrong_position(uid, name, int(after))
        case ["newer_format", found]:
            return refusals.newer_format(location, int(found), FORMAT)
        case ["forbidden", command]:
            return Invalid(
                f"The Redis user may not run {command} on durable-world's keys ({location}). "
                "Grant it."
            )
        case ["lost", uid, key]:
            return Corrupt(
                f"The run {uid} is damaged: all or part of the key {key!r} was deleted or evicted "
                f"({location}). Restore it from a backup, or delete the run."
            )
        case ["no_namespace", key]:
            return Corrupt(
                f"The namespace was destroyed, or its key {key!r} was deleted or evicted "
                f"({location}). Restore it from a backup, or remove the namespace's other keys "
                "and open the World again."
            )
        case _:
            return Corrupt(
                f"Another program overwrote a key of durable-world ({location}). Restore it from "
                "a backup."
            )


def _joined(labels: Mapping[str, str]) -> str:
    return "\n".join(map("\t".join, labels.items()))


def _without_none(**fields: object) -> Request:
    return {name: value for name, value in fields.items() if value is not None}
