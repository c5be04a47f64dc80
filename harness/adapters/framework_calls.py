"""The calls that an agent framework makes from workflow code, and the errors that they raise.

Frameworks and their users choose what to do by an error's class, so errors go through the log and
come back as objects. A failure's message is the error's text, then a line of JSON. Rebuilding an
error imports nothing and calls no `__init__`.
"""

import json
import traceback
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from harness import PossiblyRan, StepFailed
from harness.drivers import (
    NO_CLASSES,
    CallError,
    Classes,
    Duration,
    Policy,
    describe,
    in_workflow,
    journal_call,
    storable,
)
from world import Invalid

Body = Callable[[], Awaitable[object]]

RetryDelay = Callable[[Exception], float | None]
"""Returns the least seconds to wait after this error, or None if another attempt cannot help."""

_MAX_TEXT = 1000
_MAX_VALUE = 2000
_MAX_JSON = 8000
"""With the text, this is under the length at which the log cuts a message."""


@dataclass(frozen=True)
class Policies:
    """What may be done after a crash or a failure with each tool and with the model."""

    safe: frozenset[str]
    model: Policy

    @classmethod
    def checked(
        cls, safe: Collection[str], retries: int, backoff: Duration, timeout: Duration | None
    ) -> "Policies":
        return cls(checked_safe(safe), Policy.checked("safe", retries, backoff, timeout))

    def of_tool(self, name: str) -> Policy:
        return tool_policy(name, self.safe)


def checked_safe(safe: Collection[str]) -> frozenset[str]:
    """Return the names that a user gave as `safe=`, or raise `Invalid`."""
    if isinstance(safe, str) or not all(isinstance(name, str) for name in safe):
        raise Invalid(f'safe= takes the names of tools, such as ["look_up"], not {safe!r}.')
    return frozenset(safe)


def tool_policy(name: str, safe: Collection[str]) -> Policy:
    if name in safe:
        return Policy("safe")
    return Policy("never")


def possibly_ran(reason: str = "it was cut off before its result was stored") -> str:
    """Return what the model is told of a tool call whose effect is not known."""
    return (
        f"This call possibly ran: {reason}. Check whether it took effect before you call it again."
    )


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


async def journalled(
    name: str,
    key: dict[str, object],
    policy: Policy,
    body: Body,
    *,
    retry_delay: RetryDelay = lambda error: None,
    classes: Classes = NO_CLASSES,
) -> Any:
    """Do as `journal_call` does, but raise the body's own error in place of `StepFailed`.

    The error is rebuilt from the log even the first time, so that a replay sees the same.
    """
    if not in_workflow():
        return await body()

    async def attempt() -> object:
        try:
            return await body()
        except PossiblyRan:
            raise
        except Exception as error:
            delay = retry_delay(error)
            message = error_to_message(error)
            raise CallError(
                type(error).__name__, message, retryable=delay is not None, retry_after=delay
            ) from error

    try:
        return await journal_call(name, key, policy, attempt, classes)
    except StepFailed as failure:
        rebuilt = error_from_message(failure.message)
        if rebuilt is None:
            raise
        # The cause tells `run.retry()` which call the run died of.
        raise rebuilt from failure


def error_to_message(error: Exception) -> str:
    """Return the error's text, followed by a line from which it can be rebuilt."""
    data = _to_data(error)
    frames = traceback.format_tb(error.__traceback__, limit=-6)
    data["frames"] = storable("".join(frames))[-1500:]
    line = json.dumps(data)
    if len(line) > _MAX_JSON:
        line = json.dumps({"classes": data["classes"], "text": data["text"][:500]})
    return f"{storable(describe(error), _MAX_TEXT)}\n{line}"


def error_from_message(message: str) -> Exception | None:
    """Return the error as its nearest loaded class, or None if the engine wrote the message."""
    try:
        data = json.loads(message.rpartition("\n")[2])
    except ValueError:
        return None
    if not isinstance(data, dict) or "classes" not in data:
        return None
    error = _from_data(data, _loaded_subclasses(Exception))
    if "frames" in data:
        error.add_note(f"It was raised at:\n{data['frames']}")
    return error


def _to_data(error: Exception) -> dict[str, Any]:
    arguments: Any = error.args
    if isinstance(error, OSError):
        # Its `args` lacks the file's name.
        arguments = error.__reduce__()[1]
    attributes = {name: value for name, value in vars(error).items() if not name.startswith("__")}
    data = {
        "classes": [_label(kind) for kind in type(error).__mro__ if issubclass(kind, Exception)],
        "text": storable(describe(error), _MAX_VALUE),
        "arguments": [_json_or_none(argument) for argument in arguments],
        "attributes": {name: _json_or_none(value) for name, value in attributes.items()},
    }
    if isinstance(error, ExceptionGroup):
        data["text"] = error.message
        data["members"] = [_to_data(member) for member in error.exceptions]
    return data


def _from_data(data: dict[str, Any], loaded: dict[str, type[Exception]]) -> Exception:
    members = [_from_data(member, loaded) for member in data.get("members", ())]
    text = data["text"]
    argument_lists = [data.get("arguments", [text]), [text]]
    if members:
        argument_lists = [[text, members]]
    for kind in (loaded[label] for label in data["classes"] if label in loaded):
        for arguments in argument_lists:
            with suppress(Exception):
                error = kind.__new__(kind, *arguments)
                vars(error).update(data.get("attributes", {}))
                if members or storable(str(error), _MAX_VALUE) == text:
                    return error
    return Exception(text)


def _json_or_none(value: object) -> object:
    with suppress(TypeError, ValueError, RecursionError):
        if len(json.dumps(value)) <= _MAX_VALUE:
            return value
    return None


def _label(kind: type) -> str:
    # Pydantic AI gives some subclasses the name of their base, and the depth tells them apart.
    return f"{kind.__module__}.{kind.__qualname__}/{len(kind.__mro__)}"


def _loaded_subclasses(kind: type[Exception]) -> dict[str, type[Exception]]:
    found = {_label(kind): kind}
    for subclass in kind.__subclasses__():
        found |= _loaded_subclasses(subclass)
    return found
