"""What a log and a stream share: a sequence of entries, the older in pages and the latest in the
run's document.
"""

from backends.mongodb import paths, payloads
from backends.mongodb.collection import Document
from backends.mongodb.space import Space, between, numbered


def entry(after: int, count: int, token: int, packed: payloads.Packed) -> Document:
    return {"after": after, "last": after + count, "token": token, **packed.fields}


def carried(field: str, after: int, *conditions: Document) -> Document:
    """A projection of the entries that reach past a position."""
    return {
        "$filter": {
            "input": f"${field}",
            "cond": {"$and": [{"$gt": ["$$this.last", after]}, *conditions]},
        }
    }


async def read(
    space: Space, prefix: str, latest: list[Document], after: int, last: int
) -> list[tuple[int, int, bytes]]:
    """The position, token and payload of all that is past `after`, up to `last`.

    Raises `Missing`, never a gap.
    """
    if after >= last:
        return []
    paged = min(last, latest[0]["after"]) if latest else last
    entries = [*await _paged(space, paths.pages(prefix), after, paged), *latest]
    wanted = [
        (one, max(after - one["after"], 0), last - one["after"])
        for one in entries
        if one["last"] > after and one["after"] < last
    ]
    found = [
        (position, int(one["token"]), payload)
        for (one, start, _), loaded in zip(wanted, await payloads.load(space, wanted), strict=True)
        for position, payload in enumerate(loaded, one["after"] + start + 1)
    ]
    if len(found) != last - after:
        raise payloads.Missing
    return found


async def _paged(space: Space, pages: str, after: int, last: int) -> list[Document]:
    if after >= last:
        return []
    found = []
    if after:
        before = {"_id": {"$gt": f"{pages}/", "$lt": numbered(pages, after)}}
        found += await space.pieces.find(before, sort=[("_id", -1)], limit=1)
    found += await space.pieces.find(between(pages, after - 1, last - 1), sort=[("_id", 1)])
    return [one for page in found for one in page["entries"]]
