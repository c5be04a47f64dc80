"""Deciding each call that a graph asks to make: journal it, or answer with what it did before.

A call whose place is in the conversation gets the id that a built-in agent's would have. Any other
is made beside the conversation: `aside:N` is such a model call, and `side:N` such a tool call.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial
from itertools import takewhile
from typing import Any

from langchain_core.messages import ToolMessage

from harness.adapters.framework_calls import tool_policy
from harness.adapters.langgraph.sessions.bridge import Bridge, GraphCall, answer
from harness.adapters.langgraph.sessions.memory import CALL, NOT_RUN, MadeCall, Memory
from harness.adapters.langgraph.sessions.messages import as_json
from harness.adapters.langgraph.sessions.model_hooks import ModelCall, Reply
from harness.adapters.langgraph.sessions.tool_hooks import ToolCall
from harness.drivers import (
    Call,
    CallError,
    HeldSession,
    TurnState,
    describe,
    digest,
    events,
    pack,
    respond,
    storable,
    valid_unicode,
)
from harness.models import ModelError, ModelRequest, ModelResponse

_CHANGED = "its task ran again with other arguments for it, after it had been called once"
_CUT_OFF = "The reply was cut off at its limit of output tokens, so none of its calls ran."


class GraphCalls:
    """The calls of one execution of a graph, from its start until it ends or is interrupted."""

    def __init__(self, session: HeldSession, bridge: Bridge) -> None:
        self._session = session
        self._journal = session.journal
        self._memory: Memory = session.state.adapter_state
        self._bridge = bridge
        self._live: dict[str, GraphCall] = {}
        """The calls that were requested and have no outcome, by their ids in the journal."""
        self._latest: dict[str, GraphCall] = {}
        """The latest call with each key."""
        self._unclaimed = {call.key for call in self._memory.calls.values() if call.tool}
        """The keys of the tool calls of earlier executions that this one has yet to make."""
        self._occurrences: Counter[object] = Counter()
        self._held_back: list[ToolCall] = []

    @property
    def is_recording(self) -> bool:
        """Whether the graph has gone on from a call whose outcome the log has yet to get."""
        return any(call.ending.done() for call in self._live.values())

    @property
    def has_running_tools(self) -> bool:
        """Whether a tool is running, or has its intent and is about to."""
        tools = (id for id, call in self._live.items() if isinstance(call, ToolCall))
        return any(map(self._journal.has_started, tools))

    @property
    def waiting_tasks(self) -> list[str]:
        """The namespaces of the tasks that wait for the journal to start a call."""
        return [call.place.task for call in self._live.values() if not call.admission.done()]

    async def admit(self, turn: TurnState, call: GraphCall) -> None:
        place = call.place
        identity = place.task, place.enclosing_tool, call.name, call.fingerprint
        self._occurrences[place.execution, identity] += 1
        call.key = digest([*identity, self._occurrences[place.execution, identity]])
        if isinstance(call, ModelCall):
            await self._admit_model(turn, call)
        elif isinstance(call, ToolCall):
            self._held_back.append(call)
            self._admit_tools(turn)

    def settle(self, turn: TurnState) -> None:
        """Take in the outcomes so far, and drop the calls that the graph no longer waits for."""
        for id, call in list(self._live.items()):
            if call.admission.cancelled():
                self._journal.withdraw(id)
            if not (self._journal.is_awaited(id) or self._journal.is_stopping(id)):
                del self._live[id]
                self._tell_graph(call, self._memory.calls.get(id))
        self._admit_tools(turn)

    def wind_down(self, *, interrupt_tools: bool) -> bool:
        """Once the graph has stopped, end its calls. Return whether all have ended."""
        journal = self._journal
        for id, call in self._live.items():
            is_unwanted = interrupt_tools or isinstance(call, ModelCall)
            if not journal.has_started(id) or (is_unwanted and not call.ending.done()):
                journal.withdraw(id)
        return not any(journal.is_awaited(id) or journal.is_stopping(id) for id in self._live)

    def _tell_graph(self, call: GraphCall, made: MadeCall | None) -> None:
        """Pass on an outcome that the graph did not report itself."""
        if made is None or not made.has_ended or call.ending.done():
            return
        if isinstance(call, ToolCall) or made.result is not None:
            answer(call.admission, made)
        elif made.error:
            self._bridge.fail(made.error, made.message)

    def _remember(self, id: str, call: GraphCall, tool: str = "") -> None:
        saved = self._memory.saved.values()
        is_anchored = any(each.id == call.place.checkpoint_id for each in saved)
        task = call.place.task
        made = {"id": id, "key": call.key, "task": task, "tool": tool, "is_anchored": is_anchored}
        self._journal.record(events.Kept(CALL, pack(made)))

    def _request(self, call: GraphCall, request: Call) -> None:
        self._live[request.id] = call
        self._journal.request(request)

    # Model calls

    async def _admit_model(self, turn: TurnState, call: ModelCall) -> None:
        session, made = self._session, self._memory.call(call.key)
        is_made_anew = call.is_late or self._is_retry_for_response(call)
        self._latest[call.key] = call
        if made is not None and made.result is not None and not is_made_anew:
            answer(call.admission, made)
            return
        if made is None or made.has_ended or made.id in self._live:
            limit = session.limit_reached(turn)
            if limit is not None and not call.is_late:
                self._bridge.fail(*limit)
                return
            id = self._id_of_model_call(turn, call)
            self._remember(id, call)
        else:
            id = made.id
        try:
            body = partial(self._respond, call, id)
            request = await session.model_call(id, call.name, body, call.prompt)
        except Exception as error:
            self._bridge.fail(type(error).__name__, describe(error))
            return
        request.shown = partial(str, call.prompt)
        self._request(call, request)

    def _is_retry_for_response(self, call: ModelCall) -> bool:
        """Return whether a node is being retried, and has yet to act on the response it had."""
        if call.key not in self._latest:
            return False
        return not any(
            made.tool and made.task == call.place.task for made in self._memory.calls.values()
        )

    def _id_of_model_call(self, turn: TurnState, call: ModelCall) -> str:
        """Return the next id in the conversation, if the call follows from its end."""
        id = self._session.state.next_model_call
        if not (call.is_hidden or id in self._live):
            close_answered_calls(self._session, turn, call.results)
            if not turn.open_calls:
                return id
        return f"aside:{self._memory.count + 1}"

    async def _respond(self, call: ModelCall, id: str) -> dict[str, Any]:
        chunks = None
        if id == self._session.state.next_model_call:
            chunks = self._session.chunks
        data = await respond(_GraphModel(call), ModelRequest("", ()), chunks, id)
        return data | {"output": list(call.ending.result().output)}

    # Tool calls

    def _admit_tools(self, turn: TurnState) -> None:
        for call in list(self._held_back):
            if call.admission.cancelled() or not self._must_wait(turn, call):
                self._held_back.remove(call)
                if not call.admission.cancelled():
                    self._admit_tool(turn, call)

    def _must_wait(self, turn: TurnState, call: ToolCall) -> bool:
        """Return whether another call of the same task must first take what is its own.

        The calls of a `ToolNode` run together. LangGraph gives a task's first answer to whichever
        reaches `interrupt()` first, which could be one that nobody approved. It hands out the
        states of subgraphs in the same way.
        """
        memory, task = self._memory, call.place.task
        askers = [memory.calls[id].key for id in memory.askers if id in memory.calls]
        order = [*askers, *memory.subgraphs_in(task)]
        made = memory.call(call.key)
        is_over = made is not None and made.has_ended and made.error != NOT_RUN
        if call.model_call_id is None or (is_over and call.key not in order):
            return False
        for key in takewhile(lambda key: key != call.key, order):
            other = memory.call(key)
            # Only the calls of the model's response are sure to come again.
            is_expected = other is not None and other.task == task and other.id in turn.calls
            if is_expected and not (key in self._latest and self._latest[key].ending.done()):
                return True
        return False

    def _admit_tool(self, turn: TurnState, call: ToolCall) -> None:
        made = self._memory.call(call.key)
        is_retry = call.key in self._latest
        self._latest[call.key] = call
        self._unclaimed.discard(call.key)
        if made is not None:
            call.answers_taken = self._memory.askers.count(made.id)
            call.subgraphs_run = self._memory.subgraphs_in(made.task).count(made.key)
        if made is None:
            self._start_tool(turn, call)
        elif not made.has_ended and made.id not in self._live:
            self._request_tool(turn, made.id, call)
        elif made.id in self._live:
            # The graph gave up on a thread that still runs the tool.
            doubt = "an earlier attempt at it is still running"
            answer(call.admission, MadeCall("", "", "", call.name, doubt=doubt))
        elif self._may_run_again(made, is_retry):
            self._start_tool(turn, call)
        else:
            answer(call.admission, made)

    def _may_run_again(self, made: MadeCall, is_retry: bool) -> bool:
        """Return whether an ended call is to be made anew. With `is_retry`, the graph asks so."""
        if made.doubt:
            return made.tool in self._bridge.safe_tools
        if made.result is None:
            return made.error == NOT_RUN
        return is_retry and "raised" in made.result

    def _start_tool(self, turn: TurnState, call: ToolCall) -> None:
        id = self._id_in_response(turn, call)
        if id is not None and turn.stop != "end":
            refused = MadeCall(id, "", "", call.name, error="InvalidCall", message=_CUT_OFF)
            answer(call.admission, refused)
            return
        if id not in turn.open_calls:
            id = f"side:{self._memory.count + 1}"
        is_repeat = self._takes_place_of_earlier(turn, id, call)
        self._remember(id, call, call.name)
        if is_repeat:
            self._journal.record(events.Uncertain(id, _CHANGED))
            answer(call.admission, self._memory.calls[id])
        else:
            self._request_tool(turn, id, call)

    def _id_in_response(self, turn: TurnState, call: ToolCall) -> str | None:
        """Return the id of the call in the model's latest response that this one is, if any."""
        if call.place.enclosing_tool:
            return None
        for id, state in turn.calls.items():
            if state.program is not None or state.call.name != call.name:
                continue
            if id in self._memory.calls or id in self._live:
                continue
            if call.model_call_id is None:
                is_free = state.result is None or turn.stop != "end"
                if is_free and json.loads(state.call.arguments) == call.arguments:
                    return id
            elif state.call.id == call.model_call_id:
                return id
        return None

    def _takes_place_of_earlier(self, turn: TurnState, id: str, call: ToolCall) -> bool:
        """Return whether this may be an earlier execution's call over again, with other arguments.

        Code that makes up an id or reads the clock asks for another call each time that it runs.
        """
        if call.name in self._bridge.safe_tools:
            return False
        outermost_task = call.place.task.partition("|")[0]
        for key in self._unclaimed:
            made = self._memory.call(key)
            if made is None or made.tool != call.name or not made.has_started:
                continue
            are_siblings = id in turn.calls and made.id in turn.calls
            may_be_same_task = made.task == call.place.task or (
                not made.is_anchored and made.task.partition("|")[0] == outermost_task
            )
            if may_be_same_task and not are_siblings:
                self._unclaimed.remove(key)
                return True
        return False

    def _request_tool(self, turn: TurnState, id: str, call: ToolCall) -> None:
        policy = tool_policy(call.name, self._bridge.safe_tools)
        request = Call(id, "tool", storable(call.name, 200), policy, partial(_run_tool, call))
        request.shown = partial(as_json, call.arguments)
        state = turn.calls.get(id)
        if state is not None and state.edits is not None:
            given = as_json(call.arguments)
            self._journal.record(events.Edited(id, given, pack(call.arguments), None))
        if state is not None:
            request.approved_by = state.approved_by
        if state is None or json.loads(state.call.arguments) != call.arguments:
            request.arguments = pack(call.arguments)
        self._request(call, request)


