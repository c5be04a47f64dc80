"""The chat routes.

They keep nothing in the process, so any number of servers can stand behind one address.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from harness.agents.agent import Agent
from harness.agents.content import pack_message
from harness.client.session import Session
from harness.client.workflow_run import WorkflowRun
from harness.log.codec import digest
from harness.log.patience import patiently
from harness.models import Image
from harness.runs.views import RunInfo
from harness.runtime import Runtime
from harness.web import bodies, frames
from harness.web.access import Access, Action, Authorize, Grant, ask, checked
from harness.web.history import read_messages
from harness.web.problems import application, be_impatient, body_of, query_of, reply
from world import Conflict, Invalid, NotFound, Run, check_name
from world.limits import check_number

MAX_BODY = 2**20
_LEAST_ANONYMOUS_KEY = 20


def chat_app(
    runtime: Runtime,
    agent: Agent | str,
    *,
    authorize: Authorize | Literal["public"] | None = None,
    max_body: int = MAX_BODY,
) -> Starlette:
    """An ASGI app for this agent's sessions.

    `authorize` is asked on every request, before anything is told or done.
    """
    runtime._name(Agent, agent)
    check_number("value of max_body=", max_body, 1)
    return application(runtime, ChatRoutes(runtime, agent, checked(authorize), max_body).routes())


class ChatRoutes:
    def __init__(
        self, runtime: Runtime, agent: Agent | str | None, authorize: Authorize, max_body: int
    ) -> None:
        """With no `agent` it serves every session and run, and makes none."""
        self._runtime, self._agent, self._authorize, self._max_body = (
            runtime,
            agent,
            authorize,
            max_body,
        )
        self._table: list[
            tuple[
                str,
                Callable[..., Awaitable[Response]],
                type[BaseModel] | None,
                type[BaseModel] | None,
            ]
        ] = [
            ("/", self.send, None, bodies.Send),
            ("/", self.resume, bodies.Resume, None),
            ("/history", self.history, bodies.About, None),
            ("/approve", self.approve, None, bodies.Answer),
            ("/deny", self.deny, None, bodies.Answer),
            ("/answer", self.answer, None, bodies.Answer),
            ("/cancel", self.cancel, None, bodies.Cancel),
            ("/fork", self.fork, None, bodies.Fork),
            ("/signal", self.signal, bodies.Signal, bodies.Payload),
        ]

    def routes(self) -> list[Route]:
        async def describe(request: Request) -> Response:
            return reply(_openapi(self._table, request.scope.get("root_path", "")))

        return [*(self._route(*row) for row in self._table), Route("/openapi.json", describe)]

    async def send(self, request: Request, body: bodies.Send) -> Response:
        """Send a message, and stream its turn. A disconnect does not stop the turn."""
        key, id, images = (
            body.key or request.headers.get("idempotency-key"),
            body.session_id,
            list(map(Image, body.images)),
        )
        pack_message(body.text, images)
        if key is not None:
            check_name("key", key)
        if self._agent is not None and (id is None or await self._find(id) is None):
            grant = await ask(self._authorize, Access(request, "create", None, id))
            if id is not None and grant.session_id is None:
                raise NotFound(f"There is no session {id!r}. Leave sessionId out to start one.")
            id = grant.session_id or self._new_id(grant, key)
            with suppress(Conflict):
                await self._runtime.session(
                    self._agent, id=id, context=grant.context, labels=grant.labels
                )
        session, grant = await self._session(request, "send", id or "")
        turn = await session.send(
            body.text,
            key=key,
            images=images,
            when_busy="queue" if body.kind == "prompt" else body.kind,
        )
        return frames.events(session.id, turn, None, grant)

    async def resume(self, request: Request, query: bodies.Resume) -> Response:
        """Stream the rest of a turn, or with no cursor the open turn from its start.

        After the end it gives 204.
        """
        session, grant = await self._session(request, "stream", query.session_id)
        if (cursor := request.headers.get("last-event-id") or query.cursor) is None:
            ids = await session._open_ids(due_only=True)
            turn = await session.turn(ids[0]) if ids else None
            return frames.events(session.id, turn, None, grant)
        if cursor.endswith(frames.END):
            return Response(status_code=204)
        turn_id, place = frames.parse_cursor(cursor)
        turn = await session.turn(turn_id) if turn_id else None
        return frames.events(session.id, turn, place, grant)

    async def history(self, request: Request, query: bodies.About) -> Response:
        """The whole conversation, and the requests that wait for a person."""
        session, grant = await self._session(request, "history", query.session_id)
        waiting = [
            {
                "callId": each.call_id,
                "tool": each.tool,
                "arguments": each.arguments,
                "question": each.question,
                "expiresAt": each.expires_at,
            }
            for each in await session.approvals()
        ]
        world, run = self._runtime._host.world, await session._refresh()
        messages = await read_messages(world, run, shows_errors=grant.can_see_errors)
        return reply({"messages": messages, "approvals": waiting, "status": await session.status()})

    async def approve(self, request: Request, body: bodies.Answer) -> Response:
        """Let a call run. If it was denied first, this gives 409."""
        handle, grant = await self._handle(request, "approve", body.session_id)
        await handle.approve(body.call_id, by=grant.by)
        return reply({})

    async def deny(self, request: Request, body: bodies.Answer) -> Response:
        """Refuse a call."""
        handle, grant = await self._handle(request, "deny", body.session_id)
        await handle.deny(body.call_id, body.text, by=grant.by)
        return reply({})

    async def answer(self, request: Request, body: bodies.Answer) -> Response:
        """Answer the agent's question."""
        handle, grant = await self._handle(request, "answer", body.session_id)
        await handle.answer(body.call_id, body.text, by=grant.by)
        return reply({})

    async def cancel(self, request: Request, body: bodies.Cancel) -> Response:
        """Stop the running turn."""
        handle, _ = await self._handle(request, "cancel", body.session_id)
        await (
            handle.cancel(queued=body.queued) if isinstance(handle, Session) else handle.cancel()
        )
        return reply({})

    async def fork(self, request: Request, body: bodies.Fork) -> Response:
        """Fork the session. The fork has its labels and context."""
        handle, _ = await self._handle(request, "fork", body.session_id)
        return reply({"sessionId": (await handle.fork(at=body.at)).id})

    async def signal(
        self, request: Request, query: bodies.Signal, body: bodies.Payload
    ) -> Response:
        """Send a workflow a signal whose value is the body, as a webhook does."""
        handle, _ = await self._handle(request, "signal", query.run_id)
        if not isinstance(handle, WorkflowRun):
            raise Invalid(f"{query.run_id!r} is not a workflow's run.")
        await handle.signal(
            query.name, body.root, key=query.key or request.headers.get("idempotency-key")
        )
        return reply({})

    def _new_id(self, grant: Grant, key: str | None) -> str:
        """A first message that is sent again must find the session that it made, and nobody else's."""
        if key is None:
            return self._runtime._host.ids()
        if not (grant.by or grant.labels) and len(key) < _LEAST_ANONYMOUS_KEY:
            raise Invalid(
                "The key of an anonymous first message leads to its session. Use a random one, "
                "such as a UUID."
            )
        return digest([self._runtime._name(Agent, self._agent), grant.by, dict(grant.labels), key])

    async def _find(self, id: str) -> Run | None:
        try:
            return await patiently(lambda: self._runtime._host.world.runs.get(id))
        except NotFound:
            return None

    async def _handle(
        self, request: Request, action: Action, id: str
    ) -> tuple[Session | WorkflowRun[Any], Grant]:
        run = await self._find(id)
        grant = await ask(
            self._authorize, Access(request, action, None if run is None else RunInfo.of(run), id)
        )
        is_ours = run and (
            self._agent is None
            or action == "signal"
            or run.definition == self._runtime._name(Agent, self._agent)
        )
        handle = await self._runtime.get(id) if is_ours else None
        # What was authorized is the run that had the id then.
        if run is None or handle is None or handle._run.uid != run.uid:
            raise NotFound(f"There is no {'run' if action == 'signal' else 'session'} {id!r}.")
        return handle, grant

    async def _session(self, request: Request, action: Action, id: str) -> tuple[Session, Grant]:
        handle, grant = await self._handle(request, action, id)
        if not isinstance(handle, Session):
            raise Invalid(f"{id!r} is not a session.")
        return handle, grant

    def _route(
        self,
        path: str,
        handler: Callable[..., Awaitable[Response]],
        query: type[BaseModel] | None,
        body: type[BaseModel] | None,
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            be_impatient()
            given = [query_of(request, query)] if query else []
            return await handler(
                request, *given, *([await body_of(request, body, self._max_body)] if body else [])
            )

        return Route(path, endpoint, methods=["POST" if body else "GET"])


def _openapi(table: list[Any], root: str) -> dict[str, Any]:
    statuses = {
        400: "Bad input",
        403: "Refused",
        404: "Not found",
        409: "A conflict",
        413: "Too large",
        503: "Storage is down",
    }
    error = {
        "application/json": {
            "schema": {"type": "object", "properties": {"error": {"type": "string"}}}
        }
    }
    paths: dict[str, dict[str, Any]] = {}
    for path, handler, query, body in table:
        done = {
            "description": "Done",
            "content": {"text/event-stream" if path == "/" else "application/json": {}},
        }
        failed = {
            str(status): {"description": text, "content": error}
            for status, text in statuses.items()
        }
        operation = {
            "operationId": handler.__name__,
            "summary": handler.__doc__,
            "responses": {"200": done, **failed},
        }
        if query is not None:
            schema = query.model_json_schema()
            operation["parameters"] = [
                {
                    "name": name,
                    "in": "query",
                    "required": name in schema["required"],
                    "schema": each,
                }
                for name, each in schema["properties"].items()
            ]
        if body is not None:
            schema = {} if body is bodies.Payload else body.model_json_schema()
            operation["requestBody"] = {
                "required": True,
                "content": {"application/json": {"schema": schema}},
            }
        paths.setdefault(path, {})["post" if body else "get"] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "durable-world chat", "version": "1"},
        "servers": [{"url": root or "/"}],
        "paths": paths,
    }
