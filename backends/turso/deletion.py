"""Deleting a run, and purging in the same transaction each ancestor that only it kept."""

from backends.turso.database import Database
from backends.turso.records import IS_LIVE, split
from backends.turso.sql import GroupQuery, Query

_LIVE = Query(f"SELECT parent FROM @runs WHERE {IS_LIVE}", (int | None,))
_DELETED = Query("SELECT parent FROM @runs WHERE number = :number AND deleted = 1", (int | None,))
_TOMBSTONE = Query(
    f"""
    UPDATE @runs SET deleted = 1, held = 0, due_at = NULL
    WHERE {IS_LIVE} AND NOT EXISTS (
        SELECT 1 FROM @runs eldest CROSS JOIN @runs a
        WHERE eldest.number = :eldest AND a.number = eldest.parent AND a.deleted = 1
    )
    """
)
_EMPTY_INBOX = Query(
    "DELETE FROM @messages WHERE run = (SELECT number FROM @runs WHERE number = :number AND "
    "deleted = 1)"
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
    """With no recursive query, the transaction must be told the line of deleted ancestors that it
    may purge.

    It does nothing if the line stops short of a deleted one. The line is then read, and the
    transaction tried again.
    """
    number, salt = split(uid)
    line = [number]
    while True:
        *_, live = await database.write(
            _TOMBSTONE(number=number, salt=salt, eldest=line[-1]),
            _EMPTY_INBOX(number=number),
            *(_PURGE(number=member) for member in line),
            *(purge([(member,) for member in line]) for purge in _PURGE_CONTENTS),
            _LIVE(number=number, salt=salt),
        )
        if not live:
            return
        line = [number, *await _deleted_ancestors(database, parent=live[0][0])]


async def _deleted_ancestors(database: Database, parent: int | None) -> list[int]:
    """From `parent` up to the first that is not deleted."""
    line = []
    while parent is not None:
        [deleted] = await database.read(_DELETED(number=parent))
        if not deleted:
            break
        line.append(parent)
        parent = deleted[0][0]
    return line
