"""Anthropic's prompt cache. Unlike the real one, it has no least length and nothing expires."""

from tests.support.model_server.rules import only, require, sign

MOST_MARKERS = 4
LOOKBACK = 20


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def prompt(body, messages=None):
    """Its blocks in the order in which the model reads them, up to that many messages."""
    said = [
        {**block, "role": each["role"]}
        for each in body["messages"][:messages]
        for block in blocks_of(each["content"])
    ]
    return [*body.get("tools", ()), *blocks_of(body.get("system", ())), *said]


def unmarked(blocks):
    """A marker is not content: moving one changes neither a cache's key nor a signature."""
    return [
        {name: value for name, value in block.items() if name != "cache_control"}
        for block in blocks
    ]


def markers(body):
    blocks = prompt(body)
    found = {
        index: block["cache_control"]
        for index, block in enumerate(blocks)
        if block.get("cache_control")
    }
    return {len(blocks) - 1: body["cache_control"], **found} if body.get("cache_control") else found


def check(body):
    found, blocks = markers(body), prompt(body)
    require(
        len(found) <= MOST_MARKERS,
        f"A maximum of 4 blocks with cache_control may be provided. Found {len(found)}.",
    )
    for index, marker in found.items():
        only(marker, "type ttl", "cache_control")
        require(marker["type"] == "ephemeral", "cache_control.type: Input should be 'ephemeral'")
        require(
            not blocks[index].get("defer_loading"),
            "Tools with defer_loading cannot have cache_control set.",
        )
    ttls = [found[index].get("ttl", "5m") for index in sorted(found)]
    require(set(ttls) <= {"5m", "1h"}, "cache_control.ttl: Input should be '5m' or '1h'")
    require(
        ttls == sorted(ttls),
        "a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block.",
    )


def use(body, cache):
    """How many blocks are read from the cache, and how many are written to it."""
    blocks, ends = unmarked(prompt(body)), [index + 1 for index in markers(body)]
    reach = {length for end in ends for length in range(end, max(end - LOOKBACK, 0), -1)}
    read = max(
        (length for length in reach if sign(body["model"], blocks[:length]) in cache), default=0
    )
    cache.update(sign(body["model"], blocks[:end]) for end in ends)
    return read, max(ends, default=0) - read
