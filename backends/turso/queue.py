"""Sending and reading messages, claiming runs, and renewing and releasing their leases."""

from collections.abc import Sequence

from backends import refusals
from backends.turso import payloads
from backends.turso.database import NOW, Database, GroupQuery, Query, placeholders
from backends.turso.schema import (
    HELD_BY_GIVEN,
    IS_HELD,
    IS_LIVE,
    RUN,
    RUN_COLUMNS,
    run_from,
    split_uid,
    uid_of,
)
from backends.turso.transport import Row, Statement
from world import Claim, Lease, Message, NewMessage, Receipt, Release

_INSERT_MESSAGE = Query(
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
    WHERE {IS_LIVE}
        AND inbox_length < (SELECT position FROM @messages WHERE run = :number AND key = :key)
    """
)
_RECEIPT = Query(
    f"SELECT position, digest FROM @runs CROSS JOIN @messages WHERE {IS_LIVE} AND run = :number "
    "AND key = :key",
    (int, str),
)
_INBOX_EXISTS = Query(f"SELECT 1 FROM @runs WHERE {IS_LIVE}", (int,))
_INBOX_READ = Query(
    f"""
    SELECT position, key, digest, {payloads.PAYLOAD} FROM @messages
    WHERE run = :run AND position > :after AND position <= :last ORDER BY position
    """,
    (int, str, str, *payloads.PAYLOAD_COLUMNS),
)
_INBOX_SLICES = payloads.slice_query(
    "messages", "t.run = given.run AND t.position = given.position"
)


async def send(database: Database, uid: str, message: NewMessage) -> Receipt:
    number, salt = split_uid(uid)
    *_, receipts = await database.write(
        _INSERT_MESSAGE(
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


async def read_inbox(database: Database, uid: str, after: int, limit: int) -> Sequence[Message]:
    rows = await payloads.read_page(
        database, uid, after, limit, exists=_INBOX_EXISTS, page=_INBOX_READ, slices=_INBOX_SLICES
    )
    return [Message(*row) for row in rows]


_TAKE = f"UPDATE @runs SET token = token + 1, held = 1, due_at = {NOW} +"
_IS_DUE = f"d.due_at IS NOT NULL AND d.due_at <= (SELECT {NOW})"

_WITH_DUE_RUNS = GroupQuery(
    "wanted",
    "SELECT wanted FROM given WHERE EXISTS (SELECT 1 FROM @runs d WHERE d.definition = "
    f"given.wanted AND {_IS_DUE})",
    (str,),
)
_CLAIM_RUN = Query(
    f"{_TAKE} :lease_ms WHERE id = :id AND deleted = 0 AND (held = 0 OR due_at <= {NOW}) "
    f"RETURNING {RUN}",
    RUN_COLUMNS,
)
_HAS_ID = Query("SELECT 1 FROM @runs WHERE id = :id AND deleted = 0", (int,))
_RENEW = GroupQuery(
    "run run_salt lease lease_ms",
    f"""
    UPDATE @runs SET due_at = {NOW} + given.lease_ms FROM given WHERE {HELD_BY_GIVEN}
    RETURNING number, salt, token, inbox_length
    """,
    (int, str, int, int),
)
_RELEASE = Query(
    f"""
    UPDATE @runs SET held = 0,
        due_at = {NOW} + CASE WHEN inbox_length > :seen THEN 0 ELSE :delay_ms END
    WHERE {IS_HELD} RETURNING number
    """,
    (int,),
)


async def claim(
    database: Database, definitions: Sequence[str], limit: int, lease_ms: int
) -> Sequence[Claim]:
    """Claim due runs. It reads first, so that an idle worker's poll never takes the write lock."""
    [due] = await database.read(_WITH_DUE_RUNS([(definition,) for definition in definitions]))
    if not due:
        return []
    oldest = (
        f"SELECT d.number FROM @runs d WHERE d.definition IN ({placeholders(len(due))}) "
        f"AND {_IS_DUE} ORDER BY d.due_at, d.number LIMIT ?"
    )
    arguments = [lease_ms, *(definition for (definition,) in due), limit]
    [rows] = await database.write(
        [Statement(f"{_TAKE} ? WHERE number IN ({oldest}) RETURNING {RUN}", arguments, RUN_COLUMNS)]
    )
    return [*map(_claim, rows)]


async def claim_run(database: Database, id: str, lease_ms: int) -> Claim | None:
    rows, exists = await database.write(_CLAIM_RUN(id=id, lease_ms=lease_ms), _HAS_ID(id=id))
    if not exists:
        raise refusals.no_run(id)
    return next(map(_claim, rows), None)


async def renew(database: Database, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
    [rows] = await database.write(
        _RENEW([(*split_uid(lease.uid), _storable(lease.token), lease_ms) for lease in leases])
    )
    lengths = {Lease(uid_of(number, salt), token): length for number, salt, token, length in rows}
    return [lengths.get(lease) for lease in leases]


async def release(database: Database, lease: Lease, release: Release) -> None:
    number, salt = split_uid(lease.uid)
    [released] = await database.write(
        _RELEASE(
            number=number,
            salt=salt,
            token=lease.token,
            seen=release.seen,
            delay_ms=release.delay_ms,
        )
    )
    if not released:
        raise refusals.lease_lost(lease)


def _storable(token: int) -> int | None:
    """Replace a token that SQLite cannot hold, so that it does not fail the other renewals."""
    if isinstance(token, int) and 0 <= token < 2**63:
        return token
    return None


def _claim(row: Row) -> Claim:
    run = run_from(row)
    return Claim(run, Lease(run.uid, run.token))
