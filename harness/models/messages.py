"""The classes that describe a conversation, whichever provider it is sent to."""

import codecs
import os
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, Literal, Self, TypeAlias

from world import Invalid

_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
}

MAX_FILE_BYTES = 20 * 2**20
"""The limit for a file, and for all the files of one message or one tool result.

In Base64 this still fits into the 32 MB that Anthropic takes in one request.
"""
_PDF = "application/pdf"
_OPEN_XML = "application/vnd.openxmlformats-officedocument"
_OFFICE_TYPES = {
    ".doc": "application/msword",
    ".docx": f"{_OPEN_XML}.wordprocessingml.document",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ppt": "application/vnd.ms-powerpoint",
    ".pptx": f"{_OPEN_XML}.presentationml.presentation",
    ".xls": "application/vnd.ms-excel",
    ".xlsx": f"{_OPEN_XML}.spreadsheetml.sheet",
}
# The standard `mimetypes` reads the machine's tables, so a message would differ between machines.
_TEXT_TYPES = {
    ".txt": "text/plain",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".md": "text/markdown",
    ".html": "text/html",
    ".json": "application/json",
    ".xml": "application/xml",
    ".yaml": "application/yaml",
    ".yml": "application/yaml",
}
_SUFFIXES = {
    media_type: suffix
    for suffix, media_type in {".pdf": _PDF, **_OFFICE_TYPES, **_TEXT_TYPES}.items()
}
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9.+_-]{0,126}/[a-z0-9][a-z0-9.+_-]{0,126}")

_FILE_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]{0,255}")


@dataclass(frozen=True, slots=True)
class Text:
    """A part of a message that holds text."""

    text: str


@dataclass(frozen=True, slots=True)
class Image:
    """A part of a message that holds a PNG, JPEG, GIF or WebP image.

    Raises `Invalid` if no media type is given and the bytes are in none of these formats.
    """

    data: bytes = field(repr=False)
    """The bytes of the image file."""
    media_type: str = ""
    """The format, such as `image/png`. By default it is detected from the bytes."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise Invalid(f"An Image takes a file's bytes, not a {type(self.data).__name__}.")
        if not isinstance(self.media_type, str):
            given = type(self.media_type).__name__
            raise Invalid(f"An Image's media type is a string, not a {given}.")
        if not self.media_type:
            object.__setattr__(self, "media_type", _detect_media_type(self.data))

    @property
    def base64(self) -> str:
        """The bytes of the image, encoded as Base64."""
        return b64encode(self.data).decode()


def _detect_media_type(data: bytes) -> str:
    for media_type, signature in _IMAGE_SIGNATURES.items():
        if re.match(signature, data, re.S):
            return media_type
    raise Invalid("These bytes are not a PNG, JPEG, GIF or WebP image, which is what models take.")


@dataclass(frozen=True, slots=True)
class File:
    """A part of a message that holds a document, such as a PDF or a CSV file.

    Raises `Invalid` if it has more than 20 MiB, or is said to be a PDF and is not one.
    """

    data: bytes = field(repr=False)
    """The bytes of the file."""
    media_type: str = ""
    """The format, such as `application/pdf`. By default the bytes and the name decide it."""
    name: str = ""
    """The name that the model is shown. The default is `file`, with the format's suffix."""

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise Invalid(
                f"A File takes a file's bytes, not a {type(self.data).__name__}. For a path, use "
                "File.from_path()."
            )
        if not (isinstance(self.name, str) and _FILE_NAME.fullmatch(self.name)):
            raise Invalid(
                f"A File's name is up to 255 characters on one line, not {self.name!r:.100}."
            )
        label = "The file"
        if self.name:
            label = f"The file {self.name!r}"
        check_file_size(label, len(self.data))
        media_type = _plain_media_type(self.media_type) or _file_type(self.data, self.name)
        if media_type == _PDF and b"%PDF-" not in self.data[:1024]:
            raise Invalid(f"{label} is said to be a PDF, but is not one.")
        object.__setattr__(self, "media_type", media_type)
        if not self.name.strip():
            object.__setattr__(self, "name", f"file{_SUFFIXES.get(media_type, '')}")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str = "") -> Self:
        """Read a file now, and name it by the last part of its path. Raises `OSError`."""
        name = PurePath(path).name
        with Path(path).open("rb") as opened:
            # The read is bounded, so a huge file or an endless one is refused at once.
            return cls(opened.read(MAX_FILE_BYTES + 1), media_type, name)

    @property
    def base64(self) -> str:
        """The bytes of the file, encoded as Base64."""
        return b64encode(self.data).decode()

    @property
    def text(self) -> str | None:
        """The content as text, if it is UTF-8, or UTF-16 with a byte order mark."""
        return _decoded(self.data)

    @property
    def kind(self) -> Literal["pdf", "image", "text", "office", "other"]:
        """What the file is to a model, which decides the form in which it is sent."""
        if self.media_type == _PDF:
            return "pdf"
        if self.media_type in _IMAGE_SIGNATURES:
            with suppress(Invalid):
                _detect_media_type(self.data)
                return "image"
        # Text comes first, because browsers on Windows give a CSV file the media type of Excel.
        if self.text is not None:
            return "text"
        if self.media_type in _OFFICE_TYPES.values():
            return "office"
        return "other"


