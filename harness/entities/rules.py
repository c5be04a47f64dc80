"""An entity's pure part: how its state is folded, and how commands and refusals are stored."""

import copy
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from harness.engine.folding import Fold
from harness.engine.outbox import SendReply
from harness.engine.projections import Checkpoints
from harness.entities.event_types import EventTypes
from harness.errors import CommandFailed, Refused, Unencodable, UnknownEvent, describe, summarise
from harness.log.annotations import annotations_of, is_model, kind_of, namespace_of
from harness.log.classes import Classes, Place, Reference, subclasses
from harness.log.codec import Packed, digest, pack, unpack
from harness.log.events import Command, Decided, Delivered, ForkPoint, Record, Replied
from harness.runs.delivery import Address, pack_input
from harness.runs.lifecycle import Status
from world import Conflict, Invalid

E = TypeVar("E")

WRONG_SEQ = "WrongSeq"
"""The error of a command whose `expected_seq` was not the entity's."""

_REFUSALS = Place((Refused,))


@dataclass(frozen=True, slots=True)
class Executed(Generic[E]):
    """What came of a command that an entity accepted."""

    seq: int
    """The entity's seq after these events."""
    events: list[E]
    """The events that the command added, of which there may be none."""


@dataclass(slots=True)
class EntityState:
    """The user's state of one entity, with what the engine keeps beside it."""

    value: Any
    seq: int = 0
    """How many domain events it has, inherited ones included."""
    commands: dict[str, Command] = field(default_factory=dict)
    """The commands that wait to be decided, by key."""
    outbox: dict[str, SendReply] = field(default_factory=dict)
    """The outcomes that workflows wait for, by the key of their command."""
    checkpoints: Checkpoints = field(default_factory=Checkpoints)


class EntityRules(Fold[EntityState]):
    """The functions and classes that a user gave to `Entity`, as a fold of that entity's log."""

    def __init__(
        self,
        name: str,
        initial: Any,
        events: Iterable[type],
        evolve: Callable[[Any, Any], Any],
        decide: Callable[[Any, Any], Any],
        commands: Iterable[type],
        version: int,
    ) -> None:
        self.name = name
        self.events = EventTypes(name, events)
        self.evolve = evolve
        self._initial = initial
        self._decide = decide
        self._commands = tuple(commands)
        self._version = version

    # The classes are looked up on first use, since annotations may name later definitions.

    @cached_property
    def classes(self) -> Classes:  # type: ignore[override]
        named = [EntityState, type(self.initial().value), *_named_by(self.evolve)]
        return Classes.of(named, self.evolve)

    @cached_property
    def version(self) -> str:  # type: ignore[override]
        shape = [self._version, self.events.versions, self.classes.shape()]
        return f"entity 1 {digest(pack(shape))}"

    @cached_property
    def _command_classes(self) -> Classes:
        return Classes.of([*self._commands, *_named_by(self._decide)], self._decide)

    @cached_property
    def _refusals(self) -> "_Refusals":
        return _Refusals(self._decide)

    def initial(self) -> EntityState:
        if callable(self._initial):
            return EntityState(self._initial())
        return EntityState(copy.deepcopy(self._initial))

    def apply(self, state: EntityState, record: Record) -> None:
        state.checkpoints.apply(record)
        if isinstance(record, Command):
            state.commands[record.key] = record
        elif isinstance(record, Decided):
            self._apply_decision(state, record)
        elif isinstance(record, Delivered):
            for key in record.keys:
                del state.outbox[key]
        elif isinstance(record, ForkPoint):
            state.commands = {}
            state.outbox = {}
            state.checkpoints = Checkpoints(state.seq)

    def _apply_decision(self, state: EntityState, decided: Decided) -> None:
        # The worker that decides has evolved the state already, to be sure that it can.
        if state.seq < decided.seq:
            self.evolve_all(state, decided.events or [])
        state.checkpoints.count = state.seq
        caller = Address.from_stored(state.commands.pop(decided.key).reply_to)
        if caller is not None:
            value = pack({"seq": decided.seq, "events": decided.events, "details": decided.details})
            reply = Replied(caller.token, Status.COMPLETED, value, decided.error, decided.message)
            if decided.error:
                reply.status = Status.FAILED
            state.outbox[decided.key] = SendReply(caller, reply)

    def evolve_all(self, state: EntityState, events: list[Any]) -> None:
        """Fold stored events into the state. Raises `UnknownEvent`."""
        for stored in events:
            event = self.events.load(stored)
            try:
                value = self.evolve(state.value, event)
                if value is None and state.value is not None:
                    raise TypeError("It returned None instead of the next state.")
            except Exception as error:
                raise UnknownEvent(
                    f"evolve of the entity {self.name!r} fails on event {state.seq + 1}, "
                    f"{stored[0]!r}. {summarise(error)}"
                ) from error
            state.value = value
            state.seq += 1

    def pack_command(self, command: object) -> Packed:
        cls = type(command)
        if kind_of(cls) is not None and not issubclass(cls, tuple(self._command_classes.reachable)):
            raise Invalid(
                f"The entity {self.name!r} does not know the command {cls.__name__}. Add it to "
                "commands=."
            )
        return pack_input("The command", command, self._command_classes)

    def decide(self, state: EntityState, command: Command) -> list[Any]:
        """Return the events that the user's `decide` makes of a command, in stored form."""
        made = self._decide(state.value, unpack(command.value, self._command_classes))
        if made is None:
            return []
        if not isinstance(made, Iterable) or is_model(type(made)):
            made = [made]
        events = list(map(self.events.dump, made))
        pack(events)  # Raises if they are too large together.
        return events

    def failure(self, key: str, seq: int, error: Exception) -> Decided:
        """Return the record of a command that ended in this error."""
        details: Packed = None
        if isinstance(error, Refused):
            try:
                details = self._refusals.dump(error)
            except Unencodable as reason:
                error = Unencodable(f"decide refused with {summarise(error)} {reason}")
        return Decided(key, seq, None, type(error).__name__, describe(error), details)

    def outcome(self, id: str, decided: Decided) -> Executed[Any]:
        """Return what a command came to, or raise the error that its caller is to get."""
        if not decided.error:
            return Executed(decided.seq, list(map(self.events.load, decided.events or ())))
        if decided.details is not None:
            raise self._refusals.load(decided)
        if decided.error == WRONG_SEQ:
            raise Conflict(decided.message)
        raise CommandFailed(id, decided.error, decided.message)


