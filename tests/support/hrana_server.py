"""A Hrana 2 server on a SQLite file, over HTTP and WebSocket, with what tursodb lacks: streams,
tokens and faults.

It follows the protocol's specification, and is no evidence of how sqld or Turso Cloud behave.
"""

import asyncio
import base64
import json
import secrets
import sqlite3
from collections import deque

from aiohttp import web

MAX_REPLY = 10_000_000


class HranaServer:
    """`faults` holds a handler for each of the next HTTP requests: `async (server, request) ->
    response`.
    """

    def __init__(self, path, token=None):
        self.path = path
        self.token = token
        self.faults = deque()
        self.on_statement = lambda sql: None
        """Called before each statement. It may raise `sqlite3.Error`."""
        self.pragmas = ["journal_mode = WAL"]
        self.authorizations = []
        """The header of each HTTP request, or None."""
        self.streams = {}
        """The open ones, by baton."""
        self.sockets = set()
        self.socket_gate = asyncio.Event()
        """While it is clear, WebSocket replies are held back."""
        self.socket_gate.set()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**28)
        app.router.add_post("/v2/pipeline", self._with_faults(HranaServer.pipeline))
        app.router.add_get("/", self._with_faults(HranaServer._socket))
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.address = f"127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"http://{self.address}"
        return self

    async def __aexit__(self, *exc_info):
        await self._runner.cleanup()
        for stream in self.streams.values():
            stream.close()

    def _with_faults(self, handler):
        async def handle(request):
            self.authorizations.append(request.headers.get("Authorization"))
            return await (self.faults.popleft() if self.faults else handler)(self, request)

        return handle

    async def pipeline(self, request):
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response(
                {"error": f"Unauthorized: {request.headers.get('Authorization')}"}, status=401
            )
        body = await request.json()
        if body["baton"] is not None and body["baton"] not in self.streams:
            return web.json_response({"message": "Received an invalid baton"}, status=400)
        stream = self.streams.pop(body["baton"]) if body["baton"] else self._connect()
        results = []
        for asked in body["requests"]:
            if stream is None:
                results.append({"type": "error", "error": {"message": "The stream is closed"}})
            elif asked["type"] == "close":
                stream.close()
                stream = None
                results.append({"type": "ok", "response": {"type": "close"}})
            elif len(json.dumps(response := self._batch(stream, asked["batch"]))) > MAX_REPLY:
                error = {"message": "Response is too large", "code": "RESPONSE_TOO_LARGE"}
                results.append({"type": "error", "error": error})
            else:
                results.append({"type": "ok", "response": response})
        baton = stream and secrets.token_hex(8)
        if baton:
            self.streams[baton] = stream
        return web.json_response({"baton": baton, "base_url": None, "results": results})

    async def _socket(self, request):
        socket = web.WebSocketResponse(protocols=["hrana2"], max_msg_size=0)
        await socket.prepare(request)
        streams = {}
        self.sockets.add(socket)
        try:
            async for frame in socket:
                reply = self._answer(json.loads(frame.data), streams)
                await self.socket_gate.wait()
                await socket.send_json(reply)
        except ConnectionError:
            pass
        finally:
            self.sockets.discard(socket)
            for stream in streams.values():
                stream.close()
        return socket

    def _answer(self, message, streams):
        if message["type"] == "hello":
            if self.token and message["jwt"] != self.token:
                return {
                    "type": "hello_error",
                    "error": {"message": f"{message['jwt']}?", "code": "AUTH_JWT_INVALID"},
                }
            return {"type": "hello_ok"}
        asked = message["request"]
        response = {"type": asked["type"]}
        if asked["type"] == "open_stream":
            streams[asked["stream_id"]] = self._connect()
        elif asked["type"] == "close_stream":
            streams.pop(asked["stream_id"]).close()
        else:
            response = self._batch(streams[asked["stream_id"]], asked["batch"])
        return {"type": "response_ok", "request_id": message["request_id"], "response": response}

    def _connect(self):
        stream = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        for pragma in self.pragmas:
            stream.execute(f"PRAGMA {pragma}")
        return stream

    def _batch(self, stream, batch):
        results, errors = [], []
        for step in batch["steps"]:
            result = error = None
            if _holds(step.get("condition"), results):
                try:
                    result = self._execute(stream, step["stmt"])
                except sqlite3.Error as failure:
                    error = {
                        "message": str(failure),
                        "code": getattr(failure, "sqlite_errorname", None),
                    }
            results.append(result)
            errors.append(error)
        return {"type": "batch", "result": {"step_results": results, "step_errors": errors}}

    def _execute(self, stream, statement):
        self.on_statement(statement["sql"])
        cursor = stream.execute(statement["sql"], [*map(_decode, statement.get("args", ()))])
        rows = [[*map(_encode, row)] for row in cursor]
        return {
            "cols": [{"name": column[0]} for column in cursor.description or ()],
            "rows": rows if statement["want_rows"] else [],
            "affected_row_count": max(cursor.rowcount, 0),
            "last_insert_rowid": None,
        }


def answering(status, body="", **options):
    """The fault of a request that is answered without being carried out."""

    async def fault(server, request):
        return web.Response(status=status, text=body, **options)

    return fault


def afterwards(other):
    """The fault of a request that is carried out, and then meets another fault."""

    async def fault(server, request):
        await server.pipeline(request)
        return await other(server, request)

    return fault


async def hanging_up(server, request):
    request.transport.abort()
    return web.Response()


async def staying_silent(server, request):
    await asyncio.Event().wait()


def _holds(condition, results):
    match condition:
        case None:
            return True
        case {"type": "ok", "step": step}:
            return results[step] is not None
        case {"type": "not", "cond": inner}:
            return not _holds(inner, results)
    raise NotImplementedError(condition)


def _decode(value):
    if value["type"] == "blob":
        return base64.b64decode(value["base64"])
    return int(value["value"]) if value["type"] == "integer" else value.get("value")


def _encode(value):
    if value is None:
        return {"type": "null"}
    if isinstance(value, bytes):
        return {"type": "blob", "base64": base64.b64encode(value).decode().rstrip("=")}
    return {"type": "text" if isinstance(value, str) else "integer", "value": str(value)}
