"""Keeping the start and the end of a command's output, in bounded memory."""


class Clipped:
    def __init__(self, most: int) -> None:
        self._half = most // 2
        self._head, self._tail, self._length = b"", b"", 0

    def add(self, data: bytes) -> "Clipped":
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-self._half :]
        self._length += len(data)
        return self

    def __str__(self) -> str:
        lost = self._length - len(self._head) - len(self._tail)
        gap = f"\n[{lost} bytes are left out here: the output is over its limit.]\n" if lost else ""
        return (self._head + gap.encode() + self._tail).decode(errors="replace")