def check_file_size(what: str, size: int) -> None:
    """Raise `Invalid` if this many bytes are over the limit for files."""
    if size > MAX_FILE_BYTES:
        raise Invalid(
            f"{what} is over the limit of {MAX_FILE_BYTES // 2**20} MiB. Send a part of it, or "
            "give the agent a tool that reads it."
        )


def _plain_media_type(given: object) -> str:
    """Return a media type in lower case and without parameters, or raise `Invalid`."""
    if isinstance(given, str):
        plain = given.partition(";")[0].strip().lower()
        if not given or _MEDIA_TYPE.fullmatch(plain):
            return plain
    raise Invalid(
        f"A File's media type is a string such as 'application/pdf', not {given!r:.100}. Give its "
        "name as name=."
    )


def _file_type(data: bytes, name: str) -> str:
    suffix = PurePath(name).suffix.lower()
    if data.startswith(b"%PDF-") or suffix == ".pdf":
        return _PDF
    if suffix in _OFFICE_TYPES:
        return _OFFICE_TYPES[suffix]
    if _decoded(data) is not None:
        return _TEXT_TYPES.get(suffix, "text/plain")
    with suppress(Invalid):
        return _detect_media_type(data)
    return _TEXT_TYPES.get(suffix, "application/octet-stream")


def _decoded(data: bytes) -> str | None:
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    with suppress(UnicodeDecodeError):
        text = data.decode(encoding)
        if "\0" not in text:
            return text
    return None


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A part of an assistant message in which the model asks for a tool to be run."""

    id: str
    """The id that the provider gave the call."""
    name: str
    """The name of the tool."""
    arguments: str
    """The arguments as the model wrote them. They should be a JSON object, but may not be."""


@dataclass(frozen=True, slots=True)
class ToolResult:
    """A part of a tool message that tells the model the outcome of one of its calls."""

    call_id: str
    """The `id` of the `ToolCall` that this result answers."""
    content: str
    """The tool's output, or the text of its error."""
    is_error: bool = False
    """Whether `content` describes an error."""
    images: tuple[Image, ...] = ()
    """The images that the tool returned."""
    files: tuple[File, ...] = ()
    """The files that the tool returned."""


SERVER_STATE = "server_state"
"""The key of an opaque part that names what a session has at its provider, such as a container.

Such a part outlasts a compaction, and a fork does not inherit it. The value None says that what the
earlier ones name is gone. The key is part of the stored format.
"""


@dataclass(frozen=True, slots=True)
class Opaque:
    """A part of a message that only its provider understands, such as signed thinking.

    It is stored unchanged, and is sent back only to the model that made it.
    """

    model: str
    """The full name of the model that made the part."""
    data: Mapping[str, Any]
    """The provider's own JSON."""


Part: TypeAlias = Text | Image | File | ToolCall | ToolResult | Opaque
"""Anything that a `Message` can hold."""


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation, from the user, the model or the model's tools.

    Each assistant message that calls tools is followed by one `tool` message, which has a result
    for each call, in the same order.
    """

    role: Literal["user", "assistant", "tool"]
    """Who the message is from."""
    parts: tuple[Part, ...]
    """The content of the message, in order."""
    interrupted: bool = False
    """Whether the turn was cancelled here. An interrupted assistant message is partial."""
    summarises: int | None = None
    """For a compaction's summary, the number of assistant messages that it replaces."""

    @property
    def text(self) -> str:
        """All the text parts of the message, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls in the message, in order."""
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        """The tool results in the message, in order."""
        return [part for part in self.parts if isinstance(part, ToolResult)]


@dataclass(frozen=True, slots=True)
class Usage:
    """The tokens that one or more model calls used, and their cost. Add two with `+`."""

    input_tokens: int = 0
    """All the tokens of the input, whether they were cached or not."""
    output_tokens: int = 0
    """The tokens that the model wrote."""
    cache_read_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's prompt cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that was written to the provider's prompt cache."""
    nano_usd: int = field(default=0, compare=False, repr=False, kw_only=True)
    """The cost of the calls whose price was known, in billionths of a US dollar."""
    priced_tokens: int = field(default=0, compare=False, repr=False, kw_only=True)
    """The part of `total_tokens` that those calls used."""

    @property
    def usd(self) -> Decimal | None:
        """The cost in US dollars, or None if the price of any of the calls was not known."""
        if self.priced_tokens < self.total_tokens:
            return None
        return Decimal(self.nano_usd) / 10**9

    @property
    def total_tokens(self) -> int:
        """The sum of the input tokens and the output tokens."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            nano_usd=self.nano_usd + other.nano_usd,
            priced_tokens=self.priced_tokens + other.priced_tokens,
        )


def stored_usage(usage: Usage) -> dict[str, int]:
    """Return the usage as the log stores it, without the counts that are zero."""
    counts = {each.name: getattr(usage, each.name) for each in fields(usage)}
    return {name: int(count) for name, count in counts.items() if count}
