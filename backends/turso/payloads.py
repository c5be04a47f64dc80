"""Reading a page of payloads through a transport that limits the size of a reply.

The page's own request brings the payloads that are small enough for all of them to fit. The others
follow in slices. A payload never changes, so its slices agree. It can be removed meanwhile, though;
the page is then read again, and shows why.
"""

from collections.abc import Iterator, Sequence

from backends import refusals
from backends.turso.database import Database, GroupQuery, Query
from backends.turso.schema import split_uid
from backends.turso.transport import Columns, Row, Value
from world import MAX_PAYLOAD

PAYLOAD = "length(payload), CASE WHEN length(payload) <= :inline THEN payload END"
"""The last two columns of a page: a payload's length, and the payload itself if it is small.

The first column of a page must be the position.
"""
PAYLOAD_COLUMNS: Columns = (int | None, bytes | None)


def slice_query(table: str, condition: str) -> GroupQuery:
    """Return the query that reads slices of the payloads in a table.

    `condition` finds the payload's row `t` by `given.run`, `given.position` and, for a chunk,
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
    """Return the size up to which `limit` payloads all fit in one reply."""
    if database.reply_bytes is None:
        return MAX_PAYLOAD
    return database.reply_bytes // limit


async def complete_page(
    database: Database, page: Sequence[Row], slices: GroupQuery, run: int, name: Value = None
) -> list[Row] | None:
    """Fetch the large payloads, and return the rows with whole payloads in place of `PAYLOAD`.

    Return None if a payload was removed since the page was read.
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
    whole = {position: b"".join(parts) for position, parts in pieces.items()}
    return [(*row[:-2], whole.get(row[0], row[-1])) for row in page]


def _requests(sizes: dict[int, int], budget: int) -> Iterator[list[tuple[int, int, int]]]:
    """Yield the slices for each request, as (position, first byte from 1, size).

    Each request fills the budget, and has at most one slice of any payload.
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


async def read_page(
    database: Database,
    uid: str,
    after: int,
    limit: int,
    *,
    exists: Query,
    page: Query,
    slices: GroupQuery,
) -> Sequence[Row]:
    """Read a page of a run's events or messages with whole payloads, or raise `NotFound`."""
    number, salt = split_uid(uid)
    while True:
        found, begun = await database.read(
            exists(number=number, salt=salt),
            page(
                run=number,
                after=after,
                last=after + limit,
                inline=inline_bytes(database, limit),
            ),
        )
        if not found:
            raise refusals.no_run(uid)
        rows = await complete_page(database, begun, slices, number)
        if rows is not None:
            return rows
