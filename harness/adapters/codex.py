"""Codex, over the JSON-RPC of its app server. Its requests for approval are the gate."""

import json
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Unpack

from harness.adapters import codex_queue
from harness.adapters.peer import Peer, talking
from harness.adapters.process.agent import Options, program_agent
from harness.adapters.process.bridge import HOME, PYTHON, Bridge
from harness.adapters.process.program_kind import Conversation, ProgramKind
from harness.adapters.strays import Strays
from harness.agents.agent import Agent
from harness.models import Image
from harness.models.transcript import Json
from harness.workspace.protocol import ROOT

_FEATURES_OFF = (
    *(
        "api_key_model_discovery",
        "apps",
        "browser_use",
        "code_mode",
        "code_mode_host",
        "computer_use",
    ),
    *(
        "daemon_auto_start",
        "enable_request_compression",
        "goals",
        "image_generation",
        "in_app_updates",
    ),
    *(
        "memories",
        "multi_agent",
        "plugins",
        "remote_plugin",
        "shell_snapshot",
        "skill_search",
        "sleep_tool",
    ),
    *("tool_suggest", "unbounded_connection_retries", "view_image"),
)
_CONFIG = f"""
model_provider = "proxy"
model_catalog_json = "{HOME}/models.json"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
agents.enabled = false
skills.include_instructions = false
skills.bundled.enabled = false
tools.experimental_request_user_input.enabled = false
# A trusted project could bring its own servers, and rules that let commands run unasked.
projects."{ROOT}".trust_level = "untrusted"
features = {{ {", ".join(f"{name} = false" for name in _FEATURES_OFF)} }}

[model_providers.proxy]
name = "proxy"
env_key = "PROXY_KEY"
wire_api = "responses"
supports_websockets = false
stream_idle_timeout_ms = 2_000_000_000
"""
_REQUIREMENTS = f"""
allow_managed_hooks_only = true
# Only as a requirement does this hold. Then a command ends with its call, and there is no ungated `write_stdin`.
features.unified_exec = false

[[hooks.PreToolUse]]
matcher = "^Bash$"

[[hooks.PreToolUse.hooks]]
type = "command"
command = {json.dumps(shlex.join([PYTHON, "-I", "-S", codex_queue.__file__, HOME]), ensure_ascii=False)}
timeout = 2_000_000
""".encode()
_DIRECT_CALLS: Json = {
    "tool_mode": None,
    "use_responses_lite": False,
    "supports_search_tool": False,
    "experimental_supported_tools": [],
}
"""Most of its models would call tools from inside JavaScript, under ids that no logged response
has.
"""


def codex(
    name: str, *, model: str, program: str | Path | None = None, **options: Unpack[Options]
) -> Agent:
    """Codex as an agent. `program` is found on PATH by default."""
    return program_agent(_Codex(program), name, model, **options)


class _Codex(ProgramKind):
    title = "Codex"
    version = "0.167.0"
    how_to_install = f"Install it: npm install -g @openai/codex@{version}"
    providers = ("openai",)
    builtins = ("exec_command", "apply_patch")
    read_only = ()

    def __init__(self, program: str | Path | None) -> None:
        self._program = program
        self._catalog = b""

    def command(self) -> list[str]:
        found = Path(self.find("codex", self._program))
        # From npm it is a script that starts the binary, and the sandbox may have no Node.
        if found.suffix == ".js":
            scopes = found.parents[1] / "node_modules/@openai", found.parents[2]
            found = next(
                (path for scope in scopes for path in scope.glob("codex-*/vendor/*/bin/codex")),
                found,
            )
        return [str(found)]

    def is_aside(self, request: Mapping[str, Any]) -> bool:
        about = json.loads(request.get("client_metadata", {}).get("x-codex-turn-metadata", "{}"))
        return super().is_aside(request) or about.get("request_kind", "turn") != "turn"

    @asynccontextmanager
    async def open(self, bridge: Bridge) -> AsyncIterator[Conversation]:
        self._catalog = self._catalog or await self._direct_models(bridge)
        config = f'{_CONFIG}base_url = "{bridge.url}/v1"\n'
        files = {
            ".codex/config.toml": config.encode(),
            "models.json": self._catalog,
            "required.toml": _REQUIREMENTS,
        }
        await bridge.write(files)
        command, mounts = (
            [*self.command(), "app-server"],
            {"/etc/codex/requirements.toml": "required.toml"},
        )
        # Its package has the ripgrep that its prompt tells the model to use.
        package = Path(command[0]).parents[1]
        expose = [str(package)] if (package / "codex-package.json").exists() else []
        async with talking(
            bridge.spawn(command, {"PROXY_KEY": bridge.token}, expose, mounts)
        ) as peer:
            conversation = _Conversation(bridge, peer)
            await conversation.initialize()
            yield conversation

    async def _direct_models(self, bridge: Bridge) -> bytes:
        async with bridge.spawn([*self.command(), "debug", "models", "--bundled"], {}) as process:
            models = json.loads((await process.communicate())[0])["models"]
        return json.dumps({"models": [model | _DIRECT_CALLS for model in models]}).encode()


