"""Models by name. Each provider's SDK is imported when the first of its models is asked for."""

import asyncio
import importlib
from typing import Protocol

from harness.models.protocol import Model
from world import Invalid

_PROVIDERS = {
    "anthropic": ("harness.models.anthropic_messages", "AnthropicModel", "anthropic"),
    "openai": ("harness.models.openai_responses", "OpenAIModel", "openai"),
    "openai-chat": ("harness.models.openai_chat", "OpenAIChatModel", "openai"),
}
"""The module, the class and the extra."""


class _Owned(Model, Protocol):
    async def close(self) -> None: ...


def check_model(model: object) -> None:
    if isinstance(model, str):
        provider, _, name = model.partition("/")
        if provider not in _PROVIDERS or not name:
            forms = ", ".join(f"{provider}/NAME" for provider in _PROVIDERS)
            raise Invalid(f"Unknown model {model!r}. Name it as one of {forms}.")
    elif not isinstance(model, Model):
        raise Invalid(
            "A model is a string or an object with `name` and `respond`, not a "
            f"{type(model).__name__}."
        )


class ModelPool:
    """One client for each model that a runtime names by string, closed with the runtime."""

    def __init__(self) -> None:
        self._models: dict[str, _Owned] = {}
        self._loading = asyncio.Lock()

    def get(self, model: str | Model) -> Model:
        """Raises `Invalid` for a wrong name, a missing extra or a missing key."""
        check_model(model)
        if not isinstance(model, str):
            return model
        if model not in self._models:
            provider, _, name = model.partition("/")
            module, kind, extra = _PROVIDERS[provider]
            try:
                make = getattr(importlib.import_module(module), kind)
            except ModuleNotFoundError as error:
                raise Invalid(
                    f"The model {model!r} needs the package {error.name}. "
                    f"Install it: pip install 'durable-world[{extra}]'"
                ) from None
            self._models[model] = make(name)
        return self._models[model]

    async def load(self, model: str | Model) -> Model:
        """`get`, with a first use in a thread: importing an SDK takes seconds, and leases must be
        renewed meanwhile.
        """
        if isinstance(model, str) and model not in self._models:
            async with self._loading:
                return await asyncio.to_thread(self.get, model)
        return self.get(model)

    async def close(self) -> None:
        while self._models:
            await self._models.popitem()[1].close()
