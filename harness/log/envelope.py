"""The wrapping of every stored payload: a version byte, a flags byte, and JSON.

A reader refuses a flag that it does not know. Flag 1 is encryption, which `runs.encryption` adds
and removes. With flag 2, plain bytes stand in place of the JSON.
"""

from typing import Any

import orjson

from world import Corrupt

VERSION = 1
_PLAIN = bytes([VERSION, 0])
_BYTES = bytes([VERSION, 2])
ENCRYPTED = bytes([VERSION, 1])
KEYS_VARIABLE = "WORKFLOW_ENCRYPTION_KEYS"


class WrongKey(Corrupt):
    """Data is encrypted with a key that this process lacks. It must write nothing to that run."""


def lacks_key(name: str) -> WrongKey:
    return WrongKey(
        f"The data is encrypted with the key {name!r}, which is not in {KEYS_VARIABLE}. Add it."
    )


def key_name(payload: bytes) -> str:
    return payload[3 : 3 + sum(payload[2:3])].decode(errors="replace")


def seal(body: object) -> bytes:
    return _PLAIN + orjson.dumps(body)


def unseal(payload: bytes) -> Any:
    if payload[:2] != _PLAIN:
        if payload[:2] == ENCRYPTED:
            raise lacks_key(key_name(payload))
        raise Corrupt(
            f"A payload starts with {payload[:2].hex() or 'nothing'}, which is not format "
            f"{VERSION}. It is damaged, or a newer release wrote it: upgrade durable-world."
        )
    try:
        return orjson.loads(memoryview(payload)[2:])
    except orjson.JSONDecodeError as error:
        raise Corrupt(f"A payload is damaged: {error}") from None


def seal_bytes(data: bytes) -> bytes:
    return _BYTES + data


def unseal_bytes(payload: bytes) -> bytes:
    if payload[:2] != _BYTES:
        unseal(payload)
        raise Corrupt("A payload that should be a file's content is not.")
    return payload[2:]
