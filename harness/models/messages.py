"""A conversation in our own schema, whichever provider it is sent to."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from world import Invalid

_IMAGE_STARTS = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
}


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """A PNG, JPEG, GIF or WebP file's bytes. The media type is found from them."""

    data: bytes = field(repr=False)
    media_type: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise Invalid(f"An Image takes a file's bytes, not a {type(self.data).__name__}.")
        if not isinstance(self.media_type, str):
            raise Invalid(
                f"An Image's media type is a string, not a {type(self.media_type).__name__}."
            )
        if not self.media_type:
            kind = next(
                (kind for kind, start in _IMAGE_STARTS.items() if re.match(start, self.data, re.S)),
                None,
            )
            if kind is None:
                raise Invalid(
                    "These bytes are not a PNG, JPEG, GIF or WebP image, which is what models take."
                )
            object.__setattr__(self, "media_type", f"image/{kind}")

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    """The provider's id for it."""
    name: str
    arguments: str
    """As the model wrote them: meant to be a JSON object, but not always one."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    content: str
    is_error: bool = False
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Opaque:
    """A block that only its provider understands, such as signed thinking.

    It is stored and resent intact.
    """

    model: str
    """The name of the model that made it. No other model is sent it."""
    data: Mapping[str, Any]


Part: TypeAlias = Text | Image | ToolCall | ToolResult | Opaque


@dataclass(frozen=True, slots=True)
class Message:
    """A `tool` message follows each assistant message that calls tools, with one result a call, in
    the same order.
    """

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    interrupted: bool = False
    """The turn was cancelled at this message. An assistant's is then partial."""
    summarises: int | None = None
    """Set on the summary that a compaction made: how many assistant messages it stands for."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    """All of the input, cached or not."""
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )


def stored_usage(usage: Usage) -> dict[str, int]:
    return {name: int(count) for name, count in asdict(usage).items() if count}
