"""A running eve app, over its HTTP API.

Durability is eve's own; our tools reach it through a `ToolBridge`.
"""

import asyncio
import hmac
import importlib.util
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack
from urllib.parse import quote

from harness.adapters.recorded import (
    CANCEL_SECONDS,
    End,
    ForeignCall,
    Link,
    LinkFactory,
    Options,
    recorded_agent,
)
from harness.agents.agent import Agent
from harness.agents.tools import Tool
from harness.models import Image, Message, ModelError, ToolResult, Usage
from world import Invalid, Unavailable
from world.limits import check_number

if TYPE_CHECKING:
    import aiohttp
    from aiohttp import web

_STREAM_VERSION = "27"
_LONGEST_LINE = 64 * 2**20
_ANNOUNCE_SECONDS = 30.0

# Not `fetch`, which gives up after five minutes: an approval can take longer.
_TOOL_FILE = """// Written by durable-world's ToolBridge.write_tools.
import {{ request }} from "node:http";
import {{ text }} from "node:stream/consumers";
import {{ defineTool }} from "eve/tools";

export default defineTool({{
  description: {description},
  inputSchema: {schema},
  async execute(input, ctx) {{
    const headers = {{ authorization: `Bearer ${{process.env.DURABLE_WORLD_BRIDGE_TOKEN}}` }};
    const options = {{ method: "POST", headers, agent: false, signal: ctx.abortSignal }};
    const body = JSON.stringify({{ session: ctx.session.id, call: ctx.callId, tool: {name}, input }});
    const response = await new Promise((resolve, reject) =>
      request("http://127.0.0.1:{port}/call", options, resolve).on("error", reject).end(body),
    );
    const output = await text(response);
    if (response.statusCode !== 200) throw new Error(output);
    return output;
  }},
}});
"""


@dataclass(frozen=True)
class ToolBridge:
    """Where the worker listens, on loopback, for eve's calls.

    Give eve `token` as DURABLE_WORLD_BRIDGE_TOKEN.
    """

    port: int
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        check_number("port of a ToolBridge", self.port, 1, 65535)
        if not isinstance(self.token, str) or len(self.token) < 16 or not self.token.isascii():
            raise Invalid("The token of a ToolBridge must be at least 16 ASCII characters.")

    def write_tools(self, directory: str | Path, tools: Iterable[Tool[..., Any]]) -> None:
        """Write NAME.ts for each tool into the app's `agent/tools`, before `eve build`."""
        Path(directory).mkdir(parents=True, exist_ok=True)
        for spec in (tool.spec for tool in tools):
            values = {
                "name": spec.name,
                "description": spec.description or spec.name,
                "schema": spec.parameters,
            }
            source = _TOOL_FILE.format(
                port=self.port, **{key: json.dumps(value) for key, value in values.items()}
            )
            Path(directory, f"{spec.name}.ts").write_text(source)


def eve_agent(
    name: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    tools: Iterable[Tool[..., Any]] = (),
    bridge: ToolBridge | None = None,
    **options: Unpack[Options],
) -> Agent:
    """The eve app at `url`. `headers` carry what its channel's auth wants.

    `tools` run in our loop, with their own replay policy and approval. eve's own are recorded once
    they have ended.
    """
    if not isinstance(url, str) or not url.startswith(("http://", "https://")):
        raise Invalid("eve_agent takes the http(s) URL of a running eve app.")
    tools = list(tools) if isinstance(tools, Iterable) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, Tool) for tool in tools):
        raise Invalid("eve_agent takes a list of functions that have @tool on them.")
    if tools and bridge is None:
        raise Invalid("eve reaches tools= through a bridge: add bridge=ToolBridge(port, token).")
    serve = partial(_serve, f"{url.rstrip('/')}/eve/v1/session", dict(headers or {}), bridge)
    return recorded_agent(name, "eve", serve, tools, False, options)


_Routes = dict[str, "_EveLink"]
"""The links that a bridge passes calls to, by eve's session id."""


@dataclass
class _Listener:
    """The server of one `ToolBridge`, which all the agents with that bridge share."""

    runner: "web.AppRunner"
    routes: _Routes
    users: int = 0


