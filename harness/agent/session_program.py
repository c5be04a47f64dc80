"""The agent loop.

It decides each next move from the folded state alone, so it resumes wherever the log ends.
"""

import json
from functools import partial
from typing import TYPE_CHECKING

from harness.agent import budget, compaction
from harness.agent.chunks import ChunkWriter, stream_name
from harness.agent.errands import TASK, run_errands
from harness.agent.file_work import merge_fork
from harness.agent.fold import SESSION, TOO_LONG, is_projected
from harness.agent.model_call import as_otel_messages, respond
from harness.agent.requests import as_json, send_answer
from harness.agent.responses import INCOMPLETE
from harness.agent.state import SessionState, Spawn, TurnState
from harness.agent.tool_calls import ToolCalls
from harness.client.erasure import erase_subtasks
from harness.client.views import Event
from harness.errors import describe, storable
from harness.kin.labels import ASKING, under
from harness.log.codec import pack, unpack
from harness.log.events import (
    Abandoned,
    Answered,
    Corrected,
    Failure,
    Seeded,
    Steered,
    Told,
    TurnEnded,
    TurnStarted,
)
from harness.log.patience import FOREVER, patiently
from harness.log.reader import read_pages
from harness.models import ModelRequest
from harness.models.messages import stored_usage
from harness.projection.book import Progress
from harness.projection.feeding import ProjectingProgram, Source
from harness.replay.calls import Call
from harness.replay.journal import Journal
from harness.replay.program import Rest, earliest
from harness.status import Status
from harness.workspace.desk import Desk
from world import Invalid, LeaseLost, NotFound

if TYPE_CHECKING:
    from harness.agent.agent import Agent

CHUNK_GRACE_MS = 300_000
"""How long a turn's chunks outlast it. A later reader gets the final text from the log."""

MAX_CORRECTIONS = 2

_SCRATCH_LOST = (
    "[The scratch files from earlier in this turn were lost, as the session was paused or "
    "restarted.]"
)
_CUT_OFF_CALL = (
    "Invalid arguments: the reply was cut off at its limit of output tokens, so none of its calls "
    "ran. Make them again, with fewer calls or shorter arguments."
)
_REFUSALS = {
    "Busy": (Status.FAILED, "Another turn was open."),
    "Withdrawn": (Status.CANCELLED, "It was withdrawn before it started."),
    "Cancelled": (Status.CANCELLED, "It was cancelled."),
}


