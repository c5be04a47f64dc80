"""A health check for orchestrators."""

import asyncio

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from harness.runtime import Runtime
from harness.web.problems import application, reply
from world import RunQuery, WorldError


def health_app(runtime: Runtime) -> Starlette:
    """`GET /health` gives 200 while the World answers and the worker takes runs, and 503 otherwise."""
    return application(runtime, [health_route(runtime)])


def health_route(runtime: Runtime) -> Route:
    async def health(request: Request) -> Response:
        if runtime._entered is None or (runtime._worker is not None and runtime._worker.is_stopped):
            return reply({"status": "stopping"}, 503)
        try:
            async with asyncio.timeout(3):
                await runtime.world.runs.list(RunQuery(limit=1))
        except (WorldError, TimeoutError):
            return reply({"status": "storage does not answer"}, 503)
        return reply({"status": "ok"})

    return Route("/health", health)
