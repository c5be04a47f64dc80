"""Asking the application who may do what."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from starlette.exceptions import HTTPException
from starlette.requests import Request

from harness.client.views import RunInfo
from world import Invalid

Action: TypeAlias = Literal[
    "create", "send", "stream", "history", "approve", "deny", "answer", "cancel", "fork", "signal"
]


@dataclass(frozen=True, slots=True)
class Access:
    request: Request
    action: Action
    session: RunInfo | None
    """What it is about, with its labels. None for `create`, and for an id that nothing has."""
    id: str | None
    """The id that the request names."""


@dataclass(frozen=True, slots=True)
class Grant:
    by: str | None = None
    """Who is asking. It is stored with their answers, and keeps their idempotency keys apart from others'."""
    context: object = None
    """For a new session, like the labels."""
    labels: Mapping[str, str] = field(default_factory=dict)
    session_id: str | None = None
    """The id for a new session. Without it a client cannot choose one, and so cannot take an id of yours."""


Authorize: TypeAlias = Callable[[Access], Grant | Awaitable[Grant | None] | None]


def checked(authorize: Authorize | Literal["public"] | None) -> Authorize:
    if authorize == "public":
        return lambda access: Grant()
    if not callable(authorize):
        raise Invalid('chat_app() needs authorize=: a function of an Access that returns a Grant or None, or "public".')
    return authorize


async def ask(authorize: Authorize, access: Access) -> Grant:
    """Anything but a `Grant` refuses."""
    answer = authorize(access)
    grant = await answer if inspect.isawaitable(answer) else answer
    if not isinstance(grant, Grant):
        raise HTTPException(403, "You may not do this.")
    return grant
