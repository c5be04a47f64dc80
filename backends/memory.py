"""A World in this process's memory, for tests.

It is also the shortest statement of what a store must do.
"""

import heapq
import itertools
import operator
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from backends import paging, refusals, transitions
from backends.store import Store, StreamWrite
from backends.store_world import StoreWorld
from world import (
    Batch,
    Chunk,
    ChunkPage,
    Claim,
    Created,
    Event,
    Hints,
    Lease,
    LeaseLost,
    Message,
    NewMessage,
    NewRun,
    Receipt,
    Release,
    Run,
    RunPage,
    RunQuery,
    World,
    WorldError,
)

Request = TypeVar("Request")
Reply = TypeVar("Reply")


def create_world(*, namespace: str, clock: Callable[[], float] = time.time) -> World:
    return StoreWorld(MemoryStore(clock), namespace)


@dataclass(slots=True)
class _Stored:
    """All that the store holds of one run: its record, log, inbox and streams."""

    run: Run
    ordinal: int
    """The run's place in the order of creation."""
    events: list[Event] = field(default_factory=list)
    inbox: list[Message] = field(default_factory=list)
    receipts: dict[str, Receipt] = field(default_factory=dict)
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)
    closed: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    forks: int = 0
    """How many direct forks of the run are still stored."""

    def receive(self, message: NewMessage) -> None:
        position = len(self.inbox) + 1
        self.inbox.append(Message(position, message.key, message.digest, message.payload))
        self.receipts[message.key] = Receipt(position, message.digest)


