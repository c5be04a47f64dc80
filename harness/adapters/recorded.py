"""Agents that keep their own state.

We give them the Session API, and record their turns and tool calls.

To the loop such an agent is a model: each response is what it said up to its next tool call, or up
to its end. A turn lives in a `Link` in one worker's memory. Without that link the turn fails, since
a prompt must never be sent twice.
"""

import asyncio
import copy
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypedDict

from harness.agent.agent import Agent
from harness.agent.chunks import ChunkWriter
from harness.agent.requests import ApprovalRequest
from harness.agent.session_program import SessionProgram
from harness.agent.state import CallState, SessionState, TurnState
from harness.agent.tool_calls import ToolCalls
from harness.agent.tools import Tool, asks_for_approval
from harness.durations import Duration
from harness.errors import PossiblyRan, summarise
from harness.host import Host
from harness.models import (
    Message,
    ModelError,
    ModelRequest,
    ModelResponse,
    Opaque,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)
from harness.models.protocol import Stop
from harness.replay.calls import Call, current_call
from harness.replay.journal import Journal
from harness.replay.policy import Policy
from harness.replay.program import Program
from world import Invalid

Approval = bool | Callable[[str, dict[str, Any]], bool]

CANCEL_SECONDS = 5.0
"""How long an agent has to take a cancellation."""

_MODEL = "recorded"
_PATIENCE_SECONDS = 10.0
_LOST = (
    "The worker that was connected to the agent stopped, or another took the session over, so "
    "the rest of this turn is not known. Check what the agent did, then send another message."
)


class Options(TypedDict, total=False):
    """As for `Agent`. A model call is here the stretch from one tool call to the next."""

    model_timeout: Duration
    max_model_calls: int
    on_approval: Callable[[ApprovalRequest], object] | None
    approval_timeout: Duration | None
    concurrency: int | None


def _future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()


@dataclass(slots=True)
class ForeignCall:
    id: str
    name: str
    arguments: dict[str, Any]
    kind: Literal["ended", "asking", "bridged"]
    """The agent has run it, or waits for permission to run it, or waits for us to run it."""
    answer: asyncio.Future[ToolResult | None] = field(default_factory=_future)
    """What the agent waits for: None to go ahead, or else the result."""
    outcome: asyncio.Future[ToolResult | None] = field(default_factory=_future)
    """What the agent reported, or None if it never will."""


@dataclass(frozen=True, slots=True)
class End:
    stop: Stop = "end"
    usage: Usage = field(default_factory=Usage)


