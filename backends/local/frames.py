"""How commits lie in a log, and which of them count.

A writer reads the log to its end, and appends a frame that names the offset at which it expects to
land. The kernel orders appends, so of two writers that read the same log, one lands there. A frame
counts if it is whole and lies at its own offset: appending is a compare-and-swap, and needs no
lock. Bytes never change while the run exists. What a loser or a crash leaves is stepped over, and
commits are numbered, so one that was damaged shows as a gap.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

MARKER_SIZE = 8

_FIELDS = struct.Struct(
    "<8sQQIII"
)  # marker, offset, number, length of meta, length of body, checksum of both
_HEADER_SIZE = _FIELDS.size + 4
_SECTOR = 512
_READ_SIZE = 2**15
_LOW_BITS = bytes(byte & 0x3F | 0x40 for byte in range(256))


class Damage(Exception):
    """Bytes that were once stored whole no longer are."""


class Frame(NamedTuple):
    start: int
    end: int
    number: int
    meta: bytes
    body: bytes


def new_marker() -> bytes:
    """What each frame of one log starts with.

    It is random, so that no payload can pass for a frame.
    """
    return bytes(byte | 0x80 for byte in os.urandom(MARKER_SIZE))


def checksum(payloads: Sequence[bytes]) -> int:
    crc = 0
    for payload in payloads:
        crc = crc32(payload, crc)
    return crc


def encode(
    marker: bytes, start: int, number: int, meta: bytes, payloads: Sequence[bytes], crc: int
) -> list[bytes]:
    """The pieces of a frame.

    `crc` is the payloads' checksum, which is too slow to compute while racing to append.
    """
    fields = _FIELDS.pack(
        marker, start, number, len(meta), sum(map(len, payloads)), crc32(meta, crc)
    )
    return [fields + crc32(fields).to_bytes(4, "little") + meta, *payloads, _closing(marker)]


def _closing(marker: bytes) -> bytes:
    """What each frame ends with.

    It has no zero and no byte of a marker, so nothing that follows completes a cut.
    """
    return marker.translate(_LOW_BITS)


class Reader:
    """Buffered reads of the first `size` bytes of a file."""

    def __init__(self, fd: int, size: int) -> None:
        self._fd = fd
        self._size = size
        self._start = 0
        self._buffer = b""

    def read(self, start: int, length: int) -> bytes:
        length = min(length, self._size - start)
        if length <= 0:
            return b""
        if start < self._start or start + length > self._start + len(self._buffer):
            self._start = start
            self._buffer = os.pread(
                self._fd, min(max(length, _READ_SIZE), self._size - start), start
            )
        return self._buffer[start - self._start : start - self._start + length]

    def frames(self, marker: bytes, position: int, number: int) -> Iterator[Frame]:
        """The frames that count from `position` on, where commit `number` is the next.

        Raises `Damage`.
        """
        closing = _closing(marker)
        understood = position
        while position < self._size:
            header = self.read(position, _HEADER_SIZE)
            if _is_header(header, marker):
                _, start, found, meta_size, body_size, crc = _FIELDS.unpack_from(header)
                if found > number:
                    raise Damage(f"commit {number} is unreadable, before byte {position}")
                body_start = position + _HEADER_SIZE + meta_size
                end = body_start + body_size + MARKER_SIZE
                meta = self.read(position + _HEADER_SIZE, meta_size)
                body = self.read(body_start, body_size)
                if (
                    self.read(end - MARKER_SIZE, MARKER_SIZE) == closing
                    and crc32(meta, crc32(body)) == crc
                ):
                    if start == position:
                        if found < number:
                            raise Damage(f"commit {found} is there twice, at byte {position}")
                        yield Frame(start, end, number, meta, body)
                        number += 1
                    position = understood = end
                    continue
            position = self._find(marker, position + 1)
        if understood < self._size and not self._is_torn(understood, closing):
            raise Damage(f"its last commit is unreadable, at byte {understood}")

    def _find(self, marker: bytes, position: int) -> int:
        while position < self._size:
            if (found := self.read(position, _READ_SIZE).find(marker)) >= 0:
                return position + found
            position += _READ_SIZE - MARKER_SIZE
        return self._size

    def _is_torn(self, start: int, closing: bytes) -> bool:
        """Whether a crash explains the bytes from `start` on: they stop short, or a sector of them
        was not written.
        """
        tail = self.read(start, self._size - start)
        return not tail.endswith(closing) or 0 in tail[(-start - 1) % _SECTOR :: _SECTOR]


def _is_header(header: bytes, marker: bytes) -> bool:
    return (
        len(header) == _HEADER_SIZE
        and header.startswith(marker)
        and crc32(header[:-4]) == int.from_bytes(header[-4:], "little")
    )
