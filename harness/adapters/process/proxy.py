"""The one server that a program can reach: its model API, the gate, and where it reports results.

It is on a Unix socket in a private folder, and takes only the token of this start. It forwards
nothing by itself.
"""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from harness.adapters.process.exchange import Exchange
from harness.adapters.process.program_kind import ProgramKind
from harness.models import ToolResult

_RELAYED = ("anthropic-beta", "openai-beta")
_KEEP_ALIVE_SECONDS = 10


@asynccontextmanager
async def serving(
    path: Path, token: str, kind: ProgramKind, exchange: Exchange
) -> AsyncIterator[None]:
    async def handle(request: web.Request) -> web.StreamResponse:
        given = request.headers.get("x-api-key") or request.headers.get(
            "authorization", ""
        ).removeprefix("Bearer ")
        if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
            raise web.HTTPUnauthorized
        try:
            body = await request.json()
            if request.path == "/gate":
                told = await exchange.gate(body["id"])
                return web.json_response(
                    {"run": True}
                    if told is None
                    else {"run": False, "text": told.content, "is_error": told.is_error}
                )
            if request.path == "/report":
                exchange.report(
                    ToolResult(body["id"], str(body["text"]), bool(body.get("is_error")))
                )
                return web.json_response({})
            if not request.path.endswith(
                ("/messages", "/responses", "/chat/completions")
            ) or not body.get("stream"):
                raise web.HTTPNotFound
        except (ValueError, KeyError, TypeError, AttributeError):
            raise web.HTTPBadRequest from None
        headers = {name: request.headers[name] for name in _RELAYED if name in request.headers}
        return await _stream(
            request,
            asyncio.create_task(exchange.respond(body, headers, is_aside=kind.is_aside(body))),
        )

    application = web.Application(client_max_size=2**27)
    application.router.add_post("/{path:.*}", handle)
    runner = web.AppRunner(
        application, handler_cancellation=True, access_log=None, shutdown_timeout=0.01
    )
    await runner.setup()
    # A socket's path can have about 100 bytes, and the temporary folder's may be longer.
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        await web.UnixSite(runner, f"/proc/self/fd/{folder}/{path.name}").start()
        yield
    finally:
        await runner.cleanup()
        os.close(folder)


async def _stream(request: web.Request, answer: asyncio.Task[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    try:
        with suppress(ConnectionError):
            await response.prepare(request)
            while not (await asyncio.wait([answer], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await response.write(b": waiting\n\n")
            await response.write_eof(answer.result())
    finally:
        answer.cancel()
    return response