class MemoryStore(Store):
    """Keeps runs in dictionaries. No method awaits anything, so each one is atomic."""

    persistent = False
    location = "memory"

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._ordinals = itertools.count(1)
        self._by_uid: dict[str, _Stored] = {}
        self._by_id: dict[str, _Stored] = {}
        self._with_due_time: dict[str, _Stored] = {}

    async def open(self, namespace: str, hints: Hints) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        """The data stays, for the next `open`."""

    async def destroy(self) -> None:
        for index in (self._by_uid, self._by_id, self._with_due_time):
            index.clear()

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        return _each(self._create, group)

    def _create(self, new: NewRun) -> Created:
        if new.id in self._by_id:
            return Created(self._by_id[new.id].run, new=False)
        parent = None
        if new.parent is not None:
            parent = _record(self._by_uid, new.parent.uid)
        run = transitions.created(new, uuid.uuid4().hex, parent, self._now())
        stored = self._by_uid[run.uid] = self._by_id[run.id] = _Stored(run, next(self._ordinals))
        self._update(stored, run)
        if parent is not None:
            self._by_uid[parent.uid].forks += 1
        if new.message:
            stored.receive(new.message)
        if run.held:
            return Created(run, new=True, lease=Lease(run.uid, run.token))
        return Created(run, new=True)

    async def get(self, id: str) -> Run | None:
        return _record(self._by_id, id)

    async def get_by_uid(self, uid: str) -> Run | None:
        return _record(self._by_uid, uid)

    async def list_runs(self, query: RunQuery) -> RunPage:
        last = paging.cursor_ordinal(query)
        runs: Iterable[_Stored] = self._by_id.values()
        is_past = operator.gt
        if query.newest_first:
            runs = reversed(self._by_id.values())
            is_past = operator.lt
        matches = (
            (stored.ordinal, stored.run)
            for stored in runs
            if last is None or is_past(stored.ordinal, last)
            if transitions.matches(stored.run, query)
        )
        return paging.page(query, list(itertools.islice(matches, query.limit + 1)))

    async def delete(self, uid: str) -> None:
        stored = self._by_uid.get(uid)
        if stored is None or stored.run.deleted:
            return
        del self._by_id[stored.run.id]
        self._update(stored, transitions.deleted(stored.run))
        while stored.run.deleted and not stored.forks:
            del self._by_uid[stored.run.uid]
            if stored.run.parent is None:
                return
            stored = self._by_uid[stored.run.parent.uid]
            stored.forks -= 1

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        return _each(self._append, group)

    def _append(self, batch: Batch) -> None:
        stored = self._leased(batch.lease)
        run = transitions.appended(stored.run, batch, self._now())
        for index in range(stored.run.acknowledged, run.acknowledged):
            stored.inbox[index] = replace(stored.inbox[index], payload=None)
        stored.events += (
            Event(seq, batch.lease.token, data)
            for seq, data in enumerate(batch.payloads, batch.after + 1)
        )
        self._update(stored, run)

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        return self._kept(uid).events[after : after + limit]

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        return _each(self._write, group)

    def _write(self, write: StreamWrite) -> None:
        stored, name = self._leased(write.lease), write.name
        stored.run = transitions.written(
            stored.run, write, closed=name in stored.closed, dropped=name in stored.dropped
        )
        stored.chunks.setdefault(name, []).extend(
            Chunk(position, write.lease.token, data)
            for position, data in enumerate(write.payloads, write.after + 1)
        )

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        stored = self._kept(uid)
        if name in stored.dropped:
            raise refusals.stream_dropped(uid, name)
        chunks = stored.chunks.get(name, [])
        return ChunkPage(
            chunks[after : after + limit], name in stored.closed and after + limit >= len(chunks)
        )

    async def close_stream(self, lease: Lease, name: str) -> None:
        stored = self._leased(lease)
        stored.run = transitions.stream_closed(
            stored.run, lease, name, dropped=name in stored.dropped
        )
        stored.closed.add(name)

    async def drop_stream(self, lease: Lease, name: str) -> None:
        stored = self._leased(lease)
        stored.run = transitions.stream_dropped(stored.run, lease, name)
        stored.chunks.pop(name, None)
        stored.dropped.add(name)

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        stored = self._live(uid)
        if message.key not in stored.receipts:
            stored.receive(message)
            self._update(stored, transitions.sent(stored.run, self._now()))
        return stored.receipts[message.key]

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        return self._live(uid).inbox[after : after + limit]

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        now = self._now()
        due = (
            stored
            for stored in self._with_due_time.values()
            if stored.run.definition in definitions and transitions.is_due(stored.run, now)
        )
        oldest = heapq.nsmallest(limit, due, key=lambda stored: (stored.run.due_at, stored.ordinal))
        return [self._claim(stored, lease_ms) for stored in oldest]

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        stored = self._by_id.get(id)
        if stored is None:
            raise refusals.no_run(id)
        if not transitions.is_unheld(stored.run, self._now()):
            return None
        return self._claim(stored, lease_ms)

    def _claim(self, stored: _Stored, lease_ms: int) -> Claim:
        self._update(stored, transitions.claimed(stored.run, lease_ms, self._now()))
        return Claim(stored.run, Lease(stored.run.uid, stored.run.token))

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        return [self._renew(lease, lease_ms) for lease in leases]

    def _renew(self, lease: Lease, lease_ms: int) -> int | None:
        try:
            stored = self._leased(lease)
            self._update(stored, transitions.renewed(stored.run, lease, lease_ms, self._now()))
        except LeaseLost:
            return None
        return stored.run.inbox_length

    async def release(self, lease: Lease, release: Release) -> None:
        stored = self._leased(lease)
        self._update(stored, transitions.released(stored.run, lease, release, self._now()))

    def _now(self) -> int:
        return int(self._clock() * 1000)

    def _update(self, stored: _Stored, run: Run) -> None:
        stored.run = run
        if run.due_at is None:
            self._with_due_time.pop(run.uid, None)
        else:
            self._with_due_time[run.uid] = stored

    def _kept(self, uid: str) -> _Stored:
        """Return a run that is undeleted, or is deleted and kept for its forks."""
        if uid not in self._by_uid:
            raise refusals.no_run(uid)
        return self._by_uid[uid]

    def _live(self, uid: str) -> _Stored:
        stored = self._kept(uid)
        if stored.run.deleted:
            raise refusals.no_run(uid)
        return stored

    def _leased(self, lease: Lease) -> _Stored:
        if lease.uid not in self._by_uid:
            raise refusals.lease_lost(lease)
        return self._by_uid[lease.uid]


def _record(index: dict[str, _Stored], key: str) -> Run | None:
    if key not in index:
        return None
    return index[key].run


def _each(
    operation: Callable[[Request], Reply], group: Sequence[Request]
) -> list[Reply | WorldError]:
    outcomes: list[Reply | WorldError] = []
    for request in group:
        try:
            outcomes.append(operation(request))
        except WorldError as refusal:
            outcomes.append(refusal)
    return outcomes
