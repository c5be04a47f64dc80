"""What goes into a request, and what is read from its stream."""

import asyncio
import json

import pytest

from harness.models import Opaque, Text, ToolCall, Usage
from tests.models.conversation import answered, ask, said, user
from tests.support.model_server import Call, Cut, Pause, Raw, Reply, Thinking, Tokens


async def test_text_calls_and_usage(model, server):
    calls = Call("look", {"what": "süß 🎉"}, id="a"), Call("look", id="b")
    server.script(
        Reply(Thinking("Not shown."), "Let me see.", *calls, tokens=Tokens(100, 7, 60, 30))
    )
    pieces = []
    response = await ask(model, on_text=pieces.append, instructions="Be brief.")
    assert pieces == ["Let", " me", " see."]
    assert [part for part in response.parts if not isinstance(part, Opaque)] == [
        Text("Let me see."),
        ToolCall("a", "look", calls[0].text),
        ToolCall("b", "look", "{}"),
    ]
    assert (response.usage, response.stop) == (Usage(100, 7, 60, 30), "end")
    sent = json.dumps(server.requests[0].body)
    assert "Be brief." in sent and "Look something up." in sent


@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_why_it_stopped(model, server, stop):
    server.script(Reply("Well", stop=stop))
    response = await ask(model)
    assert (said(response).text, response.stop) == ("Well", stop)


@pytest.mark.parametrize(("written", "stored"), [('{"what": "ab', '{"what": "ab'), ("", "{")])
async def test_a_call_that_is_cut_off_is_never_completed_by_guess(model, server, written, stored):
    server.script(Reply(Call("look", written), stop="length"))
    assert [call.arguments for call in said(await ask(model)).tool_calls] == [stored]


async def test_a_refused_reply_calls_nothing(model, server):
    server.script(Reply(Thinking("Hm."), Call("look"), stop="refusal"), "Fine.")
    message = said(await ask(model))
    assert message.tool_calls == []
    await ask(model, user("Hi"), message, user("Something else"))
    assert server.refusals == []


async def test_settings_pass_through(model, server):
    server.script("Hello")
    extras = {
        "extra_headers": {"x-team": "ops"},
        "extra_query": {"v": "1"},
        "extra_body": {"service_tier": "auto"},
    }
    await ask(model, metadata={"user_id": "u"}, stream=False, **extras)
    [request] = server.requests
    assert (request.body["metadata"], request.body["service_tier"]) == ({"user_id": "u"}, "auto")
    assert (request.headers["x-team"], request.query) == ("ops", "v=1")


async def test_settings_about_tools_are_left_out_when_there_are_none(model, server):
    server.script("Hello")
    await ask(model, tools=(), tool_choice="auto", parallel_tool_calls=False)
    assert not {"tools", "tool_choice", "parallel_tool_calls"} & server.requests[0].body.keys()


async def test_anthropic_max_tokens_and_server_tools(models, server):
    server.then, model = "Hello", models.get("anthropic/m")
    await ask(model)
    await ask(model, thinking={"type": "enabled", "budget_tokens": 40_000})
    await ask(model, max_tokens=5, tools=())
    assert [request.body["max_tokens"] for request in server.requests] == [32_000, 48_000, 5]
    await ask(model, extra_body={"tools": [{"type": "web_search_20250305", "name": "web_search"}]})
    assert [tool["name"] for tool in server.requests[-1].body["tools"]] == ["look", "web_search"]


async def test_responses_stores_nothing_and_keeps_optional_parameters(models, server):
    server.script("Hello")
    await ask(models.get("openai/m"), include=["message.output_text.logprobs"])
    body = server.requests[0].body
    assert (body["store"], body["tools"][0]["strict"]) == (False, False)
    assert body["include"] == ["message.output_text.logprobs", "reasoning.encrypted_content"]


async def test_none_removes_a_default(models, server):
    server.script("Hello")
    assert (await ask(models.get("openai-chat/m"), stream_options=None)).usage == Usage()
    assert "stream_options" not in server.requests[0].body