def close_answered_calls(
    session: HeldSession, turn: TurnState, results: Mapping[str, ToolMessage]
) -> None:
    """Record the results that the graph gave the model's calls without running a tool."""
    journal = session.journal
    for id, state in turn.open_calls.items():
        message = results.get(state.call.id)
        if message is not None and not (journal.has_started(id) or journal.is_awaited(id)):
            text = valid_unicode(str(message.text))
            result = {"text": text, "is_error": message.status == "error"}
            journal.record(events.Result(id, pack(result)))


async def _run_tool(call: ToolCall) -> object:
    """Let the graph run the tool, and return the result that it reports."""
    if not answer(call.admission, copy_context()):
        raise CallError(NOT_RUN, "The graph stopped before it ran.")
    ending = await _ending_of(call)
    if isinstance(ending, BaseException):
        raise ending
    return ending


async def _ending_of(call: GraphCall) -> Any:
    # The graph reports an ending even after the journal has stopped waiting for it.
    return await asyncio.shield(asyncio.wrap_future(call.ending))


class _GraphModel:
    """Stands for the graph's own model: it lets the graph make the call, and relays the reply."""

    def __init__(self, call: ModelCall) -> None:
        self.name = call.name
        self._call = call

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        call = self._call
        call.on_text, call.on_reasoning = on_text, request.on_reasoning
        if not (answer(call.admission, copy_context()) or call.is_late):
            raise ModelError("The graph stopped before the model was called.")
        ending = await _ending_of(call)
        if isinstance(ending, Reply):
            return ending.response
        if isinstance(ending, Exception):
            raise ending
        raise ModelError("The graph cancelled the model call.")
