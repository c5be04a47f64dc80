"""Where a Messages request is marked for the prompt cache."""

from collections.abc import Mapping
from typing import Any

from harness.models.transcript import Json

_MOST_MARKERS = 4


def with_markers(body: Json, marker: Mapping[str, Any]) -> Json:
    """A copy: the blocks can be the agent's own settings."""
    body = {**body, "messages": list(body["messages"])}
    head = [*(body.get("tools") or ()), *_blocks(body.get("system"))]
    given = sum(bool(block.get("cache_control")) for block in head)
    # Each request writes at its end. The API looks only 20 blocks back from a marker, which many
    # parallel calls exceed, so the end of the request before is marked too. A user's blocks all
    # take a marker, unlike thinking.
    ends = [index for index, message in enumerate(body["messages"]) if message["role"] == "user"]
    for index in ends[::-1][: max(min(2, _MOST_MARKERS - given), 0)]:
        message = body["messages"][index]
        body["messages"][index] = {**message, "content": _marked(message["content"], marker)}
    # The tools and instructions are shared with the agent's other sessions, and outlast a
    # compaction.
    if not given and (name := next((name for name in ("system", "tools") if body.get(name)), None)):
        body[name] = _marked(_blocks(body[name]), marker)
    return body


def _blocks(value: Any) -> list[Json]:
    return [{"type": "text", "text": value}] if isinstance(value, str) else list(value or ())


def _marked(blocks: list[Json], marker: Mapping[str, Any]) -> list[Json]:
    """A deferred tool is no part of the prompt, and refuses a marker."""
    last = max(
        (index for index, block in enumerate(blocks) if not block.get("defer_loading")),
        default=None,
    )
    return [
        {**block, "cache_control": marker} if index == last else block
        for index, block in enumerate(blocks)
    ]