class _Conversation:
    def __init__(self, bridge: Bridge, peer: Peer) -> None:
        self._bridge, self._peer = bridge, peer
        self._thread: Json = {}
        self._restored = 0
        self._calls: dict[str, Strays] = {}

    async def initialize(self) -> None:
        bridge, client = self._bridge, {"name": "durable-world", "version": "1"}
        await self._call(
            "initialize", {"clientInfo": client, "capabilities": {"experimentalApi": True}}
        )
        self._peer.send({"method": "initialized"})
        tools = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "inputSchema": tool.parameters,
            }
            for tool in bridge.tools
        ]
        # It is in a sandbox already. In its own, a command that is denied something would be run a
        # second time.
        settings: Json = {
            "approvalPolicy": "untrusted",
            "sandbox": "danger-full-access",
            "cwd": ROOT,
        }
        settings |= {"model": bridge.model, "developerInstructions": bridge.instructions or None}
        if not bridge.saved:
            started = await self._call(
                "thread/start", {**settings, "dynamicTools": tools, "historyMode": "legacy"}
            )
        else:
            # It takes the tools from the session's first line, and they may have changed since.
            exports = [each.partition(b"\n") for each in bridge.saved]
            first, _, rest = b"".join(lines for _, _, lines in exports).partition(b"\n")
            head = json.loads(first)
            head["payload"]["dynamic_tools"] = tools
            id, saved = head["payload"]["id"], json.dumps(head).encode() + b"\n" + rest
            await bridge.write(
                {f".codex/sessions/2000/01/01/rollout-2000-01-01T00-00-00-{id}.jsonl": saved}
            )
            self._restored = len(saved)
            started = await self._call(
                "thread/resume", {**settings, "threadId": id, "excludeTurns": True}
            )
            if json.loads(exports[-1][0]) != bridge.instructions:
                text = (
                    "These replace the developer's earlier "
                    f"instructions:\n{bridge.instructions or '(none)'}"
                )
                item = {
                    "type": "message",
                    "role": "developer",
                    "content": [{"type": "input_text", "text": text}],
                }
                await self._call("thread/inject_items", {"threadId": id, "items": [item]})
        self._thread = started["thread"]

    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        parts = [
            {"type": "image", "url": f"data:{image.media_type};base64,{image.base64}"}
            for image in images
        ]
        parts += [{"type": "text", "text": text}] if text else []
        await self._call("turn/start", {"threadId": self._thread["id"], "input": parts})
        while (message := await self._receive()).get("method") != "turn/completed":
            pass
        if (turn := message["params"]["turn"])["status"] != "completed":
            raise RuntimeError((turn.get("error") or {}).get("message", turn["status"]))

    async def export(self) -> bytes:
        """A line with the instructions comes first, as a resumed thread does not notice a change in
        them.
        """
        await self._peer.finish()
        lines = await self._bridge.read(self._thread["path"].removeprefix(f"{HOME}/"))
        return json.dumps(self._bridge.instructions).encode() + b"\n" + lines[self._restored :]

    async def _call(self, method: str, params: Json) -> Any:
        self._peer.send({"id": method, "method": method, "params": params})
        while (message := await self._receive()).get("id") != method:
            pass
        if "error" in message:
            raise RuntimeError(message["error"]["message"])
        return message["result"]

    async def _receive(self) -> Json:
        message = await self._peer.receive()
        if "id" in message and "method" in message:
            self._peer.answer(
                lambda: self._reply(message),
                lambda error: {"id": message["id"], "error": {"code": -32603, "message": error}},
            )
        elif message.get("method") == "item/completed":
            item = message["params"]["item"]
            if strays := self._calls.pop(item["id"], None):
                strays.end()
                self._bridge.report(
                    item["id"], _outcome(item), is_error=item["status"] != "completed"
                )
            if item["type"] in ("commandExecution", "fileChange"):
                await self._bridge.write({codex_queue.note_of(item["id"]): codex_queue.DONE})
        return message

    async def _reply(self, request: Json) -> Json:
        params, result = request["params"], dict[str, Any]()
        match request["method"]:
            case "item/commandExecution/requestApproval" | "item/fileChange/requestApproval":
                await self._bridge.write({codex_queue.note_of(params["itemId"]): codex_queue.ASKED})
                if may_run := await self._bridge.gate(params["itemId"]) is None:
                    self._calls[params["itemId"]] = Strays(self._peer.pid)
                result = {"decision": "accept" if may_run else "decline"}
            case "item/tool/call":
                told = await self._bridge.gate(params["callId"])
                assert told is not None
                result = {
                    "success": not told.is_error,
                    "contentItems": [{"type": "inputText", "text": told.content}],
                }
            case method:
                raise NotImplementedError(method)
        return {"id": request["id"], "result": result}


def _outcome(item: Json) -> str:
    """For the log. It does not tell its client the words that it gives the model."""
    if item["type"] == "fileChange":
        return "\n".join(
            [f"The patch {item['status']}. Its files:", *(each["path"] for each in item["changes"])]
        )
    return f"Exit code: {item['exitCode']}\nOutput:\n{item['aggregatedOutput'] or ''}"
