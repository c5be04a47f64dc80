"""A model's response as the log holds it: plain data, so that no class name is part of the format."""

from dataclasses import asdict
from typing import Any

from harness.log.codec import Packed, unpack
from harness.log.events import Failure, Outcome, Result
from harness.models import ModelResponse, Opaque, Text, ToolCall, Usage
from harness.models.messages import stored_usage
from world import Corrupt

INCOMPLETE = "IncompleteReply"
"""The error of a turn whose reply is not known to be complete."""
SUMMARY_CUT_OFF = "SummaryCutOff"
"""The error of a compaction whose summary reached the limit of output tokens."""

_PARTS = {"text": Text, "tool_call": ToolCall, "opaque": Opaque}
_TYPES = {cls: name for name, cls in _PARTS.items()}


def to_data(response: ModelResponse) -> dict[str, Any]:
    if not isinstance(response, ModelResponse) or not all(
        type(part) in _TYPES for part in response.parts
    ):
        raise TypeError(
            "A model must return a ModelResponse whose parts are Text, ToolCall or Opaque."
        )
    for part in response.parts:
        if not isinstance(part, Opaque) and not all(
            isinstance(field, str) for field in asdict(part).values()
        ):
            raise TypeError(f"Every field of a {type(part).__name__} must be a string.")
    return {
        "parts": [{"type": _TYPES[type(part)], **asdict(part)} for part in response.parts],
        "usage": stored_usage(response.usage),
        "stop": response.stop,
    }


def discarded(response: ModelResponse, error: str, message: str) -> dict[str, Any]:
    """Return the data for a reply that nothing may use. It was billed, so its usage is kept."""
    usage = stored_usage(response.usage)
    return {"parts": [], "usage": usage, "stop": "incomplete", "discarded": [error, message]}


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


def from_log(value: Packed) -> ModelResponse:
    try:
        data = unpack(value)
        parts = tuple(_PARTS[part.pop("type")](**part) for part in data["parts"])
        return ModelResponse(parts, Usage(**data["usage"]), data["stop"])
    except (KeyError, TypeError):
        raise Corrupt(
            "A model's response in the log is damaged, or a newer release wrote it."
        ) from None
