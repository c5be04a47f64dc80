"""A strict stand-in for the three model APIs, on loopback.

    checking = Reply("Checking.", Call("status", {"id": "d-42"}))
    with ModelServer(checking, Error(429), "It is live.") as server:
        # Or, in this process: server.install(monkeypatch, home)
        subprocess.run(worker, env=server.environment(home))
        assert len(server.requests) == 3 and not server.refusals

Each valid request takes the next line of the script, and `then=` answers once there is none. A line
is a `Reply`, an `Error`, a `Cut`, a string, or a function of the `Request` that gives one.
`by_position(...)` is a `then=` for workers that get killed. A request that the real API would
refuse gets its error and takes no line.
"""

from tests.support.model_server.images import png
from tests.support.model_server.script import (
    Call,
    Cut,
    Error,
    Pause,
    Raw,
    Redacted,
    Reply,
    Request,
    Thinking,
    Tokens,
    Unknown,
    by_position,
)
from tests.support.model_server.server import KEY, PROVIDERS, ModelServer

__all__ = [
    "KEY",
    "PROVIDERS",
    "Call",
    "Cut",
    "Error",
    "ModelServer",
    "Pause",
    "Raw",
    "Redacted",
    "Reply",
    "Request",
    "Thinking",
    "Tokens",
    "Unknown",
    "by_position",
    "png",
]
