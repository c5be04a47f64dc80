"""A model's response as the log holds it: plain data, so that no class name is part of the format."""

from dataclasses import asdict
from typing import Any

from harness.log.codec import Packed, unpack
from harness.models import ModelResponse, Opaque, Text, ToolCall, Usage
from harness.models.messages import stored_usage
from world import Corrupt

_PARTS = {"text": Text, "tool_call": ToolCall, "opaque": Opaque}
_TYPES = {cls: name for name, cls in _PARTS.items()}


def to_data(response: ModelResponse) -> dict[str, Any]:
    if not isinstance(response, ModelResponse) or not all(type(part) in _TYPES for part in response.parts):
        raise TypeError("A model must return a ModelResponse whose parts are Text, ToolCall or Opaque.")
    for part in response.parts:
        if not isinstance(part, Opaque) and not all(isinstance(field, str) for field in asdict(part).values()):
            raise TypeError(f"Every field of a {type(part).__name__} must be a string.")
    return {
        "parts": [{"type": _TYPES[type(part)], **asdict(part)} for part in response.parts],
        "usage": stored_usage(response.usage),
        "stop": response.stop,
    }


def from_log(value: Packed) -> ModelResponse:
    try:
        data = unpack(value)
        parts = tuple(_PARTS[part.pop("type")](**part) for part in data["parts"])
        return ModelResponse(parts, Usage(**data["usage"]), data["stop"])
    except (KeyError, TypeError):
        raise Corrupt("A model's response in the log is damaged, or a newer release wrote it.") from None
