"""The wrapping of every stored payload: a version byte, a flags byte, a checksum and the body.

A reader refuses a flag that it does not know. With no flag, the body is JSON. Its checksum is
spelled in white space, which JSON allows ahead of a value, so 0.1.0 reads these payloads although
it knows of no checksum. What 0.1.0 wrote has no such white space, and is read unchecked.

Flag 1 is encryption, which `runs.encryption` adds and removes. Flag 2 marks the content of a file,
whose hash is in the log. Flag 4 marks other bytes, which follow their checksum.
"""

from itertools import product
from typing import Any
from zlib import crc32

import orjson

from world import Corrupt

VERSION = 1
_JSON = bytes([VERSION, 0])
ENCRYPTED = bytes([VERSION, 1])
_CONTENT = bytes([VERSION, 2])
_BYTES = bytes([VERSION, 4])
KEYS_VARIABLE = "WORKFLOW_ENCRYPTION_KEYS"

_DIGITS = (b" ", b"\t", b"\n", b"\r")
_SPELLINGS = [b"".join(digits) for digits in product(_DIGITS, repeat=4)]
"""Each value of a byte, as four digits of white space."""
_JSON_START = 18
_BYTES_START = 6


class WrongKey(Corrupt):
    """Data is encrypted with a key that this process lacks. It must write nothing to that run."""


def lacks_key(name: str) -> WrongKey:
    return WrongKey(
        f"The data is encrypted with the key {name!r}, which is not in {KEYS_VARIABLE}. Add it."
    )


def key_name(payload: bytes) -> str:
    return payload[3 : 3 + sum(payload[2:3])].decode(errors="replace")


def seal(body: object) -> bytes:
    text = orjson.dumps(body)
    return _json_header(text) + text


def unseal(payload: bytes) -> Any:
    if payload[:2] != _JSON:
        raise _unreadable(payload)
    text = memoryview(payload)[2:]
    if payload[2:3] in _DIGITS:
        text = memoryview(payload)[_JSON_START:]
        if payload[:_JSON_START] != _json_header(text):
            raise _changed()
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise Corrupt(f"A payload is damaged: {error}") from None


def _json_header(text: bytes | memoryview) -> bytes:
    first, second, third, fourth = crc32(text).to_bytes(4)
    spell = _SPELLINGS
    return b"".join((_JSON, spell[first], spell[second], spell[third], spell[fourth]))


def seal_bytes(data: bytes) -> bytes:
    return _bytes_header(data) + data


def unseal_bytes(payload: bytes) -> bytes:
    if payload[:2] != _BYTES:
        raise _unreadable(payload)
    data = payload[_BYTES_START:]
    if payload[:_BYTES_START] != _bytes_header(data):
        raise _changed()
    return data


def _bytes_header(data: bytes) -> bytes:
    return _BYTES + crc32(data).to_bytes(4)


def seal_content(data: bytes) -> bytes:
    return _CONTENT + data


def unseal_content(payload: bytes) -> bytes:
    """Return the content of a file. The caller checks it against its hash."""
    if payload[:2] != _CONTENT:
        raise _unreadable(payload)
    return payload[2:]


def is_sealed(payload: bytes) -> bool:
    """Return whether the payload starts as those do that `check` can check."""
    return payload[:2] in (_JSON, _BYTES, ENCRYPTED)


def check(payload: bytes) -> None:
    """Raise `Corrupt` unless the payload is JSON or bytes, and is as it was written."""
    if payload[:2] == _BYTES:
        unseal_bytes(payload)
    else:
        unseal(payload)


def _changed() -> Corrupt:
    return Corrupt(
        "A payload is damaged: it does not match its checksum. Restore it from a backup."
    )


def _unreadable(payload: bytes) -> Corrupt:
    if payload[:2] == ENCRYPTED:
        return lacks_key(key_name(payload))
    return Corrupt(
        f"A payload starts with {payload[:2].hex() or 'nothing'}, which is not format "
        f"{VERSION}. It is damaged, or a newer release wrote it: upgrade durable-world."
    )
