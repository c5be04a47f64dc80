"""The Pi coding agent, over its RPC mode. `pi_extension.mjs` is the gate."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from harness.adapters.process.agent import Options, program_agent
from harness.adapters.process.bridge import HOME, Bridge
from harness.adapters.process.program_kind import Conversation, ProgramKind
from harness.agents.agent import Agent
from harness.models import Image

_APIS = {
    "anthropic": ("anthropic-messages", ""),
    "openai": ("openai-responses", "/v1"),
    "openai-chat": ("openai-completions", "/v1"),
}
_SESSION = "session.jsonl"


def pi(
    name: str,
    *,
    model: str,
    program: str | Path | None = None,
    node: str | Path | None = None,
    **options: Unpack[Options],
) -> Agent:
    """Pi as an agent. `program` and `node` are found on PATH by default."""
    return program_agent(_Pi(program, node), name, model, **options)


class _Pi(ProgramKind):
    title = "Pi"
    version = "1.10.0"
    how_to_install = (
        f"With Node 22.19 or later: npm install -g @earendil-works/pi-coding-agent@{version}"
    )
    providers = tuple(_APIS)
    builtins = ("read", "bash", "edit", "write")
    read_only = ("read",)

    def __init__(self, program: str | Path | None, node: str | Path | None) -> None:
        self._program, self._node = program, node

    def command(self) -> list[str]:
        return [self.find("node", self._node), self.find("pi", self._program)]

    @asynccontextmanager
    async def open(self, bridge: Bridge) -> AsyncIterator[Conversation]:
        api, path = _APIS[bridge.provider]
        model: dict[str, Any] = {"id": bridge.model, "input": ["text", "image"]}
        if bridge.provider == "openai-chat":
            model["compat"] = {"supportsStore": False}
        provider = {
            "baseUrl": bridge.url + path,
            "api": api,
            "apiKey": bridge.token,
            "models": [model],
        }
        files: dict[str, Any] = {
            ".pi/agent/models.json": {"providers": {"proxy": provider}},
            # Warming the cache would make requests of its own, and the worker does the retrying.
            ".pi/agent/settings.json": {"cacheWarming": "off", "retry": {"enabled": False}},
            "bridge.json": {
                "url": bridge.url,
                "token": bridge.token,
                "instructions": bridge.instructions,
                "tools": list(map(asdict, bridge.tools)),
            },
        }
        saved = b"".join(bridge.saved)
        await bridge.write({path: json.dumps(data).encode() for path, data in files.items()})
        await bridge.write({_SESSION: saved} if saved else {})
        options = [
            "--mode",
            "rpc",
            "--provider",
            "proxy",
            "--model",
            bridge.model,
            "--session",
            f"{HOME}/{_SESSION}",
        ]
        # Without the extension, which registers them again behind the gate, it has no tools at all.
        options += ["-ne", "-ns", "-np", "-na", "--no-mcp", "--no-builtin-tools"]
        options += ["-e", str(Path(__file__).with_name("pi_extension.mjs"))]
        async with bridge.spawn(
            [*self.command(), *options], {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1"}
        ) as process:
            yield _Conversation(bridge, process, len(saved))


class _Conversation:
    def __init__(self, bridge: Bridge, process: asyncio.subprocess.Process, restored: int) -> None:
        self._bridge, self._process, self._restored = bridge, process, restored

    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        pictures = [
            {"type": "image", "data": image.base64, "mimeType": image.media_type}
            for image in images
        ]
        # With a slash first, it would be one of Pi's commands.
        command = {
            "type": "prompt",
            "message": f" {text}" if text.startswith("/") else text,
            "images": pictures,
        }
        self._process.stdin.write(json.dumps(command).encode() + b"\n")
        async for line in self._process.stdout:
            event = json.loads(line)
            if event["type"] == "agent_settled":
                return
            if event["type"] == "response" and not event["success"]:
                raise RuntimeError(event.get("error"))
        raise EOFError("It exited.")

    async def export(self) -> bytes:
        return (await self._bridge.read(_SESSION))[self._restored :]
