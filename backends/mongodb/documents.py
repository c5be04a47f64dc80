"""The run's document, on which every operation commits.

Beside the run's record it carries the latest writes, so that a small one takes a single update:

- `log` and `chunks`: the latest batches of events and of chunks, as entries (see `payloads`);
- `inbox`: the messages past position `spilled`. Those up to `freed` have given up their payloads;
- `streams`: the state of each stream in use, by the hash of its name. The others are shelved among
  the pieces.

Each write to these adds its weight to `carried`, and sets `mark` to a value of its own. Past `ROOM`
the document is full: it takes no such write until `spill` has moved what it carries to the run's
pieces.
"""

import hashlib
import os
from collections.abc import Mapping

from bson import DatetimeMS

from backends.mongodb.collection import Document
from world import Lease, Parent, Release, Run

ROOM = 32 * 2**10
HAS_ROOM = {"carried": {"$lte": ROOM}}

DRAFT, LIVE, DELETED, GONE = "draft", "live", "deleted", "gone"
"""A run is not created yet; exists; is kept for its forks; has left only a stub, for the sweep."""
READABLE = {"$in": [LIVE, DELETED]}

OPEN, CLOSED, DROPPED = 0, 1, 2
"""A stream's state only rises."""

RECORD = {"log": False, "chunks": False, "inbox": False}
"""The projection that `run_from` needs."""
NOW = {"$toLong": "$$NOW"}
IS_DUE = {"due_at": {"$gte": 0}, "$expr": {"$lte": ["$due_at", NOW]}}

# No name holds a control character.
_SEPARATOR = "\x1f"


def new_mark() -> str:
    return os.urandom(12).hex()


def stream_key(name: str) -> str:
    """A name may hold dots and dollar signs, and a field's name may not."""
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def label_list(labels: Mapping[str, str]) -> list[str]:
    return [f"{name}{_SEPARATOR}{value}" for name, value in labels.items()]


def from_now(ms: int) -> Document:
    return {"$add": [NOW, ms]}


def held_by(key: str, lease: Lease) -> Document:
    return {"_id": key, "token": lease.token, "held": True}


def released(release: Release) -> Document:
    """The fields that a release sets, for a pipeline."""
    later = None if release.delay_ms is None else from_now(release.delay_ms)
    return {
        "held": False,
        "due_at": {"$cond": [{"$gt": ["$inbox_length", release.seen]}, NOW, later]},
    }


def is_full(document: Document) -> bool:
    return bool(document["state"] == LIVE and document["carried"] > ROOM)


def document_of(run: Run, key: str, namespace: str, ordinal: int) -> Document:
    """The document of a new run, but for its first message."""
    return {
        "_id": key,
        "ns": namespace,
        "state": LIVE,
        "id": run.id,
        "ordinal": ordinal,
        "definition": run.definition,
        "status": run.status,
        "labels": label_list(run.labels),
        **({"parent_uid": run.parent.uid, "parent_seq": run.parent.seq} if run.parent else {}),
        "created_at": run.created_at,
        # A date, because that is the only form in which an update without a pipeline can read the
        # server's clock.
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
    """`int` is applied throughout because the driver gives large numbers a type of its own."""
    streams = {**(shelved or {}), **document["streams"]}.values()
    return Run(
        id=document["id"],
        uid=uid_of(document),
        definition=document["definition"],
        status=document["status"],
        labels=dict(label.split(_SEPARATOR) for label in document["labels"]),
        parent=Parent(document["parent_uid"], int(document["parent_seq"]))
        if "parent_uid" in document
        else None,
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
        due_at=None if document["due_at"] is None else int(document["due_at"]),
        deleted=document["state"] == DELETED,
    )


def live_run(document: Document | None) -> Run | None:
    """The record to judge a write by. It lacks the shelved streams."""
    return run_from(document) if document is not None and document["state"] == LIVE else None
