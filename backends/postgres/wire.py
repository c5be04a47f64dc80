"""The arguments that the SQL functions take, and the results that they give.

Only text, text[], integers, booleans and bytea cross the wire. An application's pool may have its
own codecs for json and uuid. For other arrays, asyncpg first queries the catalog and sets `jit` in
the session, which a pooler would leak to other clients.
"""

import os
from collections.abc import Sequence
from itertools import accumulate

import orjson

from world import Batch, Created, Lease, NewRun, Parent, Run

_BRACES = bytes.maketrans(b"[]", b"{}")


def number_of(uid: str) -> int:
    """Return the run's primary key, which ends its uid. The rest of the uid must still match."""
    return int(uid[20:], 16)


def as_json(value: object) -> str:
    # The option lets keys be subclasses of str, such as enums.
    return orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode()


def as_array(numbers: Sequence[int] | Sequence[Sequence[int]]) -> str:
    """Return the numbers as the text of a Postgres array."""
    return orjson.dumps(numbers).translate(_BRACES).decode()


def packed(payloads: Sequence[bytes]) -> tuple[str, bytes]:
    """Return the offsets at which the payloads begin and end, and all their bytes in a row."""
    offsets = list(accumulate(map(len, payloads), initial=0))
    return as_array(offsets), b"".join(payloads)


def new_run_fields(new: NewRun, payloads: bytearray) -> dict[str, object]:
    """Return a member of the group that `create_runs` takes, and add its message to `payloads`."""
    fields: dict[str, object] = {
        "salt": os.urandom(10).hex(),
        "id": new.id,
        "definition": new.definition,
        "status": new.status,
        "labels": dict(new.labels),
        "lease_ms": new.lease_ms,
    }
    if new.created_at is not None:
        fields["created_at"] = new.created_at
    if new.parent is not None:
        fields.update(parent_uid=new.parent.uid, parent_seq=new.parent.seq)
    if new.message is not None:
        fields.update(key=new.message.key, digest=new.message.digest)
        fields.update(start=len(payloads), size=len(new.message.payload))
        payloads += new.message.payload
    return fields


def change_fields(member: int, batch: Batch) -> dict[str, object]:
    """Return what a batch changes besides its events, as the function `append` takes it."""
    fields: dict[str, object] = {
        "member": member,
        "status": batch.status,
        "definition": batch.definition,
    }
    if batch.labels is not None:
        fields["labels"] = dict(batch.labels)
    if batch.release is not None:
        fields.update(seen=batch.release.seen, delay_ms=batch.release.delay_ms)
    return {name: value for name, value in fields.items() if value is not None}


def run_from(description: str) -> Run:
    """Return the record for what the function `describe` gave: the fields of `Run`, in order."""
    fields = orjson.loads(description)
    if fields[5] is not None:
        fields[5] = Parent(*fields[5])
    return Run(*fields)


def created(new: NewRun, uid: str, now: int) -> Created:
    """Return the run that `create_runs` inserted. Building it here spares the server that work."""
    created_at = new.created_at
    if created_at is None:
        created_at = now
    lease, due_at = None, None
    if new.lease_ms is not None:
        lease, due_at = Lease(uid, 1), now + new.lease_ms
    elif new.message is not None:
        due_at = now
    run = Run(
        id=new.id,
        uid=uid,
        definition=new.definition,
        status=new.status,
        labels=dict(new.labels),
        parent=new.parent,
        created_at=created_at,
        updated_at=now,
        last_seq=0,
        streams={},
        inbox_length=int(new.message is not None),
        acknowledged=0,
        token=int(lease is not None),
        held=lease is not None,
        due_at=due_at,
    )
    return Created(run, new=True, lease=lease)
