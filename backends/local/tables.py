"""The parts of a run's state that grow with it.

Each is one array of bytes, so that a checkpoint loads as a copy.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_MARK = struct.Struct("<QQQ")


class Mark(NamedTuple):
    """A commit to start reading at, for what follows position `after` of a series."""

    after: int
    offset: int
    number: int


class Marks:
    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def __len__(self) -> int:
        return len(self.data) // _MARK.size

    def __getitem__(self, index: int) -> Mark:
        if not -len(self) <= index < len(self):
            raise IndexError(index)
        return Mark(*_MARK.unpack_from(self.data, index * _MARK.size))

    def append(self, mark: Mark) -> None:
        self.data += _MARK.pack(*mark)


class Hashes:
    """A list of hashes of one length."""

    def __init__(self, data: bytes = b"") -> None:
        self.data = bytearray(data)

    def __contains__(self, wanted: bytes) -> bool:
        return any(self.places(wanted))

    def append(self, hash: bytes) -> None:
        self.data += hash

    def places(self, wanted: bytes) -> Iterator[int]:
        """Counted from 1."""
        found = -1
        while (found := self.data.find(wanted, found + 1)) >= 0:
            if found % len(wanted) == 0:
                yield found // len(wanted) + 1
