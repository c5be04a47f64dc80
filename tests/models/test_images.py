"""Images from a user and from a tool reach each API where it takes them."""

import json

import pytest

from harness.models import Image, Message, Text, ToolCall, ToolResult
from tests.models.conversation import LOOK, ask, assistant, error_of, user
from tests.models.test_server import post
from tests.support.model_server import png

ONE, TWO, THREE = (Image(png(width)) for width in (1, 2, 3))
CALLS = assistant(ToolCall("a", "look", "{}"), ToolCall("b", "look", "{}"))


def results(is_error=False):
    return Message(
        "tool",
        (ToolResult("a", "", is_error, (ONE, TWO)), ToolResult("b", "found", images=(THREE,))),
    )


async def test_a_users_images_keep_their_place_and_need_no_text(model, server):
    server.then = "Fine."
    await ask(
        model,
        Message("user", (ONE,)),
        assistant("Seen"),
        Message("user", (TWO, Text("Next"), THREE)),
    )
    sent = json.dumps(server.requests[0].transcript)
    places = [sent.index(each) for each in (ONE.base64, "Seen", TWO.base64, "Next", THREE.base64)]
    assert (
        places == sorted(places)
        and "empty message" not in sent
        and len(server.requests[0].transcript) == 3
    )


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.parametrize("tools", [(LOOK,), ()], ids=["tools", "in words"])
async def test_a_tools_images_are_sent_once_and_tied_to_their_call(
    model, provider, server, tools, is_error
):
    server.then = "Fine."
    await ask(model, user("Hi"), CALLS, results(is_error), user("And?"), tools=tools)
    sent = json.dumps(server.requests[0].transcript)
    assert [sent.count(each.base64) for each in (ONE, TWO, THREE)] == [
        1,
        1,
        1,
    ] and "no output" not in sent
    is_moved = not tools or provider == "openai-chat" or (provider == "anthropic" and is_error)
    assert (
        (sent.index("found") < sent.index(ONE.base64)) == ("Images from call a" in sent) == is_moved
    )


async def test_an_image_that_is_not_what_it_claims_is_rejected(model):
    for image in (Image(png(), "image/jpeg"), Image(b"BM", "image/bmp")):
        error = await error_of(model, Message("user", (image,)))
        assert error.rejected and not error.too_long


async def test_limits_on_all_the_images_are_an_overflow_and_those_on_one_are_not(models):
    cases = [[ONE] * 101, [Image(png(2001)), *[ONE] * 20], [Image(png(8001))]]
    errors = [
        await error_of(models.get("anthropic/m"), Message("user", tuple(images)))
        for images in cases
    ]
    assert [(error.rejected, error.too_long) for error in errors] == [
        (True, True),
        (True, True),
        (True, False),
    ]


async def test_the_server_refuses_an_image_in_the_wrong_place(model, provider, server):
    server.then = "Fine."
    await ask(model, Message("user", (ONE,)), CALLS, results())
    body, sent = server.requests[0].body, server.requests[0].transcript
    if provider == "anthropic":
        sent[2]["content"][0]["is_error"] = True
    elif provider == "openai":
        sent[0]["role"] = "assistant"
    else:
        sent[2]["content"] = sent[0]["content"]
    status, text = post(server, provider, json.dumps(body))
    assert status == 400 and any(
        words in text for words in ("`is_error`", "input_image", "role 'user'")
    )
