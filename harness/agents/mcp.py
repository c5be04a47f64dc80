"""The tools of a Model Context Protocol server, as an agent's."""

import base64
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from harness.agents.content import tool_output
from harness.agents.tools import BaseTool, ExternalTool
from harness.durations import Duration, positive_seconds
from harness.engine.calls import Policy
from harness.models import Image, ToolSpec
from world import Invalid

CallTool = Callable[[str, dict[str, Any], float], Awaitable[Any]]
"""Calls a server's tool, given its name, its arguments and a timeout."""


class MCPServer:
    """A Model Context Protocol server whose tools an agent can call. Put it in the agent's `tools`.

    Its tools are listed when a worker starts. They are `never` tools unless an option says so.

    Args:
        server: The URL of an HTTP server, or a command to run on the worker's host, as a list.
        safe: The names of the tools that may run again after a crash.
        trust_hints: Whether the tools that the server calls read-only are `safe` too.
        approval: True, or the names of the tools whose calls wait for a person.
        prefix: Put ahead of each tool's name, to tell two servers' tools apart.
        env: Environment variables for the command.
        headers: Headers for each request to the URL.
        timeout: How long one call may take.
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
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            self.name = re.sub(r"(?<=//).*@|[?#].*", "", server)
        elif server and not isinstance(server, str):
            self.name = str(server[0])
        else:
            raise Invalid("MCPServer takes an http(s) URL, or a command as a list of words.")
        if isinstance(safe, str) or isinstance(approval, str):
            raise Invalid("safe= and approval= take lists of tool names.")
        self.server = server
        self.env = dict(env or {})
        self.headers = dict(headers or {})
        self._safe = set(safe)
        self._trust_hints = trust_hints
        self._prefix = prefix
        self._asks_always = approval is True
        self._asks_for: set[str] = set()
        if not isinstance(approval, bool):
            self._asks_for = set(approval)
        self._timeout = positive_seconds("timeout=", timeout)

    def make_tools(self, listed: Sequence[Any], call_tool: CallTool) -> list[BaseTool]:
        """Return the tools that the server has listed, for the worker that is connected to it."""
        unknown = (self._safe | self._asks_for) - {each.name for each in listed}
        if unknown:
            raise Invalid(f"The MCP server {self.name} has no tool {min(unknown)!r}.")
        return [self._make_tool(each, call_tool) for each in listed]

    def _make_tool(self, listed: Any, call_tool: CallTool) -> BaseTool:
        is_read_only = bool(listed.annotations and listed.annotations.read_only_hint)
        policy = Policy("never", timeout=self._timeout)
        if listed.name in self._safe or (self._trust_hints and is_read_only):
            policy = Policy("safe", timeout=self._timeout)
        name = re.sub("[^A-Za-z0-9_-]", "_", self._prefix + listed.name)[:64]
        return ExternalTool(
            ToolSpec(name, listed.description or "", listed.input_schema),
            policy,
            partial(self._call, call_tool, listed.name),
            asks=self._asks_always or listed.name in self._asks_for,
            parse=orjson.loads,
        )

    async def _call(self, call_tool: CallTool, name: str, arguments: dict[str, Any]) -> object:
        result = await call_tool(name, arguments, self._timeout)
        items = list(map(_content_of, result.content))
        if not items:
            items = [orjson.dumps(result.structured_content).decode()]
        if any(isinstance(item, Image) for item in items):
            output = tool_output(name, items)
        else:
            output = {"text": "\n".join(map(str, items))}
        return {**output, "is_error": bool(result.is_error)}


def _content_of(block: Any) -> str | Image:
    if block.type == "image":
        with suppress(ValueError):
            return Image(base64.b64decode(block.data))
    text = getattr(block, "text", None) or getattr(getattr(block, "resource", None), "text", None)
    if isinstance(text, str):
        return text
    if block.type == "text":
        return ""
    return f"[{block.type} {getattr(block, 'uri', '')}]"
