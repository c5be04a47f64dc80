"""The layout of a run's document, on which every operation commits.

Beside the run's record, the document carries the latest writes, so that a small write takes a
single update:

- `log` and `chunks` have an entry for each of the latest batches of events and of chunks.
- `inbox` has the messages past the position `spilled`. Earlier messages are among the run's pieces,
  and those up to the position `freed` no longer have their payloads.
- `streams` has the state of each stream in use, under the hash of its name. The state of any other
  stream is *shelved*, which means that it is a piece of its own.

Each write to these fields adds its approximate size in bytes, its *weight*, to `carried`. It also
sets `mark` to a random value, by which it can be recognised. Once `carried` is past `ROOM`, the
document is full, and takes no such write until `pieces.spill` has moved its contents out.
"""

import hashlib
import os
from collections.abc import Mapping

from bson import DatetimeMS

from backends.mongodb.client import Document
from world import Lease, Parent, Release, Run

ROOM = 32 * 2**10
HAS_ROOM = {"carried": {"$lte": ROOM}}

# These are the states of a run's document.
DRAFT = "draft"
"""The run is being created, and no reader sees it yet."""
LIVE = "live"
DELETED = "deleted"
"""The run is deleted, and is kept readable for its forks."""
GONE = "gone"
"""Only a stub is left, which tells the sweep to check for leftover pieces."""
READABLE = {"$in": [LIVE, DELETED]}

OPEN, CLOSED, DROPPED = 0, 1, 2
"""The states of a stream, which only ever rise."""

RECORD = {"log": False, "chunks": False, "inbox": False}
"""The projection that `run_from` needs."""
NOW = {"$toLong": "$$NOW"}
IS_DUE = {"due_at": {"$gte": 0}, "$expr": {"$lte": ["$due_at", NOW]}}

# No name holds a control character.
_SEPARATOR = "\x1f"


def new_mark() -> str:
    return os.urandom(12).hex()


def stream_key(name: str) -> str:
    """Return a field name for a stream, whose own name may hold dots and dollar signs."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def label_list(labels: Mapping[str, str]) -> list[str]:
    return [f"{name}{_SEPARATOR}{value}" for name, value in labels.items()]


def from_now(ms: int) -> Document:
    """Return the expression for a time this many milliseconds ahead of the server's clock."""
    return {"$add": [NOW, ms]}


def held_by(key: str, lease: Lease) -> Document:
    """Return the filter that a run's document passes only while the lease stands."""
    return {"_id": key, "token": lease.token, "held": True}


def released(release: Release) -> Document:
    """Return the fields that a release sets, for a pipeline."""
    later = None
    if release.delay_ms is not None:
        later = from_now(release.delay_ms)
    return {
        "held": False,
        "due_at": {"$cond": [{"$gt": ["$inbox_length", release.seen]}, NOW, later]},
    }


def is_full(document: Document) -> bool:
    return bool(document["state"] == LIVE and document["carried"] > ROOM)


def document_of(run: Run, key: str, namespace: str, ordinal: int) -> Document:
    """Return the document of a new run, without its first message."""
    parent = {}
    if run.parent is not None:
        parent = {"parent_uid": run.parent.uid, "parent_seq": run.parent.seq}
    return {
        "_id": key,
        "ns": namespace,
        "state": LIVE,
        "id": run.id,
        "ordinal": ordinal,
        "definition": run.definition,
        "status": run.status,
        "labels": label_list(run.labels),
        **parent,
        "created_at": run.created_at,
        # This is a date, because an update without a pipeline can store the server's time in no
        # other form.
        "updated_at": DatetimeMS(run.updated_at),
        "last_seq": 0,
        "inbox_length": run.inbox_length,
        "acknowledged": 0,
        "token": run.token,
        "held": run.held,
        "due_at": run.due_at,
        "spilled": 0,
        "freed": 0,
        "carried": 0,
        "mark": new_mark(),
        "streams": {},
        "inbox": [],
        "chunks": [],
        "log": [],
    }


def uid_of(document: Document) -> str:
    return str(document["_id"].partition("/")[2])


def run_from(document: Document, shelved: Mapping[str, Document] | None = None) -> Run:
    """Return the record in a document, with the streams that `shelved` has by their keys."""
    # The driver gives large numbers a type of its own, which is why each goes through `int`.
    parent, due_at = None, None
    if "parent_uid" in document:
        parent = Parent(document["parent_uid"], int(document["parent_seq"]))
    if document["due_at"] is not None:
        due_at = int(document["due_at"])
    streams = {**(shelved or {}), **document["streams"]}.values()
    return Run(
        id=document["id"],
        uid=uid_of(document),
        definition=document["definition"],
        status=document["status"],
        labels=dict(label.split(_SEPARATOR) for label in document["labels"]),
        parent=parent,
        created_at=int(document["created_at"]),
        updated_at=int(document["updated_at"]),
        last_seq=int(document["last_seq"]),
        streams={
            stream["name"]: int(stream["length"])
            for stream in streams
            if stream["state"] != DROPPED
        },
        inbox_length=int(document["inbox_length"]),
        acknowledged=int(document["acknowledged"]),
        token=int(document["token"]),
        held=document["held"],
        due_at=due_at,
        deleted=document["state"] == DELETED,
    )


def live_run(document: Document | None) -> Run | None:
    """Return an undeleted run's record without its shelved streams, or else None."""
    if document is None or document["state"] != LIVE:
        return None
    return run_from(document)
