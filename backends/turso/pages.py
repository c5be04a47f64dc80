"""Reading a page of a run's events or messages, with their payloads whole."""

from collections.abc import Sequence

from backends import refusals
from backends.turso import payloads
from backends.turso.database import Database
from backends.turso.records import split
from backends.turso.sql import GroupQuery, Query
from backends.turso.transport import Row


async def read(
    database: Database,
    uid: str,
    after: int,
    limit: int,
    *,
    exists: Query,
    page: Query,
    slices: GroupQuery,
) -> Sequence[Row]:
    number, salt = split(uid)
    while True:
        found, begun = await database.read(
            exists(number=number, salt=salt),
            page(
                run=number,
                after=after,
                last=after + limit,
                inline=payloads.inline_bytes(database, limit),
            ),
        )
        if not found:
            raise refusals.no_run(uid)
        if (rows := await payloads.completed(database, begun, slices, number)) is not None:
            return rows
