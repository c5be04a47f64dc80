"""Text and images, as a message or a tool's result is stored."""

import base64
from collections.abc import Iterable
from typing import Any

from harness.client.messages import pack_input
from harness.errors import Unencodable, describe
from harness.log.codec import Packed, unpack
from harness.log.events import Input
from harness.models import Image, Message, Part, Text, ToolResult
from harness.replay.calls import CallError
from world import Invalid

IMAGE_CHARACTERS = 6000
"""What an image counts as, where tokens are estimated from characters."""


def pack_message(text: str, images: Iterable[Image]) -> tuple[Packed, list[list[str]] | None]:
    pictures = list(images) if isinstance(images, Iterable) else [images]
    if not all(isinstance(image, Image) for image in pictures):
        raise Invalid("images= takes a list of harness.Image.")
    if not isinstance(text, str) or not (text.strip() or pictures):
        raise Invalid("A message must be a string with some text in it.")
    stored = [[image.media_type, image.base64] for image in pictures]
    pack_input("The message", [text, stored])
    return pack_input("The message", text), stored or None


def user_message(sent: Input) -> Message:
    text = unpack(sent.text)
    return Message("user", (*_images(sent.images or ()), *([Text(text)] if text else [])))


def tool_output(tool: str, value: object) -> Any:
    """A string as it is, images as images, and anything else as JSON."""
    from pydantic_core import to_json

    items = list(value) if isinstance(value, list | tuple) else [value]
    if images := [[item.media_type, item.base64] for item in items if isinstance(item, Image)]:
        texts = [tool_output(tool, item) for item in items if not isinstance(item, Image)]
        return {"text": "\n".join(map(str, texts)), "images": images}
    try:
        return value if isinstance(value, str) else to_json(value).decode()
    except Exception as error:
        message = f"The tool {tool!r} ran, but its result cannot be stored. {describe(error)}"
        raise CallError(Unencodable.__name__, message) from None


def tool_result(call_id: str, value: Packed) -> ToolResult:
    output = unpack(value)
    if isinstance(output, str):
        return ToolResult(call_id, output)
    return ToolResult(call_id, output["text"], output.get("is_error", False), _images(output.get("images", ())))


def characters(message: Message) -> int:
    """A measure of how much of a model's context it takes."""
    return sum(map(_characters, message.parts))


def weight(message: Message) -> int:
    """About the bytes that it takes in a snapshot."""
    images = [image for part in message.parts for image in getattr(part, "images", [part]) if isinstance(image, Image)]
    return 130 + 40 * len(message.parts) + characters(message) + sum(len(image.data) * 4 // 3 for image in images)


def _characters(part: Part) -> int:
    if isinstance(part, ToolResult):
        return len(part.content) + IMAGE_CHARACTERS * len(part.images)
    if isinstance(part, Text):
        return len(part.text)
    return IMAGE_CHARACTERS if isinstance(part, Image) else len(repr(part))


def _images(stored: Iterable[list[str]]) -> tuple[Image, ...]:
    return tuple(Image(base64.b64decode(data), media_type) for media_type, data in stored)
