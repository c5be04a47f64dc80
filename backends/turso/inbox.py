"""Sending messages, and reading them."""

from collections.abc import Sequence

from backends import refusals
from backends.turso import pages, payloads
from backends.turso.database import Database
from backends.turso.records import IS_LIVE, split
from backends.turso.sql import NOW, Query
from world import Message, NewMessage, Receipt

_INSERT = Query(
    f"""
    INSERT INTO @messages (run, position, key, digest, payload)
    SELECT number, inbox_length + 1, :key, :digest, :payload FROM @runs WHERE {IS_LIVE}
    ON CONFLICT (run, key) DO NOTHING
    """
)
_WAKE = Query(
    f"""
    UPDATE @runs SET
        inbox_length = inbox_length + 1,
        updated_at = max(updated_at, {NOW}),
        due_at = CASE WHEN held = 1 OR due_at <= {NOW} THEN due_at ELSE {NOW} END
    WHERE {IS_LIVE} AND inbox_length < (SELECT position FROM @messages WHERE run = :number AND key = :key)
    """
)
_RECEIPT = Query(
    f"SELECT position, digest FROM @runs CROSS JOIN @messages WHERE {IS_LIVE} AND run = :number "
    "AND key = :key",
    (int, str),
)
_EXISTS = Query(f"SELECT 1 FROM @runs WHERE {IS_LIVE}", (int,))
_READ = Query(
    f"""
    SELECT position, key, digest, {payloads.PAYLOAD} FROM @messages
    WHERE run = :run AND position > :after AND position <= :last ORDER BY position
    """,
    (int, str, str, *payloads.PAYLOAD_COLUMNS),
)
_SLICES = payloads.slicer("messages", "t.run = given.run AND t.position = given.position")


async def send(database: Database, uid: str, message: NewMessage) -> Receipt:
    number, salt = split(uid)
    *_, receipts = await database.write(
        _INSERT(
            number=number,
            salt=salt,
            key=message.key,
            digest=message.digest,
            payload=message.payload,
        ),
        _WAKE(number=number, salt=salt, key=message.key),
        _RECEIPT(number=number, salt=salt, key=message.key),
    )
    if not receipts:
        raise refusals.no_run(uid)
    return Receipt(*receipts[0])


async def read(database: Database, uid: str, after: int, limit: int) -> Sequence[Message]:
    rows = await pages.read(database, uid, after, limit, exists=_EXISTS, page=_READ, slices=_SLICES)
    return [Message(*row) for row in rows]
