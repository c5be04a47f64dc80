"""Reading a page of payloads through a transport that limits the size of a reply.

The page's own request brings the payloads that are small enough for all to fit. The others follow
in slices. A payload never changes, so the slices agree, but it can go: then the page is read again,
and shows why.
"""

from collections.abc import Iterator, Sequence

from backends.turso.database import Database
from backends.turso.sql import GroupQuery
from backends.turso.transport import Columns, Row, Value
from world import MAX_PAYLOAD

PAYLOAD = "length(payload), CASE WHEN length(payload) <= :inline THEN payload END"
"""The last columns of a page, whose first is the position."""
PAYLOAD_COLUMNS: Columns = (int | None, bytes | None)


def slicer(table: str, condition: str) -> GroupQuery:
    """`condition` finds the payload's row `t` by `given.run`, `given.position` and, for a chunk,
    `given.name`.
    """
    return GroupQuery(
        "run name position start size",
        f"""
        SELECT given.position, substr(t.payload, given.start, given.size)
        FROM given CROSS JOIN @{table} t WHERE {condition}
        """,
        (int, bytes | None),
    )


def inline_bytes(database: Database, limit: int) -> int:
    return MAX_PAYLOAD if database.reply_bytes is None else database.reply_bytes // limit


async def completed(
    database: Database, page: Sequence[Row], slices: GroupQuery, run: int, name: Value = None
) -> list[Row] | None:
    """The rows with the whole payload in place of `PAYLOAD`'s columns, or None if one has gone
    since.
    """
    sizes = {row[0]: row[-2] for row in page if row[-1] is None and row[-2] is not None}
    if not all(0 < size <= MAX_PAYLOAD for size in sizes.values()):
        raise database.errors.malformed()
    pieces: dict[int, list[bytes]] = {position: [] for position in sizes}
    for wanted in _requests(sizes, database.reply_bytes or MAX_PAYLOAD):
        [rows] = await database.read(slices([(run, name, *piece) for piece in wanted]))
        found = {position: piece for position, piece in rows if piece is not None}
        for position, _, size in wanted:
            if position not in found:
                return None
            if len(found[position]) != size:
                raise database.errors.malformed()
            pieces[position].append(found[position])
    return [(*row[:-2], b"".join(pieces[row[0]]) if row[0] in pieces else row[-1]) for row in page]


def _requests(sizes: dict[int, int], budget: int) -> Iterator[list[tuple[int, int, int]]]:
    """Lists of (position, first byte from 1, size) that each fill the budget, with at most one
    slice of a payload.
    """
    request: list[tuple[int, int, int]] = []
    room = budget
    for position, size in sizes.items():
        done = 0
        while done < size:
            taken = min(size - done, room)
            request.append((position, done + 1, taken))
            done, room = done + taken, room - taken
            if not room:
                yield request
                request, room = [], budget
    if request:
        yield request
