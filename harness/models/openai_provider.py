"""What the two OpenAI APIs share: the client, and the shapes of a function and of token counts."""

import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

import openai

from harness.models.messages import Image, Usage
from harness.models.protocol import ToolSpec
from harness.models.provider import Provider, check_environment
from harness.models.transcript import Json
from world import Invalid

_NO_KEY = "no-key-is-set"
"""The SDK makes no client without a key."""


class OpenAIProvider(Provider):
    _stream_class = openai.AsyncStream[object]
    _api_error = openai.APIError
    _connection_error = openai.APIConnectionError
    _options: ClassVar[Mapping[str, Any]] = {"security": {"bearer_auth": True}}
    """Never the admin key."""
    _serves_keyless: ClassVar[bool] = False

    def __init__(self, name: str, *, client: openai.AsyncOpenAI | None = None) -> None:
        super().__init__(name, client)

    def _connect(self) -> openai.AsyncOpenAI:
        key, url = os.environ.get("OPENAI_API_KEY"), os.environ.get("OPENAI_BASE_URL")
        if not key and not (
            self._serves_keyless and url and urlsplit(url).hostname != "api.openai.com"
        ):
            otherwise = (
                ", or OPENAI_BASE_URL for a server that needs none" if self._serves_keyless else ""
            )
            raise Invalid(f"The model {self.name!r} needs a key. Set OPENAI_API_KEY{otherwise}.")
        client = openai.AsyncOpenAI(api_key=key or _NO_KEY)
        check_environment("OPENAI_API_KEY", key, "OPENAI_BASE_URL", client.base_url)
        return client

    def _summary_settings(self, settings: Json) -> Json:
        settings = super()._summary_settings(settings)
        if settings.get(
            "prompt_cache_options", takes_cache_options(self._client.base_url.host, self._model)
        ):
            # With no breakpoint in the request, this mode writes nothing.
            settings["prompt_cache_options"] = {"mode": "explicit"}
        return settings


def takes_cache_options(host: str, model: str) -> bool:
    """OpenAI's models do from GPT-5.6 on. Older ones and other servers may refuse the field."""
    version = re.match(r"gpt-(\d+)(?:\.(\d+))?", model)
    return (
        host == "api.openai.com"
        and version is not None
        and (int(version[1]), int(version[2] or 0)) >= (5, 6)
    )


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def function(spec: ToolSpec) -> Json:
    described = {"description": spec.description} if spec.description else {}
    return {"name": spec.name, **described, "parameters": spec.parameters}


def usage(counts: Json | None, input_name: str, output_name: str) -> Usage:
    counts = counts or {}
    details = counts.get(f"{input_name}_details") or {}
    cache = details.get("cached_tokens") or 0, details.get("cache_write_tokens") or 0
    return Usage(counts.get(input_name) or 0, counts.get(output_name) or 0, *cache)