class Link(ABC):
    """One turn's connection to the agent. A task owns it."""

    def __init__(self, session: str | None) -> None:
        self.session = session
        """The agent's own id for the conversation. `connect` sets it if it is None."""
        self.calls: dict[str, ForeignCall] = {}
        self.heard = 0
        self._events = asyncio.Queue[str | ForeignCall | End | ModelError]()
        self._prompts = asyncio.Queue[Message]()
        self._unanswered = 0
        self._open: ForeignCall | None = None

    @abstractmethod
    def connect(self) -> AbstractAsyncContextManager[None]:
        """Reach the agent, and start or load the session."""

    @abstractmethod
    async def prompt(self, message: Message) -> End:
        """Send it, and pass what follows to `say` and `report`. When cancelled, tell the agent."""

    def say(self, text: str) -> None:
        self._events.put_nowait(text)

    def report(self, call: ForeignCall) -> ForeignCall:
        self.calls[call.id] = call
        self._events.put_nowait(call)
        return call

    def report_end(self, name: str, arguments: dict[str, Any], result: ToolResult) -> None:
        call = self.calls.get(result.call_id) or self.report(
            ForeignCall(result.call_id, name, arguments, "ended")
        )
        if not call.outcome.done():
            call.outcome.set_result(result)

    def refuse_waiting(self) -> None:
        for call in self.calls.values():
            if not call.answer.done():
                call.answer.set_result(ToolResult(call.id, "The turn has ended.", True))

    async def hold(self) -> None:
        failure = ModelError(_LOST)
        try:
            async with self.connect():
                while True:
                    self._events.put_nowait(await self.prompt(await self._prompts.get()))
                    self._give_up_outcomes()
        except Exception as error:
            failure = (
                error
                if isinstance(error, ModelError)
                else ModelError(f"The agent failed. {summarise(error)}")
            )
        finally:
            self._events.put_nowait(failure)
            self.refuse_waiting()
            self._give_up_outcomes()

    async def advance(
        self, messages: Sequence[Message], result: ToolResult | None, on_text: Callable[[str], None]
    ) -> ForeignCall | End:
        """Hand over the last call's result and any new messages, and wait for the next call or the
        end.
        """
        if self._open is not None and not self._open.answer.done():
            assert result is not None
            self._open.answer.set_result(result)
        for message in messages:
            self._prompts.put_nowait(message)
        self.heard += len(messages)
        self._unanswered += len(messages)
        while True:
            event = await self._events.get()
            if isinstance(event, ModelError):
                raise event
            if isinstance(event, str):
                on_text(event)
            elif isinstance(event, ForeignCall):
                self._open = event
                return event
            else:
                self._unanswered -= 1
                if not self._unanswered:
                    return event
                on_text("\n\n")

    async def release(self) -> ToolResult | None:
        """Let the open call run, and wait for its outcome."""
        call = self._open
        assert call is not None
        if not call.answer.done():
            call.answer.set_result(None)
        while not (await asyncio.wait([call.outcome], timeout=_PATIENCE_SECONDS))[0]:
            # An agent may want every permission of a batch before it runs any of it.
            if any(
                each.kind == "asking" and not each.answer.done() for each in self.calls.values()
            ):
                self.calls.pop(call.id, None)
                return ToolResult(
                    call.id, "It was allowed. Its result is recorded as a later call."
                )
        return call.outcome.result()

    def _give_up_outcomes(self) -> None:
        for call in self.calls.values():
            if not call.outcome.done():
                call.outcome.set_result(None)


