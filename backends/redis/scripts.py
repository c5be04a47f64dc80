"""The Lua scripts, the requests that they read, and the meaning of their replies.

A request is JSON. It leaves out whatever is not set, because Lua would take a null for a value.
"""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import orjson

from backends import refusals
from backends.store import StreamWrite, append_topics, change_topics, create_topics
from world import Batch, Corrupt, Invalid, Lease, NewRun, Parent, Release, Run, RunQuery, WorldError

Request = dict[str, Any]

NEWEST_FORMAT = 3
"""lua/common.lua says what each format is."""
_LAST_NUMBER = 10**14 - 2
"""A cursor is capped at this, as Lua prints numbers exactly only below 10^14."""

# The server checks a script's flags before it starts, so a full server refuses it whole or lets it
# finish.
_WRITES = "#!lua"
_READS = "#!lua flags=no-writes"
_EVEN_IF_FULL = "#!lua flags=allow-oom"


@functools.cache
def _read(name: str) -> str:
    return files("backends.redis").joinpath("lua", f"{name}.lua").read_text("utf-8")


class Script:
    """A script made of lua/common.lua, more files of lua/, and a call of a function in them.

    `names` are the files, with spaces between them.
    """

    def __init__(self, names: str, function: str, shebang: str) -> None:
        lines = (
            shebang,
            f"local NEWEST_FORMAT = {NEWEST_FORMAT}",
            _read("common"),
            *map(_read, names.split()),
            f"return main({function})",
        )
        self.writes = shebang != _READS
        self.source = "\n".join(lines).encode()
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


# On a full server, an operator can still open the World and make room, and workers keep or give up
# their runs.
OPEN = Script("namespace", "open", _EVEN_IF_FULL)
BEGIN_DESTROY = Script("namespace", "begin_destroy", _EVEN_IF_FULL)
SWEEP = Script("namespace", "sweep", _EVEN_IF_FULL)
DELETE = Script("deletion", "delete", _EVEN_IF_FULL)
PURGE_WAITING = Script("deletion", "purge_waiting", _EVEN_IF_FULL)
SCRUB_INDEX = Script("deletion", "scrub_index", _EVEN_IF_FULL)
SCRUB_KEYS = Script("deletion", "scrub_keys", _EVEN_IF_FULL)
DROP_STREAM = Script("streams", "drop_stream", _EVEN_IF_FULL)
RENEW = Script("queue", "renew", _EVEN_IF_FULL)
RELEASE = Script("queue", "release", _EVEN_IF_FULL)

UPGRADE = Script("namespace", "upgrade", _WRITES)
CREATE = Script("runs", "create", _WRITES)
APPEND = Script("events", "append", _WRITES)
WRITE = Script("streams", "write", _WRITES)
CLOSE_STREAM = Script("streams", "close_stream", _WRITES)
SEND = Script("inbox", "send", _WRITES)
CLAIM = Script("queue", "claim", _WRITES)
CLAIM_RUN = Script("queue", "claim_run", _WRITES)

GET = Script("runs", "get", _READS)
LIST = Script("listing", "list", _READS)
READ_EVENTS = Script("events", "read_events", _READS)
READ_STREAM = Script("streams", "read_stream", _READS)
READ_INBOX = Script("inbox", "read_inbox", _READS)

# Only a spread namespace needs these.
CHECK_RIGHTS = Script("namespace", "check_rights", _READS)
MAKE_PARTITION = Script("namespace spreading", "make_partition", _EVEN_IF_FULL)
FINISH_MAKING = Script("namespace spreading", "finish_making", _EVEN_IF_FULL)
TAKE_NUMBERS = Script("namespace spreading", "take_numbers", _EVEN_IF_FULL)
CONDEMN = Script("namespace spreading", "condemn", _EVEN_IF_FULL)
REMOVE_RECORD = Script("namespace spreading", "remove_record", _EVEN_IF_FULL)
PEEK = Script("queue", "peek", _READS)
PIN = Script("deletion forks", "pin", _WRITES)
PINS = Script("deletion forks", "pins", _READS)
KEPT_RUNS = Script("deletion forks", "kept_runs", _READS)
FORK_STATE = Script("deletion forks", "fork_state", _READS)
RULE_OUT = Script("deletion forks", "rule_out", _EVEN_IF_FULL)
TIDY = Script("deletion forks", "tidy", _EVEN_IF_FULL)


@dataclass(slots=True)
class Call:
    """One call of a script, with the topics to hint at if it succeeds."""

    script: Script
    request: Any
    topics: Sequence[str] = ()
    payloads: Sequence[bytes] = ()

    def words(self, names_key: bytes, sender: str) -> list[bytes]:
        """Return the command. `sender` is this World's name in the hints that it publishes."""
        hint = b""
        if self.topics:
            hint = " ".join((sender, *self.topics)).encode()
        request = orjson.dumps(self.request)
        return [b"EVALSHA", self.script.digest, b"1", names_key, request, hint, *self.payloads]


