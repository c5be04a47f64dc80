"""A session's state, as a pure fold of its records. It knows nothing of the agent's code.

The transcript is derived here and is always one that a provider accepts: each tool call has exactly
one result.
"""

from dataclasses import replace

from harness.agent import responses, results
from harness.agent.chunks import stream_name
from harness.agent.content import user_message
from harness.agent.state import (
    CallState,
    Cancel,
    Mirror,
    Report,
    SessionState,
    Spawn,
    SubTask,
    TurnState,
    Unmirrored,
)
from harness.errors import summarise
from harness.log import events
from harness.log.classes import Classes
from harness.log.codec import pack, unpack
from harness.models import Message, Text, ToolCall, ToolResult, Usage
from harness.projection.book import Book
from harness.replay.folding import Fold
from harness.status import Status
from world import Corrupt

REJECTED = "RejectedRequest"
"""The error of a model call whose request the provider will never accept."""
TOO_LONG = "ContextOverflow"

KEPT_AFTER_REJECTION = 10_000
RECENT_TURNS = 8
SUMMARY_HEADING = "[A summary of the conversation so far]\n"
_BOOKKEEPING = frozenset(
    {
        "claimed",
        "parked",
        "handed_back",
        "blocked",
        "moved",
        "note",
        "snapshot",
        "delivered",
        "traced",
    }
    | {"projected", "projection_failed", "reproject"}
)


def is_model_call(call_id: str) -> bool:
    return call_id.rpartition(":")[0] == "model"


def is_projected(record: events.Record) -> bool:
    return record.type not in _BOOKKEEPING


def tool_call_ids(model_call: str, response: Message) -> dict[str, ToolCall]:
    """A response's tool calls by their ids in the journal. A provider's own ids can repeat."""
    number = model_call.rpartition(":")[2]
    return {f"tool:{number}:{index}": call for index, call in enumerate(response.tool_calls, 1)}


class SessionFold(Fold[SessionState]):
    version = f"session 1 {Classes(SessionState).shape()}"
    classes = Classes(SessionState)
    is_exact = True

    def initial(self) -> SessionState:
        return SessionState()

    def weigh(self, state: SessionState) -> int:
        return (
            1000
            + state.weight
            + state.files.weight
            + sum(200 + len(str(each.text)) for each in state.queued.values())
        )

    def restore(self, snapshot: events.Snapshot) -> SessionState | None:
        return state if isinstance(state := super().restore(snapshot), SessionState) else None

    def apply(self, state: SessionState, record: events.Record) -> None:
        # No code of the user's runs here, so only a log that the engine cannot have written raises
        # these.
        try:
            self._apply(state, record)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Corrupt(
                f"The log is damaged: an event of the kind {record.type} does not fit. "
                f"{summarise(error)}"
            ) from error

    def _apply(self, state: SessionState, record: events.Record) -> None:
        state.book.count += is_projected(record)
        state.book.apply(record)
        match record:
            case events.Started():
                state.depth = record.depth
                if record.files_only:
                    state.rewrite([])
                    state.mirror = Mirror()
            case events.Seeded():
                state.files.apply(unpack(record.files))
            case events.Input():
                if record.when_busy == "reject" and (
                    (state.turn and not state.turn.is_cancelled) or state.ready(record.at)
                ):
                    state.refused[record.turn] = "Busy"
                state.queued[record.turn] = record
            case events.TurnStarted():
                sent = state.queued.pop(record.turn)
                state.turn = TurnState(
                    record.turn,
                    sent.text is None and not sent.merge,
                    sent.reply_to,
                    sent.allowance,
                    sent.merge,
                )
                if sent.text is not None:
                    state.add(user_message(sent))
            case events.CancelRequested():
                _cancel(state, record)
            case events.TurnEnded():
                _end(state, record)
            case events.Replied():
                _replied(state, record)
            case events.Delivered():
                for key in record.keys:
                    del state.errands[key]
            case events.ForkPoint():
                _leave_parent(state)
            case _ if state.turn is not None:
                _within_turn(state, state.turn, record)


SESSION = SessionFold()


