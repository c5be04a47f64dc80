"""A model of the OpenAI Agents SDK whose calls are journalled."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import openai
from agents import (
    Model,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    TResponseInputItem,
    Usage,
    UserError,
)
from agents.items import TResponseOutputItem, TResponseStreamEvent
from openai._models import construct_type
from pydantic import BaseModel, TypeAdapter

from harness.adapters.framework_calls import Body, is_transient, journalled
from harness.drivers import Policy, in_workflow
from harness.log.codec import digest, pack

_USAGE = TypeAdapter(Usage)


class JournalledModel(Model):
    def __init__(self, model: Model, policy: Callable[[], Policy]) -> None:
        self._model: Model = model._model if isinstance(model, JournalledModel) else model
        self._policy = policy

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def _get_request_settings(self, settings: ModelSettings, **options: Any) -> ModelSettings:
        return self._model._get_request_settings(settings, **options)

    def __getattr__(self, name: str) -> Any:
        """The SDK probes models for optional abilities, such as a default prompt cache key."""
        if name == "_model":
            raise AttributeError(name)
        return getattr(self._model, name)

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        *args: Any,
        **kwargs: Any,
    ) -> ModelResponse:
        async def body() -> object:
            response = await self._model.get_response(
                system_instructions, input, model_settings, *args, **kwargs
            )
            return {
                "output": [_to_data(item) for item in response.output],
                "usage": _USAGE.dump_python(response.usage, mode="json"),
                "response_id": response.response_id,
                "request_id": response.request_id,
                "raw_usage": response.raw_usage,
            }

        data = await self._call("model", input, model_settings, body)
        response = ModelResponse(
            **data | {"output": [], "usage": _USAGE.validate_python(data["usage"])}
        )
        response.output = [_from_data(TResponseOutputItem, item) for item in data["output"]]
        return response

    async def stream_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        """The events come once all are stored, so that no tool starts on a response that a crash
        could lose.
        """

        async def body() -> object:
            events = self._model.stream_response(
                system_instructions, input, model_settings, *args, **kwargs
            )
            return [_to_data(event) async for event in events]

        for data in await self._call("model_stream", input, model_settings, body):
            yield _from_data(TResponseStreamEvent, data)

    async def _call(
        self, name: str, input: str | list[Any], settings: ModelSettings, body: Body
    ) -> Any:
        if not in_workflow():
            return await body()
        if settings.retry is not None and settings.retry.max_retries:
            raise UserError(
                "ModelSettings(retry=) waits for random times, which a workflow cannot replay. "
                "Use durable(model_retries=) instead."
            )
        return await journalled(
            name, {"prompt": _prompt_digest(input)}, self._policy(), body, patience=_patience
        )


class JournalledProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, policy: Callable[[], Policy]) -> None:
        self._provider = provider
        self._policy = policy

    def get_model(self, model_name: str | None) -> Model:
        return JournalledModel(self._provider.get_model(model_name), self._policy)


def _prompt_digest(input: str | list[Any]) -> str:
    """Of the last user message alone: instructions often hold the date, and other items hold
    generated ids.
    """
    said = (
        [input]
        if isinstance(input, str)
        else [item.get("content") for item in input if item.get("role") == "user"]
    )
    return digest(pack(said[-1:]))


def _to_data(item: BaseModel) -> object:
    return item.model_dump(mode="json", by_alias=True, exclude_unset=True, warnings=False)


def _from_data(kind: object, data: object) -> Any:
    """As leniently as the client reads the wire, since providers leave fields out and add their
    own.
    """
    return construct_type(type_=kind, value=data)


def _patience(error: Exception) -> float | None:
    if isinstance(error, openai.APIStatusError):
        if not is_transient(error.status_code) or error.code == "insufficient_quota":
            return None
        asked = error.response.headers.get("retry-after", "")
        return float(asked) if asked.isdecimal() else 0.0
    # What is left of the client's errors are lost connections and error events. A cut stream is
    # httpx's own.
    is_cut = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return (
        0.0
        if is_cut or isinstance(error, openai.APIError | ConnectionError | TimeoutError)
        else None
    )
