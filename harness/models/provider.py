"""What the three providers share: one streamed request through an SDK, and what becomes of it."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import httpx2

from harness.models.failures import failure, redact
from harness.models.messages import Message, Opaque, Part, ToolCall, ToolResult, Usage
from harness.models.protocol import ModelError, ModelRequest, ModelResponse, Stop, ToolSpec
from harness.models.summaries import for_summary
from harness.models.transcript import (
    Entry,
    Json,
    clean,
    fresh_start,
    prepare,
    valid_unicode,
    without_calls,
)
from world import Invalid


class StreamFailed(Exception):
    """An event of the stream reports an error."""

    def __init__(self, body: object) -> None:
        self.body = body


class Reader(ABC):
    """Builds a response from the events of one stream."""

    stops: ClassVar[Mapping[str, Stop]]
    """The API's stop reasons that are known. Any other, or none, makes the reply `incomplete`."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.is_complete = False
        """The terminal event has come."""
        self.is_context_full = False
        """The reply stopped for lack of room in the context, not at its own limit of tokens."""

    @abstractmethod
    def add(self, event: Json) -> str:
        """Take in an event, and return the reply's text in it. Raises `StreamFailed`."""

    @abstractmethod
    def response(self) -> ModelResponse: ...

    def _stopped(self, parts: Iterable[Part], usage: Usage, reason: object) -> ModelResponse:
        """Return the response for a reply that stopped for this reason, in the API's words."""
        if isinstance(reason, str) and reason in self.stops:
            return ModelResponse(tuple(parts), usage, self.stops[reason])
        return ModelResponse(tuple(parts), usage, "incomplete", str(reason or "none given"))


