"""The little that the proxy must know of each model API: where tool results are, and how a response
is framed.
"""

import base64
import json
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from harness.log.codec import digest
from harness.models import ModelError, ModelResponse, Opaque, ToolCall, ToolResult
from harness.models.transcript import Json, clean


def conversation(request: Json) -> list[Json]:
    return [
        item
        for item in request.get("messages") or request.get("input") or ()
        if isinstance(item, dict)
    ]


def results_in(request: Json) -> dict[str, ToolResult]:
    found = {}
    for id, holder, field in _slots(request):
        content = holder.get(field) or ""
        text = (
            content
            if isinstance(content, str)
            else "\n".join(each.get("text", "(an image)") for each in content)
        )
        found[id] = ToolResult(id, text, bool(holder.get("is_error")))
    return found


def put_results(request: Json, results: Mapping[str, ToolResult]) -> None:
    for id, holder, field in _slots(request):
        if (result := results.get(id)) is not None:
            holder[field] = clean(result.content) if result.content.strip() else "(no output)"
            if holder.get("type") == "tool_result":
                holder["is_error"] = result.is_error


def with_all_calls(response: ModelResponse) -> ModelResponse:
    """A Responses call with free-form input is a tool call like any other."""

    def part(each: Any) -> Any:
        if isinstance(each, Opaque) and each.data.get("type") == "custom_tool_call":
            return ToolCall(
                each.data["call_id"],
                each.data["name"],
                json.dumps({"input": each.data.get("input")}),
            )
        return each

    return replace(response, parts=tuple(map(part, response.parts)))


def with_unique_ids(
    response: ModelResponse, events: list[Json], taken: Container[str], salt: str
) -> ModelResponse:
    """The gate knows a call by its id, and some servers use one id again.

    `events` are changed too.
    """
    ids = [part.id for part in response.parts if isinstance(part, ToolCall)]
    if "" in ids or len(set(ids)) < len(ids):
        raise ModelError(
            "The provider's response has tool calls without ids of their own, so they cannot be "
            "gated."
        )
    new = {id: f"call_{digest([salt, id])[:24]}" for id in ids if id in taken}
    pending: list[Any] = list(events) if new else []
    while pending:
        if isinstance(item := pending.pop(), dict):
            item.update(
                {
                    key: new[item[key]]
                    for key in ("id", "call_id")
                    if isinstance(item.get(key), str) and item[key] in new
                }
            )
        pending += (
            item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        )
    parts = (
        replace(part, id=new.get(part.id, part.id)) if isinstance(part, ToolCall) else part
        for part in response.parts
    )
    return replace(response, parts=tuple(parts))


def stored(events: list[Json]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(events).encode())).decode()


def framed(provider: str, response: str) -> bytes:
    events = json.loads(zlib.decompress(base64.b64decode(response)))
    if provider == "openai-chat":
        return "".join(
            f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"]
        ).encode()
    return "".join(
        f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events
    ).encode()


def made_up(provider: str, model: str, id: str, text: str) -> str:
    """A response that only says `text`."""
    if provider == "openai-chat":
        choices = (
            {"delta": {"role": "assistant", "content": text}},
            {"delta": {}, "finish_reason": "stop"},
        )
        chunk = {"id": id, "object": "chat.completion.chunk", "created": 0, "model": model}
        return stored([{**chunk, "choices": [{"index": 0, **choice}]} for choice in choices])
    if provider == "openai":
        item = {"type": "message", "id": f"msg_{id}", "role": "assistant", "status": "completed"}
        done = {**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}
        usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        whole = {"id": f"resp_{id}", "created_at": 0, "model": model}
        return stored(
            [
                {"type": "response.created", "response": whole},
                {
                    "type": "response.output_item.added",
                    "output_index": 0,
                    "item": {**item, "content": []},
                },
                {"type": "response.output_item.done", "output_index": 0, "item": done},
                {
                    "type": "response.completed",
                    "response": {**whole, "status": "completed", "output": [done], "usage": usage},
                },
            ]
        )
    message: Json = {
        "id": f"msg_{id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
    }
    return stored(
        [
            {
                "type": "message_start",
                "message": {**message, "usage": {"input_tokens": 0, "output_tokens": 0}},
            },
            {
                "type": "content_block_start",
                "index": 0,
                "content_block": {"type": "text", "text": ""},
            },
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": text},
            },
            {"type": "content_block_stop", "index": 0},
            {
                "type": "message_delta",
                "delta": {"stop_reason": "end_turn"},
                "usage": {"output_tokens": 0},
            },
            {"type": "message_stop"},
        ]
    )


def _slots(request: Json) -> Iterator[tuple[str, Json, str]]:
    for item in conversation(request):
        if item.get("role") == "tool":
            yield item["tool_call_id"], item, "content"
        elif item.get("type") in ("function_call_output", "custom_tool_call_output"):
            yield item["call_id"], item, "output"
        elif isinstance(item.get("content"), list):
            for block in item["content"]:
                if block.get("type") == "tool_result":
                    yield block["tool_use_id"], block, "content"