class SessionProgram(ProjectingProgram[SessionState]):
    def __init__(self, journal: Journal, agent: "Agent") -> None:
        super().__init__(journal, SESSION)
        self._agent = agent
        self._desk = None if agent.workspace is None else Desk(journal, agent.workspace)
        self._tools = ToolCalls(journal, agent, self._desk)
        self._has_lost_scratch = False
        self._chunks: ChunkWriter | None = None
        self._streams = {name for name in self.tenure.run.streams if name.startswith("turn:")}
        self._just_ended: set[str] = set()

    async def load(self) -> None:
        await super().load()
        self._has_lost_scratch = self.state.turn is not None and self.state.turn.has_scratch

    async def advance(self) -> None:
        state = self.state
        while await self._move(state):
            self.tenure.check()
        self._tools.announce(state)
        self.note_projections()
        self.journal.log.label(ASKING, "yes" if state.requests() else None)
        for request in state.requests():
            if request.expires_at is not None and request.expires_at <= self.tenure.host.now():
                await send_answer(
                    self.tenure.host,
                    self.tenure.run,
                    Answered(request.id, "expired", None, ""),
                    FOREVER,
                )
                self.tenure.notice_mail()

    async def unprojected(self, progress: Progress, until: int) -> Source:
        count = progress.count
        async for page in read_pages(
            self.tenure.host.world, self.tenure.run, progress.seq, until, FOREVER
        ):
            for entry in page:
                if is_projected(entry.record):
                    event = Event.of(entry)
                    yield (count := count + 1), entry.seq, event.at, event

    def committed(self) -> None:
        super().committed()
        self._show()

    def _show(self) -> None:
        turn, chunks = self.state.turn, self._chunks
        if turn is None or chunks is None:
            return
        for id, call in turn.calls.items():
            if call.request is not None:
                chunks.approval(
                    call.request.id,
                    call.call.name,
                    json.dumps(as_json(call.request.arguments), ensure_ascii=False),
                )
            if call.result or call.subtasks or self.journal.has_started(id):
                chunks.tool_start(id, call.call.name, call.call.arguments)
        for id, call in turn.calls.items():
            if call.result is not None:
                chunks.tool_end(id, call.call.name, call.result.is_error)
        for id in turn.steered:
            chunks.steer(id)

    async def before_rest(self) -> None:
        if self._chunks is not None:
            await self._show_all(self._chunks)
        now, turn = self.tenure.host.now(), self.state.turn
        for name in sorted(self._streams - {stream_name(turn.id) if turn else ""}):
            if self.state.recent.get(name, -CHUNK_GRACE_MS) + CHUNK_GRACE_MS <= now:
                if name in self._just_ended:
                    # Nobody may find the stream gone before the end of its turn is stored.
                    await self.journal.log.commit()
                await self.tenure.request(
                    partial(self.tenure.host.world.streams.drop, self.tenure.lease, name)
                )
                self._streams.remove(name)

    def rest(self) -> Rest:
        return Rest(Status.WAITING if self.state.turn or self.state.queued else Status.IDLE)

    def due(self) -> int | None:
        state = self.state
        times = [
            request.expires_at for request in state.requests() if request.expires_at is not None
        ]
        now = self.tenure.host.now()
        times += (
            each.not_before
            for each in state.queued.values()
            if state.turn is None or each.not_before > now
        )
        return earliest(*times, super().due())

    def chore_due(self) -> int | None:
        ends = [at for name, at in self.state.recent.items() if name in self._streams]
        return earliest(max(ends) + CHUNK_GRACE_MS if ends else None, super().chore_due())

    async def close(self) -> None:
        await super().close()
        if self._desk is not None:
            await self._desk.close()
        if self._chunks is not None:
            await self._chunks.close()

    async def _move(self, state: SessionState) -> bool:
        """Make the next move, and say whether there may be another."""
        journal = self.journal
        for id, error in list(state.refused.items()):
            status, message = _REFUSALS[error]
            journal.record(TurnEnded(id, status, 0, error, message), hint=True)
        if state.errands:
            await self._run_errands(state)
            return True
        if (turn := state.turn) is None:
            if ready := state.ready(self.tenure.host.now()):
                journal.record(TurnStarted(ready[0].turn))
            return bool(ready)
        if (chunks := self._chunks) is None:
            chunks = self._chunks = ChunkWriter(self.tenure, turn.id)
            await chunks.resume()
        self._refuse_cut_off_calls(turn)
        return await self._play(state, turn, chunks)

    async def _run_errands(self, state: SessionState) -> None:
        """Do the errands, and leave no new sub-task behind if the session was deleted meanwhile."""
        starts_subtasks = any(isinstance(errand, Spawn) for errand in state.errands.values())
        await run_errands(self.journal, state)
        if starts_subtasks and await self._is_deleted():
            await erase_subtasks(self.tenure.host.world, under(self.tenure.run))

    async def _is_deleted(self) -> bool:
        find = partial(self.tenure.host.world.runs.get_by_uid, self.tenure.run.uid)
        try:
            return (await patiently(find, FOREVER)).deleted
        except NotFound:
            return True

    def _refuse_cut_off_calls(self, turn: TurnState) -> None:
        """Fail every call of a reply that was cut off. Even one that parses may be partial."""
        if turn.stop == "end":
            return
        for id, call in turn.open_calls.items():
            # Release 0.1.0 went ahead with such calls, and one that it began needs its own outcome.
            if not (self.journal.has_started(id) or call.request or call.subtasks):
                self.journal.record(Failure(id, "InvalidCall", _CUT_OFF_CALL))

    async def _play(self, state: SessionState, turn: TurnState, chunks: ChunkWriter) -> bool:
        journal = self.journal
        if turn.open_calls:
            if turn.is_cancelled:
                self._tools.cancel(turn)
            else:
                self._tools.advance(state, turn)
            return bool(state.errands) or not turn.open_calls
        call_id = (
            "merge"
            if turn.merge
            else turn.compaction.call
            if turn.compaction
            else state.next_model_call
        )
        if turn.is_cancelled and turn.answer is None:
            return await self._cancel(turn, chunks, call_id)
        if journal.is_awaited(call_id):
            return False
        if (
            (desk := self._desk) is not None
            and desk.workspace.is_durable
            and not state.files.is_seeded
        ):
            return await self._seed(desk, turn, chunks)
        if turn.merge is not None:
            return await self._merge(turn, turn.merge, chunks)
        if turn.compaction is not None or journal.has_started(call_id):
            return not await self._request(call_id, chunks)
        return await self._between_calls(state, turn, chunks)

    async def _seed(self, desk: Desk, turn: TurnState, chunks: ChunkWriter) -> bool:
        try:
            self.journal.record(Seeded(pack(await desk.seed(self.state.files))))
        except LeaseLost:
            raise
        except Exception as error:
            await self._end(
                turn,
                chunks,
                Status.FAILED,
                "SeedFailed",
                f"Cannot seed the workspace. {describe(error)}",
            )
        return True

    async def _merge(self, turn: TurnState, source: list[object], chunks: ChunkWriter) -> bool:
        if turn.answer is not None:
            await self._end(turn, chunks, Status.COMPLETED)
        elif turn.failure is not None:
            await self._end(turn, chunks, Status.FAILED, turn.failure.error, turn.failure.message)
        else:
            self.journal.request(
                merge_fork(self.tenure.host.world, self._desk, self.state, "merge", source)
            )
            return False
        return True

    async def _between_calls(
        self, state: SessionState, turn: TurnState, chunks: ChunkWriter
    ) -> bool:
        agent, journal, failure = self._agent, self.journal, turn.failure
        limit = self._limit(state, turn)
        if not (turn.is_compaction or turn.is_cancelled or failure or limit):
            for sent in state.ready(self.tenure.host.now()):
                if sent.when_busy == "steer":
                    journal.record(Steered(sent.turn, turn.id), hint=True)
        if turn.answer is not None:
            if (fault := self._misfit(turn)) is None:
                await self._end_with_answer(turn, chunks)
            elif turn.corrections < MAX_CORRECTIONS and turn.stop != "refusal":
                journal.record(Corrected(pack(f"{fault} Reply again, with the JSON alone.")))
            else:
                await self._end(turn, chunks, Status.FAILED, "InvalidOutput", fault)
        elif failure is not None and failure.error != TOO_LONG:
            await self._end(turn, chunks, Status.FAILED, failure.error, failure.message)
        elif limit is not None:
            await self._end(turn, chunks, Status.FAILED, *limit)
        elif planned := compaction.plan(state, turn, agent.compact_after):
            journal.record(planned)
        elif failure := failure or (turn.compaction_failure if turn.is_compaction else None):
            await self._end(turn, chunks, Status.FAILED, failure.error, failure.message)
        elif turn.is_compaction:
            await self._end(turn, chunks, Status.COMPLETED)
        else:
            self.snapshot_if_due()
            return not await self._request(state.next_model_call, chunks)
        return True

    def _limit(self, state: SessionState, turn: TurnState) -> tuple[str, str] | None:
        if turn.model_calls >= (most := self._agent.max_model_calls):
            return "TooManyModelCalls", f"It reached max_model_calls={most} without a final reply."
        reason = budget.exhausted(self._agent, state, turn)
        return None if reason is None else ("BudgetExceeded", reason)

    def _misfit(self, turn: TurnState) -> str | None:
        if self._agent.output is None or turn.is_compaction:
            return None
        if turn.stop != "end":
            # The start of a value can be a valid value, as 12 is of 125.
            return f"The reply is not complete (stop reason: {turn.stop})."
        try:
            self._agent.output.parse(turn.answer or "")
        except Invalid as error:
            return describe(error)
        return None

    async def _request(self, call_id: str, chunks: ChunkWriter) -> bool:
        """Ask for the model call, and say whether that could be done."""
        agent, context, state = self._agent, unpack(self.journal.context), self.state
        try:
            model = await self.tenure.host.models.load(agent.model_for(context))
            if state.turn is not None and (started := state.turn.compaction) is not None:
                body = partial(
                    respond,
                    model,
                    compaction.request(state, started, agent.model_settings),
                    None,
                    call_id,
                )
            else:
                if self._has_lost_scratch:
                    self._has_lost_scratch = False
                    self.journal.record(Told(_SCRATCH_LOST))
                specs = [tool.spec for tool in agent.tools_for(context).values()]
                request = ModelRequest(
                    agent.instructions_for(context), state.transcript(), specs, agent.model_settings
                )
                body = partial(respond, model, request, chunks, call_id)
        except Exception as error:
            self.journal.record(Failure(call_id, type(error).__name__, describe(error)))
            return False
        call = Call(call_id, "model", storable(str(model.name)), agent.model_policy, body)
        call.shown = partial(as_otel_messages, state.messages)
        self.journal.request(call)
        return True

    async def _cancel(self, turn: TurnState, chunks: ChunkWriter, call_id: str) -> bool:
        journal = self.journal
        journal.withdraw(call_id)
        if journal.is_stopping(call_id):
            return False
        if journal.has_started(call_id):
            journal.record(Abandoned(call_id))
        await self._end(turn, chunks, Status.CANCELLED, "Cancelled", "It was cancelled.")
        return True

    async def _end_with_answer(self, turn: TurnState, chunks: ChunkWriter) -> None:
        """Complete the turn, unless it is a sub-task whose answer is not finished."""
        if turn.stop == "end" or turn.id != TASK or turn.reply_to is None:
            await self._end(turn, chunks, Status.COMPLETED)
            return
        message = f"It did not finish its answer (stop reason: {turn.stop}). It said: {turn.answer}"
        await self._end(turn, chunks, Status.FAILED, INCOMPLETE, storable(message))

    async def _end(
        self, turn: TurnState, chunks: ChunkWriter, status: str, error: str = "", message: str = ""
    ) -> None:
        await self._show_all(chunks)
        partial_text = (
            chunks.open_text if status == Status.CANCELLED and not turn.corrections else ""
        )
        if status != Status.COMPLETED and not partial_text:
            chunks.rewind(self.state.next_model_call)
            await chunks.flush()
        ended = TurnEnded(
            turn.id, status, chunks.length, error, message, stored_usage(turn.usage) or None
        )
        ended.partial = pack(partial_text) if partial_text else None
        ended.seq = self.journal.log.next_seq if turn.reply_to else 0
        self.journal.record(ended, hint=True)
        if chunks.length:
            self._streams.add(chunks.name)
            self._just_ended.add(chunks.name)
        self._chunks, self._has_lost_scratch = None, False
        if self._desk is not None:
            await self._desk.end_turn()
        self.snapshot_if_due()

    async def _show_all(self, chunks: ChunkWriter) -> None:
        """Bring the stream level with the log.

        Nothing is shown ahead of the commit that stores it.
        """
        turn = self.state.turn
        if turn is not None and (
            any(not chunks.has_shown("tool_end", id) for id in turn.calls)
            or any(not chunks.has_shown("steer", id) for id in turn.steered)
        ):
            await self.journal.log.commit()
            self._show()
        await chunks.flush()
