"""Reading requests, and turning errors into statuses."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from harness.agents.signatures import faults
from harness.errors import logger
from harness.log.patience import PATIENCE
from harness.runtime import Runtime
from world import Conflict, Corrupt, Invalid, NotFound, Unavailable

M = TypeVar("M", bound=BaseModel)

PATIENCE_SECONDS = 3.0


def application(runtime: Runtime, routes: Sequence[BaseRoute]) -> Starlette:
    """Run by itself, it enters the runtime. Mounted, it relies on the outer application to."""

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        if runtime._stack is not None:
            yield
        else:
            async with runtime:
                yield

    statuses = {
        Invalid: 400,
        NotFound: 404,
        Conflict: 409,
        Corrupt: 500,
        Unavailable: 503,
        HTTPException: 0,
    }
    return Starlette(
        routes=routes,
        lifespan=lifespan,
        exception_handlers={kind: _handler(status) for kind, status in statuses.items()},
    )


def be_impatient() -> None:
    """A client would rather hear of an outage than wait it out."""
    PATIENCE.set(PATIENCE_SECONDS)


async def body_of(request: Request, model: type[M], limit: int) -> M:
    # A form on another site cannot send this type without the browser asking first.
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Invalid("Send JSON, with Content-Type: application/json.")
    data = bytearray()
    async for piece in request.stream():
        if len(data := data + piece) > limit:
            raise HTTPException(413, f"The body is over the limit of {limit} bytes.")
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        raise Invalid(faults(error, "body")) from None


def query_of(request: Request, model: type[M]) -> M:
    try:
        return model.model_validate(
            {name: value for name, value in request.query_params.items() if value}
        )
    except ValidationError as error:
        raise Invalid(faults(error, "query")) from None


def as_json(data: object) -> str:
    return json.dumps(data, default=_plain, separators=(",", ":"))


def reply(data: object, status: int = 200) -> Response:
    return Response(as_json(data), status, {"cache-control": "no-store"}, "application/json")


def _plain(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.isoformat() if isinstance(value, datetime) else repr(value)


def _handler(status: int) -> Callable[[Request, Exception], Any]:
    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            response = reply({"error": error.detail}, error.status_code)
            response.headers.update(error.headers or {})
            return response
        if status < 500:
            return reply({"error": str(error)}, status)
        # These name the database.
        logger.error("Cannot serve %r. %s", request.url.path, error)
        told = (
            "Storage does not answer. Try again, with the same key."
            if status == 503
            else "Stored data cannot be read."
        )
        return reply({"error": told}, status)

    return handle
