"""A real eve app, against the strict model server."""

import asyncio
import base64
import json
import socket
import subprocess
from contextlib import contextmanager

import aiohttp
import pytest

from conformance.servers import conda, npm
from harness import Runtime, tool
from harness.adapters.eve import ToolBridge, eve_agent
from tests.adapters.isolated import asked, eventually, results, run_isolated
from tests.support.agents import failure
from tests.support.model_server import KEY, Call, ModelServer, Pause, Reply
from world import Invalid

# The scenario has a network of its own, so fixed ports are free.
PORT, BRIDGE = 2000, ToolBridge(2001, "a-token-for-the-tests")
URL, HEADERS = (
    f"http://127.0.0.1:{PORT}",
    {"authorization": f"Basic {base64.b64encode(b'us:secret').decode()}"},
)
FILES = {
    "package.json": '{"name": "shop", "type": "module", "dependencies": {"eve": "1.9.0"}}',
    "agent/instructions.md": "Answer as a shopkeeper.",
    "agent/agent.ts": """
        import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
        import { defineAgent } from "eve";
        const { MODEL_URL: baseURL, MODEL_KEY: apiKey } = process.env;
        const settings = { name: "mock", baseURL, apiKey, includeUsage: true };
        const model = createOpenAICompatible(settings)("m");
        export default defineAgent({
          model, modelContextWindowTokens: 100000, defaultTools: false,
        });
    """,
    "agent/channels/eve.ts": """
        import { httpBasic } from "eve/channels/auth";
        import { eveChannel } from "eve/channels/eve";
        export default eveChannel({ auth: [httpBasic({ username: "us", password: "secret" })] });
    """,
    "agent/tools/hours.ts": """
        import { defineTool } from "eve/tools";
        const inputSchema = { type: "object", properties: {} };
        const execute = () => "until dusk";
        export default defineTool({ description: "Opening hours.", inputSchema, execute });
    """,
}
refunds = []


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    refunds.append(order)
    return f"refunded {order}"


@contextmanager
def eve(home, node, modules, server):
    app = home / "app"
    for name, text in FILES.items():
        (app / name).parent.mkdir(parents=True, exist_ok=True)
        (app / name).write_text(text)
    BRIDGE.write_tools(app / "agent/tools", [refund])
    subprocess.run(["/bin/cp", "-a", modules, app], check=True)
    env = {"HOME": str(home), "PATH": str(node.parent), "EVE_TELEMETRY_DISABLED": "1"}
    env |= {
        "MODEL_URL": f"{server.url}/v1",
        "MODEL_KEY": KEY,
        "DURABLE_WORLD_BRIDGE_TOKEN": BRIDGE.token,
    }
    command = [node, app / "node_modules/.bin/eve"]
    subprocess.run([*command, "build"], cwd=app, env=env, check=True)
    with subprocess.Popen(
        [*command, "start", "--host", "127.0.0.1", "--port", str(PORT)], cwd=app, env=env
    ) as process:
        try:
            yield
        finally:
            process.kill()


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


async def turns(home, node, modules):
    agent = eve_agent("shop", URL, headers=HEADERS, tools=[refund], bridge=BRIDGE)
    with ModelServer() as server, eve(home, node, modules, server):
        await eventually(is_listening)
        server.script(
            Reply("Working.", Call("refund", {"order": "o-1"})),
            Reply(Call("hours")),
            "First reply.",
        )
        async with Runtime(agent, eve_agent("stranger", URL), poll=0.05) as runtime:
            session = await runtime.session("shop")
            turn = await session.send("Begin")
            request = await asked(session, turn)
            assert (request.tool, request.arguments, refunds) == ("refund", {"order": "o-1"}, [])
            await session.approve(request.call_id)
            assert "".join([chunk.text async for chunk in turn.stream()]) == "Working.First reply."
            reply = await turn.result(60)
            assert (reply.text, reply.usage.output_tokens) == ("First reply.", 15)
            assert [result.content for result in await results(session)] == [
                "refunded o-1",
                "until dusk",
            ]
            assert "refunded o-1" in json.dumps(server.requests[-1].transcript)

            assert "eve answered 401" in str(
                await failure(await (await runtime.session("stranger")).send("Hello"))
            )
            assert "a fork cannot go on" in str(
                await failure(await (await session.fork()).send("Or else"))
            )
            body = {"session": "other", "call": "c", "tool": "refund", "input": {"order": "o-9"}}
            for token, sent, status in (
                ("wrong", body, 401),
                (BRIDGE.token, [], 400),
                (BRIDGE.token, body, 409),
            ):
                url, headers = (
                    f"http://127.0.0.1:{BRIDGE.port}/call",
                    {"authorization": f"Bearer {token}"},
                )
                async with aiohttp.request("POST", url, json=sent, headers=headers) as response:
                    assert response.status == status

        async with Runtime(agent, poll=0.05) as runtime:
            session, pause = await runtime.session("shop", id=session.id), Pause()
            server.script(
                Reply(Call("refund", {"order": "o-2"})), "Second.", "Steered.", Reply("Half", pause)
            )
            turn = await session.send("Go on")
            request = await asked(session, turn)
            await session.send("And then", when_busy="steer")
            await session.deny(request.call_id, "Too late.")
            assert (await turn.result(60)).text == "Second.\n\nSteered."
            sent = json.dumps(server.requests[-1].transcript)
            assert [
                sent.count(text) for text in ("First reply.", "Go on", "Too late.", "And then")
            ] == [1, 1, 1, 1]

            turn = await session.send("Talk")
            await eventually(pause.reached.is_set)
            await turn.cancel()
            assert "cancelled" in str(
                (await asyncio.gather(turn.result(60), return_exceptions=True))[0]
            )
            theirs = (await session.messages())[1].parts[0].data["session"]

        async def has_cancelled():
            url = f"{URL}/eve/v1/session/{theirs}/stream?follow=false"
            async with aiohttp.request("GET", url, headers=HEADERS) as response:
                return '"outcome":"cancelled"' in await response.text()

        await eventually(has_cancelled)
        assert (refunds, len(server.requests), server.refusals) == (["o-1"], 7, [])


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_turns_with_bridged_tools(tmp_path, bubblewrap):
    modules = npm.install("eve", "eve@1.9.0", "ai@7.1.5", "@ai-sdk/openai-compatible@3.0.103")
    run_isolated(
        "tests.adapters.test_eve", turns, tmp_path, conda.install("nodejs", "24") / "node", modules
    )


def test_bad_options_are_refused():
    with pytest.raises(Invalid, match="URL"):
        eve_agent("shop", "shop.example")
    with pytest.raises(Invalid, match="through a bridge"):
        eve_agent("shop", URL, tools=[refund])
    with pytest.raises(Invalid, match="at least 16"):
        ToolBridge(2001, "short")
