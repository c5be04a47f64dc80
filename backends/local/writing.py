"""Writes to a run's events, streams and inbox."""

from collections.abc import Sequence
from functools import partial

from backends import refusals, transitions
from backends.local import reading
from backends.local.commits import Change, Outcome, commit, commit_all, stream_path
from backends.local.folder import Folder, now
from backends.local.log import Log
from backends.local.state import EVENTS, State, adding, receiving, stream_series
from backends.store import StreamWrite
from world import Batch, Lease, NewMessage, Receipt, WorldError


def append(folder: Folder, group: Sequence[Batch]) -> list[WorldError | None]:
    moment = now()

    def decide(batch: Batch, state: State | None, *_: object) -> Change:
        run = transitions.appended(state.run if state else None, batch, moment)
        return Change(
            run, adding(EVENTS, batch.after, batch.lease.token, batch.payloads), batch.payloads
        )

    return _refusals(
        commit_all(folder, [(batch.lease.uid, partial(decide, batch)) for batch in group])
    )


def write(folder: Folder, group: Sequence[StreamWrite]) -> list[WorldError | None]:
    def decide(write: StreamWrite, state: State | None, *_: object) -> Change:
        state, name = _found(state, write.lease), write.name
        run = transitions.written(
            state.run, write, closed=name in state.closed, dropped=state.is_dropped(name)
        )
        added = adding(stream_series(name), write.after, write.lease.token, write.payloads)
        return Change(run, added, write.payloads, stream=name)

    return _refusals(
        commit_all(folder, [(write.lease.uid, partial(decide, write)) for write in group])
    )


def close_stream(folder: Folder, lease: Lease, name: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        state = _found(state, lease)
        run = transitions.stream_closed(state.run, lease, name, dropped=state.is_dropped(name))
        return None if name in state.closed else Change(run, {"close": name})

    commit(folder, lease.uid, decide)


def drop_stream(folder: Folder, lease: Lease, name: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        state = _found(state, lease)
        run = transitions.stream_dropped(state.run, lease, name)
        return None if state.is_dropped(name) else Change(run, {"drop": name})

    commit(folder, lease.uid, decide)
    stream_path(folder.log(lease.uid), name).unlink(missing_ok=True)


def send(folder: Folder, uid: str, message: NewMessage) -> Receipt:
    moment = now()
    receipt = Receipt(0, message.digest)

    def decide(state: State | None, log: Log, fd: int) -> Change | None:
        nonlocal receipt
        if state is None or state.run.deleted:
            raise refusals.no_run(uid)
        for position in state.candidates(message.key):
            (earlier,) = reading.messages(log, fd, state, position - 1, 1)
            if earlier.key == message.key:
                receipt = Receipt(position, earlier.digest)
                return None
        run = transitions.sent(state.run, moment)
        receipt = Receipt(run.inbox_length, message.digest)
        received = receiving(message, state.run.inbox_length)
        return Change(run, received, [message.payload], new_wake=folder.wakes.is_missing(state))

    commit(folder, uid, decide)
    return receipt


def _found(state: State | None, lease: Lease) -> State:
    if state is None:
        raise refusals.lease_lost(lease)
    return state


def _refusals(outcomes: Sequence[Outcome]) -> list[WorldError | None]:
    return [outcome if isinstance(outcome, WorldError) else None for outcome in outcomes]
