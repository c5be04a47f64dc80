"""Clients of the three protocols, which send a request again to any server until it is answered."""

import asyncio
import json
import random
from contextlib import suppress

import httpx2


class WebClients:
    def __init__(self, rig, http):
        self._fleet = rig.fleet
        self._figures = rig.report.figures
        self._figures["requests sent again"] = 0
        self._http = http

    async def ai_sdk(self, job):
        """Return the text that its stream ended with, and the text that a later resume gives."""
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": job}]}
        sent = await self._insist(_ai_sdk_text, "/ai-sdk/", {"id": job, "messages": [message]})
        return {
            "result": sent,
            "resumed": await self._insist(_ai_sdk_text, f"/ai-sdk/{job}/stream"),
        }

    async def ag_ui(self, job):
        """Return the text that its run ended with, and that of a later run with no message."""
        run = {"threadId": job, "runId": "r", "messages": [], "tools": [], "context": []}
        run |= {"state": {}, "forwardedProps": {}}
        messages = [{"id": "m", "role": "user", "content": job}]
        sent = await self._insist(_ag_ui_text, "/ag-ui/", run | {"messages": messages})
        return {"result": sent, "resumed": await self._insist(_ag_ui_text, "/ag-ui/", run)}

    async def mcp(self, job):
        """Return the call's result, which is asked for by the call's id while it is working."""
        report = await self._call_tool("order", job=job, idempotency_key=job)
        while report["status"] == "working":
            report = await self._call_tool("get_call_result", call_id=report["call_id"])
        again = await self._call_tool("order", job=job, idempotency_key=job)
        return {"result": report.get("result", ""), "resumed": again.get("result", "")}

    async def _call_tool(self, name, **arguments):
        call = {"name": name, "arguments": arguments}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
        return await self._insist(_mcp_report, "/mcp/", body)

    async def _insist(self, read, path, body=None):
        """`read` returns None for an answer that is incomplete, or says that storage is down."""
        method = "POST"
        if body is None:
            method = "GET"
        while True:
            serving = self._fleet.serving()
            started = (each for each in self._fleet.effects() if each["name"] == "worker")
            urls = [each["url"] for each in started if each["pid"] in serving]
            if urls:
                with suppress(httpx2.TransportError):
                    url = random.choice(urls) + path
                    response = await self._http.request(method, url, json=body)
                    if response.status_code != httpx2.codes.SERVICE_UNAVAILABLE:
                        answer = read(response.raise_for_status())
                        if answer is not None:
                            return answer
                self._figures["requests sent again"] += 1
            await asyncio.sleep(0.2)


def _events(response):
    lines = response.text.splitlines()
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
    return response.json().get("result", {}).get("structuredContent")
