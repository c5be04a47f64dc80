"""Claiming runs, and renewing and releasing their leases."""

from collections.abc import Sequence

from backends import refusals
from backends.turso.database import Database
from backends.turso.records import HELD_BY_GIVEN, IS_HELD, RUN, RUN_COLUMNS, run_from, split, uid_of
from backends.turso.sql import NOW, GroupQuery, Query, marks
from backends.turso.transport import Row, Statement
from world import Claim, Lease, Release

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
    UPDATE @runs SET held = 0, due_at = {NOW} + CASE WHEN inbox_length > :seen THEN 0 ELSE :delay_ms END
    WHERE {IS_HELD} RETURNING number
    """,
    (int,),
)


async def claim(
    database: Database, definitions: Sequence[str], limit: int, lease_ms: int
) -> Sequence[Claim]:
    """Looks before it writes, so that an idle worker's poll never takes the write lock."""
    [due] = await database.read(_WITH_DUE_RUNS([(definition,) for definition in definitions]))
    if not due:
        return []
    oldest = (
        f"SELECT d.number FROM @runs d WHERE d.definition IN ({marks(len(due))}) AND {_IS_DUE} "
        "ORDER BY d.due_at, d.number LIMIT ?"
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
    return _claim(rows[0]) if rows else None


async def renew(database: Database, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
    [rows] = await database.write(
        _RENEW([(*split(lease.uid), _storable(lease.token), lease_ms) for lease in leases])
    )
    lengths = {Lease(uid_of(number, salt), token): length for number, salt, token, length in rows}
    return [lengths.get(lease) for lease in leases]


async def release(database: Database, lease: Lease, release: Release) -> None:
    number, salt = split(lease.uid)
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
    """A token that SQLite cannot hold is no run's, and must not fail the renewal of the others."""
    return token if isinstance(token, int) and 0 <= token < 2**63 else None


def _claim(row: Row) -> Claim:
    run = run_from(row)
    return Claim(run, Lease(run.uid, run.token))