class Links:
    """A worker's links, at most one a run."""

    def __init__(self) -> None:
        self._live: dict[str, tuple[str, Link, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, run: str, turn: str, link: Link) -> None:
        self._live[run] = turn, link, (task := asyncio.create_task(link.hold()))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def find(self, run: str, turn: str) -> Link | None:
        live = self._live.get(run)
        return live[1] if live and live[0] == turn else None

    async def stop(self, run: str) -> None:
        if live := self._live.pop(run, None):
            live[2].cancel()
            await asyncio.wait([live[2]])

    async def close(self) -> None:
        await asyncio.gather(*map(self.stop, list(self._live)))
        await asyncio.gather(*self._tasks, return_exceptions=True)


class RecordedAgent(Agent, ABC):
    def __init__(
        self,
        name: str,
        protocol: str,
        tools: Iterable[Tool[..., Any]],
        approval: Approval,
        options: Options,
    ) -> None:
        if not (isinstance(approval, bool) or callable(approval)) or asyncio.iscoroutinefunction(
            approval
        ):
            raise Invalid(
                "approval= takes True, False, or a plain function of the tool's name and arguments."
            )
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Invalid(f"An agent that keeps its own state takes no {min(unknown)}=.")
        given: Options = {"max_model_calls": 1000, **options}
        super().__init__(
            name, model=_Driver(protocol), tools=tools, model_retries=0, compact_after=None, **given
        )
        self.protocol, self.approval = protocol, approval

    @abstractmethod
    def link(self, host: Host, session: str | None) -> Link: ...

    def program(self, journal: Journal) -> Program:
        return _Program(journal, self)


class _Program(SessionProgram):
    def __init__(self, journal: Journal, agent: RecordedAgent) -> None:
        self.recorded = own = copy.copy(agent)
        own._model = _Driver(agent.protocol, self)
        super().__init__(journal, own)
        self._tools = _Calls(journal, self)
        self.links = self.tenure.host.shared(Links)

    async def _end(
        self, turn: TurnState, chunks: ChunkWriter, status: str, error: str = "", message: str = ""
    ) -> None:
        await self.links.stop(self.tenure.run.id)
        await super()._end(turn, chunks, status, error, message)


def _mark(state: SessionState) -> dict[str, Any]:
    """What the last response noted. Its keys are part of the stored format."""
    parts = (part for message in reversed(state.messages) for part in message.parts)
    return next(
        (dict(part.data) for part in parts if isinstance(part, Opaque) and part.model == _MODEL), {}
    )


@dataclass(frozen=True, eq=False)
class _Driver:
    name: str
    program: _Program | None = None

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        if request.purpose == "summary":
            raise ModelError(
                "This agent keeps its own conversation, so it cannot be compacted from here."
            )
        program, current = self.program, current_call()
        assert program is not None and program.state.turn is not None
        run, turn, mark, said = (
            current.run_id,
            program.state.turn,
            _mark(program.state),
            list[str](),
        )
        if mark.get("run", run) != run:
            raise ModelError(
                "This agent keeps its own conversation, so a fork cannot go on. Start a new "
                "session."
            )
        if current.attempt == 1 and mark.get("turn") != turn.id:
            await program.links.stop(run)
            program.links.start(
                run, turn.id, program.recorded.link(current._host, mark.get("session"))
            )
        if current.attempt > 1 or (link := program.links.find(run, turn.id)) is None:
            raise ModelError(_LOST)

        def hear(text: str) -> None:
            said.append(text)
            on_text(text)

        users = [message for message in request.messages if message.role == "user"]
        unheard = users[len(users) - (1 + len(turn.steered) - link.heard) :]
        result = next(
            (each.tool_results[0] for each in reversed(request.messages) if each.tool_results), None
        )
        try:
            event = await link.advance(unheard, result, hear)
        except asyncio.CancelledError:
            await program.links.stop(run)
            raise
        mark = {"run": run, "turn": turn.id, "session": link.session}
        text = [Text("".join(said))] if said else []
        if isinstance(event, End):
            return ModelResponse((Opaque(_MODEL, mark), *text), event.usage, event.stop)
        call = ToolCall(
            event.id,
            re.sub("[^A-Za-z0-9_-]", "_", event.name)[:64] or "tool",
            json.dumps(event.arguments),
        )
        return ModelResponse((Opaque(_MODEL, {**mark, "call": event.kind}), *text, call))


class _Calls(ToolCalls):
    def __init__(self, journal: Journal, program: _Program) -> None:
        super().__init__(journal, program.recorded, None)
        self._program = program

    def _tool(self, call: CallState) -> Tool[..., Any]:
        mark, approval, name = (
            _mark(self._program.state),
            self._program.recorded.approval,
            call.call.name,
        )
        if mark["call"] == "bridged":
            return super()._tool(call)
        asks = mark["call"] == "asking" and approval is not False
        if asks and callable(approval):
            asks = asks_for_approval(name, lambda: approval(name, json.loads(call.call.arguments)))
        return _ForeignTool(partial(self._release, mark["turn"]), name, Policy("never"), None, asks)

    async def _release(self, turn: str) -> object:
        links, run = self._program.links, current_call().run_id
        if (link := links.find(run, turn)) is None:
            raise PossiblyRan("the connection to the agent was lost")
        try:
            result = await link.release()
        except asyncio.CancelledError:
            await links.stop(run)
            raise
        if result is None:
            raise PossiblyRan("the agent gave no result for it")
        return {"text": result.content, "is_error": result.is_error}


class _ForeignTool(Tool[..., Any]):
    def parse(self, arguments: str) -> dict[str, Any]:
        """They are the agent's to check."""
        return {}

    def call(self, id: str, arguments: dict[str, Any]) -> Call:
        return Call(id, "tool", self.name, self.policy, self._function)
