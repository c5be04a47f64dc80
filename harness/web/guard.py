"""Who can reach the viewer: whoever has the token, on loopback too."""

import hashlib
import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harness.web.problems import reply

_COOKIE = "durable_world_token"
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, token: str, hosts: Sequence[str]) -> None:
        self._app, self._token, self._hosts = app, token, {host.lower() for host in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = (
            self._refusal(Request(scope))
            if scope["type"] == "http" and scope["path"] != "/health"
            else None
        )
        await (refusal or self._app)(scope, receive, with_headers)

    def _refusal(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        try:
            name, came_from = (
                urlsplit(f"//{host}").hostname or "",
                host if origin is None else urlsplit(origin).netloc,
            )
        except ValueError:
            name = came_from = ""
        # Another site can point its own name at this machine, but not an address.
        if not (name == "localhost" or name in self._hosts or _is_address(name)):
            return reply(
                {"error": "This host name is not served. Allow it with --allow-host."}, 403
            )
        if came_from != host or (
            request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
            and request.url.path != "/"
        ):
            return reply({"error": "Pages of other origins may not use this one."}, 403)
        # A browser shares cookies between a host's ports, and each server has its own token.
        cookie = f"{_COOKIE}_{hashlib.sha256(host.encode()).hexdigest()[:8]}"
        if self._is_token(request.query_params.get("token", "")) and request.url.path == "/":
            response = RedirectResponse("/", 303)
            is_tls = request.url.scheme == "https"
            response.set_cookie(cookie, self._token, httponly=True, samesite="lax", secure=is_tls)
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(bearer) or self._is_token(request.cookies.get(cookie, "")):
            return None
        return reply({"error": "Open the printed link, or send its token as a bearer token."}, 401)

    def _is_token(self, given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), self._token.encode())


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
