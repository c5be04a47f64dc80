"""The layout of a log file: a sequence of frames, each of which holds one commit.

A writer reads the log to its end, and appends a frame that names the offset at which it expects to
land. The kernel orders appends, so of two writers that read the same log, only one lands there. A
frame counts if it is whole and lies at its own offset. Appending is therefore a compare-and-swap,
and no lock is held while a writer decides.

Bytes never change while the run exists. A reader steps over what a losing writer or a crash left.
Commits are numbered, so one that was damaged shows as a gap.
"""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from zlib import crc32

from backends.local import disk

MARKER_SIZE = 8

# The fields are the marker, the offset, the commit's number, the lengths of the metadata and of the
# body, and the checksum of those two.
_FIELDS = struct.Struct("<8sQQIII")
_HEADER_SIZE = _FIELDS.size + 4
_SECTOR = 512
_READ_SIZE = 2**15
_LOW_BITS = bytes(byte & 0x3F | 0x40 for byte in range(256))


class Damage(Exception):
    """Bytes that were once stored whole no longer are."""


class Frame(NamedTuple):
    """One commit as it lies in a log: its byte range, its number, its JSON and its payloads."""

    start: int
    end: int
    number: int
    meta: bytes
    body: bytes


def new_marker() -> bytes:
    """Return the bytes that each frame of a new log will start with.

    They are random, so that no payload can pass for a frame.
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
    """Return the pieces of a frame, to be appended in one write.

    `crc` is the payloads' checksum, which is too slow to compute while racing to append.
    """
    fields = _FIELDS.pack(
        marker, start, number, len(meta), sum(map(len, payloads)), crc32(meta, crc)
    )
    return [fields + crc32(fields).to_bytes(4, "little") + meta, *payloads, _closing(marker)]


def _closing(marker: bytes) -> bytes:
    """Return the bytes that each frame of the log ends with.

    They hold no zero and no byte of a marker, so nothing that follows a cut frame can complete it.
    """
    return marker.translate(_LOW_BITS)


class Reader:
    """Reads the first `size` bytes of a file through a buffer, as bytes or as frames."""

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
            self._buffer = disk.read_at(
                self._fd, min(max(length, _READ_SIZE), self._size - start), start
            )
        return self._buffer[start - self._start : start - self._start + length]

    def frames(self, marker: bytes, position: int, number: int) -> Iterator[Frame]:
        """Yield the frames that count from `position` on, where commit `number` comes next.

        Raises `Damage` if a commit is missing or repeated, and no crash explains that.
        """
        closing = _closing(marker)
        understood = position
        damaged_at = None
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
                        damaged_at = None
                    elif self._is_damaged(understood, position, closing):
                        # This frame lost its place, perhaps to the one that is damaged.
                        damaged_at = understood
                    position = understood = end
                    continue
            position = self._find(marker, position + 1)
        if self._is_damaged(understood, self._size, closing):
            damaged_at = understood
        if damaged_at is not None:
            raise Damage(f"its last commit is unreadable, at byte {damaged_at}")

    def _find(self, marker: bytes, position: int) -> int:
        while position < self._size:
            found = self.read(position, _READ_SIZE).find(marker)
            if found >= 0:
                return position + found
            position += _READ_SIZE - MARKER_SIZE
        return self._size

    def _is_damaged(self, start: int, end: int, closing: bytes) -> bool:
        """Return whether this range, which holds no whole frame, has bytes that no crash explains.

        A crash leaves bytes that stop short of a closing marker, or have a sector not written.
        """
        unread = self.read(start, end - start)
        return unread.endswith(closing) and 0 not in unread[(-start - 1) % _SECTOR :: _SECTOR]


def _is_header(header: bytes, marker: bytes) -> bool:
    return (
        len(header) == _HEADER_SIZE
        and header.startswith(marker)
        and crc32(header[:-4]) == int.from_bytes(header[-4:], "little")
    )
