"""The agent loop. It decides each next move from the folded state alone, so it resumes wherever the log ends."""

from functools import partial
from typing import TYPE_CHECKING

from harness.agent import responses
from harness.agent.chunks import ChunkWriter, stream_name
from harness.agent.fold import REJECTED, SessionState, TurnState
from harness.errors import describe, storable, summarise
from harness.log.codec import unpack
from harness.log.events import Failure, Record, TurnEnded, TurnStarted, Uncertain
from harness.models import Message, Model, ModelError, ModelRequest, ToolCall
from harness.replay.calls import Call, CallError, current_call
from harness.replay.journal import Journal
from harness.replay.program import Program, Rest
from harness.status import Status
from world import Invalid

if TYPE_CHECKING:
    from harness.agent.agent import Agent

CHUNK_GRACE_MS = 300_000
"""How long a turn's chunks outlast it. A later reader gets the final text from the log."""


class SessionProgram(Program):
    def __init__(self, journal: Journal, agent: "Agent") -> None:
        super().__init__(journal)
        self._agent = agent
        self._tenure = journal.tenure
        self._state = SessionState()
        self._chunks: ChunkWriter | None = None
        self._spent: dict[str, int] = {}
        """When each stream of an ended turn may be dropped."""

    def apply(self, record: Record) -> None:
        self._state.apply(record)
        if isinstance(record, TurnEnded) and stream_name(record.turn) in self._tenure.run.streams:
            self._spent[stream_name(record.turn)] = record.at + CHUNK_GRACE_MS

    async def advance(self) -> None:
        await self._drop_spent()
        state = self._state
        while state.turn is not None or state.queued:
            if state.turn is None:
                self.journal.record(TurnStarted(next(iter(state.queued))))
                continue
            turn = state.turn
            if self._chunks is None:
                self._chunks = ChunkWriter(self._tenure, turn.id)
                await self._chunks.resume()
            if turn.open_calls:
                self._request_tools(turn)
                if turn.open_calls:
                    return
            elif turn.answered or turn.failure or turn.model_calls >= self._agent.max_model_calls:
                await self._end(turn, self._chunks)
            elif self.journal.is_awaited(state.next_model_call) or await self._request_model(self._chunks):
                return

    def committed(self) -> None:
        turn, chunks = self._state.turn, self._chunks
        if turn is None or chunks is None:
            return
        for id, call in turn.calls.items():
            if id in turn.results or self.journal.has_started(id):
                chunks.tool_start(id, call.name, call.arguments)
        for id, result in turn.results.items():
            chunks.tool_end(id, turn.calls[id].name, result.is_error)

    async def before_rest(self) -> None:
        if self._chunks is not None:
            await self._show_all(self._chunks)

    def rest(self) -> Rest:
        return Rest(Status.IDLE if self._state.turn is None else Status.WAITING)

    def due(self) -> int | None:
        return max(self._spent.values(), default=None)

    async def close(self) -> None:
        if self._chunks is not None:
            await self._chunks.close()

    async def _request_model(self, chunks: ChunkWriter) -> bool:
        call_id, agent, context = self._state.next_model_call, self._agent, unpack(self.journal.context)
        try:
            model = await self._tenure.host.models.load(agent.model_for(context))
            specs = [tool.spec for tool in agent.tools_for(context).values()]
            request = ModelRequest(
                agent.instructions_for(context), self._state.transcript(), specs, agent.model_settings
            )
        except Exception as error:
            self.journal.record(Failure(call_id, type(error).__name__, describe(error)))
            return False
        body = partial(_respond, model, request, chunks, call_id)
        self.journal.request(Call(call_id, "model", storable(str(model.name)), agent.model_policy, body))
        return True

    def _request_tools(self, turn: TurnState) -> None:
        for call_id, call in turn.open_calls.items():
            if self.journal.is_awaited(call_id):
                continue
            try:
                self.journal.request(self._tool_call(call_id, call))
            except Exception as error:
                if self.journal.has_started(call_id):
                    reason = f"its worker stopped, and it cannot be run again ({summarise(error)})"
                    self.journal.record(Uncertain(call_id, reason))
                else:
                    name = "InvalidCall" if isinstance(error, Invalid) else type(error).__name__
                    self.journal.record(Failure(call_id, name, describe(error)))

    def _tool_call(self, call_id: str, call: ToolCall) -> Call:
        tools = self._agent.tools_for(unpack(self.journal.context))
        if (tool := tools.get(call.name)) is None:
            raise Invalid(f"There is no tool named {call.name!r}. The tools are: {', '.join(tools) or 'none'}.")
        arguments = tool.parse(call.arguments)
        body = partial(tool.run, arguments)
        return Call(call_id, "tool", tool.name, tool.policy, body, idempotency_key=tool.key_for(arguments))

    async def _end(self, turn: TurnState, chunks: ChunkWriter) -> None:
        if turn.answered:
            status, error, message = Status.COMPLETED, "", ""
        elif turn.failure is not None:
            status, error, message = Status.FAILED, turn.failure.error, turn.failure.message
        else:
            status, error = Status.FAILED, "TooManyModelCalls"
            message = f"It reached max_model_calls={self._agent.max_model_calls} without a final reply."
        await self._show_all(chunks)
        if not turn.answered:
            chunks.rewind(self._state.next_model_call)
            await chunks.flush()
        ended = TurnEnded(turn.id, status, chunks.length, error, message)
        self.journal.record(ended, hint=True)
        if chunks.length:
            self._spent[chunks.name] = ended.at + CHUNK_GRACE_MS
        self._chunks = None

    async def _show_all(self, chunks: ChunkWriter) -> None:
        """Bring the stream level with the log. A tool's end is shown only after the commit that stores it."""
        turn = self._state.turn
        if turn is not None and not all(chunks.has_shown("tool_end", id) for id in turn.results):
            await self.journal.log.commit()
            self.committed()
        await chunks.flush()

    async def _drop_spent(self) -> None:
        while self._spent and (first := next(iter(self._spent.items())))[1] <= self._tenure.host.now():
            await self._tenure.request(partial(self._tenure.host.world.streams.drop, self._tenure.lease, first[0]))
            del self._spent[first[0]]


async def _respond(model: Model, request: ModelRequest, chunks: ChunkWriter, call_id: str) -> object:
    attempt, streamed, is_live = current_call().attempt, [], True

    def on_text(text: str) -> None:
        if is_live:
            streamed.append(text)
            chunks.text(call_id, attempt, text)

    chunks.rewind(call_id)
    try:
        response = await model.respond(request, on_text)
        data = responses.to_data(response)
    except ModelError as error:
        name = REJECTED if error.rejected else "ModelError"
        raise CallError(name, describe(error), retryable=error.retryable, retry_after=error.retry_after) from None
    except Exception as error:
        raise CallError(type(error).__name__, describe(error)) from error
    finally:
        is_live = False
    if (text := Message("assistant", response.parts).text) != "".join(streamed):
        chunks.rewind(call_id)
        chunks.text(call_id, attempt, text)
    # The result tells readers that this attempt's text is complete, so the text is stored first.
    await chunks.flush()
    return data
