"""Text and images, as a message or a tool's result is stored."""

import base64
import operator
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from harness.engine.calls import CallError
from harness.errors import Unencodable, describe
from harness.log.annotations import kind_of
from harness.log.codec import Packed, unpack
from harness.log.events import Input
from harness.models import Image, Message, Part, Text, ToolResult
from harness.runs.delivery import pack_input
from world import Invalid

IMAGE_CHARACTERS = 6000
"""What an image counts as, where tokens are estimated from characters."""


def pack_message(text: str, images: Iterable[Image]) -> tuple[Packed, list[list[str]] | None]:
    """Return a message's text and images in stored form, or raise `Invalid`."""
    if not isinstance(images, Iterable):
        images = [images]
    pictures = list(images)
    if not all(isinstance(image, Image) for image in pictures):
        raise Invalid("images= takes a list of harness.Image.")
    if not isinstance(text, str) or not (text.strip() or pictures):
        raise Invalid("A message must be a string with some text in it.")
    stored = [[image.media_type, image.base64] for image in pictures]
    pack_input("The message", [text, stored])
    return pack_input("The message", text), stored or None


def user_message(sent: Input) -> Message:
    parts: tuple[Part, ...] = _images(sent.images or ())
    if sent.text:
        parts += (Text(unpack(sent.text)),)
    return Message("user", parts)


def tool_output(tool: str, value: object) -> Any:
    """Return a tool's result in stored form: text as it is, images as images, the rest as JSON."""
    items = [value]
    if isinstance(value, list | tuple) and any(isinstance(item, Image) for item in value):
        items = list(value)
    images = [[item.media_type, item.base64] for item in items if isinstance(item, Image)]
    items = [item for item in items if not isinstance(item, Image)]
    found: list[Image] = []
    try:
        text = "\n".join(_as_text(item, found) for item in items)
    except Exception as error:
        message = f"The tool {tool!r} ran, but its result cannot be stored. {describe(error)}"
        raise CallError(Unencodable.__name__, message) from None
    images += ([image.media_type, image.base64] for image in found)
    if images:
        return {"text": text, "images": images}
    return text


def _as_text(value: object, images: list[Image]) -> str:
    """Return the value as text. Bytes in it become notes, and images are added to `images`."""
    from pydantic_core import to_json

    value = _without_bytes(value, images)
    if isinstance(value, str):
        return value
    return to_json(value, fallback=_from_numpy).decode()


def _without_bytes(value: Any, images: list[Image]) -> Any:
    """Return the value with a note in place of any bytes, or the very same value if it has none."""
    from pydantic import TypeAdapter

    if isinstance(value, Image):
        images.append(value)
        return f"[Image {len(images)}, attached]"
    if isinstance(value, bytes | bytearray | memoryview):
        return _note_of(bytes(value), images)
    if isinstance(value, Mapping):
        before, keys = list(value.values()), list(value)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        before, keys = list(value), None
    elif kind_of(type(value)) == "object":
        fields = TypeAdapter(Any).dump_python(value, by_alias=True, warnings=False)
        noted = _without_bytes(fields, images)
        if noted is fields:
            return value
        return noted
    else:
        return value
    after = [_without_bytes(item, images) for item in before]
    if all(map(operator.is_, before, after)):
        return value
    if keys is None:
        return after
    return dict(zip(keys, after, strict=True))


def _note_of(data: bytes, images: list[Image]) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:
            return data.decode()
    with suppress(Invalid):
        note: str = _without_bytes(Image(data), images)
        return note
    return f"[{len(data)} bytes of binary data, which cannot be shown]"


def _from_numpy(value: Any) -> Any:
    if type(value).__module__.partition(".")[0] == "numpy":
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} has no JSON form.")


def tool_result(call_id: str, value: Packed) -> ToolResult:
    output = unpack(value)
    if isinstance(output, str):
        return ToolResult(call_id, output)
    return ToolResult(
        call_id, output["text"], output.get("is_error", False), _images(output.get("images", ()))
    )


def characters(message: Message) -> int:
    """Return a measure of how much of a model's context the message takes."""
    return sum(map(_characters, message.parts))


def weight(message: Message) -> int:
    """Return about how many bytes the message takes in a snapshot."""
    images = [part for part in message.parts if isinstance(part, Image)]
    images += (image for result in message.tool_results for image in result.images)
    image_bytes = sum(len(image.data) * 4 // 3 for image in images)
    return 130 + 40 * len(message.parts) + characters(message) + image_bytes


def _characters(part: Part) -> int:
    if isinstance(part, ToolResult):
        return len(part.content) + IMAGE_CHARACTERS * len(part.images)
    if isinstance(part, Text):
        return len(part.text)
    if isinstance(part, Image):
        return IMAGE_CHARACTERS
    return len(repr(part))


def _images(stored: Iterable[list[str]]) -> tuple[Image, ...]:
    return tuple(Image(base64.b64decode(data), media_type) for media_type, data in stored)
