"""The tools of a Model Context Protocol server, as an agent's."""

import asyncio
import base64
import importlib.util
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import orjson

from harness.agent.content import tool_output
from harness.agent.tools import Tool
from harness.durations import Duration, positive_seconds
from harness.errors import PossiblyRan, summarise
from harness.host import Host
from harness.models import Image, ToolSpec
from harness.replay.calls import Call, current_call
from harness.replay.policy import Policy
from world import Invalid, Unavailable

_CONNECT_SECONDS = 60


class MCPServer:
    """Put it in an agent's `tools`. It is a command to run on the worker's host, or the URL of an HTTP server.

    Its tools are `never`, but for those in `safe` and, with `trust_hints`, those that it calls read-only. `approval` is
    True or some names. They are listed when a worker starts.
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
        if not server or (isinstance(server, str) and not server.startswith(("http://", "https://"))):
            raise Invalid("MCPServer takes an http(s) URL, or a command as a list of words.")
        if isinstance(safe, str) or isinstance(approval, str):
            raise Invalid("safe= and approval= take lists of tool names.")
        self.server, self.env, self.headers = server, dict(env or {}), dict(headers or {})
        self.name = re.sub(r"(?<=//).*@|[?#].*", "", server) if isinstance(server, str) else str(server[0])
        self._safe, self._trust_hints, self._prefix = set(safe), trust_hints, prefix
        self._approval = approval if isinstance(approval, bool) else set(approval)
        self._timeout = positive_seconds("timeout=", timeout)
        self._tools: list[Tool[..., Any]] | None = None

    @property
    def tools(self) -> list[Tool[..., Any]]:
        if self._tools is None:
            raise Invalid("An MCPServer goes in a list of tools, not in a function: workers connect as they start.")
        return self._tools

    async def prepare(self, host: Host) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise Invalid("MCPServer needs its extra: pip install 'durable-world[mcp]'")
        client, listed, cursor = await host.shared(_Connections).client(self), list[Any](), None
        while not listed or cursor:
            page = await client.list_tools(cursor=cursor)
            listed, cursor = [*listed, *page.tools], page.next_cursor
            if not page.tools:
                break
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
            spec, Policy("safe" if is_safe else "never", timeout=self._timeout), asks, partial(self._call, listed.name)
        )

    async def _call(self, name: str, arguments: dict[str, Any]) -> object:
        from mcp import MCPError, SessionNotFoundError, types

        connections = current_call()._host.shared(_Connections)
        client = await connections.client(self)
        try:
            result = await client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
                raise
            # Other sessions' calls are on this connection too.
            if (
                not isinstance(error, MCPError)
                or error.code == types.CONNECTION_CLOSED
                or isinstance(error, SessionNotFoundError)
            ):
                connections.drop(self, client)
            raise PossiblyRan(f"its MCP server gave no result ({summarise(error)})") from None
        items = list(map(_item, result.content)) or [orjson.dumps(result.structured_content).decode()]
        output = tool_output(
            name, items if any(isinstance(item, Image) for item in items) else "\n".join(map(str, items))
        )
        return {**(output if isinstance(output, dict) else {"text": output}), "is_error": bool(result.is_error)}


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


class _Connections:
    """One a server and runtime, each owned by a task, as the SDK's contexts must end in the task that began them."""

    def __init__(self) -> None:
        self._open: dict[MCPServer, tuple[asyncio.Future[Any], asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def client(self, server: MCPServer) -> Any:
        if server not in self._open or self._open[server][1].done():
            ready: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
            self._open[server] = ready, (task := asyncio.create_task(_hold(server, ready)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        client = await asyncio.shield(self._open[server][0])
        if isinstance(client, Exception):
            raise Unavailable(f"Cannot connect to the MCP server {server.name}. {summarise(client)}")
        return client

    def drop(self, server: MCPServer, client: Any) -> None:
        if server in self._open and (ready := self._open[server][0]).done() and ready.result() is client:
            self._open.pop(server)[1].cancel()

    async def close(self) -> None:
        for _, task in self._open.values():
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def _hold(server: MCPServer, ready: asyncio.Future[Any]) -> None:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    try:
        async with asyncio.timeout(_CONNECT_SECONDS) as limit, AsyncExitStack() as stack:
            target: Any
            if isinstance(server.server, str):
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
                target = streamable_http_client(server.server, http_client=http)
            else:
                command, *args = map(str, server.server)
                target = StdioServerParameters(command=command, args=args, env=server.env)
            ready.set_result(await stack.enter_async_context(Client(target)))
            limit.reschedule(None)
            await asyncio.Event().wait()
    except Exception as error:
        if not ready.done():
            ready.set_result(error)


def _item(block: Any) -> str | Image:
    if block.type == "image":
        with suppress(ValueError):
            return Image(base64.b64decode(block.data))
    text = getattr(block, "text", None) or getattr(getattr(block, "resource", None), "text", None)
    return (
        text if isinstance(text, str) else "" if block.type == "text" else f"[{block.type} {getattr(block, 'uri', '')}]"
    )
