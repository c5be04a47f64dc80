"""The right to chat is not the right to approve, to signal or to read an exception."""

import json
from contextlib import asynccontextmanager

import httpx2
import pytest
from pydantic import BaseModel, field_validator

from harness import Agent, ask_user, subtask, tool, wait_for_signal, workflow
from harness.models import ModelError, ModelResponse, Text
from harness.testing import ScriptedModel, call
from harness.web import Grant, chat_app
from tests.support.agents import pending
from tests.support.waiting import events_of

SECRET = "postgres://app:hunter2@db"
CHAT_ONLY = pytest.mark.parametrize(
    "authorize",
    ["public", lambda access: Grant("ada")],
    ids=["public", "plain grant"],
)


@tool(approval=True)
def refund() -> str:
    return "refunded"


@tool
def look_up() -> str:
    raise ConnectionError(SECRET)


@workflow
async def hooked():
    return await wait_for_signal("paid")


def line(request):
    return {
        "refund": call("refund"),
        "ask": call("ask_user", question="Which order?"),
        "tool": call("look_up"),
        "model": RuntimeError(SECRET),
        "provider": ModelError(SECRET),
        "sub-task": call("subtask", tasks=["model"]),
        "one of two sub-tasks": call("subtask", tasks=["model", "hello"]),
        "cut off": ModelResponse((Text("The first"),), stop="length"),
    }.get(request.messages[-1].text, '{"total": 1}')


class Invoice(BaseModel):
    total: int

    @field_validator("total")
    @classmethod
    def check_in_database(cls, total):
        raise ConnectionError(SECRET)


@pytest.fixture
def serve(runtime):
    @asynccontextmanager
    async def serving(authorize, **options):
        tools = [refund, look_up, ask_user, subtask]
        agent = Agent("shop", model=ScriptedModel(then=line), tools=tools, **options)
        async with runtime(agent, hooked) as running:
            app = chat_app(running, agent, authorize=authorize)
            transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
            async with httpx2.AsyncClient(transport=transport, base_url="http://test") as http:
                yield running, await running.session(agent, id="s"), http

    return serving


async def chat(http, text):
    """Return all that the client can read after it has sent this."""
    stream = await http.post("/", json={"sessionId": "s", "text": text})
    history = await http.get("/history", params={"sessionId": "s"})
    assert (stream.status_code, history.status_code) == (200, 200)
    return stream.text, history.text


@CHAT_ONLY
async def test_a_customer_cannot_settle_their_own_refund(serve, authorize):
    async with serve(authorize) as (_, session, http):
        await session.send("refund")
        [request] = await pending(session)
        body = {"sessionId": "s", "callId": request.call_id, "text": "approved"}
        for path, status in {"/approve": 403, "/deny": 403, "/answer": 400}.items():
            assert (await http.post(path, json=body)).status_code == status
        assert await session.approvals() == [request]
        assert await events_of(session, "intent") != []
        assert await events_of(session, "answered") == []


@CHAT_ONLY
async def test_a_customer_can_answer_a_question(serve, authorize):
    async with serve(authorize) as (_, session, http):
        turn = await session.send("ask")
        [request] = await pending(session)
        await http.post("/answer", json={"sessionId": "s", "callId": request.call_id, "text": "7"})
        await turn.result(30)
        assert (await session.messages())[2].tool_results[0].content == "7"


@pytest.mark.parametrize(
    ("grant", "status"),
    [(Grant(), 403), (Grant(can_approve=True), 403), (Grant(can_signal=True), 200)],
)
async def test_a_signal_needs_its_own_right(serve, grant, status):
    async with serve(lambda access: grant) as (running, _, http):
        run = await running.start(hooked, id="w")
        response = await http.post("/signal?runId=w&name=paid", json="from the client")
        await run.signal("paid", "from the bank")
        assert response.status_code == status
        assert (await run.result(30) == "from the client") == (status == 200)


@pytest.mark.parametrize("can_see_errors", [False, True])
@pytest.mark.parametrize(
    "source",
    ["tool", "model", "provider", "sub-task", "one of two sub-tasks", "validator"],
)
async def test_exception_text_is_shown_only_by_grant(serve, source, can_see_errors):
    grant = Grant(can_approve=True, can_signal=True, can_see_errors=can_see_errors)
    output = Invoice if source == "validator" else None
    async with serve(lambda access: grant, output=output) as (_, _, http):
        stream, history = await chat(http, source)
    assert (SECRET in stream + history) == can_see_errors
    if source == "one of two sub-tasks":
        [result] = json.loads(history)["messages"][2]["toolResults"]
        assert json.loads(result["text"])[1]["answer"] == '{"total": 1}'


async def test_an_exception_of_the_application_is_not_in_the_response(serve):
    def authorize(access):
        raise ConnectionError(SECRET)

    async with serve(authorize) as (_, _, http):
        response = await http.post("/", json={"text": "hello"})
    assert (response.status_code, SECRET in response.text) == (500, False)


async def test_a_reply_that_was_cut_off_is_not_shown_as_finished(serve):
    async with serve("public") as (_, _, http):
        stream, history = await chat(http, "cut off")
    assert '"type":"error","code":"IncompleteReply"' in stream
    assert [message["stop"] for message in json.loads(history)["messages"]] == [None, "length"]


def test_a_right_is_true_or_false():
    with pytest.raises(TypeError, match="can_approve"):
        Grant(can_approve="false")
