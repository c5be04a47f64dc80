"""The body of a model call."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from harness.agent import responses
from harness.agent.chunks import ChunkWriter
from harness.agent.fold import REJECTED, TOO_LONG
from harness.errors import describe, storable
from harness.models import Message, Model, ModelError, ModelRequest, ModelResponse, ToolCall
from harness.replay.calls import CallError, current_call


async def respond(
    model: Model, request: ModelRequest, chunks: ChunkWriter | None, call_id: str
) -> dict[str, Any]:
    """With no `chunks`, its text is shown to nobody."""
    attempt, streamed, is_live = current_call().attempt, [], True

    def on_text(text: str) -> None:
        if is_live and chunks is not None:
            streamed.append(text)
            chunks.text(call_id, attempt, text)

    if chunks is not None:
        chunks.rewind(call_id)
    try:
        response = await model.respond(request, on_text)
        data = _to_store(request, response)
    except ModelError as error:
        name = TOO_LONG if error.too_long else REJECTED if error.rejected else "ModelError"
        raise CallError(
            name, describe(error), retryable=error.retryable, retry_after=error.retry_after
        ) from None
    except Exception as error:
        raise CallError(type(error).__name__, describe(error)) from error
    finally:
        is_live = False
    if chunks is not None and "discarded" not in data:
        if (text := Message("assistant", response.parts).text) != "".join(streamed):
            chunks.rewind(call_id)
            chunks.text(call_id, attempt, text)
        # The result tells readers that this attempt's text is complete, so the text is stored
        # first.
        await chunks.flush()
    return data


def _to_store(request: ModelRequest, response: ModelResponse) -> dict[str, Any]:
    """Return as much of the response as its stop reason allows, whichever model made it."""
    data = responses.to_data(response)
    if response.stop == "end":
        return data
    reason = storable(str(response.stop_detail or response.stop), 200)
    if request.purpose == "summary":
        # A summary replaces messages, so part of one would lose the rest of them.
        message = f"The model did not finish its summary (stop reason: {reason})."
        if response.stop == "length":
            return responses.discarded(response, responses.SUMMARY_CUT_OFF, message)
        return responses.discarded(response, responses.INCOMPLETE, message)
    if response.stop == "length":
        return data
    if response.stop == "refusal":
        parts = tuple(part for part in response.parts if not isinstance(part, ToolCall))
        return responses.to_data(replace(response, parts=parts))
    message = (
        f"The model did not finish its reply (stop reason: {reason}). "
        "The reply was discarded, and none of its tool calls ran."
    )
    return responses.discarded(response, responses.INCOMPLETE, message)


def as_otel_messages(messages: Sequence[Message]) -> str:
    def parts(message: Message) -> list[dict[str, str]]:
        calls = [{"type": "tool_call", **asdict(each)} for each in message.tool_calls]
        results = [
            {"type": "tool_call_response", "id": each.call_id, "response": each.content}
            for each in message.tool_results
        ]
        return [{"type": "text", "content": message.text}] * bool(message.text) + calls + results

    return json.dumps([{"role": message.role, "parts": parts(message)} for message in messages])
