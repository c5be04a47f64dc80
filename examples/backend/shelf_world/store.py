"""The `Store` of this example.

Each operation is one transaction. It reads the run, lets `transitions` apply the contract's rule,
and writes the run back.
"""

import asyncio
import functools
import operator
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict
from typing import Any

import world
from backends import Store, StreamWrite, paging, refusals, transitions
from shelf_world.shelf import Shelf, transaction
from world import Lease, Run

FORMAT = 1


def atomic(operation: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Make a method async: it runs in a thread, with a transaction as its first argument."""

    def run(self: "ShelfStore", *args: Any) -> Any:
        with transaction(self.location, self.namespace) as shelf:
            return operation(self, shelf, *args)

    return functools.wraps(operation)(lambda self, *args: asyncio.to_thread(run, self, *args))


def grouped(operation: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Make a method for one request into one for a group, which shares a transaction.

    A member that is refused has written nothing, and the others go on.
    """

    def outcome(self: "ShelfStore", shelf: Shelf, request: Any) -> Any:
        try:
            return operation(self, shelf, request)
        except world.WorldError as refusal:
            return refusal

    return atomic(lambda self, shelf, group: [outcome(self, shelf, request) for request in group])


class ShelfStore(Store):
    """Keeps runs on a `Shelf` in the file at `path`."""

    def __init__(self, path: str) -> None:
        self.location = str(path)

    async def open(self, namespace: str, hints: world.Hints) -> None:
        self.namespace = namespace
        await self._check_format()

    @atomic
    def _check_format(self, shelf: Shelf) -> None:
        found = shelf.get("format") or FORMAT
        if found > FORMAT:
            raise refusals.newer_format(self.location, found, FORMAT)
        shelf.put("format", 1, FORMAT)

    async def close(self) -> None:
        """No connection outlives its transaction."""

    @atomic
    def destroy(self, shelf: Shelf) -> None:
        shelf.clear("")

    @grouped
    def create(self, shelf: Shelf, new: world.NewRun) -> world.Created:
        existing = _by_id(shelf, new.id)
        if existing is not None:
            return world.Created(existing, new=False)
        number = (shelf.get("count") or 0) + 1
        uid = f"{secrets.token_hex(10)}{number:012x}"
        run = _save(shelf, transitions.created(new, uid, _parent(shelf, new.parent), _now()))
        shelf.put("count", 1, number)
        shelf.put(f"id/{run.id}", 1, run.uid)
        if new.message:
            _receive(shelf, run, new.message)
        if run.held:
            return world.Created(run, new=True, lease=Lease(run.uid, run.token))
        return world.Created(run, new=True)

    @atomic
    def get(self, shelf: Shelf, id: str) -> Run | None:
        return _by_id(shelf, id)

    @atomic
    def get_by_uid(self, shelf: Shelf, uid: str) -> Run | None:
        return _by_uid(shelf, uid)

    @atomic
    def list_runs(self, shelf: Shelf, query: world.RunQuery) -> world.RunPage:
        last = paging.cursor_ordinal(query)
        runs = [(_number(run.uid), run) for run in _all(shelf) if transitions.matches(run, query)]
        is_past = operator.gt
        if query.newest_first:
            runs.reverse()
            is_past = operator.lt
        if last is not None:
            runs = [(number, run) for number, run in runs if is_past(number, last)]
        return paging.page(query, runs)

    @atomic
    def delete(self, shelf: Shelf, uid: str) -> None:
        run = _by_uid(shelf, uid)
        if run is None or run.deleted:
            return
        shelf.remove(f"id/{run.id}")
        run = _save(shelf, transitions.deleted(run))
        while (
            run
            and run.deleted
            and not any(other.parent.uid == run.uid for other in _all(shelf) if other.parent)
        ):
            shelf.remove("runs", _number(run.uid))
            shelf.clear(run.uid)
            run = _parent(shelf, run.parent)

    @grouped
    def append(self, shelf: Shelf, batch: world.Batch) -> None:
        run = _save(shelf, transitions.appended(_by_uid(shelf, batch.lease.uid), batch, _now()))
        for seq, payload in enumerate(batch.payloads, batch.after + 1):
            shelf.put(f"{run.uid}/events", seq, (batch.lease.token, payload))
        for position, (key, digest, _) in shelf.scan(f"{run.uid}/inbox", 0, batch.acknowledge or 0):
            shelf.put(f"{run.uid}/inbox", position, (key, digest, None))

    @atomic
    def read_events(self, shelf: Shelf, uid: str, after: int, limit: int) -> Sequence[world.Event]:
        _kept(shelf, uid)
        return [
            world.Event(seq, *fields) for seq, fields in shelf.scan(f"{uid}/events", after, limit)
        ]

    @grouped
    def write(self, shelf: Shelf, write: StreamWrite) -> None:
        uid = write.lease.uid
        end = shelf.get(f"{uid}/end/{write.name}")
        _save(
            shelf,
            transitions.written(
                _by_uid(shelf, uid), write, closed=end == "closed", dropped=end == "dropped"
            ),
        )
        for position, payload in enumerate(write.payloads, write.after + 1):
            shelf.put(f"{uid}/chunks/{write.name}", position, (write.lease.token, payload))

    @atomic
    def read_stream(
        self, shelf: Shelf, uid: str, name: str, after: int, limit: int
    ) -> world.ChunkPage:
        length, end = _kept(shelf, uid).streams.get(name, 0), shelf.get(f"{uid}/end/{name}")
        if end == "dropped":
            raise refusals.stream_dropped(uid, name)
        chunks = [
            world.Chunk(n, *fields)
            for n, fields in shelf.scan(f"{uid}/chunks/{name}", after, limit)
        ]
        return world.ChunkPage(chunks, ended=end == "closed" and after + limit >= length)

    @atomic
    def close_stream(self, shelf: Shelf, lease: Lease, name: str) -> None:
        dropped = shelf.get(f"{lease.uid}/end/{name}") == "dropped"
        _save(
            shelf,
            transitions.stream_closed(_by_uid(shelf, lease.uid), lease, name, dropped=dropped),
        )
        shelf.put(f"{lease.uid}/end/{name}", 1, "closed")

    @atomic
    def drop_stream(self, shelf: Shelf, lease: Lease, name: str) -> None:
        _save(shelf, transitions.stream_dropped(_by_uid(shelf, lease.uid), lease, name))
        shelf.put(f"{lease.uid}/end/{name}", 1, "dropped")
        shelf.remove(f"{lease.uid}/chunks/{name}")

    @atomic
    def send(self, shelf: Shelf, uid: str, message: world.NewMessage) -> world.Receipt:
        run = _live(shelf, uid)
        if shelf.get(f"{uid}/key/{message.key}") is None:
            _receive(shelf, _save(shelf, transitions.sent(run, _now())), message)
        return world.Receipt(*shelf.get(f"{uid}/key/{message.key}"))

    @atomic
    def read_inbox(self, shelf: Shelf, uid: str, after: int, limit: int) -> Sequence[world.Message]:
        _live(shelf, uid)
        return [
            world.Message(position, *fields)
            for position, fields in shelf.scan(f"{uid}/inbox", after, limit)
        ]

    @atomic
    def claim(
        self, shelf: Shelf, definitions: Sequence[str], limit: int, lease_ms: int
    ) -> Sequence[world.Claim]:
        due = [
            run
            for run in _all(shelf)
            if run.definition in definitions and transitions.is_due(run, _now())
        ]
        return [
            _claim(shelf, run, lease_ms) for run in sorted(due, key=lambda run: run.due_at)[:limit]
        ]

    @atomic
    def claim_run(self, shelf: Shelf, id: str, lease_ms: int) -> world.Claim | None:
        run = _by_id(shelf, id)
        if run is None:
            raise refusals.no_run(id)
        if not transitions.is_unheld(run, _now()):
            return None
        return _claim(shelf, run, lease_ms)

    @atomic
    def renew(self, shelf: Shelf, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        def renewed(lease: Lease) -> int | None:
            try:
                return _save(
                    shelf, transitions.renewed(_by_uid(shelf, lease.uid), lease, lease_ms, _now())
                ).inbox_length
            except world.LeaseLost:
                return None

        return list(map(renewed, leases))

    @atomic
    def release(self, shelf: Shelf, lease: Lease, release: world.Release) -> None:
        _save(shelf, transitions.released(_by_uid(shelf, lease.uid), lease, release, _now()))


def _now() -> int:
    return int(time.time() * 1000)


def _number(uid: str) -> int:
    return int(uid[20:], 16)


def _save(shelf: Shelf, run: Run) -> Run:
    shelf.put("runs", _number(run.uid), asdict(run))
    return run


def _load(fields: dict[str, Any]) -> Run:
    return Run(**{**fields, "parent": fields["parent"] and world.Parent(**fields["parent"])})


def _all(shelf: Shelf) -> list[Run]:
    return [_load(fields) for _, fields in shelf.scan("runs")]


def _by_uid(shelf: Shelf, uid: str) -> Run | None:
    fields = shelf.get("runs", _number(uid))
    if fields is None or fields["uid"] != uid:
        return None
    return _load(fields)


def _by_id(shelf: Shelf, id: str) -> Run | None:
    uid = shelf.get(f"id/{id}")
    if uid is None:
        return None
    return _by_uid(shelf, uid)


def _parent(shelf: Shelf, parent: world.Parent | None) -> Run | None:
    if parent is None:
        return None
    return _by_uid(shelf, parent.uid)


def _kept(shelf: Shelf, uid: str) -> Run:
    run = _by_uid(shelf, uid)
    if run is None:
        raise refusals.no_run(uid)
    return run


def _live(shelf: Shelf, uid: str) -> Run:
    run = _kept(shelf, uid)
    if run.deleted:
        raise refusals.no_run(uid)
    return run


def _claim(shelf: Shelf, run: Run, lease_ms: int) -> world.Claim:
    run = _save(shelf, transitions.claimed(run, lease_ms, _now()))
    return world.Claim(run, Lease(run.uid, run.token))


def _receive(shelf: Shelf, run: Run, message: world.NewMessage) -> None:
    shelf.put(f"{run.uid}/inbox", run.inbox_length, (message.key, message.digest, message.payload))
    shelf.put(f"{run.uid}/key/{message.key}", 1, (run.inbox_length, message.digest))
