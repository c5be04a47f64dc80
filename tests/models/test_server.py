"""The stand-in server: it is strict, it agrees with the SDKs' types, and other processes can use
it.
"""

import copy
import http.client
import json
import subprocess
import sys
import typing

from anthropic.types import RawMessageStreamEvent, message_create_params
from openai.types.chat import ChatCompletionChunk, completion_create_params
from openai.types.responses import ResponseStreamEvent, response_create_params
from pydantic import TypeAdapter

from tests.models.conversation import answered, ask, user
from tests.support.model_server import (
    KEY,
    Call,
    Redacted,
    Reply,
    Thinking,
    chat_api,
    messages_api,
    responses_api,
)

PATHS = {
    "anthropic": "/v1/messages",
    "openai": "/v1/responses",
    "openai-chat": "/v1/chat/completions",
}
REPLY = Reply(Thinking("Hm"), Redacted(), "So", Call("look", {"what": "x"}, id="ID"))


def post(server, provider, payload):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    try:
        connection.request("POST", PATHS[provider], payload, {"authorization": f"Bearer {KEY}"})
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


async def test_it_refuses_what_the_real_apis_refuse(model, provider, server):
    server.then = REPLY
    await ask(model, user("Hi"), *answered(*(await ask(model)).parts))
    body = server.requests[1].body
    valid, unanswered = json.dumps(body), copy.deepcopy(body)
    unanswered["input" if provider == "openai" else "messages"][-1] = {
        "role": "user",
        "content": "Hi",
    }
    edits = [
        ('"Hi"', '" "'),
        ('"Hi"', '"\\ud800"'),
        ('"ID"', '""'),
        ('"found"', '""'),
        ('"Hm"', '"Edited"'),
    ]
    edits += [('"ID"', f'"{"." * 65}"'), ('"look"', '"a.b"'), ('"model": "m"', '"model": "other"')]
    broken = [valid.replace(*edit) for edit in edits] + [
        json.dumps(unanswered),
        json.dumps({**body, "novel": 1}),
    ]
    assert post(server, provider, valid)[0] == 200
    assert [post(server, provider, payload)[0] for payload in broken] == [400] * len(broken)


def test_its_request_fields_are_the_sdks():
    for api, params in [
        (messages_api, message_create_params.MessageCreateParamsStreaming),
        (responses_api, response_create_params.ResponseCreateParamsStreaming),
        (chat_api, completion_create_params.CompletionCreateParamsStreaming),
    ]:
        assert set(api.FIELDS.split()) <= params.__annotations__.keys()


def test_its_events_fit_the_sdks_types(provider, server):
    server.then = REPLY
    body = {
        "model": "m",
        "stream": True,
        "input" if provider == "openai" else "messages": [{"role": "user", "content": "Hi"}],
    }
    body |= {
        "anthropic": {"max_tokens": 9},
        "openai-chat": {"stream_options": {"include_usage": True}},
    }.get(provider, {})
    lines = post(server, provider, json.dumps(body))[1].splitlines()
    events = [
        json.loads(line[6:])
        for line in lines
        if line.startswith("data: {") and '"ping"' not in line
    ]
    assert len(events) > 5
    for event in events:
        assert TypeAdapter(type_of(provider, event)).validate_python(event).to_dict() == event


def type_of(provider, event):
    """One member of the union, since building a validator for all of it takes seconds."""
    if provider == "openai-chat":
        return ChatCompletionChunk
    union = typing.get_args(
        RawMessageStreamEvent if provider == "anthropic" else ResponseStreamEvent
    )[0]
    members = typing.get_args(union)
    return next(
        each
        for each in members
        if event["type"] in typing.get_args(each.model_fields["type"].annotation)
    )


WORKER = """
import asyncio
from backends import open_world
from harness import Agent, Runtime

async def main():
    agent = Agent("ops", model="openai-chat/m")
    async with Runtime(agent, world=open_world("memory")) as runtime:
        turn = await (await runtime.session(agent)).send("Hi")
        print((await turn.result()).text)

asyncio.run(main())
"""


def test_another_process_finds_it_through_the_environment(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "inherited")
    server.script("Hello")
    command = [sys.executable, "-W", "error", "-c", WORKER]
    done = subprocess.run(
        command, env=server.environment(tmp_path), cwd=tmp_path, capture_output=True, timeout=120
    )
    assert (done.stdout, done.stderr) == (b"Hello\n", b"")
    assert "openai-organization" not in server.requests[0].headers
