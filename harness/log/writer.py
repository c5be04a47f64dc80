"""The one writer of a run's log. Records gather here until a commit stores them together."""

import time
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial

from harness.log.encoding import encode
from harness.log.events import Claimed, Record
from harness.log.tenure import Tenure
from harness.status import FINISHED, Status
from world import MAX_BATCH, MAX_BATCH_BYTES, MAX_NUMBER, Batch, Release

_BATCH_BYTES = MAX_BATCH_BYTES - 2**20
"""Leaves room for encryption."""


class LogWriter:
    def __init__(self, tenure: Tenure) -> None:
        self._tenure = tenure
        self._host = tenure.host
        self._seq = tenure.run.last_seq
        self._unstored: list[bytes] = []
        self._positions: dict[int, int] = {}
        """The inbox position that each of those came from, if it did, by its seq."""
        self._has_written = False
        self._hint = False
        self._labels = tenure.run.labels
        self._new_labels: Mapping[str, str] | None = None
        self.size = 0
        """Bytes added under this lease."""
        self.status = tenure.run.status
        self.time = 0
        """The time of the latest record."""

    @property
    def is_dirty(self) -> bool:
        return bool(self._unstored)

    @property
    def length(self) -> int:
        """The seq of the latest record, stored or queued."""
        return self._seq + len(self._unstored)

    @property
    def next_seq(self) -> int:
        return self.length + (1 if self._has_written else 2)

    def label(self, name: str, value: str | None) -> None:
        """Set or remove a label with the next commit."""
        if self._labels.get(name) != value:
            others = {key: text for key, text in self._labels.items() if key != name}
            self._labels = self._new_labels = others if value is None else {**others, name: value}

    def now(self) -> int:
        return max(self.time, self._host.now())

    def add(self, record: Record, *, position: int | None = None, hint: bool = False) -> None:
        """Stamp a record and queue it.

        The commit that stores it also acknowledges the inbox up to `position`.
        """
        if (now := self._host.now()) > self.time:
            self.time = now
        record.at = self.time
        if not self._has_written:
            self._has_written = True
            claimed = Claimed(
                self._host.name, self._tenure.run.status == Status.RUNNING, at=record.at
            )
            self._unstored.append(encode(claimed))
        self._unstored.append(payload := encode(record))
        if position:
            self._positions[self.length] = position
        self.size += len(payload)
        self._hint |= hint

    async def commit(self) -> None:
        """Store what is queued and keep the run.

        Through an outage the write is repeated. Raises `LeaseLost`.
        """
        while self._unstored:
            await self._append(self._fitting(), Status.RUNNING)

    async def release(self, status: str, due: int | None, seen: int | None = None) -> int | None:
        """Store what is queued, set the status and give the run up, in one commit.

        A new status needs a record.

        Returns a time by which storage counts the run as due: it starts the delay only when the
        request reaches it.
        """
        seen = self._tenure.received if seen is None else seen
        asked_at = self._host.now()
        if self._unstored:
            while (count := self._fitting()) < len(self._unstored):
                await self._append(
                    count, self.status if self.status in FINISHED else Status.RUNNING
                )
            await self._append(count, status, (due, seen))
        else:
            queue = self._host.world.queue
            await self._tenure.request(
                lambda: queue.release(self._tenure.lease, self._leaving(due, seen))
            )
        return None if due is None else max(due - asked_at, 0) + self._host.now() + 1

    def _fitting(self) -> int:
        if self.size < _BATCH_BYTES // 2 and len(self._unstored) <= MAX_BATCH:
            return len(self._unstored)
        size = 0
        for count, payload in enumerate(self._unstored):
            size += len(payload)
            if count == MAX_BATCH or size > _BATCH_BYTES:
                return count
        return len(self._unstored)

    async def _append(
        self, count: int, status: str, leaving: tuple[int | None, int] | None = None
    ) -> None:
        acknowledge = self._last_position(self._seq + count) if self._positions else None
        began = time.perf_counter()
        await self._tenure.request(
            partial(self._send, self._unstored[:count], acknowledge, status, leaving)
        )
        self._host.measure("commit", time.perf_counter() - began, self._tenure.run.definition)
        del self._unstored[:count]
        self._seq += count
        if acknowledge:
            self._positions = {
                seq: position for seq, position in self._positions.items() if seq > self._seq
            }
        self.status, self._new_labels = status, None
        self._hint = self._hint and bool(self._unstored)

    def _last_position(self, until: int) -> int | None:
        return max(
            (position for seq, position in self._positions.items() if seq <= until), default=None
        )

    def _send(
        self,
        payloads: Sequence[bytes],
        acknowledge: int | None,
        status: str,
        leaving: tuple[int | None, int] | None,
    ) -> Awaitable[None]:
        # Built for each attempt, so that an outage does not put off the wake-up by its own length.
        batch = Batch(
            self._tenure.lease,
            self._seq,
            payloads,
            acknowledge=acknowledge,
            status=None if status == self.status else str(status),
            labels=self._new_labels,
            release=None if leaving is None else self._leaving(*leaving),
            hint=self._hint or leaving is not None,
        )
        return self._host.world.events.append(batch)

    def _leaving(self, due: int | None, seen: int) -> Release:
        return Release(
            seen, None if due is None else min(max(0, due - self._host.now()), MAX_NUMBER // 2)
        )
