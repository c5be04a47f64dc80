"""`anthropic/NAME`: the Messages API."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import anthropic

from harness.models.anthropic_cache import with_markers
from harness.models.messages import Image, Opaque, Part, Text, ToolCall, ToolResult, Usage
from harness.models.protocol import ModelResponse, Stop, ToolSpec
from harness.models.provider import Provider, Reader, check_environment
from harness.models.transcript import Entry, Json, Piece, with_fields
from world import Invalid

DEFAULT_MAX_TOKENS = 32_000
"""The API requires a limit, and thinking counts towards it."""
_ROOM_AFTER_THINKING = 8_000

_STOPS: dict[str, Stop] = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "end",
    "max_tokens": "length",
    "pause_turn": "length",
    "refusal": "refusal",
}


class _Reader(Reader):
    stops = _STOPS

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._blocks: dict[int, Json] = {}
        self._fragments: dict[int, dict[str, list[str]]] = {}
        self._usage: Json = {}
        self._stop: str | None = None

    def add(self, event: Json) -> str:
        match event.get("type"):
            case "message_start":
                self._count(event["message"])
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                self._fragments[event["index"]] = {}
                return block.get("text", "") if block["type"] == "text" else ""
            case "content_block_delta":
                return self._extend(event["index"], event["delta"])
            case "message_delta":
                self._stop = event["delta"].get("stop_reason") or self._stop
                self.is_context_full = self._stop == "model_context_window_exceeded"
                self._count(event)
            case "message_stop":
                self.is_complete = True
        return ""

    def response(self) -> ModelResponse:
        fresh, output, read, written = (
            self._usage.get(f"{name}_tokens", 0)
            for name in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        parts = tuple(part for index in sorted(self._blocks) for part in self._parts(index))
        usage = Usage(fresh + read + written, output, read, written)
        return self._stopped(parts, usage, self._stop)

    def _count(self, holder: Json) -> None:
        """Counts are running totals."""
        self._usage.update(
            {
                name: count
                for name, count in (holder.get("usage") or {}).items()
                if count is not None
            }
        )

    def _extend(self, index: int, delta: Json) -> str:
        """A delta's fields are named as the block's, so kinds that are not known yet add up too."""
        block = self._blocks[index]
        for name, value in delta.items():
            if name == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif name == "signature" or not isinstance(value, str):
                block[name] = block.get(name) if value is None else value
            elif name != "type":
                self._fragments[index].setdefault(name, []).append(value)
        return delta.get("text", "") if block["type"] == "text" else ""

    def _parts(self, index: int) -> list[Part]:
        joined = {name: "".join(fragments) for name, fragments in self._fragments[index].items()}
        arguments = joined.pop("partial_json", "")
        block = self._blocks[index]
        block = block | {name: (block.get(name) or "") + text for name, text in joined.items()}
        fields = {
            name: value
            for name, value in block.items()
            if name not in ("type", "text", "id", "name", "input")
        }
        if block["type"] == "text":
            return with_fields(self.model, Text(block.get("text", "")), fields)
        if block["type"] == "tool_use":
            if not arguments and block.get("input"):
                arguments = json.dumps(block["input"])
            return with_fields(
                self.model,
                ToolCall(block.get("id") or "", block.get("name") or "", arguments),
                fields,
            )
        with suppress(ValueError):
            block["input"] = json.loads(arguments)
        return [Opaque(self.model, block)]


class AnthropicModel(Provider):
    """Reads `ANTHROPIC_API_KEY` and `ANTHROPIC_BASE_URL`, unless it is handed a `client`."""

    _prefix = "anthropic"
    _path = "/v1/messages"
    _reader = _Reader
    _stream_class = anthropic.AsyncStream[object]
    _api_error = anthropic.APIError
    _connection_error = anthropic.APIConnectionError
    _refused_blocks = re.compile(r"^messages\..*(thinking|srvtoolu_)|`(redacted_)?thinking` block")

    def __init__(self, name: str, *, client: anthropic.AsyncAnthropic | None = None) -> None:
        super().__init__(name, client)

    def _connect(self) -> anthropic.AsyncAnthropic:
        try:
            client = anthropic.AsyncAnthropic()
        except anthropic.AnthropicError as error:
            raise Invalid(
                f"The model {self.name!r} needs a key. Set ANTHROPIC_API_KEY. {error}"
            ) from None
        if not (client.api_key or client.auth_token or client.credentials):
            raise Invalid(f"The model {self.name!r} needs a key. Set ANTHROPIC_API_KEY.")
        variable = "ANTHROPIC_API_KEY" if client.api_key else "ANTHROPIC_AUTH_TOKEN"
        check_environment(
            variable, client.api_key or client.auth_token, "ANTHROPIC_BASE_URL", client.base_url
        )
        return client

    def _body(self, instructions: str, entries: list[Entry], settings: Json) -> Json:
        thinking = settings.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, Mapping) else None
        body = {
            "max_tokens": max(
                DEFAULT_MAX_TOKENS, budget + _ROOM_AFTER_THINKING if isinstance(budget, int) else 0
            ),
            "system": instructions or None,
            **settings,
            "messages": [
                {"role": entry.role, "content": list(map(_block, entry.pieces))}
                for entry in entries
            ],
        }
        # On blocks, since not every server of this API takes the request's own field, which marks
        # the end alone.
        marker = body.pop("cache_control", {"type": "ephemeral"})
        return with_markers(body, marker) if marker else body

    def _tool(self, spec: ToolSpec) -> Json:
        described = {"description": spec.description} if spec.description else {}
        return {"name": spec.name, **described, "input_schema": spec.parameters}

    def _is_reasoning(self, block: Mapping[str, Any]) -> bool:
        return block.get("type") in ("thinking", "redacted_thinking")

    def _holds_images(self, result: ToolResult) -> bool:
        return not result.is_error


def _block(piece: Piece) -> Mapping[str, Any]:
    fields = piece.fields or {}
    match piece.part:
        case Text(text):
            return {"type": "text", "text": text, **fields}
        case ToolCall(id, name, arguments):
            return {
                "type": "tool_use",
                "id": id,
                "name": name,
                "input": json.loads(arguments),
                **fields,
            }
        case Image() as image:
            source = {"type": "base64", "media_type": image.media_type, "data": image.base64}
            return {"type": "image", "source": source}
        case ToolResult(call_id, text, is_error, images):
            content = (
                [_block(Piece(Text(text))), *(_block(Piece(each)) for each in images)]
                if images
                else text
            )
            return {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": content,
                "is_error": is_error,
            }
        case Opaque(_, data):
            return data
