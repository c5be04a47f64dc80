"""Payloads, as the fields of an entry: `payloads` if they are small, else the `sizes` and the name
of a `blob`.

A blob is its payloads end to end, cut into parts. It is staged before the commit, under a name that
no other attempt has. So it overwrites nothing, and nobody can find it unless the entry that names
it is committed.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import TypeVar

from backends.mongodb import paths
from backends.mongodb.collection import Document
from backends.mongodb.space import Space, numbered

INLINE_BYTES = 8 * 2**10
PART_BYTES = 2**20
_REQUEST_BYTES = 16 * 2**20

Item = TypeVar("Item")


class Missing(Exception):
    """A piece is not there.

    It was freed since the run's document was read, or else the data is damaged.
    """


class Packed:
    def __init__(self, payloads: Sequence[bytes], prefix: str, mark: str) -> None:
        self._payloads = payloads
        self.weight = 256 + 16 * len(payloads)
        self.blob: str | None = None
        self.fields: Document
        if (size := sum(map(len, payloads))) <= INLINE_BYTES:
            self.fields = {"payloads": list(payloads)}
            self.weight += size
        else:
            self.blob = paths.blob(prefix, mark)
            self.fields = {"blob": self.blob, "sizes": list(map(len, payloads))}

    def parts(self) -> Iterator[Document]:
        if self.blob is not None:
            whole = b"".join(self._payloads)
            for number, start in enumerate(range(0, len(whole), PART_BYTES)):
                yield {
                    "_id": numbered(self.blob, number),
                    "data": whole[start : start + PART_BYTES],
                }

    async def discard(self, space: Space) -> None:
        """Only for an entry that is known never to commit."""
        if self.blob is not None:
            await space.free(self.blob)


async def stage(space: Space, group: Iterable[Packed]) -> None:
    """Durably, or a crash or a failover could keep the commit and lose the blob."""
    parts: list[Document] = []
    size = 0
    for part in (part for packed in group for part in packed.parts()):
        parts.append(part)
        size += len(part["data"])
        if size >= _REQUEST_BYTES:
            await space.pieces.insert(parts)
            parts, size = [], 0
    if parts:
        await space.pieces.insert(parts)


async def load(space: Space, wanted: Sequence[tuple[Document, int, int]]) -> list[list[bytes]]:
    """For each entry, its payloads from one index up to another.

    Fetches only the parts that hold them.
    """
    spans = [_spans(entry, start, stop) if "blob" in entry else [] for entry, start, stop in wanted]
    needed = dict.fromkeys(id for of_entry in spans for span in of_entry for id, _ in span)
    parts: dict[str, memoryview] = {}
    for ids in _batches(needed, 64):
        found = await space.pieces.find({"_id": {"$in": ids}})
        if len(found) < len(ids):
            raise Missing
        parts.update((part["_id"], memoryview(part["data"])) for part in found)
    return [
        [b"".join(parts[id][cut] for id, cut in span) for span in of_entry]
        if "blob" in entry
        else entry["payloads"][start:stop]
        for (entry, start, stop), of_entry in zip(wanted, spans, strict=True)
    ]


def _spans(entry: Document, start: int, stop: int) -> list[list[tuple[str, slice]]]:
    """For each payload, the parts that it lies in, and where."""
    offsets = [0, *accumulate(entry["sizes"])]
    return [
        [
            (numbered(entry["blob"], at // PART_BYTES), slice(max(begin - at, 0), end - at))
            for at in range(begin - begin % PART_BYTES, end, PART_BYTES)
        ]
        for begin, end in zip(offsets[start:stop], offsets[start + 1 : stop + 1], strict=False)
    ]


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
