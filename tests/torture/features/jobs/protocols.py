"""Requests in the three protocols, which are sent again to any server until they are answered."""

import json

import httpx2
from starlette.routing import Mount

from harness.web import Grant, ag_ui_app, ai_sdk_app, mcp_app
from tests.torture.features.kind import Kind
from tests.torture.features.shop import cashier, order
from tests.torture.features.verdict import judge_call, judge_chat


def authorize(access):
    return Grant(by="tester", can_see_errors=True)


class _Chat(Kind):
    def definitions(self):
        return [cashier]

    def judge(self, job, effects, outcome):
        return judge_chat(effects, outcome)


class AiSdk(_Chat):
    def routes(self, runtime):
        return [Mount("/ai-sdk", ai_sdk_app(runtime, cashier, authorize=authorize, sdk_version=7))]

    async def do(self, client, job):
        """Return the text that its stream ended with, and the text that a later resume gives."""
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": job}]}
        sent = await client.post(_ai_sdk_text, "/ai-sdk/", json={"id": job, "messages": [message]})
        return {"result": sent, "resumed": await client.get(_ai_sdk_text, f"/ai-sdk/{job}/stream")}


class AgUi(_Chat):
    def routes(self, runtime):
        return [Mount("/ag-ui", ag_ui_app(runtime, cashier, authorize=authorize))]

    async def do(self, client, job):
        """Return the text that its run ended with, and that of a later run with no message."""
        run = {"threadId": job, "runId": "r", "messages": [], "tools": [], "context": []}
        run |= {"state": {}, "forwardedProps": {}}
        messages = [{"id": "m", "role": "user", "content": job}]
        sent = await client.post(_ag_ui_text, "/ag-ui/", json=run | {"messages": messages})
        return {"result": sent, "resumed": await client.post(_ag_ui_text, "/ag-ui/", json=run)}


class Mcp(Kind):
    def definitions(self):
        return [order]

    def routes(self, runtime):
        return [Mount("/mcp", mcp_app(runtime, [order], authorize=authorize, wait=2))]

    async def do(self, client, job):
        """Return the call's result, which is asked for by the call's id while it is working."""
        report = await _call_tool(client, "order", job=job, idempotency_key=job)
        while report["status"] == "working":
            report = await _call_tool(client, "get_call_result", call_id=report["call_id"])
        again = await _call_tool(client, "order", job=job, idempotency_key=job)
        return {"result": report.get("result", ""), "resumed": again.get("result", "")}

    def judge(self, job, effects, outcome):
        return judge_call(effects, outcome)


async def _call_tool(client, name, **arguments):
    call = {"name": name, "arguments": arguments}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    return await client.post(_mcp_report, "/mcp/", json=body)


def _events(response):
    lines = response.raise_for_status().text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def _ai_sdk_text(response):
    if response.status_code == httpx2.codes.NO_CONTENT:
        return ""
    text = ""
    for chunk in _events(response):
        match chunk["type"]:
            case "reset-step":
                text = ""
            case "text-delta":
                text += chunk["delta"]
            case "finish":
                return text
    return None


def _ag_ui_text(response):
    text = ""
    for event in _events(response):
        match event["type"]:
            case "MESSAGES_SNAPSHOT":
                answers = [each for each in event["messages"] if each["role"] == "assistant"]
                text = "".join(each.get("content") or "" for each in answers)
            case "TEXT_MESSAGE_CONTENT":
                text += event["delta"]
            case "RUN_FINISHED":
                return text
    return None


def _mcp_report(response):
    return response.raise_for_status().json().get("result", {}).get("structuredContent")
