"""The tools of a Model Context Protocol server, as an agent's."""

import base64
import importlib.util
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from harness.agent.content import tool_output
from harness.agent.tools import Tool
from harness.durations import Duration, positive_seconds
from harness.host import Host
from harness.models import Image, ToolSpec
from harness.replay.calls import Call, current_call
from harness.replay.policy import Policy
from world import Invalid


class MCPServer:
    """Put it in an agent's `tools`.

    It is a command to run on the worker's host, or the URL of an HTTP server.

    Its tools are `never`, but for those in `safe` and, with `trust_hints`, those that it calls
    read-only. `approval` is True or some names. They are listed when a worker starts.
    """

    def __init__(
        self,
        server: Sequence[str] | str,
        *,
        safe: Iterable[str] = (),
        trust_hints: bool = False,
        approval: bool | Iterable[str] = False,
        prefix: str = "",
        env: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 300.0,
    ) -> None:
        if not server or (
            isinstance(server, str) and not server.startswith(("http://", "https://"))
        ):
            raise Invalid("MCPServer takes an http(s) URL, or a command as a list of words.")
        if isinstance(safe, str) or isinstance(approval, str):
            raise Invalid("safe= and approval= take lists of tool names.")
        self.server, self.env, self.headers = server, dict(env or {}), dict(headers or {})
        self.name = (
            re.sub(r"(?<=//).*@|[?#].*", "", server) if isinstance(server, str) else str(server[0])
        )
        self._safe, self._trust_hints, self._prefix = set(safe), trust_hints, prefix
        self._approval = approval if isinstance(approval, bool) else set(approval)
        self._timeout = positive_seconds("timeout=", timeout)
        self._tools: list[Tool[..., Any]] | None = None

    @property
    def tools(self) -> list[Tool[..., Any]]:
        if self._tools is None:
            raise Invalid(
                "An MCPServer goes in a list of tools, not in a function: workers connect as "
                "they start."
            )
        return self._tools

    async def prepare(self, host: Host) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise Invalid("MCPServer needs its extra: pip install 'durable-world[mcp]'")
        from harness.agent.mcp_connection import Connections

        listed = await host.shared(Connections).list_tools(self)
        named = self._safe | (set() if isinstance(self._approval, bool) else self._approval)
        if unknown := named - {each.name for each in listed}:
            raise Invalid(f"The MCP server {self.name} has no tool {min(unknown)!r}.")
        self._tools = list(map(self._tool, listed))

    def _tool(self, listed: Any) -> Tool[..., Any]:
        is_read_only = bool(listed.annotations and listed.annotations.read_only_hint)
        is_safe = listed.name in self._safe or (self._trust_hints and is_read_only)
        asks = self._approval if isinstance(self._approval, bool) else listed.name in self._approval
        name = re.sub("[^A-Za-z0-9_-]", "_", self._prefix + listed.name)[:64]
        spec = ToolSpec(name, listed.description or "", listed.input_schema)
        return _RemoteTool(
            spec,
            Policy("safe" if is_safe else "never", timeout=self._timeout),
            asks,
            partial(self._call, listed.name),
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> object:
        from harness.agent.mcp_connection import Connections

        connections = current_call()._host.shared(Connections)
        result = await connections.call_tool(self, name, arguments, self._timeout)
        items = list(map(_item, result.content)) or [
            orjson.dumps(result.structured_content).decode()
        ]
        output = tool_output(
            name,
            items if any(isinstance(item, Image) for item in items) else "\n".join(map(str, items)),
        )
        return {
            **(output if isinstance(output, dict) else {"text": output}),
            "is_error": bool(result.is_error),
        }


class _RemoteTool(Tool[..., Any]):
    def __init__(self, spec: ToolSpec, policy: Policy, asks: bool, send: Any) -> None:
        super().__init__(send, spec.name, policy, None, asks)
        self.spec = spec

    def parse(self, arguments: str) -> dict[str, Any]:
        """The server checks them against its schema."""
        with suppress(ValueError):
            if isinstance(parsed := orjson.loads(arguments.strip() or "{}"), dict):
                return parsed
        raise Invalid(f"Invalid arguments for {self.name}. They must be a JSON object.")

    def call(self, id: str, arguments: dict[str, Any]) -> Call:
        return Call(id, "tool", self.name, self.policy, partial(self._function, arguments))


def _item(block: Any) -> str | Image:
    if block.type == "image":
        with suppress(ValueError):
            return Image(base64.b64decode(block.data))
    text = getattr(block, "text", None) or getattr(getattr(block, "resource", None), "text", None)
    return (
        text
        if isinstance(text, str)
        else ""
        if block.type == "text"
        else f"[{block.type} {getattr(block, 'uri', '')}]"
    )
