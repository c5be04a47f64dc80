"""Claude Code, over the JSON lines that its SDK speaks. A `PreToolUse` hook is the gate."""

import json
import re
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Unpack

from harness.adapters.peer import Peer, talking
from harness.adapters.process import wires
from harness.adapters.process.agent import Options, program_agent
from harness.adapters.process.bridge import Bridge
from harness.adapters.process.program_kind import Conversation, ProgramKind
from harness.adapters.strays import Strays
from harness.agents.agent import Agent
from harness.models import Image
from harness.models.transcript import Json

_SERVER = "python"
_PREFIX = f"mcp__{_SERVER}__"
_SUMMARY_REQUEST = "CRITICAL: Respond with TEXT ONLY"
_PATIENCE_SECONDS = 2_000_000
"""Nearly the most that a JavaScript timer takes. The limits that count are the worker's."""
_ENVIRONMENT = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_TELEMETRY": "1",
    "DISABLE_ERROR_REPORTING": "1",
    "DISABLE_AUTOUPDATER": "1",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",
    "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",
    "ENABLE_TOOL_SEARCH": "false",
    # Neither its notes nor the effect of a `cd` would outlast a crash.
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",
    **dict.fromkeys(
        ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "MCP_TOOL_TIMEOUT"),
        f"{_PATIENCE_SECONDS}000",
    ),
}


def claude_code(
    name: str, *, model: str, program: str | Path | None = None, **options: Unpack[Options]
) -> Agent:
    """Claude Code as an agent. `program` is found on PATH by default."""
    return program_agent(_ClaudeCode(program), name, model, **options)


class _ClaudeCode(ProgramKind):
    title = "Claude Code"
    version = "2.1.358"
    how_to_install = f"Install it: npm install -g @anthropic-ai/claude-code@{version}"
    providers = ("anthropic",)
    builtins = ("Bash", "Read", "Edit", "Write", "Glob", "Grep", "NotebookEdit")
    read_only = ("Read", "Glob", "Grep")

    def __init__(self, program: str | Path | None) -> None:
        self._program = program

    def command(self) -> list[str]:
        return [self.find("claude", self._program)]

    def tool_name(self, called: str) -> str:
        return called.removeprefix(_PREFIX)

    def is_aside(self, request: Mapping[str, Any]) -> bool:
        """It asks for a summary with the tools still on offer, so as to share the turn's cache."""
        said = [each["content"] for each in request["messages"] if each["role"] == "user"][-1]
        last = said if isinstance(said, str) else said[-1].get("text", "")
        return super().is_aside(request) or last.startswith(_SUMMARY_REQUEST)

    @asynccontextmanager
    async def open(self, bridge: Bridge) -> AsyncIterator[Conversation]:
        saved = b"".join(bridge.saved)
        found = re.search(rb'"sessionId":"([0-9a-f-]{36})"', saved)
        id = found[1].decode() if found else str(uuid.uuid4())
        path = f".claude/projects/-workspace/{id}.jsonl"
        await bridge.write({path: saved} if saved else {})
        servers = {_SERVER: {"type": "sdk", "name": _SERVER}} if bridge.tools else {}
        options = [
            "--input-format=stream-json",
            "--output-format=stream-json",
            "--verbose",
            f"--model={bridge.model}",
        ]
        options += [
            f"--resume={id}" if saved else f"--session-id={id}",
            f"--tools={','.join(self.builtins)}",
        ]
        # Settings in the workspace could name hooks and servers, which would run with no gate.
        options += [
            "--setting-sources=",
            "--strict-mcp-config",
            f"--mcp-config={json.dumps({'mcpServers': servers})}",
        ]
        options += [
            "--permission-mode=dontAsk",
            "--disable-slash-commands",
            "--system-prompt-snapshot=off",
        ]
        env = {**_ENVIRONMENT, "ANTHROPIC_BASE_URL": bridge.url, "ANTHROPIC_API_KEY": bridge.token}
        async with talking(bridge.spawn([*self.command(), *options], env)) as peer:
            conversation = _Conversation(bridge, peer, path, len(saved))
            await conversation.initialize()
            yield conversation


