"""Appending to logs, and reading them."""

from collections.abc import Sequence
from functools import lru_cache

from backends import refusals
from backends.turso import payloads
from backends.turso.database import NOW, Database, GroupQuery, Query
from backends.turso.schema import HELD_BY_GIVEN, IS_HELD, IS_RUN, split_uid
from backends.turso.transport import Statement, Value
from world import Batch, Event, WorldError

_HEAD = "run run_salt lease expected acknowledge"
_FITS = "last_seq = given.expected AND inbox_length >= given.acknowledge"
_ACCEPTED = f"{HELD_BY_GIVEN} AND {_FITS}"
_ADVANCE = f"last_seq = last_seq + given.added, updated_at = max(updated_at, {NOW})"

_REFUSED = GroupQuery(
    f"{_HEAD} member",
    f"""
    SELECT member, last_seq FROM given LEFT JOIN @runs ON {HELD_BY_GIVEN}
    WHERE last_seq IS NULL OR NOT ({_FITS})
    """,
    (int, int | None),
)
_INSERT = GroupQuery(
    f"{_HEAD} seq payload",
    f"""
    INSERT INTO @events (run, seq, token, payload)
    SELECT run, seq, lease, payload FROM given CROSS JOIN @runs WHERE {_ACCEPTED}
    """,
)
_ACKNOWLEDGE = GroupQuery(
    _HEAD,
    f"""
    UPDATE @messages SET payload = NULL WHERE rowid IN (
        SELECT m.rowid FROM given CROSS JOIN @runs CROSS JOIN @messages m
        WHERE {_ACCEPTED} AND m.run = given.run
            AND m.position > acknowledged AND m.position <= given.acknowledge
    )
    """,
)
_DELETE_LABELS = GroupQuery(
    _HEAD,
    "DELETE FROM @labels WHERE run IN (SELECT given.run FROM given CROSS JOIN @runs WHERE "
    f"{_ACCEPTED})",
)
_INSERT_LABELS = GroupQuery(
    f"{_HEAD} name value",
    "INSERT INTO @labels (run, name, value) SELECT run, name, value FROM given CROSS JOIN @runs "
    f"WHERE {_ACCEPTED}",
)
# Setting an indexed column rewrites its index even if the value is the same, so plain batches have
# their own update.
_UPDATE_PLAIN = GroupQuery(
    f"{_HEAD} added", f"UPDATE @runs SET {_ADVANCE} FROM given WHERE {_ACCEPTED}"
)
_UPDATE = GroupQuery(
    f"{_HEAD} added new_status new_definition seen delay_ms",
    f"""
    UPDATE @runs SET
        {_ADVANCE},
        acknowledged = max(acknowledged, given.acknowledge),
        status = coalesce(given.new_status, status),
        definition = coalesce(given.new_definition, definition),
        held = given.seen IS NULL,
        due_at = CASE
            WHEN given.seen IS NULL THEN due_at
            WHEN inbox_length > given.seen THEN {NOW}
            ELSE {NOW} + given.delay_ms
        END
    FROM given WHERE {_ACCEPTED}
    """,
)

_SINGLE_EVENTS = 8
_SINGLE_UPDATE = Query(
    f"""
    UPDATE @runs SET last_seq = :last, updated_at = max(updated_at, {NOW})
    WHERE {IS_HELD} AND last_seq = :after
    """
)
_CHANGES = Query("SELECT changes()", (int,))

_EXISTS = Query(f"SELECT 1 FROM @runs WHERE {IS_RUN}", (int,))
_READ = Query(
    f"""
    SELECT seq, token, {payloads.PAYLOAD} FROM @events
    WHERE run = :run AND seq > :after AND seq <= :last ORDER BY seq
    """,
    (int, int, *payloads.PAYLOAD_COLUMNS),
)
_SLICES = payloads.slice_query("events", "t.run = given.run AND t.seq = given.position")


async def append(database: Database, group: Sequence[Batch]) -> Sequence[WorldError | None]:
    if len(group) == 1 and await _append_single(database, group[0]):
        return [None]
    members = [
        ((*split_uid(b.lease.uid), b.lease.token, b.after, b.acknowledge or 0), b) for b in group
    ]
    refused, *_ = await database.write(
        _REFUSED([(*head, member) for member, (head, _) in enumerate(members)]),
        _INSERT(
            [(*head, *event) for head, b in members for event in enumerate(b.payloads, b.after + 1)]
        ),
        _ACKNOWLEDGE([head for head, b in members if b.acknowledge]),
        _DELETE_LABELS([head for head, b in members if b.labels is not None]),
        _INSERT_LABELS(
            [(*head, *label) for head, b in members if b.labels for label in b.labels.items()]
        ),
        _UPDATE_PLAIN([(*head, len(b.payloads)) for head, b in members if _is_plain(b)]),
        _UPDATE([(*head, *_changes(b)) for head, b in members if not _is_plain(b)]),
    )
    last_seqs = {row[0]: row[1] for row in refused}
    outcomes: list[WorldError | None] = [None] * len(group)
    for member, batch in enumerate(group):
        if member in last_seqs:
            outcomes[member] = _refusal(batch, last_seqs[member])
    return outcomes


async def _append_single(database: Database, batch: Batch) -> bool:
    """Try the fast path for a batch that has a few events and nothing else.

    It needs no join. It returns False if the batch does not qualify or is refused, and the general
    path then finds the reason.
    """
    if not _is_plain(batch) or len(batch.payloads) > _SINGLE_EVENTS:
        return False
    (number, salt), token, after = split_uid(batch.lease.uid), batch.lease.token, batch.after
    events = [
        value
        for seq, data in enumerate(batch.payloads, after + 1)
        for value in (number, seq, token, data)
    ]
    *_, changes = await database.write(
        _SINGLE_UPDATE(
            number=number, salt=salt, token=token, after=after, last=after + len(batch.payloads)
        ),
        [Statement(_single_insert(len(batch.payloads)), events)],
        _CHANGES(),
    )
    return changes == [(len(batch.payloads),)]


@lru_cache
def _single_insert(count: int) -> str:
    rows = ", ".join(["(?, ?, ?, ?)"] * count)
    return (
        f"INSERT INTO @events (run, seq, token, payload) SELECT * FROM (VALUES {rows}) WHERE "
        "(SELECT changes()) = 1"
    )


def _is_plain(batch: Batch) -> bool:
    return batch.labels is None and not (
        batch.acknowledge or batch.status or batch.definition or batch.release
    )


def _changes(batch: Batch) -> tuple[Value, ...]:
    release: tuple[Value, Value] = (None, None)
    if batch.release is not None:
        release = (batch.release.seen, batch.release.delay_ms)
    return len(batch.payloads), batch.status, batch.definition, *release


def _refusal(batch: Batch, last_seq: int | None) -> WorldError:
    if last_seq is None:
        return refusals.lease_lost(batch.lease)
    if last_seq != batch.after:
        return refusals.wrong_seq(batch.lease.uid, batch.after)
    return refusals.past_inbox(batch.lease.uid)


async def read(database: Database, uid: str, after: int, limit: int) -> Sequence[Event]:
    rows = await payloads.read_page(
        database, uid, after, limit, exists=_EXISTS, page=_READ, slices=_SLICES
    )
    return [Event(*row) for row in rows]
