"""Deciding an entity's commands, one at a time, under its lease.

All the events of one are stored as one record.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness.entity import outcomes
from harness.entity.fold import EntityState
from harness.entity.reading import read_events
from harness.errors import UnknownEvent
from harness.kin import effects
from harness.log.annotations import is_model
from harness.log.codec import pack
from harness.log.events import Command, Decided, Delivered
from harness.log.patience import FOREVER
from harness.projection.book import Progress
from harness.projection.feeding import ProjectingProgram, Source
from harness.replay.journal import Journal
from harness.replay.program import Rest
from harness.status import Status

if TYPE_CHECKING:
    from harness.entity.definition import Entity


class EntityProgram(ProjectingProgram[EntityState]):
    def __init__(self, journal: Journal, entity: "Entity[Any, Any, Any]") -> None:
        super().__init__(journal, entity.fold)
        self._entity = entity

    async def advance(self) -> None:
        state, journal = self.state, self.journal
        for count, command in enumerate(list(state.commands.values()), 1):
            journal.record(await self._decide(state, command), hint=True)
            if count % 100 == 0:
                await asyncio.sleep(0)
        if owed := dict(state.owed):
            await journal.log.commit()
            await asyncio.gather(
                *(
                    effects.reply(self.tenure.host, each.reply_to, each.reply)
                    for each in owed.values()
                )
            )
            journal.record(Delivered(list(owed)))
        self.note_projections()
        self.snapshot_if_due()

    def rest(self) -> Rest:
        return Rest(Status.IDLE)

    async def unprojected(self, progress: Progress, until: int) -> Source:
        run = replace(self.tenure.run, last_seq=until)
        async for found in read_events(
            self.tenure.host.world, run, self._entity.events, progress.count, FOREVER
        ):
            yield found.seq, found.seq, found.at, found.event

    async def _decide(self, state: EntityState, command: Command) -> Decided:
        entity, seq = self._entity, state.seq
        if command.expected_seq not in (None, seq):
            message = (
                f"The entity {self.tenure.run.id!r} is at seq {seq}, not {command.expected_seq}. "
                "Read it again."
            )
            return Decided(command.key, seq, None, outcomes.WRONG_SEQ, message)
        try:
            made = entity.decide(state.value, entity.unpack_command(command.value))
            many = (
                ()
                if made is None
                else made
                if isinstance(made, Iterable) and not is_model(type(made))
                else [made]
            )
            events = list(map(entity.events.dump, many))
            pack(events)
        except Exception as error:
            return outcomes.failed(entity.refusals, command.key, seq, error)
        try:
            entity.fold.evolve(state, events)
        except UnknownEvent as error:
            # Stored, these events would block the entity for good. `evolve` may have changed the
            # state in place.
            await self.journal.log.commit()
            stored = await entity.fold.read(
                self.tenure.host.world, self.tenure.run, self.journal.log.length
            )
            state.value, state.seq = stored.value, stored.seq
            return outcomes.failed(entity.refusals, command.key, seq, error)
        return Decided(command.key, state.seq, events or None)
