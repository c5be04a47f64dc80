"""Short ways to write a request."""

import pytest

from harness.models import Message, ModelError, ModelRequest, Text, ToolResult, ToolSpec

LOOK = ToolSpec(
    "look", "Look something up.", {"type": "object", "properties": {"what": {"type": "string"}}}
)


def user(text):
    return Message("user", (Text(text),))


def assistant(*parts):
    return Message(
        "assistant", tuple(Text(part) if isinstance(part, str) else part for part in parts)
    )


def answered(*parts, content="found"):
    """An assistant message, and the results of its calls."""
    message = assistant(*parts)
    return [
        message,
        Message("tool", tuple(ToolResult(call.id, content) for call in message.tool_calls)),
    ]


async def ask(
    model,
    *messages,
    tools=(LOOK,),
    instructions="",
    on_text=lambda text: None,
    purpose="reply",
    **settings,
):
    return await model.respond(
        ModelRequest(instructions, messages or [user("Hi")], tools, settings, purpose), on_text
    )


async def error_of(model, *messages, **options):
    with pytest.raises(ModelError) as caught:
        await ask(model, *messages, **options)
    return caught.value


def said(response):
    return Message("assistant", response.parts)
