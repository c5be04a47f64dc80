"""A run's events as the viewer gets them: flat rows, with every value as bounded text."""

from typing import Any

from harness.agent import responses
from harness.agents.model_calls import is_model_call, tool_call_ids
from harness.errors import storable
from harness.log import events
from harness.log.codec import Packed, unpack
from harness.log.reader import Entry
from harness.models import Message
from harness.runs.views import arguments_of

_MOST = 20_000
_SHOWN = (
    "call",
    "name",
    "kind",
    "replay",
    "attempt",
    "status",
    "error",
    "worker",
    "takeover",
    "verdict",
    "by",
    "tool",
    "turn",
)


def row(entry: Entry) -> dict[str, Any]:
    seq, _, record = entry
    fields = vars(record)
    made = {"seq": seq, "type": record.type, "at": record.at} | {
        name: fields[name] for name in _SHOWN if fields.get(name)
    }
    match record:
        case events.Result(value={"discarded": [error, text], "stop": "incomplete"}):
            return made | {"error": error, "text": _text(text)}
        case events.Result() if is_model_call(record.call) or record.call.startswith(
            ("summary:", "aside:")
        ):
            response = responses.from_log(record.value)
            message = Message("assistant", response.parts)
            calls = {
                id: [call.name, _text(call.arguments)]
                for id, call in tool_call_ids(record.call, message).items()
            }
            return made | {
                "text": _text(message.text),
                "calls": calls,
                "usage": response.usage,
                "said": is_model_call(record.call),
            }
        case events.Result(value={"text": text}) if record.call.startswith(("tool:", "merge")):
            value = unpack(record.value)
            changed = list(value.get("files", {}).get("entries", ()))[:200]
            return made | {
                "text": _text(text),
                "files": changed,
                "error": "error" * value.get("is_error", False),
            }
        case events.Decided():
            return made | {
                "text": record.message
                or _shown([[name, unpack(fields)] for name, _, fields in record.events or ()])
            }
        case events.TurnEnded():
            return made | {"text": record.message, "partial": _text(record.partial)}
    if isinstance(record, events.Started | events.Intent):
        return made | {"text": _shown(arguments_of(record))}
    told = (
        fields.get(name)
        for name in ("message", "reason", "text", "value", "arguments", "tasks", "to")
    )
    return made | {"text": _text(next((value for value in told if value not in (None, "")), None))}


def _text(packed: Packed) -> str:
    return _shown(unpack(packed))


def _shown(value: object) -> str:
    try:
        return storable(
            "" if value is None else value if isinstance(value, str) else repr(value), _MOST
        )
    except ValueError:
        return "(a number too long to print)"
