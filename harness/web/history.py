"""A session's conversation as an HTTP client gets it.

Exception text can hold secrets, such as a database URL. It is left out unless the client may see
errors. It reaches a transcript in three places: the result of a failed call, the entry of a failed
sub-task, and the correction that follows a reply which an output validator refused.
"""

import json
from dataclasses import dataclass, field

from harness.agents.fold import SESSION
from harness.agents.model_calls import is_model_call
from harness.agents.state import SessionState
from harness.agents.tools import subtask
from harness.engine.folding import read_tail
from harness.log.events import Corrected, Record, Result
from harness.models import Image, Message, ToolCall, ToolResult
from world import Run, World

_FAILED_CALL = "The call failed, or did not run."
_FAILED_SUBTASK = "The sub-task failed."
_CORRECTION = "The reply did not have the required form."
_PUBLIC_SUBTASK_FIELDS = ("task", "answer", "merged", "conflicts")


@dataclass(slots=True)
class _Conversation:
    """The whole transcript, with what the log says about its messages, by their indexes."""

    state: SessionState = field(default_factory=lambda: SessionState(keeps_all=True))
    corrections: set[int] = field(default_factory=set)
    stops: dict[int, str] = field(default_factory=dict)

    def apply(self, record: Record) -> None:
        index = len(self.state.messages)
        SESSION.apply(self.state, record)
        if len(self.state.messages) == index:
            return
        if isinstance(record, Corrected):
            self.corrections.add(index)
        elif isinstance(record, Result) and is_model_call(record.call):
            self.stops[index] = record.value["stop"]


async def read_messages(world: World, run: Run, *, shows_errors: bool) -> list[dict[str, object]]:
    """Return every message of the session, as if it had never been compacted."""
    conversation = _Conversation()
    tail = await read_tail(world, run, run.last_seq, lambda snapshot: None)
    for record in tail.records:
        conversation.apply(record)

    shown = []
    calls: list[ToolCall] = []
    for index, message in enumerate(conversation.state.transcript()):
        fields = _fields(message)
        fields["stop"] = conversation.stops.get(index)
        if not shows_errors and index in conversation.corrections:
            fields["text"] = _CORRECTION
        if not shows_errors and message.tool_results:
            fields["toolResults"] = [
                _result(result, _public_text(call, result))
                for call, result in zip(calls, message.tool_results, strict=True)
            ]
        calls = message.tool_calls
        shown.append(fields)
    return shown


def _fields(message: Message) -> dict[str, object]:
    images = [part for part in message.parts if isinstance(part, Image)]
    return {
        "role": message.role,
        "text": message.text,
        "images": [{"mediaType": image.media_type, "data": image.base64} for image in images],
        "toolCalls": message.tool_calls,
        "toolResults": [_result(result, result.content) for result in message.tool_results],
        "interrupted": message.interrupted,
    }


def _result(result: ToolResult, text: str) -> dict[str, object]:
    return {"id": result.call_id, "text": text, "isError": result.is_error}


def _public_text(call: ToolCall, result: ToolResult) -> str:
    if result.is_error:
        return _FAILED_CALL
    if call.name != subtask.name or not result.content.startswith("[{"):
        return result.content
    try:
        # The engine may have added a note for the model after the list.
        entries, _ = json.JSONDecoder().raw_decode(result.content)
        return json.dumps([_public_entry(entry) for entry in entries], ensure_ascii=False)
    except (ValueError, TypeError):
        return _FAILED_CALL


def _public_entry(entry: dict[str, object]) -> dict[str, object]:
    public = {name: entry[name] for name in _PUBLIC_SUBTASK_FIELDS if name in entry}
    if "error" in entry:
        public["error"] = _FAILED_SUBTASK
    if "not_merged" in entry:
        public["not_merged"] = "Its files could not be merged."
    return public