@dataclass(frozen=True, slots=True)
class Creation:
    """A new run with the uid that it gets. In one slot, the script gives it its `number`."""

    new: NewRun
    uid: str
    number: int | None = None


def create_call(group: Sequence[Creation]) -> Call:
    return Call(
        CREATE,
        list(map(_create_request, group)),
        list({topic for each in group for topic in create_topics(each.new)}),
        [each.new.message.payload for each in group if each.new.message],
    )


def append_call(group: Sequence[Batch]) -> Call:
    requests, topics, payloads = [], [], []
    for batch in group:
        requests.append(_append_request(batch))
        topics += append_topics(batch)
        payloads += _entries(batch.lease, batch.payloads)
    return Call(APPEND, requests, topics, payloads)


def write_call(group: Sequence[StreamWrite]) -> Call:
    requests, topics, payloads = [], [], []
    for write in group:
        details = {"name": write.name, "after": write.after, "count": len(write.payloads)}
        requests.append(lease_request(write.lease) | details)
        topics += change_topics(write.lease.uid)
        payloads += _entries(write.lease, write.payloads)
    return Call(WRITE, requests, topics, payloads)


def renew_call(lease_ms: int, leases: Sequence[Lease]) -> Call:
    return Call(RENEW, {"leases": list(map(lease_request, leases)), "lease_ms": lease_ms})


def claim_call(definitions: Sequence[str], limit: int, lease_ms: int) -> Call:
    return Call(CLAIM, {"definitions": definitions, "limit": limit, "lease_ms": lease_ms})


def lease_request(lease: Lease) -> Request:
    return {"uid": lease.uid, "token": str(lease.token)}


def release_request(release: Release) -> Request:
    return _without_none(seen=release.seen, delay=release.delay_ms)


def _create_request(creation: Creation) -> Request:
    new = creation.new
    request = _without_none(
        uid=creation.uid,
        number=creation.number,
        id=new.id,
        definition=new.definition,
        status=new.status,
        labels=_joined(new.labels),
        parent="",
        parent_seq=0,
        count=0,
        lease_ms=new.lease_ms,
        created_at=new.created_at,
    )
    if new.parent is not None:
        request.update(parent=new.parent.uid, parent_seq=new.parent.seq)
    if new.message is not None:
        request.update(message={"key": new.message.key, "digest": new.message.digest}, count=1)
    return request


def _append_request(batch: Batch) -> Request:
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


def list_call(query: RunQuery, last: int | None, wanted: int) -> Call:
    """Return the call for up to `wanted` runs that follow the run with the number `last`."""
    request = _without_none(
        labels=_joined(query.labels),
        parent=query.parent_uid or "",
        created_before=query.created_before,
        updated_before=query.updated_before,
        newest_first=bool(query.newest_first),
        wanted=wanted,
    )
    if query.definitions is not None:
        request["definitions"] = list(query.definitions)
    if query.statuses is not None:
        request["statuses"] = list(query.statuses)
    if last is not None:
        request["last"] = min(last, _LAST_NUMBER)
    return Call(LIST, request)


def _entries(lease: Lease, payloads: Sequence[bytes]) -> list[bytes]:
    """Return events or chunks as they are stored, each behind its lease's token."""
    return [b"%d:%b" % (lease.token, payload) for payload in payloads]


def token_and_payload(entry: bytes) -> tuple[int, bytes]:
    token, _, payload = entry.partition(b":")
    return int(token), payload


def key_and_digest(message: bytes) -> tuple[str, str]:
    key, _, digest = message.decode().partition("\n")
    return key, digest


def run_from(fields: Sequence[Any]) -> Run:
    """Return the record for the fields that `describe` in lua/common.lua gave."""
    streams, id, definition, status, labels, parent_uid, parent_seq, *rest = fields
    created, updated, seq, inbox, acknowledged, token, held, due, deleted, uid = rest
    streams = streams or []
    parent, due_at = None, None
    if parent_uid:
        parent = Parent(parent_uid, int(parent_seq))
    if due:
        due_at = int(due)
    return Run(
        id=id,
        uid=uid,
        definition=definition,
        status=status,
        labels=dict(label.split("\t") for label in labels.split("\n") if label),
        parent=parent,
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
        due_at=due_at,
        deleted=deleted == "1",
    )


def outcome_of(reply: Any, location: str) -> Any:
    """Return a script's reply, or the error if the reply is a refusal."""
    if isinstance(reply, bytes) and reply.startswith(b"!"):
        return refusal(reply.decode(), location)
    return reply


def checked(outcome: Any) -> Any:
    """Return an outcome, or raise it if it is an error."""
    if isinstance(outcome, WorldError):
        raise outcome
    return outcome


def refusal(text: str, location: str) -> WorldError:
    """Return the error for what a script passed to `refuse`."""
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
            return refusals.newer_format(location, int(found), NEWEST_FORMAT)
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