class _Conversation:
    def __init__(self, bridge: Bridge, peer: Peer, path: str, restored: int) -> None:
        self._bridge, self._peer, self._path, self._restored = bridge, peer, path, restored
        self._commands: dict[str, Strays] = {}

    async def initialize(self) -> None:
        hook = {"hookCallbackIds": ["gate"], "timeout": _PATIENCE_SECONDS, "onFailure": "block"}
        hooks = {"PreToolUse": [hook]}
        request = {
            "subtype": "initialize",
            "hooks": hooks,
            "appendSystemPrompt": self._bridge.instructions,
        }
        self._peer.send({"type": "control_request", "request_id": "initialize", "request": request})
        said = (await self._until("control_response"))["response"]
        if not said.get("response", {}).get("hook_on_failure_supported"):
            raise RuntimeError(
                said.get("error") or "This version would run a tool whose gate has failed."
            )

    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        sources = [
            {"type": "base64", "media_type": image.media_type, "data": image.base64}
            for image in images
        ]
        content: list[Json] = [{"type": "image", "source": source} for source in sources]
        content += [{"type": "text", "text": text}] if text else []
        # With `client_composed`, it takes neither /commands nor @paths from the text.
        self._peer.send(
            {
                "type": "user",
                "message": {"role": "user", "content": content},
                "client_composed": True,
            }
        )
        if (result := await self._until("result"))["is_error"]:
            raise RuntimeError(result.get("result") or result.get("errors"))

    async def export(self) -> bytes:
        await self._peer.finish()
        return (await self._bridge.read(self._path))[self._restored :]

    async def _until(self, kind: str) -> Json:
        while (message := await self._peer.receive())["type"] != kind:
            if message["type"] == "control_request":
                self._answer(message["request_id"], message["request"])
            elif message["type"] == "user":
                for id, result in wires.results_in({"messages": [message["message"]]}).items():
                    if strays := self._commands.pop(id, None):
                        strays.end()
                    self._bridge.report(id, result.content, is_error=result.is_error)
        return message

    def _answer(self, id: str, request: Json) -> None:
        def response(subtype: str, **fields: object) -> Json:
            return {
                "type": "control_response",
                "response": {"subtype": subtype, "request_id": id, **fields},
            }

        async def reply() -> Json:
            handle = {"hook_callback": self._gate, "mcp_message": self._serve}[request["subtype"]]
            return response("success", response=await handle(request))

        self._peer.answer(reply, lambda error: response("error", error=error))

    async def _gate(self, request: Json) -> Json:
        id, name = request["tool_use_id"], request["input"]["tool_name"]
        decision = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
        if not name.startswith(_PREFIX) and (told := await self._bridge.gate(id)) is not None:
            decision |= {"permissionDecision": "deny", "permissionDecisionReason": told.content}
        elif name == "Bash":
            self._commands[id] = Strays(self._peer.pid)
        return {"hookSpecificOutput": decision}

    async def _serve(self, request: Json) -> Json:
        """The Python tools, as an MCP server."""
        message, result = request["message"], dict[str, Any]()
        match message.get("method"):
            case "initialize":
                result = {
                    "protocolVersion": message["params"]["protocolVersion"],
                    "capabilities": {"tools": {}},
                }
                result["serverInfo"] = {"name": _SERVER, "version": "1"}
            case "tools/list":
                result["tools"] = [
                    {
                        "name": tool.name,
                        "description": tool.description,
                        "inputSchema": tool.parameters,
                    }
                    for tool in self._bridge.tools
                ]
            case "tools/call":
                told = await self._bridge.gate(message["params"]["_meta"]["claudecode/toolUseId"])
                assert told is not None
                result = {
                    "content": [{"type": "text", "text": told.content}],
                    "isError": told.is_error,
                }
        return {"mcp_response": {"jsonrpc": "2.0", "id": message.get("id", 0), "result": result}}
