"""`durable-world ui` and `serve`."""

import asyncio
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

import typer

from harness.agents.agent import Agent
from harness.cli.loading import load_app
from harness.cli.options import App, EnvFile, cli, client, execute
from harness.cli.terminal import say
from harness.runtime import Runtime
from world import Invalid

TOKEN_VARIABLE = "DURABLE_WORLD_TOKEN"

Host = Annotated[str, typer.Option(help=f"Clients need the printed token, or {TOKEN_VARIABLE}.")]
Port = Annotated[int, typer.Option(min=0, max=65535)]
Names = Annotated[
    list[str] | None,
    typer.Option("--allow-host", help="A host name that it is reached by. Can be repeated."),
]


@cli.command()
def ui(
    app: Annotated[
        str | None, typer.Argument(metavar="[APP]", help="Use the World of this APP's Runtime.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8750,
    names: Names = None,
    env_file: EnvFile = None,
) -> None:
    """Serve a page for looking at runs and acting on them. It executes nothing."""
    execute(lambda: _serve(client(app), None, host, port, names or []))


@cli.command()
def serve(
    app: App,
    agent: Annotated[
        str | None, typer.Option(help="The agent at /chat/, if APP has several.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8750,
    names: Names = None,
    env_file: EnvFile = None,
) -> None:
    """Run APP's worker, the chat routes at /chat/ and the page, in one process."""

    async def run() -> None:
        runtime = load_app(app)
        agents = [
            each
            for each in runtime.definitions
            if isinstance(each, Agent) and agent in (None, each.name)
        ]
        if len(agents) > 1 or (agent is not None and not agents):
            raise Invalid(f"Name one of the agents of {app} with --agent.")
        await _serve(runtime, agents[0] if agents else None, host, port, names or [])

    execute(run)


async def work(runtime: Runtime, health_address: str | None) -> None:
    if health_address is None:
        return await runtime.serve()
    from harness.web import health_app

    host, _, port = health_address.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise Invalid("--health takes PORT or HOST:PORT.")
    async with (
        runtime,
        _listening(health_app(runtime), host.strip("[]") or "127.0.0.1", int(port)) as url,
    ):
        say(f"Health at {url}/health", aside=True)
        return await runtime.serve()


async def _serve(
    runtime: Runtime, agent: Agent | None, host: str, port: int, names: list[str]
) -> None:
    from harness.web import Access, Grant, chat_app, guard, health, problems, viewer
    from harness.web.access import operator_grant

    from starlette.responses import RedirectResponse  # isort: skip
    from starlette.routing import Mount, Route  # isort: skip

    def _anybody(access: Access) -> Grant:
        """The guard has let them in, as an operator."""
        return operator_grant("operator", session_id=access.id)

    async def to_chat(request: Any) -> RedirectResponse:
        return RedirectResponse(f"/chat/?{request.url.query}")

    given = os.environ.get(TOKEN_VARIABLE, "").strip()
    token = given or secrets.token_urlsafe(24)
    chat = (
        []
        if agent is None
        else [
            Route("/chat", to_chat, methods=["GET", "POST"]),
            Mount("/chat", chat_app(runtime, agent, authorize=_anybody)),
        ]
    )
    routes = [health.health_route(runtime), *chat, *viewer.viewer_routes(runtime)]
    app = guard.Guard(problems.application(runtime, routes), token, [host, *names])
    async with runtime, _listening(app, host, port) as url:
        if given:
            # A token that outlives this process stays out of its logs.
            say(f"{url}/?token=${TOKEN_VARIABLE}")
        else:
            say(f"{url}/?token={token}")
        await (asyncio.Event().wait() if runtime._worker is None else runtime.serve())


@asynccontextmanager
async def _listening(app: Any, host: str, port: int) -> AsyncIterator[str]:
    import uvicorn

    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise Invalid(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another."
        ) from None
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", log_level="error", timeout_graceful_shutdown=1)
    )
    # The worker has the signals.
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]
    with listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