_listeners: dict[tuple[asyncio.AbstractEventLoop, ToolBridge], _Listener] = {}


@asynccontextmanager
async def _serve(
    url: str, headers: dict[str, str], bridge: ToolBridge | None
) -> AsyncIterator[LinkFactory]:
    if importlib.util.find_spec("aiohttp") is None:
        raise Invalid("eve_agent needs its extra: pip install 'durable-world[adapters]'")
    async with AsyncExitStack() as stack:
        routes: _Routes = {}
        if bridge is not None:
            routes = await stack.enter_async_context(_listen(bridge))
        yield lambda session: _EveLink(session, url, headers, routes)


@asynccontextmanager
async def _listen(bridge: ToolBridge) -> AsyncIterator[_Routes]:
    key = asyncio.get_running_loop(), bridge
    if key not in _listeners:
        _listeners[key] = await _start_listener(bridge)
    listener = _listeners[key]
    listener.users += 1
    try:
        yield listener.routes
    finally:
        listener.users -= 1
        if not listener.users:
            del _listeners[key]
            await listener.runner.cleanup()


async def _start_listener(bridge: ToolBridge) -> _Listener:
    from aiohttp import web

    routes: _Routes = {}

    async def handle(request: web.Request) -> web.Response:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {bridge.token}".encode()):
            text = "DURABLE_WORLD_BRIDGE_TOKEN is not the bridge's token."
            return web.Response(status=401, text=text)
        try:
            body = json.loads(await request.read())
            link = routes.get(body["session"])
            call = str(body["call"]), str(body["tool"]), dict(body["input"])
        except (ValueError, KeyError, TypeError):
            text = "It takes a JSON object with session, call, tool and input."
            return web.Response(status=400, text=text)
        result = None
        if link is not None:
            result = await link.bridge(*call)
        if result is None:
            text = "No open turn has this call, so it was not run now."
            return web.Response(status=409, text=text)
        content = result.content.encode(errors="replace")
        if result.is_error:
            return web.Response(status=422, body=content)
        return web.Response(body=content)

    app = web.Application(client_max_size=_LONGEST_LINE)
    app.router.add_post("/call", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", bridge.port).start()
    except OSError as error:
        await runner.cleanup()
        raise Unavailable(
            f"The ToolBridge cannot listen on port {bridge.port}: {error.strerror}."
        ) from None
    return _Listener(runner, routes)


class _EveLink(Link):
    def __init__(
        self, session: str | None, url: str, headers: dict[str, str], routes: dict[str, "_EveLink"]
    ) -> None:
        super().__init__(session)
        self._url, self._headers, self._routes = url, headers, routes
        self._line = 0
        self._requested: dict[str, dict[str, Any]] = {}
        self._streamed: dict[str, int] = {}
        """How much of each text part has been said."""
        self._is_closed = False
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        import aiohttp

        limits = aiohttp.ClientTimeout(sock_connect=30)
        async with aiohttp.ClientSession(
            headers=self._headers, timeout=limits, read_bufsize=_LONGEST_LINE
        ) as http:
            self._http, is_new = http, self.session is None
            session = self.session = self.session or str((await self._post("", {}))["sessionId"])
            self._url += f"/{quote(session, safe='')}"
            if not is_new:
                async with http.get(
                    f"{self._url}/stream?startIndex=-1&includeTailIndex=1"
                ) as response:
                    await _check(response)
                    self._line = int(response.headers["x-eve-stream-tail-index"]) + 1
            self._routes[session] = self
            try:
                yield
            finally:
                del self._routes[session]
                self._is_closed = True
                self._changed.set()

    async def bridge(self, id: str, name: str, arguments: dict[str, Any]) -> ToolResult | None:
        """Run a call that this turn's stream announces, once however often eve asks."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_ANNOUNCE_SECONDS):
                while id not in self._requested and not self._is_closed:
                    self._changed.clear()
                    await self._changed.wait()
        if id not in self._requested or self._is_closed:
            return None
        call = self.calls.get(id) or self.report(ForeignCall(id, name, arguments, "bridged"))
        return await asyncio.shield(call.answer)

    async def prompt(self, message: Message) -> End:
        if any(isinstance(part, Image) for part in message.parts):
            raise ModelError("eve_agent sends no images.")
        try:
            # Behind any turn that an earlier worker left running.
            receipt = await self._post("", {"message": message.text, "turnPolicy": "queue"})
            return await self._follow(receipt["deliveryId"])
        except BaseException:
            with suppress(Exception):
                await asyncio.wait_for(self._post("/cancel", {}), CANCEL_SECONDS)
            raise

    async def _follow(self, delivery: str) -> End:
        turn, usage = None, Usage()
        async with aclosing(self._read()) as events:
            async for event in events:
                kind, data, scope = (
                    event["type"],
                    event["data"],
                    event.get("scope", {}).get("turnId"),
                )
                if kind == "delivery.consumed" and data["deliveryId"] == delivery:
                    turn = data.get("turnId", scope)
                elif turn is None and kind == "delivery.settled" and data["deliveryId"] == delivery:
                    raise ModelError(
                        f"eve did not take the message: {data.get('reason', data['outcome'])}"
                    )
                elif turn is None or scope not in (turn, None):
                    continue
                elif kind == "usage.recorded":
                    spent = data["usage"]
                    usage += Usage(spent.get("inputTokens", 0), spent.get("outputTokens", 0))
                elif kind == "turn.paused":
                    raise ModelError(
                        "eve asked a person, which is not relayed. Use approval= on a bridged tool."
                    )
                elif kind == "turn.settled":
                    if data["outcome"] != "completed":
                        raise ModelError(
                            f"eve's turn ended as {data['outcome']}. {_error(data)}".strip()
                        )
                    return End(usage=usage)
                else:
                    self._take(kind, data)
        raise ModelError("eve's session has ended. Start a new session.")

    def _take(self, kind: str, data: dict[str, Any]) -> None:
        # Only a part's first delta has its kind.
        if kind == "content.delta" and (
            data.get("kind") == "text" or data["partId"] in self._streamed
        ):
            self._streamed[data["partId"]] = self._streamed.get(data["partId"], 0) + len(
                data["delta"]
            )
            self.say(data["delta"])
        elif kind == "content.completed" and data["kind"] == "text":
            if rest := data.get("value", "")[self._streamed.pop(data["partId"], 0) :]:
                self.say(rest)
        elif kind == "call.requested":
            self._requested[data["callId"]] = data
            self._changed.set()
        elif kind == "call.settled" and (requested := self._requested.get(data["callId"])):
            given, output = (
                requested.get("input", {}),
                data.get("output", _error(data) or data["outcome"]),
            )
            text = output if isinstance(output, str) else json.dumps(output)
            result = ToolResult(data["callId"], text, data["outcome"] != "completed")
            self.report_end(
                requested["capability"]["name"],
                given if isinstance(given, dict) else {"input": given},
                result,
            )

    async def _read(self) -> AsyncGenerator[dict[str, Any], None]:
        """The session's events from the cursor on. eve ends each read after a while, to be opened
        again.
        """
        while True:
            async with self._http.get(f"{self._url}/stream?startIndex={self._line}") as response:
                await _check(response)
                if (version := response.headers.get("x-eve-stream-version")) != _STREAM_VERSION:
                    raise ModelError(
                        f"eve's stream has version {version}. We read {_STREAM_VERSION}, of eve "
                        "1.9."
                    )
                async for raw in response.content:
                    line: Any = json.loads(raw) if raw.strip() else {"$eve": "heartbeat"}
                    if line.get("$eve") == "stream.ended":
                        return
                    if "$eve" not in line:
                        self._line += 1
                        for event in (
                            [line["progress"]] if "progress" in line else line.get("facts", ())
                        ):
                            yield event
            await asyncio.sleep(0.1)

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        async with self._http.post(self._url + path, json=body) as response:
            await _check(response)
            return await response.json()


async def _check(response: "aiohttp.ClientResponse") -> None:
    if not response.ok:
        raise ModelError(
            f"eve answered {response.status}: {(await response.text(errors='replace'))[:500]}"
        )


def _error(data: Mapping[str, Any]) -> str:
    return str(data.get("error", {}).get("message", ""))
