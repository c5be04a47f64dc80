"""The wrapping of every stored payload: a version byte, a flags byte, and JSON.

No flag is defined in version 1. They are the room for compression and encryption, and a reader refuses one that it
does not know.
"""

from typing import Any

import orjson

from world import Corrupt

VERSION = 1
_PLAIN = bytes([VERSION, 0])


def seal(body: object) -> bytes:
    return _PLAIN + orjson.dumps(body)


def unseal(payload: bytes) -> Any:
    if payload[:2] != _PLAIN:
        raise Corrupt(
            f"A payload starts with {payload[:2].hex() or 'nothing'}, which is not format {VERSION}. "
            "It is damaged, or a newer release wrote it: upgrade durable-world."
        )
    try:
        return orjson.loads(memoryview(payload)[2:])
    except orjson.JSONDecodeError as error:
        raise Corrupt(f"A payload is damaged: {error}") from None
