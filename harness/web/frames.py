"""A turn as server-sent events.

An event's id names the turn and the place in it, so any process can go on from it.
"""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from starlette.responses import StreamingResponse

from harness.agents.chunks import Chunk
from harness.agents.model_calls import INCOMPLETE
from harness.client.turn import Turn
from harness.errors import TurnFailed
from harness.web.access import Grant
from harness.web.problems import as_json
from world import Invalid, NotFound, WorldError

KEEP_ALIVE_SECONDS = 15.0
END = ";end"

_FAILED, _IDLE = "failed", "idle"
_HINT = "The session takes further messages."

_PUBLIC_MESSAGES = {
    "Cancelled": "The turn was cancelled.",
    "Withdrawn": "The message was withdrawn before its turn started.",
    "Busy": "Another turn was open.",
    "TooManyModelCalls": "The turn reached its limit of model calls.",
    "BudgetExceeded": "The session reached its token budget.",
    "InvalidOutput": "The reply did not have the required form.",
    "ContextOverflow": "The message is too long for the model.",
    "RejectedRequest": "The model's provider refused the message.",
    "ModelError": "The model call failed.",
    INCOMPLETE: "The model did not finish its reply.",
}
"""What any client is told of a failure, by type. A stored message may quote an exception."""


def parse_cursor(cursor: str) -> tuple[str, str]:
    name, _, place = cursor.partition(".")
    try:
        if place not in (_FAILED, _IDLE, "rewound", "end") and not (
            place.isascii() and place.isdigit() and len(place) < 13
        ):
            raise ValueError
        return base64.urlsafe_b64decode(name + "==").decode(), place
    except ValueError:
        raise Invalid("That is not a cursor. Send the id of the last event that you got.") from None


def events(
    session_id: str,
    turn: Turn | None,
    after: str | None,
    grant: Grant,
) -> StreamingResponse:
    """Each reader pulls at its own pace, so a slow one holds up nobody."""
    headers = {
        "x-session-id": quote(session_id, safe="!#$&'()*+,/:;=?@[] "),
        "cache-control": "no-store",
        "x-accel-buffering": "no",
    }
    frames = _kept_alive(_frames(turn, after, grant))
    return StreamingResponse(frames, headers=headers, media_type="text/event-stream")


async def _frames(turn: Turn | None, after: str | None, grant: Grant) -> AsyncGenerator[str, None]:
    name = "" if turn is None else base64.urlsafe_b64encode(turn.id.encode()).decode().rstrip("=")

    def frame(place: str, **data: object) -> str:
        return f"id: {name}.{place}\ndata: {as_json(data)}\n\n"

    try:
        if turn is not None and after is None:
            yield frame("0", type="turn", turnId=turn.id)
        if turn is not None and after not in (_FAILED, _IDLE):
            async with aclosing(turn.stream(after=after)) as chunks:
                async for chunk in chunks:
                    yield frame(chunk.cursor, **_fields(chunk))
            reply = await turn.result()
            if reply.stop != "end":
                yield frame(_FAILED, **_public_error(INCOMPLETE), stop=reply.stop)
    except TurnFailed as error:
        fields = _public_error(error.type)
        if grant.can_see_errors:
            fields.update(code=error.type, message=error.message)
        yield frame(_FAILED, **fields)
    except NotFound:
        yield frame(
            _FAILED,
            type="error",
            code="NotFound",
            message="The session is gone.",
            hint="Start another.",
        )
    except WorldError:
        # With no `end`, the client reconnects.
        return
    if after != _IDLE:
        yield frame(_IDLE, type="idle")
    yield f"id: {name}.{_IDLE}{END}\nevent: end\ndata: {{}}\n\n"


def _public_error(error_type: str) -> dict[str, str]:
    if error_type not in _PUBLIC_MESSAGES:
        return {"type": "error", "code": "TurnFailed", "message": "The turn failed.", "hint": _HINT}
    message = _PUBLIC_MESSAGES[error_type]
    return {"type": "error", "code": error_type, "message": message, "hint": _HINT}


def _fields(chunk: Chunk) -> dict[str, object]:
    if chunk.type == "text":
        return {"type": "text", "delta": chunk.text}
    given = {
        "callId": chunk.call_id,
        "tool": chunk.tool,
        "arguments": chunk.arguments,
        "isError": chunk.is_error,
    }
    return {"type": chunk.type, **{name: value for name, value in given.items() if value}}


async def _kept_alive(frames: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    waiting = None
    try:
        while True:
            waiting = asyncio.ensure_future(anext(frames, None))
            while not (await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS))[0]:
                yield ": waiting\n\n"
            if (frame := waiting.result()) is None:
                return
            yield frame
    finally:
        if waiting is not None and not waiting.cancel():
            await frames.aclose()
