"""The body of a model call, and its response as the log holds it.

A response is stored as plain data, so that no class name is part of the format.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from harness.agents.chunks import ChunkWriter
from harness.engine.calls import CallError, current_call
from harness.errors import describe, storable
from harness.log.codec import Packed, unpack
from harness.log.events import Failure, Outcome, Result
from harness.models import (
    Message,
    Model,
    ModelError,
    ModelRequest,
    ModelResponse,
    Opaque,
    Text,
    ToolCall,
    Usage,
)
from harness.models.files import for_model
from harness.models.messages import stored_usage
from harness.models.protocol import WindowFilled
from world import Corrupt

REJECTED = "RejectedRequest"
"""The error of a model call whose request the provider will never accept."""
TOO_LONG = "ContextOverflow"
"""The error of a model call whose request does not fit into the model's context."""
INCOMPLETE = "IncompleteReply"
"""The error of a turn whose reply is not known to be complete."""
SUMMARY_CUT_OFF = "SummaryCutOff"
"""The error of a compaction whose summary reached the limit of output tokens."""

_PARTS = {"text": Text, "tool_call": ToolCall, "opaque": Opaque}
_TYPES = {cls: name for name, cls in _PARTS.items()}


def is_model_call(call_id: str) -> bool:
    """Return whether the id is that of a model call whose response joins the transcript."""
    return call_id.rpartition(":")[0] == "model"


def tool_call_ids(model_call: str, response: Message) -> dict[str, ToolCall]:
    """Return a response's tool calls by their ids in the journal. A provider's ids can repeat."""
    number = model_call.rpartition(":")[2]
    return {f"tool:{number}:{index}": call for index, call in enumerate(response.tool_calls, 1)}


async def respond(
    model: Model,
    request: ModelRequest,
    chunks: ChunkWriter | None,
    call_id: str,
    *,
    may_have_files: bool = True,
) -> dict[str, Any]:
    """Ask the model once, and return the response to store. Its text streams into `chunks`.

    A caller who knows that the request has no files can spare a search through all its messages.
    """
    attempt = current_call().attempt
    streamed: list[str] = []
    reasoning: list[str] = []
    is_live = True

    def on_text(text: str) -> None:
        if is_live and chunks is not None:
            streamed.append(text)
            chunks.text(call_id, attempt, text)

    def on_reasoning(text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"on_reasoning() takes a string, not a {type(text).__name__}.")
        if is_live and chunks is not None:
            reasoning.append(text)
            chunks.reasoning(call_id, attempt, text)

    paused = _paused_reply(request)
    if chunks is not None:
        chunks.rewind(call_id)
        if paused is not None:
            on_text(paused.text)
    try:
        if may_have_files:
            request = replace(request, messages=for_model(request.messages, model))
        request = replace(request, attempt=attempt, on_reasoning=on_reasoning)
        response = await model.respond(request, on_text)
        data = _to_store(request, response)
    except WindowFilled as error:
        data = _discarded(ModelResponse((), error.usage), TOO_LONG, describe(error))
    except ModelError as error:
        raise _call_error(error) from None
    except Exception as error:
        raise CallError(type(error).__name__, describe(error)) from error
    finally:
        is_live = False
    if paused is not None:
        data["continues"] = True
    if chunks is not None and "discarded" not in data:
        if any(reasoning):
            data["reasoning"] = "".join(reasoning)
        text = Message("assistant", response.parts).text
        if paused is not None:
            text = paused.text + text
        if text != "".join(streamed):
            chunks.rewind(call_id)
            chunks.text(call_id, attempt, text)
        # The result tells readers that the text is complete, so the text is stored first.
        await chunks.flush()
    return data


def _paused_reply(request: ModelRequest) -> Message | None:
    if request.messages and request.messages[-1].role == "assistant":
        return request.messages[-1]
    return None


def continues_reply(outcome: Outcome) -> bool:
    """Return whether a model call's response belongs to the paused reply before it."""
    return isinstance(outcome, Result) and "continues" in outcome.value


