"""Writing, reading, closing and dropping streams."""

from collections.abc import Sequence

from backends import refusals
from backends.store import StreamWrite
from backends.turso import payloads
from backends.turso.database import Database, GroupQuery, Query
from backends.turso.schema import HELD_BY_GIVEN, IS_HELD, IS_RUN, split_uid
from world import Chunk, ChunkPage, Lease, WorldError

_HEAD = "run run_salt lease name expected"
_REFUSAL = f"""
    CASE
        WHEN NOT EXISTS (SELECT 1 FROM @runs WHERE {HELD_BY_GIVEN}) THEN 'lost'
        WHEN EXISTS (SELECT 1 FROM @dropped d WHERE d.run = given.run AND d.name = given.name)
            THEN 'dropped'
        WHEN s.closed = 1 THEN 'closed'
        WHEN coalesce(s.length, 0) <> given.expected THEN 'position'
    END
"""
_WITH_STREAM = "FROM given LEFT JOIN @streams s ON s.run = given.run AND s.name = given.name"

_REFUSED = GroupQuery(
    f"{_HEAD} member",
    f"SELECT member, {_REFUSAL} {_WITH_STREAM} WHERE {_REFUSAL} IS NOT NULL",
    (int, str),
)
_INSERT = GroupQuery(
    f"{_HEAD} position payload",
    f"""
    INSERT INTO @chunks (run, name, position, token, payload)
    SELECT given.run, given.name, position, lease, payload {_WITH_STREAM} WHERE {_REFUSAL} IS NULL
    """,
)
_ADVANCE = GroupQuery(
    f"{_HEAD} added",
    f"""
    INSERT INTO @streams (run, name, length, closed)
    SELECT given.run, given.name, expected + added, 0 {_WITH_STREAM} WHERE {_REFUSAL} IS NULL
    ON CONFLICT (run, name) DO UPDATE SET length = excluded.length
    """,
)

_IS_DROPPED = "EXISTS (SELECT 1 FROM @dropped WHERE run = :number AND name = :name)"
_STATE = Query(
    f"""
    SELECT {_IS_DROPPED},
        (SELECT length FROM @streams WHERE run = :number AND name = :name AND closed = 1)
    FROM @runs WHERE {IS_RUN}
    """,
    (int, int | None),
)
_READ = Query(
    f"""
    SELECT position, token, {payloads.PAYLOAD} FROM @chunks
    WHERE run = :run AND name = :name AND position > :after AND position <= :last ORDER BY position
    """,
    (int, int, *payloads.PAYLOAD_COLUMNS),
)
_SLICES = payloads.slice_query(
    "chunks", "t.run = given.run AND t.name = given.name AND t.position = given.position"
)

_FENCE = Query(f"SELECT {_IS_DROPPED} FROM @runs WHERE {IS_HELD}", (int,))
_CLOSE = Query(
    f"""
    INSERT INTO @streams (run, name, length, closed)
    SELECT number, :name, 0, 1 FROM @runs WHERE {IS_HELD} AND NOT {_IS_DROPPED}
    ON CONFLICT (run, name) DO UPDATE SET closed = 1
    """
)
_DROP = [
    Query(
        f"INSERT INTO @dropped (run, name) SELECT number, :name FROM @runs WHERE {IS_HELD} ON "
        "CONFLICT DO NOTHING"
    ),
    Query(
        f"DELETE FROM @streams WHERE run = (SELECT number FROM @runs WHERE {IS_HELD}) AND name = "
        ":name"
    ),
    Query(
        f"DELETE FROM @chunks WHERE run = (SELECT number FROM @runs WHERE {IS_HELD}) AND name = "
        ":name"
    ),
]


async def write(database: Database, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
    members = [((*split_uid(w.lease.uid), w.lease.token, w.name, w.after), w) for w in group]
    refused, *_ = await database.write(
        _REFUSED([(*head, member) for member, (head, _) in enumerate(members)]),
        _INSERT(
            [(*head, *chunk) for head, w in members for chunk in enumerate(w.payloads, w.after + 1)]
        ),
        _ADVANCE([(*head, len(w.payloads)) for head, w in members]),
    )
    reasons = {row[0]: row[1] for row in refused}
    outcomes: list[WorldError | None] = [None] * len(group)
    for member, request in enumerate(group):
        if member in reasons:
            outcomes[member] = _refusal(request, reasons[member])
    return outcomes


def _refusal(write: StreamWrite, reason: str) -> WorldError:
    match reason:
        case "lost":
            return refusals.lease_lost(write.lease)
        case "dropped":
            return refusals.stream_dropped(write.lease.uid, write.name)
        case "closed":
            return refusals.stream_closed(write.lease.uid, write.name)
    return refusals.wrong_position(write.lease.uid, write.name, write.after)


async def read(database: Database, uid: str, name: str, after: int, limit: int) -> ChunkPage:
    number, salt = split_uid(uid)
    inline = payloads.inline_bytes(database, limit)
    while True:
        state, page = await database.read(
            _STATE(number=number, salt=salt, name=name),
            _READ(run=number, name=name, after=after, last=after + limit, inline=inline),
        )
        if not state:
            raise refusals.no_run(uid)
        dropped, final_length = state[0]
        if dropped:
            raise refusals.stream_dropped(uid, name)
        rows = await payloads.complete_page(database, page, _SLICES, number, name)
        if rows is not None:
            ended = final_length is not None and final_length <= after + limit
            return ChunkPage([Chunk(*row) for row in rows], ended)


async def close(database: Database, lease: Lease, name: str) -> None:
    if await _end(database, lease, name, _CLOSE):
        raise refusals.stream_dropped(lease.uid, name)


async def drop(database: Database, lease: Lease, name: str) -> None:
    await _end(database, lease, name, *_DROP)


async def _end(database: Database, lease: Lease, name: str, *queries: Query) -> bool:
    """Run the queries under the lease, and return whether the stream is dropped afterwards."""
    number, salt = split_uid(lease.uid)
    *_, fence = await database.write(
        *(
            query(number=number, salt=salt, token=lease.token, name=name)
            for query in (*queries, _FENCE)
        )
    )
    if not fence:
        raise refusals.lease_lost(lease)
    return bool(fence[0][0])