def _within_turn(state: SessionState, turn: TurnState, record: events.Record) -> None:
    match record:
        case events.Failure(retry_at=int()):
            pass
        case events.Outcome() if record.call in turn.calls:
            _take_files(state, turn, record)
            _close(
                state, turn, record.call, results.of_outcome(turn.calls[record.call].call, record)
            )
        case events.Outcome() if is_model_call(record.call):
            _model_ended(state, turn, record)
        case events.Outcome() if turn.compaction and record.call == turn.compaction.call:
            _summary_ended(state, turn, turn.compaction.cut, record)
        case events.Outcome() if (hooked := record.call.removeprefix("hook:")) in turn.calls:
            turn.calls[hooked].is_announced = True
        case events.Result(call="merge"):
            _take_files(state, turn, record)
            turn.answer = unpack(record.value)["text"]
        case events.Outcome(call="merge"):
            turn.failure = _failure(record)
        case events.Outcome() if record.call.startswith("aside:"):
            _aside_ended(state, turn, record)
        case events.Prompted():
            turn.is_prompted = True
            state.mirror.turns.append(Unmirrored(state.messages[-1]))
        case events.Continued():
            turn.answer = None
        case events.Mirrored():
            state.files.places.update(unpack(record.places))
            state.mirror.saved.append(record.sha)
            state.mirror.skipped.update(unpack(record.skipped))
            state.mirror.turns = []
        case events.Told():
            _tell(state, record.text)
        case events.Steered():
            state.add(user_message(state.queued.pop(record.turn)))
            turn.steered.append(record.turn)
            turn.answer = None
        case events.Corrected():
            state.add(Message("user", (Text(unpack(record.text)),)))
            turn.corrections += 1
            turn.answer = None
        case events.ApprovalRequested():
            asking = turn.calls[record.call]
            asking.request, asking.is_approved, asking.is_announced = record, False, False
        case events.Answered():
            for request in state.requests():
                if request.id == record.id and record.verdict == "approved":
                    turn.calls[request.call].is_approved = True
                elif request.id == record.id:
                    _close(
                        state,
                        turn,
                        request.call,
                        results.of_answer(turn.calls[request.call].call, record),
                    )
        case events.Delegated():
            tasks, turn.calls[record.call].merges = unpack(record.tasks), record.merge
            turn.calls[record.call].subtasks = {id: SubTask(text) for id, text in tasks.items()}
            for id, text in tasks.items():
                state.errands[f"spawn:{id}"] = Spawn(
                    id, text, record.fork_at, record.allowance, record.files_only
                )
        case events.CompactionStarted():
            turn.compaction, turn.failure = record, None
            turn.compactions += 1
            state.summaries += 1


def _take_files(state: SessionState, turn: TurnState, outcome: events.Outcome) -> None:
    if isinstance(outcome, events.Result) and isinstance(outcome.value, dict):
        turn.has_scratch |= "scratch" in outcome.value
        if "files" in outcome.value:
            state.files.apply(unpack(outcome.value["files"]))


def _tell(state: SessionState, text: str) -> None:
    """With the latest tool result, if the model has yet to see that."""
    if not (results := state.messages[-1].tool_results):
        state.add(Message("user", (Text(text),)))
    elif not results[-1].content.endswith(text):
        state.messages[-1] = Message(
            "tool", (*results[:-1], replace(results[-1], content=f"{results[-1].content}\n{text}"))
        )
        state.rewrite(state.messages)


