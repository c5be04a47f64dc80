"""How a commit's metadata and payloads become the two parts of a frame, compressed or plain.

A plain frame has its metadata as JSON, and its payloads one after another. In a packed frame each
of the two is compressed, and the metadata starts with a byte that JSON cannot start with.
"""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import orjson

from backends.local import frames
from backends.local.frames import Damage, Frame
from backends.local.state import Commit

_PACKED = b"z"
_SIZES = range(512, 2**18)
"""Smaller payloads gain too little. Larger ones would delay the other commits of their group."""
_LARGE = 2**13
"""From this size on, the quickest level of compression is used."""
_RAW_DEFLATE = -15
_MEMORY_LEVEL = 5
"""Setting up the default of 8 takes longer than compressing a kilobyte."""
_WORDS = (
    b'{"close":"{"drop":"{"series":"/,"run":{},"chunks":[0,{"run":{"token":,"held":true,"due_at":'
    b'},"wake":"held/'
    b'"labels":{"definition":"acknowledged":"wake":null,"held":false,"due_at":null},"last_seq":'
    b'{"series":"inbox","message":["inbox_length":,"due_at":},"wake":"/00000000/0000000/00000'
    b'","generation":{"series":"events","after":,"token":,"sizes":[],"run":{"status":"'
    b'","updated_at":'
)
"""The preset dictionary for metadata. It is part of the format, so it must never change."""


class Body(NamedTuple):
    """A commit's payloads as its frame will hold them, with their checksum."""

    pieces: Sequence[bytes]
    crc: int
    is_packed: bool = False


def prepare(payloads: Sequence[bytes], *, may_pack: bool) -> Body:
    """Do the part of encoding that is too slow to repeat while racing to append."""
    if not payloads:
        # Such a commit is all metadata, which the dictionary shrinks however short it is.
        return Body((), 0, is_packed=may_pack)
    size = sum(map(len, payloads))
    if may_pack and size in _SIZES:
        packed = _deflate(b"".join(payloads), b"")
        if len(packed) < size * 7 // 8:
            return Body([packed], zlib.crc32(packed), is_packed=True)
    return Body(payloads, frames.checksum(payloads))


def pack_meta(commit: Commit, plain: bytes, body: Body) -> bytes:
    """Return the metadata for the frame of this body. `plain` is the commit as JSON."""
    if not body.is_packed:
        return plain
    meta = _PACKED + _deflate(plain, _WORDS)
    if "message" in commit:
        # Erasing the message puts plain metadata in its place, so the frame must have room for it.
        return meta.ljust(len(plain) - len(body.pieces[0]))
    return meta


def commit_of(frame: Frame) -> Commit:
    meta = frame.meta
    if meta.startswith(_PACKED):
        meta = _inflate(meta[1:], _WORDS)
    commit: Commit = orjson.loads(meta)
    return commit


def payloads_of(frame: Frame) -> bytes:
    if frame.meta.startswith(_PACKED):
        return _inflate(frame.body, b"")
    return frame.body


def _deflate(data: bytes, words: bytes) -> bytes:
    """Compress, and escape the zeros. A zero could make a damaged last commit pass for torn."""
    level = zlib.Z_DEFAULT_COMPRESSION
    if len(data) >= _LARGE:
        level = zlib.Z_BEST_SPEED
    compressor = zlib.compressobj(level, wbits=_RAW_DEFLATE, memLevel=_MEMORY_LEVEL, zdict=words)
    packed = compressor.compress(data) + compressor.flush()
    return packed.replace(b"\1", b"\1\2").replace(b"\0", b"\1\3")


def _inflate(escaped: bytes, words: bytes) -> bytes:
    packed = escaped.replace(b"\1\3", b"\0").replace(b"\1\2", b"\1")
    try:
        return zlib.decompressobj(_RAW_DEFLATE, words).decompress(packed)
    except zlib.error as error:
        raise Damage(f"a commit cannot be decompressed ({error})") from None