def _call_error(error: ModelError) -> CallError:
    name = "ModelError"
    if error.too_long:
        name = TOO_LONG
    elif error.rejected:
        name = REJECTED
    return CallError(
        name, describe(error), retryable=error.retryable, retry_after=error.retry_after
    )


def _to_store(request: ModelRequest, response: ModelResponse) -> dict[str, Any]:
    """Return as much of the response as its stop reason allows, whichever model made it."""
    data = response_to_data(response)
    if response.stop == "end":
        return data
    reason = storable(str(response.stop_detail or response.stop), 200)
    if request.purpose == "summary":
        # A summary replaces messages, so part of one would lose the rest of them.
        message = f"The model did not finish its summary (stop reason: {reason})."
        if response.stop == "length":
            return _discarded(response, SUMMARY_CUT_OFF, message)
        return _discarded(response, INCOMPLETE, message)
    if response.stop == "length":
        return data
    if response.stop in ("refusal", "paused"):
        parts = tuple(part for part in response.parts if not isinstance(part, ToolCall))
        return response_to_data(replace(response, parts=parts))
    message = (
        f"The model did not finish its reply (stop reason: {reason}). "
        "The reply was discarded, and none of its tool calls ran."
    )
    return _discarded(response, INCOMPLETE, message)


def _discarded(response: ModelResponse, error: str, message: str) -> dict[str, Any]:
    """Return the data for a reply that nothing may use. It was billed, so its usage is kept."""
    usage = stored_usage(response.usage)
    return {"parts": [], "usage": usage, "stop": "incomplete", "discarded": [error, message]}


def response_to_data(response: ModelResponse) -> dict[str, Any]:
    if not isinstance(response, ModelResponse) or set(map(type, response.parts)) - _TYPES.keys():
        raise TypeError(
            "A model must return a ModelResponse whose parts are Text, ToolCall or Opaque."
        )
    parts = []
    for part in response.parts:
        fields = asdict(part)
        is_text = all(isinstance(value, str) for value in fields.values())
        if not is_text and not isinstance(part, Opaque):
            raise TypeError(f"Every field of a {type(part).__name__} must be a string.")
        parts.append({"type": _TYPES[type(part)], **fields})
    data = {"parts": parts, "usage": stored_usage(response.usage), "stop": response.stop}
    if response.context_tokens is None:
        return data
    return data | {"context_tokens": int(response.context_tokens)}


def stored_response(value: Packed) -> ModelResponse:
    """Return the response that is the result of a model call in the log."""
    try:
        data = unpack(value)
        parts = tuple(_PARTS[part.pop("type")](**part) for part in data["parts"])
        return ModelResponse(
            parts, Usage(**data["usage"]), data["stop"], context_tokens=data.get("context_tokens")
        )
    except (KeyError, TypeError):
        raise Corrupt(
            "A model's response in the log is damaged, or a newer release wrote it."
        ) from None


def failure_of(outcome: Outcome) -> Failure | None:
    """Return why a model call gave no usable reply, or None if it gave one."""
    if isinstance(outcome, Failure):
        return outcome
    if not isinstance(outcome, Result):
        return Failure(outcome.call, "ModelError", "The model call was interrupted.")
    if "discarded" in outcome.value:
        error, message = unpack(outcome.value["discarded"])
        return Failure(outcome.call, error, message)
    return None


def as_otel_messages(messages: Sequence[Message]) -> str:
    """Return a transcript as the JSON that OpenTelemetry's GenAI conventions ask for."""

    def parts(message: Message) -> list[dict[str, str]]:
        found = []
        if message.text:
            found.append({"type": "text", "content": message.text})
        found += ({"type": "tool_call", **asdict(each)} for each in message.tool_calls)
        found += (
            {"type": "tool_call_response", "id": each.call_id, "response": each.content}
            for each in message.tool_results
        )
        return found

    return json.dumps([{"role": message.role, "parts": parts(message)} for message in messages])
