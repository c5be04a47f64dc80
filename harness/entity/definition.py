"""`Entity`: a state, the events that change it, and the rule that decides on commands."""

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Generic, TypeVar

from harness.client.messages import pack_input
from harness.entity import calling
from harness.entity.event_types import EventTypes
from harness.entity.fold import EntityFold
from harness.entity.outcomes import Executed, Refusals
from harness.entity.program import EntityProgram
from harness.log.annotations import annotations_of, kind_of
from harness.log.classes import Classes
from harness.log.codec import Packed, unpack
from harness.replay.journal import Journal
from harness.replay.program import Definition, Program, stored_name
from world import Invalid

S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")


class Entity(Definition, Generic[S, E, C]):
    """`evolve(state, event)` returns the next state.

    `decide(state, command)` returns events, or raises `Refused`.

    Both are pure. `initial` is the first state, or a function that makes it. Raise `version` when
    `evolve` changes its meaning, so that snapshots are passed over. `commands` lists their classes,
    if `decide` does not name them.
    """

    kind = "entity"
    has_own_slots = True

    def __init__(
        self,
        name: str,
        *,
        initial: S | Callable[[], S],
        events: Iterable[type[E]],
        evolve: Callable[[S, Any], S],
        decide: Callable[[S, C], Iterable[E] | E | None],
        commands: Iterable[type] = (),
        version: int = 1,
    ) -> None:
        stored_name(self.kind, name)
        for what, function in (("evolve", evolve), ("decide", decide)):
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise Invalid(f"{what}= takes a plain, pure function.")
        self.name, self.version, self.evolve, self.decide = name, version, evolve, decide
        self.events = EventTypes(name, events)
        self._initial = initial
        self._commands = tuple(commands)

    async def execute(
        self, id: str, command: C, *, expected_seq: int | None = None, key: str | None = None
    ) -> Executed[E]:
        """Execute a command from workflow code, a step or a tool.

        It counts once, however often that is repeated.

        `key` tells apart commands that one step or tool sends to one entity in no fixed order.
        """
        return await calling.execute(self, id, command, expected_seq, key)

    async def state(self, id: str) -> S:
        """The state now, for a step or a tool."""
        state: S = await calling.state(self, id)
        return state

    def program(self, journal: Journal) -> Program:
        return EntityProgram(journal, self)

    def initial(self) -> S:
        return self._initial() if callable(self._initial) else copy.deepcopy(self._initial)

    @cached_property
    def fold(self) -> EntityFold:
        return EntityFold(self, [type(self.initial()), *_named_by(self.evolve)])

    @cached_property
    def refusals(self) -> Refusals:
        return Refusals(self.decide)

    def pack_command(self, command: object) -> Packed:
        classes, cls = self._command_classes, type(command)
        if kind_of(cls) is not None and not issubclass(cls, tuple(classes.reachable)):
            raise Invalid(
                f"The entity {self.name!r} does not know the command {cls.__name__}. Add it to "
                "commands=."
            )
        return pack_input("The command", command, classes)

    def unpack_command(self, packed: Packed) -> Any:
        return unpack(packed, self._command_classes)

    @cached_property
    def _command_classes(self) -> Classes:
        return Classes.of([*self._commands, *_named_by(self.decide)], self.decide)

    def __repr__(self) -> str:
        return f"Entity({self.name!r})"


def _named_by(function: Callable[..., Any]) -> list[Any]:
    """Its annotations, and the classes that its body mentions."""
    found: list[Any] = list(annotations_of(function).values())
    if inspect.isfunction(function) or inspect.ismethod(function):
        used = inspect.getclosurevars(function)
        found += (
            value
            for value in (*used.globals.values(), *used.nonlocals.values())
            if isinstance(value, type)
        )
    return found
