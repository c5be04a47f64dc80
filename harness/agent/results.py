"""The words in which a model is told how each of its tool calls ended."""

import json
from collections.abc import Iterable

from harness.agent.content import tool_result
from harness.agent.state import CallState, SubTask
from harness.log.codec import unpack
from harness.log.events import Answered, Failure, Outcome, Result, Uncertain
from harness.models import ToolCall, ToolResult
from harness.status import Status


def of_outcome(call: ToolCall, outcome: Outcome) -> ToolResult:
    if isinstance(outcome, Result):
        return tool_result(call.id, outcome.value)
    if isinstance(outcome, Failure):
        return ToolResult(call.id, f"{outcome.error}: {outcome.message}", True)
    reason = outcome.reason if isinstance(outcome, Uncertain) else "it was cancelled"
    told = (
        f"This call possibly ran: {reason}. Check whether it took effect before you call it again."
    )
    return ToolResult(call.id, told, True)


def of_answer(call: ToolCall, answer: Answered) -> ToolResult:
    text = unpack(answer.text)
    if answer.verdict == "answered":
        return ToolResult(call.id, text)
    if answer.verdict == "expired":
        return ToolResult(
            call.id, "This call was denied, as nobody answered in time. It did not run.", True
        )
    return ToolResult(
        call.id,
        "This call was denied, and did not run." + (f" The reason: {text}" if text else ""),
        True,
    )


def entry_of(subtask: SubTask) -> dict[str, object]:
    reply = subtask.reply
    assert reply is not None
    is_done = reply.status == Status.COMPLETED
    outcome = (
        {"answer": unpack(reply.value)["text"]}
        if is_done
        else {"error": f"{reply.error}: {reply.message}"}
    )
    return {"task": subtask.text[:200], **outcome}


def of_subtasks(call: ToolCall, subtasks: Iterable[SubTask]) -> ToolResult:
    entries = list(map(entry_of, subtasks))
    return ToolResult(
        call.id, json.dumps(entries, ensure_ascii=False), all("error" in entry for entry in entries)
    )


def of_fork(state: CallState) -> ToolResult:
    told = (
        "This call belongs to the conversation that this one was forked from, and its result "
        "goes there."
    )
    if state.subtasks is not None:
        told += " Here, do only what the next message asks, and reply with what you found."
    return ToolResult(state.call.id, told, state.subtasks is None)
