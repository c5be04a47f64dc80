"""The contract's rules as pure functions, for stores that cannot state them in a query language.

Each function takes a run's record and returns the record after an operation, or raises the error
with which the contract refuses that operation. Pass None as `run` if there is no such run. `now` is
the store's time in milliseconds since the epoch.
"""

from dataclasses import replace

from backends import refusals
from backends.store import StreamWrite
from world import Batch, Lease, NewRun, Release, Run, RunQuery


def created(new: NewRun, uid: str, parent: Run | None, now: int) -> Run:
    """Return the record of a new run. For a fork, `parent` is the record of its parent."""
    if new.parent is not None:
        if parent is None or parent.deleted:
            raise refusals.no_parent(new.parent)
        if new.parent.seq > parent.last_seq:
            raise refusals.past_parent(new.parent)
    created_at = new.created_at
    if created_at is None:
        created_at = now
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
        inbox_length=0,
        acknowledged=0,
        token=0,
        held=False,
        due_at=None,
    )
    if new.message is not None:
        run = sent(run, now)
    if new.lease_ms is not None:
        run = claimed(run, new.lease_ms, now)
    return run


def fenced(run: Run | None, lease: Lease) -> Run:
    """Return the run unchanged if the lease stands, and raise `LeaseLost` if it does not."""
    if run is None or not run.held or run.token != lease.token:
        raise refusals.lease_lost(lease)
    return run


def appended(run: Run | None, batch: Batch, now: int) -> Run:
    """Return the run after a batch of events, with everything else that the batch sets."""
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
        definition=batch.definition or run.definition,
        updated_at=now,
    )
    if batch.labels is not None:
        run = replace(run, labels=dict(batch.labels))
    if batch.release is not None:
        run = released(run, batch.lease, batch.release, now)
    return run


def written(run: Run | None, write: StreamWrite, *, closed: bool, dropped: bool) -> Run:
    """Return the run after a write to a stream. `closed` and `dropped` are that stream's state."""
    run = fenced(run, write.lease)
    if dropped:
        raise refusals.stream_dropped(run.uid, write.name)
    if closed:
        raise refusals.stream_closed(run.uid, write.name)
    if write.after != run.streams.get(write.name, 0):
        raise refusals.wrong_position(run.uid, write.name, write.after)
    return replace(run, streams={**run.streams, write.name: write.after + len(write.payloads)})


def stream_closed(run: Run | None, lease: Lease, name: str, *, dropped: bool) -> Run:
    """Return the run after a stream is closed. The store itself must record that it is closed."""
    run = fenced(run, lease)
    if dropped:
        raise refusals.stream_dropped(run.uid, name)
    return replace(run, streams={name: 0, **run.streams})


def stream_dropped(run: Run | None, lease: Lease, name: str) -> Run:
    """Return the run after a stream is dropped. The store itself must retire the name."""
    run = fenced(run, lease)
    return replace(
        run, streams={other: length for other, length in run.streams.items() if other != name}
    )


def sent(run: Run, now: int) -> Run:
    """Return the run after a message with a new key. It becomes due unless it is held or due."""
    due_at = run.due_at
    if not run.held and not is_due(run, now):
        due_at = now
    return replace(run, inbox_length=run.inbox_length + 1, due_at=due_at, updated_at=now)


def is_due(run: Run, now: int) -> bool:
    """Return whether the run's wake-up time has come or its lease has expired."""
    return run.due_at is not None and run.due_at <= now


def is_unheld(run: Run, now: int) -> bool:
    """Return whether `claim_run` may take the run, because no unexpired lease holds it."""
    return not run.held or is_due(run, now)


def claimed(run: Run, lease_ms: int, now: int) -> Run:
    """Return the run under a new lease. The caller checks `is_due` or `is_unheld` first."""
    return replace(run, token=run.token + 1, held=True, due_at=now + lease_ms)


def renewed(run: Run | None, lease: Lease, lease_ms: int, now: int) -> Run:
    """Return the run with its lease ending `lease_ms` from now."""
    return replace(fenced(run, lease), due_at=now + lease_ms)


def released(run: Run | None, lease: Lease, release: Release, now: int) -> Run:
    """Return the run after its lease ends. A message past `release.seen` makes it due at once."""
    run = fenced(run, lease)
    if run.inbox_length > release.seen:
        return replace(run, held=False, due_at=now)
    if release.delay_ms is None:
        return replace(run, held=False, due_at=None)
    return replace(run, held=False, due_at=now + release.delay_ms)


def deleted(run: Run) -> Run:
    """Return the run marked as deleted, with no lease and no wake-up."""
    return replace(run, deleted=True, held=False, due_at=None)


def matches(run: Run, query: RunQuery) -> bool:
    """Return whether the run passes every filter of the query. A deleted run never does."""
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
