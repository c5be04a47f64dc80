"""`spawn`: child workflows and sessions for workflow code.

Each action on one is a journalled call.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, overload

from harness.agent.agent import Agent
from harness.agent.content import pack_message
from harness.agent.replies import Reply, reply_from
from harness.client.messages import pack_input
from harness.client.whereabouts import check_live
from harness.errors import RunFailed, TurnFailed
from harness.kin import effects
from harness.kin.labels import address
from harness.log.classes import NO_CLASSES, UNCHECKED
from harness.log.codec import Packed, digest, pack_call, unpack
from harness.log.events import Input, Record, Signal, Started
from harness.log.patience import FOREVER, patiently
from harness.models import Image, Usage
from harness.replay.family import child_id
from harness.replay.primitives import current_program
from harness.replay.program import stored_name
from harness.replay.workflow_program import WorkflowProgram
from harness.replay.workflows import Workflow, pack_arguments
from harness.status import Status
from harness.workspace.merging import Merged
from world import Invalid, Parent, check_name

T = TypeVar("T")


@dataclass(slots=True)
class _Known:
    """What all the handles of one child share."""

    source: str | None = None
    seq: int | None = None
    """Of the latest reply that the code has seen."""


class Child(Generic[T]):
    """A run that this workflow owns.

    Waiting for it is free, and cancelling the workflow cancels it.
    """

    def __init__(
        self, program: WorkflowProgram, definition: Agent | Workflow[..., Any] | str, id: str
    ) -> None:
        self.id = id
        self._program = program
        self._definition = definition
        self._token: str | None = None
        self._known = _Known()

    async def send(self, text: str, *, images: Iterable[Image] = ()) -> "Child[T]":
        """Give a session a turn.

        `result()` then waits for that turn, here and on the handle that is returned.
        """
        if not isinstance(self._definition, Agent):
            raise Invalid(f"{self.id!r} is a workflow's run. Use signal().")
        packed, pictures = pack_message(text, images)
        reply_to = address(self._program.journal.tenure.run)

        def message(call: str) -> Record:
            return Input(
                digest([self._program.journal.seed, call]),
                packed,
                pictures,
                reply_to=[*reply_to, call],
            )

        turn: Child[T] = Child(self._program, self._definition, self.id)
        turn._known = self._known
        turn._token = self._token = await self._post(
            "send", {"text": packed, "images": digest(pictures)}, message
        )
        return turn

    async def signal(self, name: str, value: object = None) -> None:
        check_name("signal's name", name)
        packed = pack_input(f"The value of the signal {name!r}", value, UNCHECKED)
        await self._post(
            "signal", {"name": name, "value": pack_call(value)}, lambda call: Signal(name, packed)
        )

    async def merge(self, into: "Child[Any] | None" = None) -> Merged:
        """Bring this session's changes to its files, as of its latest result, into the session that
        it forked.
        """
        program, target = self._program, self._known.source if into is None else into.id
        if target is None:
            raise Invalid(
                f"{self.id!r} was not spawned with fork_of=, so it has nothing to merge into."
            )
        host, run, source = (
            program.journal.tenure.host,
            program.journal.tenure.run,
            [self.id, self._known.seq],
        )

        async def body(call: str) -> None:
            found, key = (
                await patiently(partial(host.world.runs.get, target), FOREVER),
                digest([program.journal.seed, call]),
            )
            await effects.post(
                host, found, key, Input(key, None, reply_to=[*address(run), call], merge=source)
            )

        replied = await program.reply(
            (await program.message("merge", {"from": self.id, "into": target}, body))[0]
        )
        if replied.status != Status.COMPLETED:
            raise TurnFailed(target, replied.error, replied.message)
        return Merged(**json.loads(unpack(replied.value)["text"]))

    async def cancel(self) -> None:
        tenure = self._program.journal.tenure
        await self._program.message(
            "cancel",
            {"to": self.id},
            partial(effects.cancel_child, tenure.host, tenure.run, self.id),
        )

    async def result(self) -> T:
        """What the workflow returned, or the `Reply` to the latest message.

        Raises `RunFailed` or `TurnFailed`.
        """
        if self._token is None:
            raise Invalid(f"The session {self.id!r} was sent nothing yet. Call send() first.")
        replied, definition = await self._program.reply(self._token), self._definition
        if replied.status != Status.COMPLETED:
            if isinstance(definition, Agent):
                raise TurnFailed(self.id, replied.error, replied.message)
            failure = RunFailed(self.id, replied.error, replied.message)
            failure._call = (
                self._token
                if replied.status == Status.FAILED and replied.usage is not None
                else None
            )
            raise failure
        value: Any
        if isinstance(definition, Agent):
            fields = unpack(replied.value)
            self._known.seq = max(self._known.seq or 0, fields["seq"])
            value = reply_from(
                definition,
                fields["text"],
                Usage(**replied.usage or {}),
                fields["seq"],
                fields["stop"],
            )
        else:
            classes = NO_CLASSES if isinstance(definition, str) else definition.returns
            value = await self._program.decode(f"child:{self._token}", replied.value, classes)
        result: T = value
        return result

    async def _post(
        self, name: str, arguments: dict[str, Packed], make: Callable[[str], Record]
    ) -> str:
        tenure = self._program.journal.tenure

        async def body(call: str) -> None:
            await effects.post(
                tenure.host,
                await effects.find_child(tenure.host, tenure.run, self.id),
                call,
                make(call),
            )

        return (await self._program.message(name, {"to": self.id, **arguments}, body))[0]

    def __repr__(self) -> str:
        return f"<Child {self.id!r}>"


@overload
async def spawn(
    definition: Workflow[..., T], /, *args: Any, id: str | None = None, **kwargs: Any
) -> Child[T]: ...
@overload
async def spawn(
    definition: str, /, *args: Any, id: str | None = None, **kwargs: Any
) -> Child[Any]: ...
@overload
async def spawn(
    definition: Agent,
    text: str = ...,
    /,
    *,
    id: str | None = None,
    fork_of: Child[Reply] | str | None = None,
) -> Child[Reply]: ...
async def spawn(
    definition: Any, /, *args: Any, id: str | None = None, fork_of: Any = None, **kwargs: Any
) -> Child[Any]:
    """Start a child workflow with these arguments, or a session of an agent, with a first message
    if one is given.

    `fork_of` is a child session or any session's id: the new session continues a copy of that
    conversation. The child runs on any worker that has its definition, and inherits this run's
    context and labels. A string names a workflow.
    """
    program = current_program("spawn")
    if id is not None:
        check_name("run id", id)
    if isinstance(definition, Agent):
        if len(args) > 1 or kwargs or not isinstance(fork_of, Child | str | None):
            raise Invalid(
                "spawn(agent, ...) takes one message at most, id=, and fork_of= a child session "
                "or an id."
            )
        name, arguments = stored_name(Agent.kind, definition.name), None
        for text in args:
            pack_message(text, ())
    elif fork_of is not None or not isinstance(definition, Workflow | str):
        raise Invalid(
            "spawn() takes an agent, a workflow or a workflow's name, and fork_of= only with an "
            "agent."
        )
    elif isinstance(definition, str):
        name, arguments = stored_name(Workflow.kind, definition), pack_arguments(args, kwargs)
    else:
        name, arguments = (
            stored_name(Workflow.kind, definition.name),
            definition.pack_arguments(args, kwargs),
        )
    source, seq = (
        (fork_of.id, fork_of._known.seq) if isinstance(fork_of, Child) else (fork_of, None)
    )
    # The message tells apart sessions that are spawned in parallel.
    stored, given = arguments or (None, pack_input("The message", args))
    known = {"definition": name, "id": id, "fork_of": source, "input": given}
    token, made = await program.message(
        "spawn", known, partial(_create, program, name, id, stored, source, seq)
    )
    child: Child[Any] = Child(program, definition, made)
    child._known.source = source
    if arguments is not None:
        child._token = token
    elif args:
        await child.send(*args)
    return child


async def _create(
    program: WorkflowProgram,
    name: str,
    id: str | None,
    arguments: Packed,
    source: str | None,
    seq: int | None,
    call: str,
) -> str:
    journal, parent = program.journal, None
    host, owner = journal.tenure.host, journal.tenure.run
    if source is not None:
        forked = check_live(await patiently(partial(host.world.runs.get, source), FOREVER))
        if not forked.definition.startswith(f"{Agent.kind}:"):
            raise Invalid(f"fork_of= takes a session, and {source!r} is none.")
        parent = Parent(forked.uid, forked.last_seq if seq is None else seq)
    reply_to = None if arguments is None else [*address(owner), call]
    seed, depth = digest([journal.seed, call, "seed"]), program.family.started.depth + 1
    started = Started(seed, journal.context, arguments, reply_to, depth)
    return (
        await effects.create_child(
            host, owner, id or child_id(journal.seed, call), name, started, parent
        )
    ).id
