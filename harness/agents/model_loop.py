"""The agent loop: call the model, run the tools that it asks for, and repeat until it answers.

It decides each next move from the folded state alone, so it resumes wherever the log ends.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.agents import compaction
from harness.agents.agent import Agent
from harness.agents.decorator import settle_merge
from harness.agents.held_session import HeldSession, TurnDriver
from harness.agents.merges import merge_turn, reminder
from harness.agents.model_calls import INCOMPLETE, REJECTED, TOO_LONG, as_otel_messages, respond
from harness.agents.state import TurnState
from harness.agents.tool_calls import ToolCalls
from harness.agents.tools import BaseTool
from harness.errors import describe
from harness.log.codec import pack
from harness.log.events import Corrected, Failure, FellBack, Seeded, Steered, Told
from harness.models import Fallback, Model, ModelRequest, ToolCall
from harness.models.fallback import models_of
from harness.runs.lifecycle import Status
from world import Invalid, LeaseLost

MAX_CORRECTIONS = 2

_FAULTS_OF_A_MODEL = ("ModelError", "TimeoutError", INCOMPLETE)
"""The failures that are not about the request's content, which another model may not have."""

_SCRATCH_LOST = (
    "[The scratch files from earlier in this turn were lost, as the session was paused or "
    "restarted.]"
)


