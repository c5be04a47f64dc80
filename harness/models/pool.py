"""Turns a name such as `anthropic/NAME` into a model.

A provider's SDK is optional and slow to import, so it is imported when it is first needed.
"""

import asyncio
import importlib
from typing import Any, Protocol, TypeAlias, TypeGuard, cast, runtime_checkable

from harness.models.protocol import Model
from world import Invalid

_PROVIDERS = {
    "anthropic": ("harness.models.anthropic_messages", "AnthropicModel", "anthropic"),
    "openai": ("harness.models.openai_responses", "OpenAIModel", "openai"),
    "openai-chat": ("harness.models.openai_chat", "OpenAIChatModel", "openai"),
    "pydantic-ai": ("harness.models.pydantic_ai", "PydanticAIModel", "pydantic-ai"),
}
"""For each prefix of a model's name: the module, the class, and the extra that has the SDK."""


class _ClosableModel(Model, Protocol):
    """A model that has a client of its own to close."""

    async def close(self) -> None: ...


@runtime_checkable
class _OfPydanticAI(Protocol):
    """A model of Pydantic AI. It is known by its shape, as that package is optional."""

    @property
    def model_id(self) -> str: ...

    def request_stream(self, *args: Any, **kwargs: Any) -> Any: ...


ModelLike: TypeAlias = str | Model | _OfPydanticAI
"""One model as an agent takes it: a name, a `Model`, or a model of Pydantic AI."""


def check_model(model: object) -> None:
    """Raise `Invalid` unless the value is a `Model`, or a name with a known provider."""
    if isinstance(model, str):
        provider, _, name = model.partition("/")
        if provider not in _PROVIDERS or not name:
            forms = ", ".join(f"{provider}/NAME" for provider in _PROVIDERS)
            raise Invalid(f"Unknown model {model!r}. Name it as one of {forms}.")
    elif isinstance(model, list | tuple):
        raise Invalid(
            "To try several models in order, pass harness.models.Fallback(first, second)."
        )
    elif not (_is_model(model) or isinstance(model, _OfPydanticAI)):
        raise Invalid(
            "A model is a string or an object with `name` and `respond`, or a model of Pydantic "
            f"AI, not a {type(model).__name__}."
        )


def _is_model(model: object) -> TypeGuard[Model]:
    # Every model call comes here, and `isinstance` with a protocol is slow before Python 3.12.
    return hasattr(model, "name") and callable(getattr(model, "respond", None))


def as_model(model: ModelLike) -> str | Model:
    """Return the name or the `Model` as it is, and a model of Pydantic AI behind its bridge."""
    if isinstance(model, str) or _is_model(model):
        return model
    from harness.models.pydantic_ai import PydanticAIModel

    return PydanticAIModel(cast(Any, model))


def name_of(model: ModelLike) -> str:
    """Return the name under which the log, the prices and a `Fallback` know the model."""
    model = as_model(model)
    if isinstance(model, str):
        return model
    return str(model.name)


class ModelPool:
    """Holds one client for each model that a runtime's agents name by a string."""

    def __init__(self) -> None:
        self._models: dict[str, _ClosableModel] = {}
        self._loading = asyncio.Lock()

    def get(self, model: ModelLike) -> Model:
        """Return the model with this name, or the argument itself if it is a model already.

        Raises `Invalid` for a wrong name, a missing extra or a missing key.
        """
        check_model(model)
        model = as_model(model)
        if not isinstance(model, str):
            return model
        if model not in self._models:
            provider, _, name = model.partition("/")
            module, class_name, extra = _PROVIDERS[provider]
            try:
                make = getattr(importlib.import_module(module), class_name)
            except ModuleNotFoundError as error:
                raise Invalid(
                    f"The model {model!r} needs the package {error.name}. "
                    f"Install it: pip install 'durable-world[{extra}]'"
                ) from None
            self._models[model] = make(name)
        return self._models[model]

    async def load(self, model: ModelLike) -> Model:
        """Return the same as `get`, without blocking the event loop.

        Importing an SDK takes seconds, during which the worker must go on renewing its leases.
        """
        if isinstance(model, str) and model not in self._models:
            async with self._loading:
                return await asyncio.to_thread(self.get, model)
        return self.get(model)

    async def close(self) -> None:
        while self._models:
            _, model = self._models.popitem()
            await model.close()
