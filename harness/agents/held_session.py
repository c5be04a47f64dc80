"""`HeldSession` and `TurnDriver`: the interface between a session and whatever plays its turns."""

import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, cast

from harness.agents.agent import Agent, Choice
from harness.agents.approvals import as_json
from harness.agents.chunks import ChunkWriter
from harness.agents.metering import metered_call
from harness.agents.model_calls import INCOMPLETE, response_to_data
from harness.agents.resources import AgentResources
from harness.agents.state import SessionState, TurnState
from harness.agents.subtasks import TASK
from harness.agents.tools import BaseTool
from harness.engine.calls import Call, Policy
from harness.engine.folding import FoldingDriver
from harness.engine.scope import Scope
from harness.errors import logger, storable
from harness.log.codec import Packed, digest, pack
from harness.log.events import Abandoned, ApprovalRequested, HandedOff, Mirrored, Result, TurnEnded
from harness.models import ModelRequest, ModelResponse, Text
from harness.models.messages import stored_usage
from harness.runs.labels import OWNER
from harness.runs.lifecycle import Status
from harness.workspace.content import entry_of
from harness.workspace.manifest import Entry
from harness.workspace.protocol import File
from harness.workspace.session import WorkspaceSession
from world import Invalid

if TYPE_CHECKING:
    # Importing this needs a provider's extra.
    from harness.models.provider import Provider

_FUNCTION_POLICY = Policy("safe")


async def _no_body() -> None:
    """Stand in for the body of a call that is not journalled."""