class ModelLoop(TurnDriver):
    """The driver of an ordinary agent's turns. An adapter can wrap one.

    Args:
        session: The session whose turns it plays.
        model: The model to ask in place of the agent's.
        find_tool: Returns the tool for a call, or None for the agent's own tool of that name.
    """

    def __init__(
        self,
        session: HeldSession,
        model: Model | None = None,
        find_tool: Callable[[ToolCall], BaseTool | None] = lambda call: None,
    ) -> None:
        self._session = session
        self._journal = session.journal
        self._state = session.state
        self._model = model
        self._tools = ToolCalls(session, find_tool)
        self._prepared_turn: str | None = None
        turn = session.state.turn
        self._has_lost_scratch = turn is not None and turn.has_scratch

    async def advance(self, turn: TurnState) -> bool:
        session, journal = self._session, self._journal
        if turn.open_calls:
            if turn.is_cancelled:
                await self._tools.cancel(turn)
            else:
                await self._tools.advance(turn)
            return bool(self._state.outbox) or not turn.open_calls
        call_id = self._next_call_id(turn)
        if turn.is_cancelled and turn.answer is None:
            if not session.stop_call(call_id):
                return False
            await session.cancel_turn(turn)
            return True
        if journal.is_awaited(call_id):
            return False
        if await self.prepare_files(turn):
            return True
        if turn.merge is not None:
            return await self._merge(turn, turn.merge)
        if turn.compaction is None and not journal.has_started(call_id):
            self._steer(turn)
            if await self._end_or_prepare(turn):
                return True
            session.snapshot_if_due()
        return not await self._request_model(turn, call_id)

    async def turn_ending(self) -> None:
        self._has_lost_scratch = False

    def _next_call_id(self, turn: TurnState) -> str:
        if turn.merge:
            return "merge"
        if turn.compaction:
            return turn.compaction.call
        return self._state.next_model_call

    async def prepare_files(self, turn: TurnState) -> bool:
        """Seed the files, or take in the seed's changes. Return whether the turn had need of that.

        The turn fails if the seed cannot be read.
        """
        session, files = self._session, self._state.files
        if not session.has_durable_files or self._prepared_turn == turn.id:
            return False
        self._prepared_turn = turn.id
        assert session.workspace is not None
        has_begun = turn.model_calls > 0 or self._journal.has_open_calls
        try:
            if not files.is_seeded:
                self._journal.record(Seeded(pack(await session.workspace.seed(files))))
            elif not (has_begun or turn.merge or turn.is_compaction):
                await self._refresh_files()
        except LeaseLost:
            raise
        except Exception as error:
            message = f"Cannot seed the workspace. {describe(error)}"
            await session.fail_turn(turn, "SeedFailed", message)
        return True

    async def _refresh_files(self) -> None:
        workspace, files = self._session.workspace, self._state.files
        assert workspace is not None
        notes = []
        if workspace.workspace.follows_seed and self._state.depth == 0:
            followed = await workspace.follow_seed(files)
            if followed is not None:
                self._journal.record(Seeded(pack(followed[0])))
                notes.append(followed[1])
        if files.unmerged and settle_merge.name in await self._session.tools():
            notes.append(reminder(files))
        for note in filter(None, notes):
            if self._state.messages[-1].text != note:
                self._journal.record(Told(note))

    async def _merge(self, turn: TurnState, source: list[Any]) -> bool:
        if turn.answer is not None:
            await self._session.end_turn(turn, Status.COMPLETED)
        elif turn.failure is not None:
            await self._session.fail_turn(turn, turn.failure.error, turn.failure.message)
        else:
            self._journal.request(merge_turn(self._session, *source))
            return False
        return True

    def _steer(self, turn: TurnState) -> None:
        """Let the queued messages that ask for it join the turn, if the model will see them."""
        if turn.is_compaction or turn.is_cancelled or turn.failure or turn.is_paused:
            return
        if self._session.limit_reached(turn) is None:
            for id in self._state.queue.ready_to_steer(self._journal.held.storage.now()):
                # Its tools would run with the context of another message, such as another user's.
                if self._state.queue.messages[id].context == turn.context:
                    self._journal.record(Steered(id, turn.id), hint=True)

    async def _end_or_prepare(self, turn: TurnState) -> bool:
        """End the turn, or record what must precede the next model call. False means neither."""
        session = self._session
        if turn.answer is not None:
            await self._judge_answer(turn)
            return True
        failure = turn.failure
        if await self._can_fall_back(turn):
            self._journal.record(FellBack())
            return True
        if failure is not None and not self._needs_compaction(failure):
            await session.fail_turn(turn, failure.error, failure.message)
            return True
        limit = session.limit_reached(turn)
        if limit is not None:
            await session.fail_turn(turn, *limit)
            return True
        planned = compaction.plan(self._state, turn, session.agent.compact_after)
        if planned is not None:
            self._journal.record(planned)
            return True
        if failure is None and turn.is_compaction:
            failure = turn.compaction_failure
        if failure is not None:
            await session.fail_turn(turn, failure.error, failure.message)
        elif turn.is_compaction:
            await session.end_turn(turn, Status.COMPLETED)
        else:
            return False
        return True

    def _needs_compaction(self, failure: Failure) -> bool:
        # After a rejection the new input is taken back. If the next input is rejected too, the
        # cause may be further back, where it would fail every turn until it is summarised.
        return failure.error == TOO_LONG or (failure.error == REJECTED and self._state.was_rejected)

    async def _can_fall_back(self, turn: TurnState) -> bool:
        """Return whether the latest call has failed, and the agent has another model to ask.

        There are two rounds: one attempt at each model, and then each with all its retries.
        """
        failure = turn.failure or turn.compaction_failure
        if failure is None or self._model is not None:
            return False
        try:
            choice = await self._session.choice_of_model()
        except Exception:
            return False
        if not isinstance(choice, Fallback):
            return False
        count = len(choice.models)
        if failure.error in _FAULTS_OF_A_MODEL:
            return turn.failed_models < 2 * count - 1
        # The conversation is not cut to suit a stand-in before the first model has had its retries.
        is_stand_in = turn.fallbacks % count > 0 and turn.failed_models < count
        return is_stand_in and failure.error in (TOO_LONG, REJECTED)

    async def _model_to_ask(self, turn: TurnState) -> tuple[Model, Agent]:
        """Return the model, and the agent with the settings and the retries that go with it."""
        session, agent = self._session, self._session.agent
        if self._model is not None:
            return self._model, agent
        choice = await session.choice_of_model()
        models = models_of(choice)
        model = await session.models.load(models[turn.fallbacks % len(models)])
        if not isinstance(choice, Fallback):
            return model, agent
        retries = agent.model_policy.retries
        if turn.failed_models < len(models):
            retries = 0
        settings = choice.settings.get(model.name, agent.model_settings)
        return model, agent.falling_back(settings, retries)

    async def _judge_answer(self, turn: TurnState) -> None:
        fault = self._misfit(turn)
        if fault is None:
            await self._session.complete_turn(turn)
        elif turn.corrections < MAX_CORRECTIONS and turn.stop != "refusal":
            self._journal.record(Corrected(pack(f"{fault} Reply again, with the JSON alone.")))
        else:
            await self._session.fail_turn(turn, "InvalidOutput", fault)

    def _misfit(self, turn: TurnState) -> str | None:
        """Return why the answer does not fit the agent's output type, if it does not."""
        output = self._session.agent.output
        if output is None or turn.is_compaction:
            return None
        if turn.stop != "end":
            # The start of a value can be a valid value, as 12 is of 125.
            return f"The reply is not complete (stop reason: {turn.stop})."
        try:
            output.parse(turn.answer or "")
        except Invalid as error:
            return describe(error)
        return None

    async def _request_model(self, turn: TurnState, call_id: str) -> bool:
        """Request the model call, and return True. If it cannot be made, record its failure."""
        session = self._session
        try:
            model, agent = await self._model_to_ask(turn)
            if turn.compaction is not None:
                request = compaction.request(self._state, turn.compaction, agent.model_settings)
                body = partial(respond, model, request, None, call_id)
            else:
                request = await self._next_request(turn, agent)
                ask = partial(respond, may_have_files=self._state.has_attachments)
                body = partial(ask, model, request, session.chunks, call_id)
            call = await session.model_call(call_id, str(model.name), body, request, agent)
        except Exception as error:
            self._journal.record(Failure(call_id, type(error).__name__, describe(error)))
            return False
        call.shown = partial(as_otel_messages, self._state.messages)
        self._journal.request(call)
        return True

    async def _next_request(self, turn: TurnState, agent: Agent) -> ModelRequest:
        session = self._session
        if self._has_lost_scratch and not turn.is_paused:
            self._has_lost_scratch = False
            self._journal.record(Told(_SCRATCH_LOST))
        specs = [tool.spec for tool in (await session.tools()).values()]
        instructions = await session.instructions()
        schema = None
        if agent.output is not None:
            schema = agent.output.schema
        messages = self._state.transcript()
        return ModelRequest(instructions, messages, specs, agent.model_settings, "reply", schema)
