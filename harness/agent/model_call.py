"""The body of a model call."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from harness.agent import responses
from harness.agent.chunks import ChunkWriter
from harness.agent.fold import REJECTED, TOO_LONG
from harness.errors import describe
from harness.models import Message, Model, ModelError, ModelRequest
from harness.replay.calls import CallError, current_call


async def respond(model: Model, request: ModelRequest, chunks: ChunkWriter | None, call_id: str) -> dict[str, Any]:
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
        data = responses.to_data(response)
    except ModelError as error:
        name = TOO_LONG if error.too_long else REJECTED if error.rejected else "ModelError"
        raise CallError(name, describe(error), retryable=error.retryable, retry_after=error.retry_after) from None
    except Exception as error:
        raise CallError(type(error).__name__, describe(error)) from error
    finally:
        is_live = False
    if chunks is not None:
        if (text := Message("assistant", response.parts).text) != "".join(streamed):
            chunks.rewind(call_id)
            chunks.text(call_id, attempt, text)
        # The result tells readers that this attempt's text is complete, so the text is stored first.
        await chunks.flush()
    return data


def as_otel_messages(messages: Sequence[Message]) -> str:
    def parts(message: Message) -> list[dict[str, str]]:
        calls = [{"type": "tool_call", **asdict(each)} for each in message.tool_calls]
        results = [
            {"type": "tool_call_response", "id": each.call_id, "response": each.content}
            for each in message.tool_results
        ]
        return [{"type": "text", "content": message.text}] * bool(message.text) + calls + results

    return json.dumps([{"role": message.role, "parts": parts(message)} for message in messages])
