"""A session's state, as a pure fold of its records. It knows nothing of the agent's code.

The transcript is derived here and is always one that a provider accepts: each tool call has exactly one result.
"""

from dataclasses import dataclass, field, replace

from harness.agent import responses
from harness.log.codec import unpack
from harness.log.events import Failure, Input, Outcome, Record, Result, TurnEnded, TurnStarted, Uncertain
from harness.models import Message, Text, ToolCall, ToolResult

REJECTED = "RejectedRequest"
"""The error of a model call whose request the provider will never accept."""

KEPT_AFTER_REJECTION = 10_000


def is_model_call(call_id: str) -> bool:
    return call_id.rpartition(":")[0] == "model"


def tool_call_ids(model_call: str, response: Message) -> dict[str, ToolCall]:
    """A response's tool calls by their ids in the journal. A provider's own ids can repeat."""
    number = model_call.rpartition(":")[2]
    return {f"tool:{number}:{index}": call for index, call in enumerate(response.tool_calls, 1)}


@dataclass(slots=True)
class TurnState:
    id: str
    model_calls: int = 0
    calls: dict[str, ToolCall] = field(default_factory=dict)
    """The tool calls of the latest response."""
    results: dict[str, ToolResult] = field(default_factory=dict)
    answered: bool = False
    failure: Failure | None = None

    @property
    def open_calls(self) -> dict[str, ToolCall]:
        return {id: call for id, call in self.calls.items() if id not in self.results}


@dataclass(slots=True)
class SessionState:
    messages: list[Message] = field(default_factory=list)
    queued: dict[str, str] = field(default_factory=dict)
    """The text of each turn that has not started."""
    turn: TurnState | None = None
    model_calls: int = 0

    @property
    def next_model_call(self) -> str:
        return f"model:{self.model_calls + 1}"

    def transcript(self) -> list[Message]:
        """The messages, with a stand-in result for each tool call that is still open."""
        if self.turn is None or not self.turn.open_calls:
            return list(self.messages)
        pending = {id: ToolResult(call.id, "It has no result yet.", True) for id, call in self.turn.open_calls.items()}
        return [*self.messages, _tool_message(self.turn.calls, pending | self.turn.results)]

    def apply(self, record: Record) -> None:
        match record:
            case Input():
                self.queued[record.turn] = unpack(record.text)
            case TurnStarted():
                self.turn = TurnState(record.turn)
                self.messages.append(Message("user", (Text(self.queued.pop(record.turn)),)))
            case Failure(retry_at=int()):
                pass
            case Outcome() if self.turn is not None:
                (self._model_ended if is_model_call(record.call) else self._tool_ended)(self.turn, record)
            case TurnEnded():
                self.turn = None
                if record.error == REJECTED:
                    self._take_back_input()

    def _model_ended(self, turn: TurnState, outcome: Outcome) -> None:
        self.model_calls += 1
        turn.model_calls += 1
        if isinstance(outcome, Result):
            message = Message("assistant", responses.from_log(outcome.value).parts)
            self.messages.append(message)
            turn.calls = tool_call_ids(outcome.call, message)
            turn.results = {}
            turn.answered = not turn.calls
        elif isinstance(outcome, Failure):
            turn.failure = outcome
        else:
            turn.failure = Failure(outcome.call, "ModelError", "The model call was interrupted.")

    def _tool_ended(self, turn: TurnState, outcome: Outcome) -> None:
        turn.results[outcome.call] = _tool_result(turn.calls[outcome.call], outcome)
        if len(turn.results) == len(turn.calls):
            self.messages.append(_tool_message(turn.calls, turn.results))

    def _take_back_input(self) -> None:
        """What the provider has not accepted yet may be what it refuses. Resent, it would fail every later turn."""
        while self.messages and self.messages[-1].role == "user":
            self.messages.pop()
        if self.messages and self.messages[-1].role == "tool":
            self.messages[-1] = Message("tool", tuple(map(_shortened, self.messages[-1].tool_results)))


def _tool_message(calls: dict[str, ToolCall], results: dict[str, ToolResult]) -> Message:
    return Message("tool", tuple(results[id] for id in calls))


def _tool_result(call: ToolCall, outcome: Outcome) -> ToolResult:
    if isinstance(outcome, Result):
        return ToolResult(call.id, unpack(outcome.value))
    if isinstance(outcome, Failure):
        return ToolResult(call.id, f"{outcome.error}: {outcome.message}", True)
    reason = outcome.reason if isinstance(outcome, Uncertain) else "it was cancelled"
    told = f"This call possibly ran: {reason}. Check whether it took effect before you call it again."
    return ToolResult(call.id, told, True)


def _shortened(result: ToolResult) -> ToolResult:
    if len(result.content) <= KEPT_AFTER_REJECTION:
        return result
    return replace(result, content=result.content[:KEPT_AFTER_REJECTION] + "\n[The rest was too long to send.]")
