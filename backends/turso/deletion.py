"""Deleting a run, and purging in the same transaction each ancestor that only it kept."""

from backends.turso.database import Database
from backends.turso.records import IS_LIVE, split
from backends.turso.sql import GroupQuery, Query

_LIVE = Query(f"SELECT parent FROM @runs WHERE {IS_LIVE}", (int | None,))
_DELETED = Query("SELECT parent FROM @runs WHERE number = :number AND deleted = 1", (int | None,))
_TOMBSTONE = Query(
    f"""
    UPDATE @runs SET deleted = 1, held = 0, due_at = NULL
    WHERE {IS_LIVE} AND NOT EXISTS (SELECT 1 FROM @runs a WHERE a.number = :ancestor AND a.deleted = 1)
    """
)
_EMPTY_INBOX = Query(
    "DELETE FROM @messages WHERE run = (SELECT number FROM @runs WHERE number = :number AND deleted = 1)"
)
_PURGE = Query(
    """
    DELETE FROM @runs WHERE number = :number AND deleted = 1
        AND NOT EXISTS (SELECT 1 FROM @runs f WHERE f.parent IS NOT NULL AND f.parent = :number)
    """
)
_PURGE_CONTENTS = [
    GroupQuery(
        "gone",
        f"""
        DELETE FROM @{table}
        WHERE run IN (SELECT gone FROM given WHERE NOT EXISTS (SELECT 1 FROM @runs WHERE number = given.gone))
        """,
    )
    for table in ("labels", "events", "streams", "dropped", "chunks")
]


async def delete(database: Database, uid: str) -> None:
    """With no recursive query, the line of deleted ancestors is read first, up to one that is not deleted.

    If that one is deleted meanwhile, the line is too short. The transaction then does nothing, and it is read again.
    """
    number, salt = split(uid)
    [live] = await database.read(_LIVE(number=number, salt=salt))
    while live:
        line, ancestor = await _line(database, number, live[0][0])
        *_, live = await database.write(
            _TOMBSTONE(number=number, salt=salt, ancestor=ancestor),
            _EMPTY_INBOX(number=number),
            *(_PURGE(number=member) for member in line),
            *(purge([(member,) for member in line]) for purge in _PURGE_CONTENTS),
            _LIVE(number=number, salt=salt),
        )


async def _line(database: Database, number: int, parent: int | None) -> tuple[list[int], int | None]:
    """The run and its deleted ancestors, youngest first, and the ancestor that ends them, if any."""
    line = [number]
    while parent is not None:
        [deleted] = await database.read(_DELETED(number=parent))
        if not deleted:
            break
        line.append(parent)
        parent = deleted[0][0]
    return line, parent
