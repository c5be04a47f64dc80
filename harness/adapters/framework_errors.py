"""Exceptions through the log and back, since frameworks and their users choose what to do by an
error's class.

A failure's message is the error's text, then a line of JSON. Rebuilding imports nothing and calls
no `__init__`.
"""

import json
from contextlib import suppress
from typing import Any

from harness.errors import describe, frames, storable

_MOST_TEXT = 1000
_MOST_VALUE = 2000
_MOST_JSON = 8000
"""With the text, this is under the length at which the log cuts a message."""


def written(error: Exception) -> str:
    whole = _to_data(error) | {"frames": frames(error)[-1500:]}
    bare = {"classes": whole["classes"], "text": whole["text"][:500]}
    line = json.dumps(whole)
    return f"{storable(describe(error), _MOST_TEXT)}\n{line if len(line) <= _MOST_JSON else json.dumps(bare)}"


def rebuilt(message: str) -> Exception | None:
    """The error as the nearest of its classes that is loaded.

    None if the engine wrote the message.
    """
    try:
        data = json.loads(message.rpartition("\n")[2])
    except ValueError:
        return None
    if not isinstance(data, dict) or "classes" not in data:
        return None
    error = _from_data(data, _loaded(Exception))
    if "frames" in data:
        error.add_note(f"It was raised at:\n{data['frames']}")
    return error


def _to_data(error: Exception) -> dict[str, Any]:
    arguments = (
        error.__reduce__()[1] if isinstance(error, OSError) else error.args
    )  # `args` lacks the file's name
    data = {
        "classes": [_label(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
        "text": storable(describe(error), _MOST_VALUE),
        "arguments": [_plain(argument) for argument in arguments],
        "attributes": {
            name: _plain(value) for name, value in vars(error).items() if not name.startswith("__")
        },
    }
    if isinstance(error, ExceptionGroup):
        data |= {
            "text": error.message,
            "members": [_to_data(member) for member in error.exceptions],
        }
    return data


def _from_data(data: dict[str, Any], loaded: dict[str, type[Exception]]) -> Exception:
    members = [_from_data(member, loaded) for member in data.get("members", ())]
    text = data["text"]
    for kind in (loaded[label] for label in data["classes"] if label in loaded):
        for arguments in [[text, members]] if members else [data.get("arguments", [text]), [text]]:
            with suppress(Exception):
                error = kind.__new__(kind, *arguments)
                vars(error).update(data.get("attributes", {}))
                if members or storable(str(error), _MOST_VALUE) == text:
                    return error
    return Exception(text)


def _plain(value: object) -> object:
    try:
        return value if len(json.dumps(value)) <= _MOST_VALUE else None
    except (TypeError, ValueError, RecursionError):
        return None


def _label(kind: type) -> str:
    # Pydantic AI gives some subclasses the name of their base; the depth tells them apart.
    return f"{kind.__module__}.{kind.__qualname__}/{len(kind.__mro__)}"


def _loaded(kind: type[Exception]) -> dict[str, type[Exception]]:
    found = {_label(kind): kind}
    for subclass in kind.__subclasses__():
        found |= _loaded(subclass)
    return found