class HeldSession:
    """A session that this worker holds, as the driver of its turns sees it.

    `state` changes only through `journal.record`, and through the outcomes of requested calls.
    """

    def __init__(
        self, driver: FoldingDriver[SessionState], agent: Agent, resources: AgentResources
    ) -> None:
        self.journal = journal = driver.journal
        self.agent = agent
        """The agent as it plays the running turn, after any handoff."""
        self.resources = resources
        self.known_tools: dict[str, BaseTool] = {}
        """What `tools` returned last."""
        self.state = driver.state
        self.models = resources.models
        self.workspace: WorkspaceSession | None = None
        if agent.workspace is not None:
            self.workspace = WorkspaceSession(journal, agent.workspace, resources.idle_copies)
        self.chunks: ChunkWriter | None = None
        """The stream of the running turn, once this worker has begun to play it."""
        self.before_turn_ends: Callable[[], Awaitable[None]] | None = None
        self._own_agent = agent
        self._cast_for: tuple[str, str | None] | None = None
        self._cast_error: Invalid | None = None
        self._lost_agent: str | None = None
        """The agent that made the open calls, if this worker lacks it."""
        self._driver = driver

    @property
    def id(self) -> str:
        return self.journal.held.run.id

    @property
    def context(self) -> Any:
        """A copy of the session's `context=`."""
        return self.agent.context_type.read(self.journal.context)

    @property
    def has_durable_files(self) -> bool:
        return self.agent.workspace is not None and self.agent.workspace.is_durable

    def cast(self, turn: TurnState) -> None:
        """Settle who plays the turn from here on, and what its calls are told of its message."""
        own, agents = self._own_agent, self.resources.agents
        name = self.state.agent_in_charge(own.stored_name)
        self._lost_agent = None
        if name is not None and name not in agents and name != own.name:
            if turn.open_calls:
                self._lost_agent = name
            else:
                message = "The session %r goes back to %r, as this worker has no agent %r."
                logger.warning(message, self.id, own.name, name)
                self.journal.record(HandedOff("", own.name, own.stored_name))
            name = own.name
        if self._cast_for == (turn.id, name):
            return
        self._cast_for = turn.id, name
        self.agent, self._cast_error = own, None
        if name is not None and name != own.name:
            self.agent = own.played_by(agents[name])
        context_types = self.agent.context_type, self.agent.message_type
        self.journal.scope = Scope(*context_types, turn.context, turn.variables)
        payers = self.journal.inherited.get("budgets", ())
        missing = [each for each in payers if each not in agents]
        if missing:
            self._cast_error = Invalid(
                f"It spends from the budget of the agent {missing[0]!r}, which this worker lacks. "
                "Pass that agent to Runtime(...)."
            )
        elif payers:
            self.agent = self.agent.spending_from([agents[each] for each in payers])

    def inheritance(self) -> dict[str, Any] | None:
        """Return what a child that is started now has from this session."""
        agents = self.resources.agents
        own = [name for name in (self._own_agent.name, self.agent.name) if agents[name].budgets]
        budgets = list(dict.fromkeys([*self.journal.inherited.get("budgets", ()), *own]))
        inherited = {"budgets": budgets, "variables": self.journal.variables}
        return {name: value for name, value in inherited.items() if value} or None

    def as_if_in(self, id: str, name: str) -> AbstractContextManager[None]:
        """Let the user's functions in this block use `current_call()`."""
        return self.journal.as_if_in(Call(id, "function", name, _FUNCTION_POLICY, _no_body))

    def _asking(self, name: str) -> AbstractContextManager[None]:
        return self.as_if_in(f"{name}:{self.state.model_calls + 1}", name)

    async def choice_of_model(self) -> Choice:
        """Return the model or the models that the agent has for this session."""
        with self._asking("model"):
            return await self.agent.model_for(self.context)

    async def instructions(self) -> str:
        with self._asking("instructions"):
            return await self.agent.instructions_for(self.context)

    async def tools(self) -> dict[str, BaseTool]:
        """Return the agent's own tools for this session, by name."""
        if self._lost_agent is not None:
            # The session's own agent may have other tools of the same names.
            raise Invalid(f"The agent {self._lost_agent!r}, whose tool this was, is gone.")
        with self._asking("tools"):
            self.known_tools = await self.agent.tools_for(self.context, self.resources.mcp_tools)
        return self.known_tools

    async def provider(self) -> "Provider":
        """Return the built-in provider of an agent whose `model=` is a name."""
        assert isinstance(self.agent.model, str)
        return cast("Provider", await self.models.load(self.agent.model))

    async def model_call(
        self,
        id: str,
        model: str,
        ask: Callable[[], Awaitable[dict[str, Any]]],
        request: object,
        agent: Agent | None = None,
    ) -> Call:
        """Return a call to the named model, priced and under the agent's limits and budgets.

        `ask` returns what `respond` does. The size of `request` is the estimate of the input.
        `agent` has the settings and the retries, if those are not the session's agent's.
        """

        def input_tokens() -> int:
            if not isinstance(request, ModelRequest):
                return len(str(request)) // 4
            fixed = len(request.instructions) + len(str(request.tools))
            return max(self.state.tokens, (self.state.characters + fixed) // 4)

        if self._cast_error is not None:
            raise self._cast_error
        return await metered_call(agent or self.agent, id, model, ask, input_tokens)

    def ask(
        self,
        call_id: str,
        tool: str,
        shown: Packed,
        *,
        is_question: bool = False,
        pinned: dict[str, Packed] | None = None,
        error: str = "",
        timeout: float | None = None,
    ) -> ApprovalRequested:
        """Record and return a request for a person about an open call of the running turn.

        `shown` is the call's arguments. For a question, they have its text under `question`.
        `error` says why the answer to the call's last request could not be used.
        """
        journal, run, turn = self.journal, self.journal.held.run, self.state.turn
        assert turn is not None
        earlier = None
        last_request = turn.calls[call_id].request
        if last_request is not None:
            earlier = last_request.id
        name = f"{call_id}-{digest([journal.seed, call_id, tool, shown, earlier])[:12]}"
        if OWNER in run.labels:
            # A sub-task's request can be answered through any of its owners.
            name += f"@{run.id}"
        request = ApprovalRequested(
            call_id, name, tool, shown, None, is_question, pinned, earlier, error
        )
        timeout = timeout or self.agent.approval_timeout
        if timeout is not None:
            request.expires_at = journal.log.now() + round(timeout * 1000)
        journal.record(request, hint=True)
        return request

    async def say(self, text: str) -> None:
        """Stream and record a response that no model made. The turn must have no open call."""
        chunks, id = self.chunks, self.state.next_model_call
        assert chunks is not None
        await self.flush_stream()
        chunks.rewind(id)
        chunks.text(id, 1, text)
        await chunks.flush()
        self.journal.record(Result(id, pack(response_to_data(ModelResponse((Text(text),))))))

    def wake(self) -> None:
        """Have the driver advanced again, because something has happened outside the journal."""
        self.journal.held.wake_up.notify()

    async def save_mirror(self, data: bytes, skipped: Iterable[str]) -> None:
        """Store a piece of another harness's own session with the files, and record `Mirrored`."""
        assert self.workspace is not None
        file = File("file", data)
        places = await self.workspace.writer.store_content(self.state.files, [file])
        sha = entry_of(file).sha
        self.journal.record(Mirrored(sha, pack(places), pack(sorted(skipped))))

    async def read_mirror(self, hashes: Iterable[str]) -> list[bytes]:
        """Return the pieces that `save_mirror` stored, given the `sha` of each `Mirrored` event."""
        assert self.workspace is not None
        content = self.workspace.reader(self.state.files)
        files = [await content.one(Entry("file", sha)) for sha in hashes]
        return [file.data for file in files if file]

    def limit_reached(self, turn: TurnState) -> tuple[str, str] | None:
        """Return the error and the message to fail with, if no further model call may start."""
        agent = self.agent
        if turn.model_calls >= agent.max_model_calls:
            message = f"It reached max_model_calls={agent.max_model_calls} without a final reply."
            return "TooManyModelCalls", message
        used = self.state.usage.total_tokens
        if agent.token_budget is not None and used >= agent.token_budget:
            message = (
                f"The session has used {used} tokens of its token_budget={agent.token_budget}."
            )
            return "BudgetExceeded", message
        left = agent.tokens_left(self.state, turn)
        if left is not None and left <= 0:
            message = "The session and its sub-tasks have used their part of the tree_token_budget."
            return "BudgetExceeded", message
        return None

    def snapshot_if_due(self) -> None:
        """Offer to snapshot the state in mid-turn, which keeps a long turn quick to load."""
        self._driver.snapshot_if_due()

    def stop_call(self, call_id: str) -> bool:
        """Stop a call that has no effect to verify. Return whether it has stopped already."""
        journal = self.journal
        journal.withdraw(call_id)
        if journal.is_stopping(call_id):
            return False
        if journal.has_started(call_id):
            journal.record(Abandoned(call_id))
        return True

    async def complete_turn(self, turn: TurnState) -> None:
        """End the turn with its answer. A sub-task whose answer is not finished fails instead."""
        is_subtask = turn.id == TASK and turn.reply_to is not None
        if turn.stop == "end" or not is_subtask:
            await self.end_turn(turn, Status.COMPLETED)
            return
        message = f"It did not finish its answer (stop reason: {turn.stop}). It said: {turn.answer}"
        await self.fail_turn(turn, INCOMPLETE, storable(message))

    async def fail_turn(self, turn: TurnState, error: str, message: str) -> None:
        await self.end_turn(turn, Status.FAILED, error, message)

    async def cancel_turn(self, turn: TurnState) -> None:
        await self.end_turn(turn, Status.CANCELLED, "Cancelled", "It was cancelled.")

    async def end_turn(
        self, turn: TurnState, status: Status, error: str = "", message: str = ""
    ) -> None:
        """Store the rest of the turn's stream, and record its end. No call may be in flight."""
        chunks = self.chunks
        assert chunks is not None
        if self.before_turn_ends is not None:
            await self.before_turn_ends()
        await self.flush_stream()
        partial = None
        if status == Status.CANCELLED and chunks.open_text and not turn.corrections:
            partial = pack(chunks.open_text)
        elif status != Status.COMPLETED:
            chunks.rewind(self.state.next_model_call)
            await chunks.flush()
        usage = stored_usage(turn.usage) or None
        ended = TurnEnded(turn.id, status, chunks.length, error, message, usage, partial)
        if turn.reply_to is not None:
            ended.seq = self.journal.log.next_seq
        self.journal.record(ended, hint=True)
        self.chunks = None
        if self.workspace is not None:
            await self.workspace.end_turn()

    def show_progress(self) -> None:
        """Add the turn's approvals, tool calls and steering to its stream. They must be stored."""
        turn, chunks = self.state.turn, self.chunks
        if turn is None or chunks is None:
            return
        for id, call in turn.calls.items():
            if call.request is not None:
                arguments = json.dumps(as_json(call.request.arguments), ensure_ascii=False)
                chunks.approval(call.request.id, call.call.name, arguments)
            has_begun = call.subtasks or call.inner or self.journal.has_started(id)
            if call.program is None and (call.result or has_begun):
                chunks.tool_start(id, call.call.name, call.call.arguments)
        for id, call in turn.calls.items():
            if call.result is not None:
                chunks.tool_end(id, call.call.name, call.result.is_error)
        for id in turn.steered:
            chunks.steer(id)

    async def flush_stream(self) -> None:
        """Bring the stream level with the log. Nothing is shown before the log stores it."""
        turn, chunks = self.state.turn, self.chunks
        if turn is None or chunks is None:
            return
        has_shown_calls = all(chunks.has_shown("tool_end", id) for id in turn.calls)
        if not (has_shown_calls and all(chunks.has_shown("steer", id) for id in turn.steered)):
            await self.journal.log.commit()
            self.show_progress()
        await chunks.flush()

    async def close(self) -> None:
        if self.workspace is not None:
            await self.workspace.close()
        if self.chunks is not None:
            await self.chunks.close()
        # These refer back to this object, whose memory is to be freed at once.
        del self._driver, self.before_turn_ends


class TurnDriver(ABC):
    """Plays the turns of one held session: it decides each next move from the session's state.

    It is made anew for each lease, so it must be able to resume wherever the log ends. The session
    itself starts turns, delivers to other runs, and announces and expires approval requests.
    """

    @abstractmethod
    async def advance(self, turn: TurnState) -> bool:
        """Make the next move: request a call, record an event, or end the turn.

        Return True to be called again at once, or False to wait until something happens.
        """

    @property
    def is_busy(self) -> bool:
        """Whether it has work in flight outside the journal, so that the lease must be kept."""
        return False

    @property
    def wants_worker(self) -> bool:
        """Whether the session is to be claimed again at once, should it be released now."""
        return False

    def committed(self) -> None:
        """React to a commit: all that the state shows is now stored."""

    async def turn_ending(self) -> None:
        """Stop whatever belongs to the turn, whose end is about to be recorded."""

    async def stop(self) -> None:
        """Stop whatever needs the lease, which is about to be released or has been lost."""
