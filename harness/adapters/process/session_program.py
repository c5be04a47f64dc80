"""The session's loop when a program decides the next move.

Each of its requests becomes a call of the journal.
"""

import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from harness.adapters.process import wires
from harness.adapters.process.exchange import Request
from harness.adapters.process.running import Running
from harness.agent.chunks import ChunkWriter
from harness.agent.model_call import respond
from harness.agent.session_program import SessionProgram
from harness.agent.state import CallState, SessionState, TurnState
from harness.agent.tool_calls import ToolCalls
from harness.agent.tools import Tool
from harness.errors import PossiblyRan, storable
from harness.host import logger
from harness.log.codec import pack, unpack
from harness.log.events import Abandoned, Continued, Failure, Mirrored, Prompted
from harness.models import ModelRequest, ModelResponse, ToolCall
from harness.models.provider import Provider
from harness.replay.calls import Call, current_call
from harness.replay.journal import Journal
from harness.replay.policy import Policy
from harness.status import Status
from harness.workspace.content import entry_of
from harness.workspace.protocol import File

if TYPE_CHECKING:
    from harness.adapters.process.agent import ProgramAgent

MAX_FAILED_STARTS = 3
_SIT_OUT_MS = 30_000
"""A model's back-off up to this long is waited for with the program running."""


class ProgramSession(SessionProgram):
    def __init__(self, journal: Journal, agent: "ProgramAgent") -> None:
        super().__init__(journal, agent)
        self.agent = agent
        self.running: Running | None = None
        self._tools = _GatedCalls(self)
        self._errors: list[str] = []

    @property
    def is_busy(self) -> bool:
        turn, start = self.state.turn, self.journal.next_start()
        if self.running is None or turn is None or self.tenure.is_stopping or _waits(turn):
            return super().is_busy
        return start is None or start < self.tenure.host.now() + _SIT_OUT_MS or super().is_busy

    def committed(self) -> None:
        super().committed()
        if self.running is not None:
            self.running.exchange.publish(self.state)

    async def before_rest(self) -> None:
        await self._stop()
        await super().before_rest()

    def chore_due(self) -> int | None:
        # The worker is stopping, with the program's next move still to come.
        turn = self.state.turn
        return (
            0
            if turn and not _waits(turn) and self.journal.next_start() is None
            else super().chore_due()
        )

    async def close(self) -> None:
        await self._stop()
        await super().close()

    async def _play(self, state: SessionState, turn: TurnState, chunks: ChunkWriter) -> bool:
        if turn.is_compaction:
            await self._end(
                turn,
                chunks,
                Status.FAILED,
                "Unsupported",
                f"{self.agent.program_kind.title} compacts by itself.",
            )
            return True
        if turn.merge is not None or not state.files.is_seeded:
            return await super()._play(state, turn, chunks)
        if not turn.is_prompted:
            self.journal.record(Prompted())
        if (
            (running := self.running) is not None
            and running.exchange.is_over
            and not self.journal.is_busy
        ):
            await self._program_ended(state, turn, running)
        if turn.is_cancelled or turn.failure or len(self._errors) >= MAX_FAILED_STARTS:
            return await self._give_up(state, turn, chunks)
        if turn.answer is not None and self.running is None:
            await self._end_with_answer(turn, chunks)
            return True
        if self.running is None and not self.tenure.is_stopping and not _waits(turn):
            assert self._desk is not None
            self.running = Running(
                self.tenure, self.agent, self._desk, state, unpack(self.journal.context)
            )
        if turn.open_calls:
            self._tools.advance(state, turn)
            if state.errands or not turn.open_calls:
                return True
        return self.running is not None and await self._relay(state, turn, chunks, self.running)

    async def _relay(
        self, state: SessionState, turn: TurnState, chunks: ChunkWriter, running: Running
    ) -> bool:
        journal, exchange, logged = self.journal, running.exchange, state.mirror.turns[-1]
        for is_aside, request in list(exchange.waiting.items()):
            id = f"aside:{state.mirror.asides + 1}" if is_aside else state.next_model_call
            if request.position < len(logged.asides if is_aside else logged.responses):
                del exchange.waiting[is_aside]
            elif not journal.is_awaited(id) and (is_aside or not turn.open_calls):
                if limit := self._limit(state, turn):
                    journal.record(Failure(id, *limit))
                    return True
                if turn.answer is not None and not is_aside:
                    journal.record(Continued())
                for call in turn.calls.values():
                    if call.result is not None and call.result != exchange.reported.get(
                        call.call.id
                    ):
                        exchange.skipped.add(call.call.id)
                model = await self.tenure.host.models.load(self.agent.model_name)
                assert isinstance(model, Provider)
                relay = _Relay(model, running, request, self.agent.program_kind.tool_name)
                body = partial(relay.call, None if is_aside else chunks, id)
                journal.request(Call(id, "model", model.name, self.agent.model_policy, body))
        return False

    async def _program_ended(self, state: SessionState, turn: TurnState, running: Running) -> None:
        if running.exported is not None and turn.answer is not None and self._desk is not None:
            mirror = File("file", running.exported)

            async def one() -> AsyncIterator[tuple[str, File | None]]:
                yield "", mirror

            places = (await self._desk.writer.store(state.files, one()))["places"]
            skipped = sorted(running.exchange.skipped - state.mirror.skipped)
            self.journal.record(Mirrored(entry_of(mirror).sha, pack(places), pack(skipped)))
        elif running.error is not None or running.exported is not None:
            self._errors.append(
                running.error or f"{self.agent.program_kind.title} ended its turn with no reply."
            )
            logger.warning("In the session %r: %s", self.tenure.run.id, self._errors[-1])
        await self._stop()

    async def _give_up(self, state: SessionState, turn: TurnState, chunks: ChunkWriter) -> bool:
        await self._stop()
        if turn.open_calls:
            self._tools.cancel(turn)
            return bool(state.errands) or not turn.open_calls
        failure = turn.failure
        if not self._close_model_calls():
            return False
        if turn.is_cancelled:
            await self._end(turn, chunks, Status.CANCELLED, "Cancelled", "It was cancelled.")
        else:
            error, message = (
                (failure.error, failure.message) if failure else ("ProgramFailed", self._errors[-1])
            )
            await self._end(turn, chunks, Status.FAILED, error, message)
        return True

    def _close_model_calls(self) -> bool:
        """Say whether none is left open."""
        journal = self.journal
        for id in journal.open_calls():
            if id.startswith(("model:", "aside:")):
                journal.withdraw(id)
                if journal.is_stopping(id):
                    return False
                if journal.has_started(id):
                    journal.record(Abandoned(id))
        return True

    async def _end(
        self, turn: TurnState, chunks: ChunkWriter, status: str, error: str = "", message: str = ""
    ) -> None:
        self._errors = []
        self._close_model_calls()
        await super()._end(turn, chunks, status, error, message)

    async def _stop(self) -> None:
        running, self.running = self.running, None
        if running is not None:
            await running.stop()


