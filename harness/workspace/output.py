"""Limits the size of a command's output."""

from typing import Self


class Clipped:
    """Collects output in bounded memory, keeping `most` bytes from its start and its end.

    `str()` gives the text, with a note in place of the bytes that were left out.
    """

    def __init__(self, most: int) -> None:
        self._half = most // 2
        self._head = b""
        self._tail = b""
        self._length = 0

    def add(self, data: bytes) -> Self:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._half :]
        self._length += len(data)
        return self

    def __str__(self) -> str:
        lost = self._length - len(self._head) - len(self._tail)
        gap = b""
        if lost:
            gap = b"\n[%d bytes are left out here: the output is over its limit.]\n" % lost
        return (self._head + gap + self._tail).decode(errors="replace")
