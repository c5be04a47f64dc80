"""Asking the application who may do what."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

from starlette.exceptions import HTTPException
from starlette.requests import Request

from harness.runs.views import RunInfo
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
    """The right to chat: to send, read, answer the agent's questions, cancel and fork.

    Each further right is a field of its own, and is off unless it is set.
    """

    by: str | None = None
    """Who is asking.

    It is stored with their answers, and keeps their idempotency keys apart from others'.
    """
    context: object = None
    """For a new session, like the labels."""
    labels: Mapping[str, str] = field(default_factory=dict)
    session_id: str | None = None
    """The id for a new session.

    Without it a client cannot choose one, and so cannot take an id of yours.
    """
    _: KW_ONLY
    can_approve: bool = False
    """The client may approve or deny a tool call that waits for a person."""
    can_signal: bool = False
    """The client may send a signal to a workflow."""
    can_see_errors: bool = False
    """The client is shown the text of exceptions, which can hold secrets."""

    def __post_init__(self) -> None:
        for right in ("can_approve", "can_signal", "can_see_errors"):
            # A string such as "false", or a coroutine that was not awaited, would count as true.
            if not isinstance(getattr(self, right), bool):
                raise TypeError(f"Grant({right}=) takes True or False.")


def operator_grant(by: str, session_id: str | None = None) -> Grant:
    """Return a grant with every right, for someone who holds the token of the page."""
    return Grant(by, session_id=session_id, can_approve=True, can_signal=True, can_see_errors=True)


Authorize: TypeAlias = Callable[[Access], Grant | Awaitable[Grant | None] | None]


def checked(authorize: Authorize | Literal["public"] | None) -> Authorize:
    if authorize == "public":
        return lambda access: Grant()
    if not callable(authorize):
        raise Invalid(
            'chat_app() needs authorize=: a function of an Access that returns a Grant or None, or "public".'
        )
    return authorize


async def ask(authorize: Authorize, access: Access) -> Grant:
    """Return the application's grant. Refuse the request unless that grant covers its action."""
    answer = authorize(access)
    grant = await answer if inspect.isawaitable(answer) else answer
    if not isinstance(grant, Grant):
        raise HTTPException(403, "You may not do this.")
    if access.action in ("approve", "deny") and not grant.can_approve:
        raise HTTPException(403, "You may not approve or deny tool calls.")
    if access.action == "signal" and not grant.can_signal:
        raise HTTPException(403, "You may not send signals.")
    return grant
