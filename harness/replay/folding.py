"""Runs whose state is a pure fold of their records, and the snapshots that keep loading it short.

A snapshot is an event, so a reader finds the right one for any seq, a fork's too, by reading
backwards. One is written once the events since the last are many, and twice its size. So snapshots
add at most half to the log, and a load reads no more than a few times the state.
"""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from harness.errors import Diverged, Unencodable
from harness.host import logger
from harness.log.annotations import is_model
from harness.log.classes import Classes
from harness.log.codec import Packed, pack, unpack
from harness.log.events import Record, Snapshot
from harness.log.lineage import read_tail
from harness.log.patience import FOREVER
from harness.log.reader import read_log
from harness.replay.journal import Journal
from harness.replay.program import Program
from world import Corrupt, Run, World

S = TypeVar("S")

SNAPSHOT_EVERY = 200


class Fold(ABC, Generic[S]):
    version: str
    """Snapshots of another version are passed over."""
    classes: Classes
    is_exact = False
    """Its states are known to come back from a snapshot as they were."""

    @abstractmethod
    def initial(self) -> S: ...

    @abstractmethod
    def apply(self, state: S, record: Record) -> None: ...

    def weigh(self, state: S) -> int | None:
        """About how many bytes its snapshot takes, if that is known without making one."""
        return None

    def restore(self, snapshot: Snapshot) -> S | None:
        try:
            return (
                unpack(snapshot.state, self.classes) if snapshot.version == self.version else None
            )
        except (Diverged, Corrupt):
            return None

    async def read(self, world: World, run: Run, until: int | None = None) -> S:
        tail = await read_tail(world, run, run.last_seq if until is None else until, self.restore)
        state: S = self.initial() if tail.snapshot is None else tail.state
        try:
            for record in tail.records:
                self.apply(state, record)
        except Corrupt as error:
            if type(error) is not Corrupt:
                raise
            raise Corrupt(f"Cannot read the run {run.id!r}. {error}") from error
        return state


@dataclass(slots=True)
class _Loaded(Generic[S]):
    state: S
    seq: int = 0
    seed: str = ""
    context: Packed = None
    trace: list[str] | None = None
    time: int = 0
    events: int = 0
    """Since the latest snapshot, like `size`."""
    size: int = 0
    snapshot_size: int = 0


class FoldedProgram(Program, Generic[S]):
    reads_mail_first = True

    def __init__(self, journal: Journal, fold: Fold[S]) -> None:
        super().__init__(journal)
        self.tenure = journal.tenure
        self._fold = fold
        self._loaded = _Loaded(fold.initial())

    @property
    def state(self) -> S:
        return self._loaded.state

    async def load(self) -> None:
        world, run, journal = self.tenure.host.world, self.tenure.run, self.journal
        cached = self.tenure.host.states.take(run.uid)
        if cached is not None and 0 <= run.last_seq - cached.seq <= SNAPSHOT_EVERY:
            self._loaded = loaded = cached
            records = [
                entry.record
                for entry in await read_log(world, run, loaded.seq, run.last_seq, FOREVER)
            ]
            # Another worker wrote these, and saw to their snapshots by its own count.
            loaded.size += 200 * len(records)
        else:
            tail, loaded = (
                await read_tail(world, run, run.last_seq, self._fold.restore, FOREVER),
                self._loaded,
            )
            if (snapshot := tail.snapshot) is not None:
                loaded.state, loaded.seed, loaded.context = (
                    tail.state,
                    snapshot.seed,
                    snapshot.context,
                )
                loaded.time, loaded.snapshot_size, loaded.trace = (
                    snapshot.at,
                    tail.snapshot_size,
                    snapshot.trace,
                )
            records, loaded.size = tail.records, tail.size
        journal.seed, journal.context, journal.log.time = loaded.seed, loaded.context, loaded.time
        journal.trace = loaded.trace
        for record in records:
            journal.apply(record)

    def apply(self, record: Record) -> None:
        loaded = self._loaded
        if isinstance(record, Snapshot) and record.version == self._fold.version:
            loaded.events, loaded.size = 0, -self.journal.log.size
        else:
            loaded.events += 1
            self._fold.apply(loaded.state, record)

    def snapshot_if_due(self) -> None:
        loaded, journal = self._loaded, self.journal
        if loaded.events < SNAPSHOT_EVERY or not journal.is_settled:
            return
        if loaded.size + journal.log.size < 2 * self._weight():
            return
        before = journal.log.size
        try:
            snapshot = Snapshot(
                self._fold.version,
                journal.seed,
                journal.context,
                pack(loaded.state, self._fold.classes),
                journal.trace,
            )
            if not self._fold.is_exact and not _is_same(self._fold.restore(snapshot), loaded.state):
                raise Unencodable(
                    "It does not come back the same. Use plain containers and annotated classes."
                )
            journal.record(snapshot)
        except Unencodable as error:
            logger.warning(
                "The state of %r gets no snapshot, so loading it reads its whole log. %s",
                self.tenure.run.id,
                error,
            )
            loaded.events = 0
        loaded.snapshot_size = journal.log.size - before

    def released(self) -> None:
        loaded, journal = self._loaded, self.journal
        if journal.is_settled:
            loaded.seq, loaded.seed, loaded.context = (
                journal.log.length,
                journal.seed,
                journal.context,
            )
            loaded.time, loaded.size = journal.log.time, loaded.size + journal.log.size
            loaded.trace = journal.trace
            size = self._fold.weigh(loaded.state) or loaded.snapshot_size + loaded.size
            self.tenure.host.states.put(self.tenure.run.uid, loaded, size)

    async def close(self) -> None:
        """The state is plain data."""

    def _weight(self) -> int:
        weight = self._fold.weigh(self.state)
        return self._loaded.snapshot_size if weight is None else weight


def _is_same(copy: object, value: object) -> bool:
    """Equal is not enough: a `Counter` equals the `dict` that it comes back as."""
    if type(copy) is not type(value):
        return False
    if isinstance(value, dict) and isinstance(copy, dict):
        return _is_same(list(copy.items()), list(value.items()))
    if isinstance(value, list | tuple) and isinstance(copy, list | tuple):
        return len(copy) == len(value) and all(map(_is_same, copy, value))
    if dataclasses.is_dataclass(value):
        return all(
            _is_same(getattr(copy, each.name), getattr(value, each.name))
            for each in dataclasses.fields(value)
        )
    return _is_same(vars(copy), vars(value)) if is_model(type(value)) else copy == value