def _waits(turn: TurnState) -> bool:
    """For a person or for sub-tasks. No program runs meanwhile."""
    return any(call.is_asking or call.subtasks is not None for call in turn.open_calls.values())


class _Relay:
    """A model that sends the program's own request."""

    def __init__(
        self,
        provider: Provider,
        running: Running,
        request: Request,
        tool_name: Callable[[str], str],
    ) -> None:
        self.name = provider.name
        self._provider, self._running, self._request, self._tool_name = (
            provider,
            running,
            request,
            tool_name,
        )
        self._events: list[dict[str, Any]] = []

    async def call(self, chunks: ChunkWriter | None, id: str) -> object:
        data = await respond(self, ModelRequest("", ()), chunks, id)
        if "discarded" in data:
            return data
        return {**data, "wire": wires.stored(self._events)}

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        self._events, body = [], self._running.exchange.truthful(self._request)
        response = wires.with_all_calls(
            await self._provider.relay(body, self._request.headers, on_text, self._events)
        )
        response = wires.with_unique_ids(
            response, self._events, self._running.exchange.call_ids, current_call().idempotency_key
        )
        parts = (
            replace(each, name=self._tool_name(each.name)) if isinstance(each, ToolCall) else each
            for each in response.parts
        )
        return replace(response, parts=tuple(parts))


class _GatedCalls(ToolCalls):
    def __init__(self, program: ProgramSession) -> None:
        super().__init__(program.journal, program.agent, program._desk)
        self._program = program

    def _tool(self, call: CallState) -> Tool[..., Any]:
        own = self._agent.tools_for(unpack(self._journal.context)).get(call.call.name)
        return own or _Builtin(self._program, call.call)

    def _is_workspace_tool(self, call: CallState) -> bool:
        return False

    def _may_start(self, id: str, call: CallState, tool: Tool[..., Any]) -> bool:
        """One of the program's tools at a time, so that each result is stored with its own changes
        to the files.
        """
        running, journal = self._program.running, self._journal
        if not isinstance(tool, _Builtin):
            return True
        if (
            running is None
            or running.exchange.is_over
            or any(isinstance(each, _BuiltinCall) for each in journal.awaited())
        ):
            return False
        return (
            journal.has_started(id)
            or call.call.id in running.exchange.at_gate | running.exchange.reported.keys()
        )


class _BuiltinCall(Call):
    pass


class _Builtin(Tool[..., Any]):
    def __init__(self, program: ProgramSession, call: ToolCall) -> None:
        self.name, self.approval_timeout = call.name, None
        self.policy = Policy("safe" if call.name in program.agent.safe else "never")
        self._approval = call.name in program.agent.needs_approval
        self._running, self._id = program.running, call.id
        self._is_read_only = call.name in program.agent.program_kind.read_only

    def parse(self, arguments: str) -> dict[str, Any]:
        """The program checks them."""
        return {"arguments": json.loads(arguments)} if self._approval else {}

    def call(self, id: str, arguments: dict[str, Any]) -> Call:
        return _BuiltinCall(id, "tool", storable(self.name, 200), self.policy, self._body)

    async def _body(self) -> object:
        if self._running is None:
            raise PossiblyRan("the program that ran it stopped")
        return await self._running.run_tool(self._id, is_read_only=self._is_read_only)