class _Refusals:
    """Stores the `Refused` that one entity's `decide` raises, and rebuilds it for the caller."""

    def __init__(self, decide: Callable[..., Any]) -> None:
        self._decide = decide
        self._classes = Classes(Any, decide)

    def dump(self, refusal: Refused) -> Packed:
        """Raises `Unencodable` if the caller could not find its class."""
        cls = type(refusal)
        reference = self._classes.reference_to(cls, _REFUSALS)
        details = {"args": refusal.args, "fields": vars(refusal), "class": reference}
        try:
            return pack(details, self._classes_of_fields(cls))
        except Unencodable:
            return pack({"args": (describe(refusal),), "fields": {}, "class": reference})

    def load(self, decided: Decided) -> Refused:
        cls = self._class_of(decided.error, decided.details.get("class"))
        if not (isinstance(cls, type) and issubclass(cls, Refused)):
            return Refused(decided.message)
        details = unpack(decided.details, self._classes_of_fields(cls))
        refusal = cls.__new__(cls)
        refusal.args = details["args"]
        vars(refusal).update(details["fields"])
        return refusal

    def _class_of(self, name: str, reference: Reference | None) -> object:
        if reference is not None:
            return self._classes.find(name, reference, _REFUSALS)
        # 0.1.0 stored the name alone. Among namesakes, the one beside `decide` is meant.
        namesakes = [cls for cls in subclasses(Refused) if cls.__name__ == name]
        if len(namesakes) == 1:
            return namesakes[0]
        return {"Refused": Refused, **namespace_of(self._decide)}.get(name)

    def _classes_of_fields(self, cls: Any) -> Classes:
        annotations = [*annotations_of(cls).values(), *annotations_of(cls.__init__).values()]
        return Classes.of([Any, *annotations], self._decide)


def _named_by(function: Callable[..., Any]) -> list[Any]:
    """Return a function's annotations, and the classes that its body mentions."""
    found: list[Any] = list(annotations_of(function).values())
    if inspect.isfunction(function) or inspect.ismethod(function):
        used = inspect.getclosurevars(function)
        values = [*used.globals.values(), *used.nonlocals.values()]
        found += (value for value in values if isinstance(value, type))
    return found
