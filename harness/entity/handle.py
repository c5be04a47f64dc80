"""The handle of one entity."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from harness.client.handle import BaseHandle
from harness.client.messages import first_digest, new_message
from harness.client.views import Ancestor, RunInfo
from harness.client.whereabouts import ORIGINAL_ID, check_live
from harness.durations import Duration
from harness.entity.outcomes import Executed, outcome
from harness.entity.reading import EntityEvent, position, read_events, segments
from harness.host import Host
from harness.kin.labels import check_same_labels
from harness.log.codec import pack
from harness.log.events import Command, Decided, Record, Started
from harness.log.patience import CLIENT_PATIENCE, patiently
from harness.log.reader import last_entry, last_of
from harness.replay.program import stored_name
from harness.status import Status
from world import Conflict, Invalid, NewRun, Run, WakeUp, run_topic
from world.limits import check_number

if TYPE_CHECKING:
    from harness.entity.definition import Entity

S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")


async def open_run(
    host: Host,
    name: str,
    id: str,
    labels: Any,
    *,
    create: bool = True,
    patience: float = CLIENT_PATIENCE,
) -> Run:
    definition = stored_name("entity", name)
    if create:
        new = NewRun(
            id,
            definition,
            Status.IDLE.value,
            labels,
            new_message(host, Started.type, Started(host.ids(), None), None),
        )
        run = (await patiently(partial(host.world.runs.create, new), patience)).run
    else:
        run = await patiently(partial(host.world.runs.get, id), patience)
    if check_live(run).definition != definition:
        info = RunInfo.of(run)
        raise Conflict(f"The id {id!r} belongs to the {info.kind} {info.name!r}. Use another id.")
    check_same_labels(run, labels)
    await first_digest(host, run, patience)
    return run


class EntityHandle(BaseHandle, Generic[S, E, C]):
    """Every seq here counts the entity's domain events: 0 before the first."""

    def __init__(self, host: Host, run: Run, entity: "Entity[S, E, C]") -> None:
        super().__init__(host, run)
        self._entity = entity

    async def execute(
        self,
        command: C,
        *,
        key: str | None = None,
        expected_seq: int | None = None,
        timeout: Duration | None = None,
    ) -> Executed[E]:
        """Have a worker decide the command, and wait. A repeated `key` gives the first outcome.

        Raises what `decide` refused with, or `Conflict` if the entity is not at `expected_seq`.
        After a timeout or a cancellation the command may still be executed.
        """
        if expected_seq is not None:
            check_number("expected seq", expected_seq)
        sent = Command(
            self._host.ids() if key is None else key,
            self._entity.pack_command(command),
            expected_seq,
        )
        wake_up, world = WakeUp(), self._host.world

        def is_ours(record: Record) -> bool:
            return isinstance(record, Command | Decided) and record.key == sent.key

        async with self._within(timeout):
            with world.hints.listen(run_topic(self._run.uid), wake_up.notify):
                place = await self._send(sent.key, sent, [pack(command), expected_seq])
                while True:
                    run = self._run
                    entry = (
                        await last_entry(world, run, is_ours) if run.acknowledged >= place else None
                    )
                    if entry is not None and isinstance(entry.record, Decided):
                        return outcome(
                            self._entity.events, self._entity.refusals, self.id, entry.record
                        )
                    await wake_up.wait(self._host.poll)
                    await self._refresh()

    async def state(self, *, at: int | None = None) -> S:
        """The state now, or after the event `at`. It needs no worker."""
        world, run, fold = self._host.world, await self._refresh(), self._entity.fold
        state = await (
            fold.read(world, run) if at is None else fold.read(world, *await self._locate(run, at))
        )
        if at is not None and state.seq < at:
            for found in await self.events(after=state.seq, limit=at - state.seq):
                state.value = self._entity.evolve(state.value, found.event)
        value: S = state.value
        return value

    async def seq(self) -> int:
        """Of the latest event. Read it before `state(at=seq)` to get a pair for `expected_seq`."""
        run = await self._refresh()
        return await self._seq_at(run, run.last_seq)

    async def events(self, *, after: int = 0, limit: int | None = None) -> list[EntityEvent[E]]:
        """The domain events past `after`, those that a fork inherits included."""
        check_number("seq to read after", after)
        check_number("limit", limit or 0)
        found: list[EntityEvent[E]] = []
        async for each in read_events(
            self._host.world, await self._refresh(), self._entity.events, after
        ):
            if len(found) == limit:
                break
            found.append(each)
        return found

    async def follow(self, *, after: int = 0) -> AsyncGenerator[EntityEvent[E], None]:
        """Those events, and then each new one as it is stored.

        Raises `NotFound` once the entity is deleted.
        """
        check_number("seq to read after", after)
        wake_up, world, seen = WakeUp(), self._host.world, -1
        with world.hints.listen(run_topic(self._run.uid), wake_up.notify):
            while True:
                if (run := await self._refresh()).last_seq > seen:
                    seen = run.last_seq
                    async for each in read_events(world, run, self._entity.events, after):
                        after = each.seq
                        yield each
                await wake_up.wait(self._host.poll)

    async def fork(
        self, *, at: int | None = None, id: str | None = None
    ) -> "EntityHandle[S, E, C]":
        """A new entity with this one's events up to `at`, or up to now. Nothing is copied."""
        place = None
        if at is not None:
            run = await self._refresh()
            found, place = await self._locate(run, at)
            if found.uid != run.uid or await self._seq_at(run, place) != at:
                raise Invalid(
                    f"Seq {at} of {self.id!r} is inherited, or is in the middle of one command's "
                    "events."
                )
        return EntityHandle(
            self._host, await self._fork(place, id, None, Status.IDLE, given=at), self._entity
        )

    async def ancestry(self) -> list[Ancestor]:
        above = (await segments(self._host.world, await self._refresh()))[-2::-1]
        return [
            Ancestor(run.labels.get(ORIGINAL_ID, run.id), await self._seq_at(run, until))
            for run, until in above
        ]

    async def _locate(self, run: Run, seq: int) -> tuple[Run, int]:
        """The latest place in its lineage where it has at most `seq` events."""
        check_number("seq", seq, 0, await self._seq_at(run, run.last_seq))
        line = await segments(self._host.world, run)
        while len(line) > 1 and await self._seq_at(*line[-2]) > seq:
            line.pop()
        return line[-1][0], await position(self._host.world, *line[-1], seq)

    async def _seq_at(self, run: Run, until: int) -> int:
        for each, end in reversed(await segments(self._host.world, replace(run, last_seq=until))):
            if decided := await last_of(self._host.world, replace(each, last_seq=end), Decided):
                return decided.seq
        return 0
