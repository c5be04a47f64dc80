"""An entity's state, as a fold of the decisions in its log."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.errors import UnknownEvent, summarise
from harness.log.classes import Classes
from harness.log.codec import digest, pack
from harness.log.events import Command, Decided, Delivered, ForkPoint, Record, Replied
from harness.projection.book import Book
from harness.replay.folding import Fold
from harness.status import Status

if TYPE_CHECKING:
    from harness.entity.definition import Entity


@dataclass(slots=True)
class Owed:
    reply_to: list[Any]
    reply: Replied


@dataclass(slots=True)
class EntityState:
    value: Any
    seq: int = 0
    """How many domain events it has, inherited ones included."""
    commands: dict[str, Command] = field(default_factory=dict)
    owed: dict[str, Owed] = field(default_factory=dict)
    """Outcomes that workflows wait for."""
    book: Book = field(default_factory=Book)


class EntityFold(Fold[EntityState]):
    def __init__(self, entity: "Entity[Any, Any, Any]", annotations: list[Any]) -> None:
        self._entity = entity
        self.classes = Classes.of([EntityState, *annotations], entity.evolve)
        self.version = (
            "entity 1 "
            f"{digest(pack([entity.version, entity.events.versions, self.classes.shape()]))}"
        )

    def initial(self) -> EntityState:
        return EntityState(self._entity.initial())

    def apply(self, state: EntityState, record: Record) -> None:
        state.book.apply(record)
        if isinstance(record, Command):
            state.commands[record.key] = record
        elif isinstance(record, Decided):
            # The worker that decides has evolved the state already, to be sure that the events can
            # be folded.
            if state.seq < record.seq:
                self.evolve(state, record.events or [])
            state.book.count = state.seq
            if (reply_to := state.commands.pop(record.key).reply_to) is not None:
                status = Status.FAILED if record.error else Status.COMPLETED
                outcome = {"seq": record.seq, "events": record.events, "details": record.details}
                reply = Replied(reply_to[2], status, pack(outcome), record.error, record.message)
                state.owed[record.key] = Owed(reply_to, reply)
        elif isinstance(record, Delivered):
            for key in record.keys:
                del state.owed[key]
        elif isinstance(record, ForkPoint):
            state.commands, state.owed, state.book = {}, {}, Book(state.seq)

    def evolve(self, state: EntityState, events: list[Any]) -> None:
        for dumped in events:
            loaded = self._entity.events.load(dumped)
            try:
                value = self._entity.evolve(state.value, loaded)
                if value is None and state.value is not None:
                    raise TypeError("It returned None instead of the next state.")
            except Exception as error:
                where = (
                    f"evolve of the entity {self._entity.name!r} fails on event {state.seq + 1}, "
                    f"{dumped[0]!r}"
                )
                raise UnknownEvent(f"{where}. {summarise(error)}") from error
            state.value, state.seq = value, state.seq + 1
