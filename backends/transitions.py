"""The contract's rules as pure functions of a run's record, for stores that have no query language
to state them in.

Each returns the record after an operation, or raises the operation's refusal. `run` is None where
there is no such run.
"""

from dataclasses import replace

from backends import refusals
from backends.store import StreamWrite
from world import Batch, Lease, NewRun, Release, Run, RunQuery


def created(new: NewRun, uid: str, parent: Run | None, now: int) -> Run:
    if new.parent is not None:
        if parent is None or parent.deleted:
            raise refusals.no_parent(new.parent)
        if new.parent.seq > parent.last_seq:
            raise refusals.past_parent(new.parent)
    run = Run(
        id=new.id,
        uid=uid,
        definition=new.definition,
        status=new.status,
        labels=dict(new.labels),
        parent=new.parent,
        created_at=now if new.created_at is None else new.created_at,
        updated_at=now,
        last_seq=0,
        streams={},
        inbox_length=0,
        acknowledged=0,
        token=0,
        held=False,
        due_at=None,
    )
    if new.message is not None:
        run = sent(run, now)
    return run if new.lease_ms is None else claimed(run, new.lease_ms, now)


def fenced(run: Run | None, lease: Lease) -> Run:
    if run is None or not run.held or run.token != lease.token:
        raise refusals.lease_lost(lease)
    return run


def appended(run: Run | None, batch: Batch, now: int) -> Run:
    run = fenced(run, batch.lease)
    if batch.after != run.last_seq:
        raise refusals.wrong_seq(run.uid, batch.after)
    if (batch.acknowledge or 0) > run.inbox_length:
        raise refusals.past_inbox(run.uid)
    run = replace(
        run,
        last_seq=run.last_seq + len(batch.payloads),
        acknowledged=max(run.acknowledged, batch.acknowledge or 0),
        status=batch.status or run.status,
        labels=run.labels if batch.labels is None else dict(batch.labels),
        definition=batch.definition or run.definition,
        updated_at=now,
    )
    return run if batch.release is None else released(run, batch.lease, batch.release, now)


def written(run: Run | None, write: StreamWrite, *, closed: bool, dropped: bool) -> Run:
    run = fenced(run, write.lease)
    if dropped:
        raise refusals.stream_dropped(run.uid, write.name)
    if closed:
        raise refusals.stream_closed(run.uid, write.name)
    if write.after != run.streams.get(write.name, 0):
        raise refusals.wrong_position(run.uid, write.name, write.after)
    return replace(run, streams={**run.streams, write.name: write.after + len(write.payloads)})


def stream_closed(run: Run | None, lease: Lease, name: str, *, dropped: bool) -> Run:
    run = fenced(run, lease)
    if dropped:
        raise refusals.stream_dropped(run.uid, name)
    return replace(run, streams={name: 0, **run.streams})


def stream_dropped(run: Run | None, lease: Lease, name: str) -> Run:
    run = fenced(run, lease)
    return replace(
        run, streams={other: length for other, length in run.streams.items() if other != name}
    )


def sent(run: Run, now: int) -> Run:
    due_at = run.due_at if run.held or is_due(run, now) else now
    return replace(run, inbox_length=run.inbox_length + 1, due_at=due_at, updated_at=now)


def is_due(run: Run, now: int) -> bool:
    return run.due_at is not None and run.due_at <= now


def is_unheld(run: Run, now: int) -> bool:
    return not run.held or is_due(run, now)


def claimed(run: Run, lease_ms: int, now: int) -> Run:
    return replace(run, token=run.token + 1, held=True, due_at=now + lease_ms)


def renewed(run: Run | None, lease: Lease, lease_ms: int, now: int) -> Run:
    return replace(fenced(run, lease), due_at=now + lease_ms)


def released(run: Run | None, lease: Lease, release: Release, now: int) -> Run:
    run = fenced(run, lease)
    delay = 0 if run.inbox_length > release.seen else release.delay_ms
    return replace(run, held=False, due_at=None if delay is None else now + delay)


def deleted(run: Run) -> Run:
    return replace(run, deleted=True, held=False, due_at=None)


def matches(run: Run, query: RunQuery) -> bool:
    return (
        not run.deleted
        and (query.definitions is None or run.definition in query.definitions)
        and (query.statuses is None or run.status in query.statuses)
        and query.labels.items() <= run.labels.items()
        and (
            query.parent_uid is None
            or (run.parent is not None and run.parent.uid == query.parent_uid)
        )
        and (query.created_before is None or run.created_at < query.created_before)
        and (query.updated_before is None or run.updated_at < query.updated_before)
    )
