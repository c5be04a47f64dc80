"""A model that follows a script, for tests."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import orjson

from harness.models import ModelError, ModelRequest, ModelResponse, Text, ToolCall, Usage

Answer: TypeAlias = str | ToolCall | Sequence[str | ToolCall] | ModelResponse | Exception
Line: TypeAlias = Answer | Callable[[ModelRequest], Answer | Awaitable[Answer]]


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script."""
    return ToolCall("", tool, orjson.dumps(arguments).decode())


class ScriptedModel:
    """Answers with the line whose index is the number of assistant messages in the request.

    So it keeps no place of its own, and any process that resumes a session gets the right line. A
    line is text, a `call(...)`, a list of those, an exception to raise, or a function of the
    request that gives one of these. With `then=`, that line answers every request past the script's
    end. Text streams a word at a time, `delay` apart. `summary` answers compactions, which do not
    move the script's place.
    """

    name = "scripted"

    def __init__(
        self,
        *lines: Line,
        then: Line | None = None,
        summary: Line = "A summary.",
        delay: float = 0.0,
    ) -> None:
        self.requests: list[ModelRequest] = []
        """Every request that this object was sent."""
        self._lines = lines
        self._then = then
        self._summary = summary
        self._delay = delay

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        self.requests.append(request)
        _check_transcript(request)
        index = sum(
            message.summarises or message.role == "assistant" for message in request.messages
        )
        line = self._lines[index] if index < len(self._lines) else self._then
        if request.purpose == "summary":
            line = self._summary
        if line is None:
            raise ModelError(
                f"The script has {len(self._lines)} lines, and the model was asked for line "
                f"{index + 1}."
            )
        answer = line(request) if callable(line) else line
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Exception):
            raise answer
        response = (
            answer if isinstance(answer, ModelResponse) else _response(request, answer, index)
        )
        for part in response.parts:
            for word in re.findall(r"\s*\S+|\s+", part.text) if isinstance(part, Text) else ():
                await asyncio.sleep(self._delay)
                on_text(word)
        return response


def _response(
    request: ModelRequest, answer: str | ToolCall | Sequence[str | ToolCall], index: int
) -> ModelResponse:
    items = [answer] if isinstance(answer, str | ToolCall) else answer
    parts = tuple(
        Text(item)
        if isinstance(item, str)
        else replace(item, id=item.id or f"call_{index + 1}_{number}")
        for number, item in enumerate(items, 1)
    )
    # One token a message in and a part out: enough for a test to follow the sums.
    return ModelResponse(parts, Usage(len(request.messages), len(parts)))


def _check_transcript(request: ModelRequest) -> None:
    """Refuse what every real provider refuses."""
    if (
        not request.messages
        or request.messages[0].role != "user"
        or request.messages[-1].role == "assistant"
    ):
        raise ModelError(
            "A transcript must start with the user, and not end with the assistant.", rejected=True
        )
    asked: list[str] = []
    for message in request.messages:
        if [result.call_id for result in message.tool_results] != asked:
            raise ModelError(
                f"The tool calls {asked} need exactly one result each, next.", rejected=True
            )
        asked = [each.id for each in message.tool_calls]