async def test_a_cancelled_call_leaves_the_client_usable(model, server):
    server.script(Reply("Hel", Pause(), "lo"), "Again")
    started = asyncio.Event()
    task = asyncio.create_task(ask(model, on_text=lambda text: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert said(await ask(model)).text == "Again"


def chunk(reason=None, **delta):
    return Raw({"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})


def fragment(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


ONE, TWO = '{"what": "1"}', '{"what": "2"}'


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment("look", ONE, id="a"), fragment("look", TWO, id="b")],
        [fragment("look", ONE, index=0, id="a"), fragment("look", TWO, index=0, id="b")],
        [fragment("look", ONE, index=0), fragment("look", TWO, index=0)],
        [fragment("look", {"what": "1"}, index=0), fragment("look", {"what": "2"}, index=1)],
        [
            fragment("look", index=0),
            fragment("look", index=1),
            fragment(None, TWO, index=1),
            fragment("", ONE, index=0),
        ],
        [fragment("look", text, index=0, id="a") for text in (ONE[:4], ONE[4:])]
        + [fragment("look", TWO, index=1)],
    ],
    ids=["no index", "one index", "no ids", "objects", "interleaved", "repeated name"],
)
async def test_how_compatible_servers_stream_calls(models, server, fragments):
    server.script(Reply(*fragments))
    calls = said(await ask(models.get("openai-chat/m"))).tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("look", ONE), ("look", TWO)]


async def test_a_chat_calls_own_id_and_signature_go_back_to_its_model_only(models, server):
    id, signed = "functions.look:0/" + "s" * 50, {"google": {"thought_signature": "abc"}}
    server.script(
        Reply(Call("look", id=id), fragment(index=0, extra_content=signed)), "Done", "Done"
    )
    messages = [user("Hi"), *answered(*(await ask(models.get("openai-chat/m"))).parts)]
    await ask(models.get("openai-chat/m"), *messages)
    await ask(models.get("openai-chat/other"), *messages)
    [own], [other] = (request.transcript[1]["tool_calls"] for request in server.requests[1:])
    assert (own["id"], own["extra_content"]) == (id, signed)
    assert other["id"] != id and "extra_content" not in other


async def test_a_chat_reply_that_came_whole_survives_a_cut(models, server):
    server.script(Reply(chunk(content=[{"type": "text", "text": "Hello"}]), chunk("stop"), Cut()))
    assert said(await ask(models.get("openai-chat/m"))).text == "Hello"


async def test_a_refusal_in_words_is_the_text(models, server):
    item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "refusal", "refusal": "No."}],
    }
    done = Raw({"type": "response.output_item.done", "output_index": 0, "item": item})
    server.script(Reply(chunk(refusal="No.")), Reply(done))
    for name in ("openai-chat/m", "openai/m"):
        response = await ask(models.get(name))
        assert (response.parts, response.stop) == ((Text("No."),), "refusal")


async def test_anthropic_blocks_that_stream_are_put_together(models, server):
    def block(index, start, *deltas):
        yield Raw({"type": "content_block_start", "index": index, "content_block": start})
        yield from (
            Raw({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas
        )

    search = server.make(
        "m", {"type": "server_tool_use", "id": "srvtoolu_1", "name": "s", "input": {"what": "1"}}
    )
    novel = server.make("m", {"type": "novel", "content": "ab", "extra": None})
    pieces = [{"type": "input_json_delta", "partial_json": text} for text in (ONE[:4], ONE[4:])]
    cited = {"type": "citations_delta", "citation": {"url": "u"}}
    reply = Reply(
        *block(0, {**search, "input": {}}, *pieces),
        *block(
            1,
            {**novel, "content": None},
            *({"type": "novel_delta", "content": text} for text in "ab"),
        ),
        *block(2, {"type": "text", "text": ""}, cited, {"type": "text_delta", "text": "So."}),
    )
    server.script(reply, "Done")
    model = models.get("anthropic/m")
    await ask(model, user("Hi"), said(await ask(model)), user("More"))
    text = {"type": "text", "text": "So.", "citations": [{"url": "u"}]}
    assert server.requests[1].transcript[1]["content"] == [search, novel, text]