def _model_ended(state: SessionState, turn: TurnState, outcome: events.Outcome) -> None:
    state.model_calls += 1
    turn.model_calls += 1
    failure = responses.failure_of(outcome)
    if failure is not None:
        _spend_on(state, turn, outcome)
        turn.failure = failure
        return
    assert isinstance(outcome, events.Result)
    response = responses.from_log(outcome.value)
    if turn.is_prompted and "wire" in outcome.value:
        state.mirror.turns[-1].responses.append(outcome.value["wire"])
    state.add(message := Message("assistant", response.parts))
    _spend(state, turn, response.usage)
    state.uncounted_tokens = max(0, response.usage.total_tokens - state.characters // 4)
    turn.calls = {id: CallState(call) for id, call in tool_call_ids(outcome.call, message).items()}
    turn.answer, turn.stop = None if turn.calls else message.text, response.stop
    turn.compactions, turn.compaction_failure = 0, None


def _aside_ended(state: SessionState, turn: TurnState, outcome: events.Outcome) -> None:
    state.mirror.asides += 1
    turn.model_calls += 1
    _spend_on(state, turn, outcome)
    failure = responses.failure_of(outcome)
    if failure is not None:
        turn.failure = failure
        return
    assert isinstance(outcome, events.Result)
    state.mirror.turns[-1].asides.append(outcome.value["wire"])


def _summary_ended(state: SessionState, turn: TurnState, cut: int, outcome: events.Outcome) -> None:
    turn.compaction = None
    _spend_on(state, turn, outcome)
    turn.compaction_failure = responses.failure_of(outcome)
    if turn.compaction_failure is not None:
        return
    assert isinstance(outcome, events.Result)
    response = responses.from_log(outcome.value)
    text = Message("assistant", response.parts).text
    # Only logs of 0.1.0 hold a summary that was refused or cut off. Now it is discarded unstored.
    if not text.strip() or response.stop == "refusal":
        turn.compaction_failure = events.Failure(
            outcome.call, "ModelError", "The model gave no summary."
        )
        return
    if response.stop == "length":
        text += "\n[The summary was cut short here.]"
    replies = sum(
        message.summarises or message.role == "assistant" for message in state.messages[:cut]
    )
    state.rewrite(
        [
            Message("user", (Text(SUMMARY_HEADING + text),), summarises=replies),
            *state.messages[cut:],
        ]
    )
    if turn.is_compaction:
        turn.answer = text


def _failure(outcome: events.Outcome) -> events.Failure:
    interrupted = events.Failure(outcome.call, "ModelError", "The model call was interrupted.")
    return outcome if isinstance(outcome, events.Failure) else interrupted


def _spend_on(state: SessionState, turn: TurnState, outcome: events.Outcome) -> None:
    if isinstance(outcome, events.Result):
        _spend(state, turn, responses.from_log(outcome.value).usage)


def _spend(state: SessionState, turn: TurnState, usage: Usage) -> None:
    state.usage += usage
    turn.usage += usage


def _close(state: SessionState, turn: TurnState, call_id: str, result: ToolResult) -> None:
    call = turn.calls[call_id]
    call.result = result
    for id, subtask in (call.subtasks or {}).items():
        if subtask.reply is None:
            state.errands[f"cancel:{id}"] = Cancel(id)
    if not turn.open_calls:
        state.add(
            Message("tool", tuple(each.result for each in turn.calls.values() if each.result))
        )


def _replied(state: SessionState, replied: events.Replied) -> None:
    """A sub-task that was cancelled replies late. Its tokens count all the same."""
    usage, turn = Usage(**replied.usage or {}), state.turn
    state.subtask_usage += usage
    for id, call in turn.open_calls.items() if turn else ():
        if turn and call.subtasks and replied.token in call.subtasks:
            call.subtasks[replied.token].reply = replied
            turn.usage += usage
            if not call.merges and all(subtask.reply for subtask in call.subtasks.values()):
                _close(state, turn, id, results.of_subtasks(call.call, call.subtasks.values()))


def _cancel(state: SessionState, request: events.CancelRequested) -> None:
    for id in state.queued:
        if request.turn in (None, id):
            state.refused.setdefault(id, "Withdrawn" if request.unless_started else "Cancelled")
    if (
        state.turn
        and not request.unless_started
        and request.turn in (None, state.turn.id, *state.turn.steered)
    ):
        state.turn.is_cancelled = True


def _end(state: SessionState, ended: events.TurnEnded) -> None:
    value = None
    if (turn := state.turn) is None or turn.id != ended.turn:
        del state.refused[ended.turn]
        reply_to = state.queued.pop(ended.turn).reply_to
    else:
        state.turn, reply_to = None, turn.reply_to
        if ended.status == Status.COMPLETED and reply_to is not None:
            value = pack({"text": turn.answer, "seq": ended.seq, "stop": turn.stop})
        if (
            turn.is_prompted
            and state.mirror.turns
            and not state.mirror.turns[-1].responses
            and ended.error
        ):
            del state.mirror.turns[-1]
        if ended.partial is not None:
            state.add(Message("assistant", (Text(unpack(ended.partial)),), interrupted=True))
        elif (
            ended.status == Status.CANCELLED
            and turn.merge is None
            and not turn.is_compaction
            and state.messages
        ):
            # Unmarked, what was cancelled would read as part of the next request.
            state.messages[-1] = replace(state.messages[-1], interrupted=True)
        if ended.error in (REJECTED, TOO_LONG) and not turn.is_compaction:
            _take_back_input(state)
    if ended.chunks:
        state.recent = dict(
            [*state.recent.items(), (stream_name(ended.turn), ended.at)][-RECENT_TURNS:]
        )
    if reply_to is not None:
        reply = events.Replied(
            str(reply_to[2]), ended.status, value, ended.error, ended.message, ended.usage
        )
        state.errands[f"reply:{ended.turn}"] = Report(reply_to, reply)


def _take_back_input(state: SessionState) -> None:
    """What the provider has not accepted yet may be what it refuses.

    Resent, it would fail every later turn.
    """
    messages = list(state.messages)
    while messages and messages[-1].role == "user" and messages[-1].summarises is None:
        messages.pop()
    if messages and messages[-1].role == "tool":
        messages[-1] = Message("tool", tuple(map(_shortened, messages[-1].tool_results)))
    state.rewrite(messages)


def _shortened(result: ToolResult) -> ToolResult:
    if len(result.content) <= KEPT_AFTER_REJECTION and not result.images:
        return result
    return replace(
        result,
        content=result.content[:KEPT_AFTER_REJECTION] + "\n[The rest could not be sent.]",
        images=(),
    )


def _leave_parent(state: SessionState) -> None:
    """A fork has its parent's conversation, and none of its work, its debts or its bill."""
    if (turn := state.turn) is not None:
        for id, call in turn.open_calls.items():
            _close(state, turn, id, results.of_fork(call))
    state.turn, state.queued, state.refused, state.errands, state.recent = None, {}, {}, {}, {}
    state.files.generation += 1
    state.usage, state.subtask_usage, state.book = Usage(), Usage(), Book()