class Provider(ABC):
    """Requests and events are plain JSON, so settings and blocks that the SDK does not know pass
    through intact.
    """

    _prefix: ClassVar[str]
    _path: ClassVar[str]
    _reader: ClassVar[type[Reader]]
    _stream_class: ClassVar[Any]
    _api_error: ClassVar[type[Exception]]
    _connection_error: ClassVar[type[Exception]]
    _options: ClassVar[Mapping[str, Any]] = {}
    _refused_blocks: ClassVar[re.Pattern[str]]
    """Matches the message of an error that leaving out the opaque parts would cure."""

    def __init__(self, name: str, client: Any) -> None:
        if not isinstance(name, str) or not name:
            raise Invalid(
                f"{type(self).__name__} takes the provider's name for a model, not {name!r}."
            )
        self._model = name
        self._owns_client = client is None
        self._client: Any = self._connect() if client is None else client

    @property
    def name(self) -> str:
        return f"{self._prefix}/{self._model}"

    async def close(self) -> None:
        """A client that was handed in stays open."""
        if self._owns_client:
            await self._client.close()

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        try:
            return await self._attempt(request, on_text)
        except ModelError as error:
            parts = (part for message in request.messages for part in message.parts)
            has_blocks = any(isinstance(part, Opaque) and part.model == self.name for part in parts)
            if (
                error.retryable
                or error.too_long
                or not has_blocks
                or not self._refused_blocks.search(str(error))
            ):
                raise
        # A signature can be bound to the instructions, the tools or the account. After a change to
        # one of them, these blocks would fail every later turn.
        marker = fresh_start(self.name)
        messages = [*request.messages, Message("assistant", (marker,))]
        response = await self._attempt(replace(request, messages=messages), on_text)
        return replace(response, parts=(marker, *response.parts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model!r})"

    @abstractmethod
    def _connect(self) -> Any:
        """A client from the environment. Raises `Invalid`."""

    @abstractmethod
    def _body(self, instructions: str, entries: list[Entry], settings: Json) -> Json:
        """The request, but for `model` and `stream`. The settings hold all the tools."""

    @abstractmethod
    def _tool(self, spec: ToolSpec) -> Json: ...

    @abstractmethod
    def _is_reasoning(self, block: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def _holds_images(self, result: ToolResult) -> bool:
        """Whether the API takes images inside this result.

        If not, they follow the results, as the user's.
        """

    def _summary_settings(self, settings: Json) -> Json:
        return for_summary(settings)

    async def _attempt(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelResponse:
        return await self._send(*self._request(request), on_text, None)

    async def relay(
        self, body: Json, headers: Json, on_text: Callable[[str], None], events: list[Json]
    ) -> ModelResponse:
        """Send another program's request, for this model and with this key.

        `events` gets the stream as it came.
        """
        options = {**self._options, "max_retries": 0, "headers": headers}
        body = valid_unicode({**body, "model": self._model})
        try:
            return await self._send(body, options, on_text, events)
        except ModelError as error:
            if error.retryable or not self._refused_blocks.search(str(error)):
                raise
        # A program that was started again can word the messages that a signature is bound to
        # differently.
        events.clear()
        return await self._send(_without_reasoning(body), options, on_text, events)

    async def _send(
        self, body: Json, options: Json, on_text: Callable[[str], None], events: list[Json] | None
    ) -> ModelResponse:
        reader = self._reader(self.name)
        try:
            stream = await self._client.post(
                self._path,
                body=body,
                options=options,
                cast_to=object,
                stream=True,
                stream_cls=self._stream_class,
            )
            async with stream:
                while (text := await _read(stream, reader, events)) is not None:
                    if text:
                        on_text(text)
        except (self._api_error, StreamFailed, httpx2.RequestError, OSError) as error:
            # A reply that came whole is paid for, whatever became of the connection after it.
            if not (reader.is_complete and self._is_cut(error)):
                raise self._failure(error, body) from None
        if not reader.is_complete:
            raise ModelError("The stream ended before the reply was complete.", retryable=True)
        if reader.is_context_full:
            raise ModelError(
                "The model's context window filled up before its reply was complete.", too_long=True
            )
        return _with_safe_calls(reader.response())

    def _request(self, request: ModelRequest) -> tuple[Json, Json]:
        settings = dict(request.settings)
        headers, query = settings.pop("extra_headers", None), settings.pop("extra_query", None)
        settings.update(settings.pop("extra_body", None) or {})
        if request.purpose == "summary":
            settings = self._summary_settings(settings)
        settings["tools"] = [
            *map(self._tool, request.tools),
            *(settings.get("tools") or ()),
        ] or None
        if not settings["tools"]:
            settings.update(tool_choice=None, parallel_tool_calls=None)
        entries = prepare(
            request.messages,
            self.name,
            has_tools=bool(settings["tools"]),
            is_reasoning=self._is_reasoning,
            holds_images=self._holds_images,
        )
        instructions = clean(request.instructions) if request.instructions.strip() else ""
        body = {**self._body(instructions, entries, settings), "model": self._model, "stream": True}
        # For each request, so that it holds for a client that was handed in too: the engine
        # retries, durably.
        options = {
            **self._options,
            "max_retries": 0,
            "headers": headers or {},
            "params": query or {},
        }
        return valid_unicode(
            {name: value for name, value in body.items() if value is not None}
        ), options

    def _is_cut(self, error: Exception) -> bool:
        return isinstance(error, (self._connection_error, httpx2.RequestError, OSError))

    def _failure(self, error: Exception, body: Json) -> ModelError:
        if self._is_cut(error):
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {cause}".removesuffix(": ")
            result = ModelError(
                f"The connection to {self._client.base_url.host} failed. {reason}", retryable=True
            )
        else:
            response = getattr(error, "response", None)
            status, headers = (
                (None, {}) if response is None else (response.status_code, response.headers)
            )
            result = failure(getattr(error, "body", None), status, headers, body)
        for name in ("api_key", "auth_token"):
            if isinstance(key := getattr(self._client, name, None), str):
                result.args = (redact(str(result), key.strip()),)
        return result


def _without_reasoning(body: Json) -> Json:
    def kept(items: list[Json]) -> list[Json]:
        plain = (
            item
            for item in items
            if item.get("type") not in ("thinking", "redacted_thinking", "reasoning")
        )
        return [
            item | {"content": kept(item["content"])}
            if isinstance(item.get("content"), list)
            else item
            for item in plain
        ]

    return body | {
        name: kept(body[name]) for name in ("messages", "input") if isinstance(body.get(name), list)
    }


def check_environment(
    key_variable: str, key: str | None, url_variable: str, url: httpx2.URL
) -> None:
    """Either fault would pass for a connection error, and be retried for minutes."""
    if key and not (key.isascii() and key.isprintable() and key == key.strip()):
        raise Invalid(
            f"{key_variable} holds a line break, a stray space or a character that no key has. "
            "Set it again."
        )
    if url.scheme not in ("http", "https") or not url.host:
        raise Invalid(
            f"{url_variable} must start with http:// or https://. Correct it, or unset it."
        )


async def _read(stream: Any, reader: Reader, events: list[Json] | None) -> str | None:
    """The text in the next event, or None at the end."""
    try:
        event = await anext(stream)
        if events is not None:
            events.append(copy.deepcopy(event))
        return reader.add(event)
    except StopAsyncIteration:
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(
            f"An event of the stream is malformed ({type(error).__name__}).", retryable=True
        ) from None


def _with_safe_calls(response: ModelResponse) -> ModelResponse:
    """Drop the calls of a refused or incomplete reply, and never complete a cut-off call."""
    if response.stop not in ("end", "length"):
        return replace(response, parts=tuple(without_calls(response.parts)))
    parts = list(response.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ToolCall) and not part.arguments.strip():
            # Cut off before its first argument, it would pass for a call that takes all the
            # defaults.
            is_cut = response.stop == "length" and index == len(parts) - 1
            parts[index] = replace(part, arguments="{" if is_cut else "{}")
    return replace(response, parts=tuple(parts))
