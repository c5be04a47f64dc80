"""Creating, finding, listing and deleting runs."""

import secrets
from collections.abc import Sequence

from backends import paging, refusals
from backends.turso.database import NOW, Database, GroupQuery, Query, placeholders
from backends.turso.schema import IS_LIVE, IS_RUN, RUN, RUN_COLUMNS, SALT_BYTES, run_from, split_uid
from backends.turso.transport import Statement, Value
from world import Created, Lease, NewRun, Run, RunPage, RunQuery, WorldError

_MAX_WALKS = 16
"""The most statuses or definitions for which a listing walks an index each."""

_HAS_ID = "@runs.id = given.id AND @runs.deleted = 0"
_IS_NEW = f"{_HAS_ID} AND @runs.salt = given.salt"
_IS_PARENT = "p.number = given.parent AND p.salt = given.parent_salt AND p.deleted = 0"

_INSERT = GroupQuery(
    "member id salt definition status parent parent_salt parent_seq created_at messages lease_ms",
    f"""
    INSERT INTO @runs (
        id, salt, definition, status, parent, parent_salt, parent_seq,
        created_at, updated_at, inbox_length, token, held, due_at
    )
    SELECT id, salt, definition, status, parent, parent_salt, parent_seq,
        coalesce(created_at, now), now, messages, lease_ms IS NOT NULL, lease_ms IS NOT NULL,
        coalesce(now + lease_ms, CASE WHEN messages > 0 THEN now END)
    FROM given CROSS JOIN (SELECT {NOW} AS now) clock
    WHERE NOT EXISTS (SELECT 1 FROM @runs WHERE {_HAS_ID}) AND (
        given.parent IS NULL
        OR EXISTS (SELECT 1 FROM @runs p WHERE {_IS_PARENT} AND p.last_seq >= given.parent_seq)
    )
    ORDER BY member
    """,
)
_INSERT_LABELS = GroupQuery(
    "id salt name value",
    "INSERT INTO @labels (run, name, value) SELECT number, name, value FROM given CROSS JOIN "
    f"@runs WHERE {_IS_NEW}",
)
_INSERT_MESSAGES = GroupQuery(
    "id salt key digest payload",
    f"""
    INSERT INTO @messages (run, position, key, digest, payload)
    SELECT number, 1, key, digest, payload FROM given CROSS JOIN @runs WHERE {_IS_NEW}
    """,
)
_WITH_IDS = GroupQuery(
    "id", f"SELECT {RUN} FROM given CROSS JOIN @runs WHERE {_HAS_ID}", RUN_COLUMNS
)
_LIVE_PARENTS = GroupQuery(
    "parent parent_salt",
    f"SELECT p.number, p.salt FROM given CROSS JOIN @runs p WHERE {_IS_PARENT}",
    (int, str),
)
_BY_ID = Query(f"SELECT {RUN} FROM @runs WHERE id = :id AND deleted = 0", RUN_COLUMNS)
_BY_UID = Query(f"SELECT {RUN} FROM @runs WHERE {IS_RUN}", RUN_COLUMNS)


async def create(database: Database, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
    salted = [(new, secrets.token_hex(SALT_BYTES)) for new in group]
    *_, rows, parents = await database.write(
        _INSERT([_row(member, new, salt) for member, (new, salt) in enumerate(salted)]),
        _INSERT_LABELS(
            [(new.id, salt, *label) for new, salt in salted for label in new.labels.items()]
        ),
        _INSERT_MESSAGES(
            [
                (new.id, salt, new.message.key, new.message.digest, new.message.payload)
                for new, salt in salted
                if new.message
            ]
        ),
        _WITH_IDS([(new.id,) for new in group]),
        _LIVE_PARENTS([split_uid(new.parent.uid) for new in group if new.parent]),
    )
    runs = {run.id: run for run in map(run_from, rows)}
    outcomes: list[Created | WorldError] = []
    for new, salt in salted:
        if new.id in runs:
            outcomes.append(_created(runs[new.id], salt))
        elif new.parent is None:
            raise database.errors.malformed()
        elif split_uid(new.parent.uid) in parents:
            outcomes.append(refusals.past_parent(new.parent))
        else:
            outcomes.append(refusals.no_parent(new.parent))
    return outcomes


def _created(run: Run, salt: str) -> Created:
    """Return the outcome of a create. The run is new if it has the salt that this request chose."""
    if not run.uid.startswith(salt):
        return Created(run, new=False)
    if run.held:
        return Created(run, new=True, lease=Lease(run.uid, run.token))
    return Created(run, new=True)


def _row(member: int, new: NewRun, salt: str) -> tuple[Value, ...]:
    parent: tuple[Value, ...] = (None, None, None)
    if new.parent is not None:
        parent = (*split_uid(new.parent.uid), new.parent.seq)
    messages = int(new.message is not None)
    return (
        member,
        new.id,
        salt,
        new.definition,
        new.status,
        *parent,
        new.created_at,
        messages,
        new.lease_ms,
    )


async def get(database: Database, id: str) -> Run | None:
    [rows] = await database.read(_BY_ID(id=id))
    return next(map(run_from, rows), None)


async def get_by_uid(database: Database, uid: str) -> Run | None:
    number, salt = split_uid(uid)
    [rows] = await database.read(_BY_UID(number=number, salt=salt))
    return next(map(run_from, rows), None)


async def list_runs(database: Database, query: RunQuery) -> RunPage:
    walks = [[_listing(query, lead)] for lead in _leads(query)]
    if any(names is not None and not names for names in (query.definitions, query.statuses)):
        return RunPage([], None)
    rows = [row for found in await database.read(*walks) for row in found]
    rows.sort(key=lambda row: row[0], reverse=query.newest_first)
    return paging.page(query, [(row[0], run_from(row)) for row in rows[: query.limit + 1]])


def _leads(query: RunQuery) -> Sequence[tuple[str, str] | None]:
    """Return the column and the value of each index walk that the page is to be merged from.

    The filter that names fewer values is taken to be the narrower. None is a walk by neither.
    """
    named = {"status": query.statuses, "definition": query.definitions}
    choices = [
        [(column, name) for name in dict.fromkeys(names)]
        for column, names in named.items()
        if names and len(names) <= _MAX_WALKS
    ]
    if query.labels or query.parent_uid is not None or not choices:
        return [None]
    return min(choices, key=len)


def _listing(query: RunQuery, lead: tuple[str, str] | None) -> Statement:
    """Return a query that walks one index in order of creation.

    That is the index of `lead`, or else of the first label, of the parent, or of the runs.
    """
    tables, order = "@runs", "@runs.number"
    filters: list[tuple[str, Sequence[Value]]] = [("deleted = 0", ())]
    labels = list(query.labels.items())
    if labels:
        tables, order = "@labels lead CROSS JOIN @runs", "lead.run"
        filters.append(("lead.name = ? AND lead.value = ? AND @runs.number = lead.run", labels[0]))
    for label in labels[1:]:
        # A planner may turn EXISTS into a join, and allows only so many of those.
        filters.append(
            ("(SELECT o.value FROM @labels o WHERE o.run = @runs.number AND o.name = ?) = ?", label)
        )
    if query.parent_uid is not None:
        filters.append(
            ("parent IS NOT NULL AND parent = ? AND parent_salt = ?", split_uid(query.parent_uid))
        )
    for column, names in (("definition", query.definitions), ("status", query.statuses)):
        if lead is not None and lead[0] == column:
            filters.append((f"{column} = ?", [lead[1]]))
        elif names is not None:
            # The concatenation keeps the column's index out of the plan.
            filters.append((f"{column} || '' IN ({placeholders(len(names))})", names))
    past, direction = ">", "ASC"
    if query.newest_first:
        past, direction = "<", "DESC"
    bounds = {
        f"{order} {past} ?": paging.cursor_ordinal(query),
        "created_at < ?": query.created_before,
        "updated_at < ?": query.updated_before,
    }
    filters += [(condition, [bound]) for condition, bound in bounds.items() if bound is not None]
    return Statement(
        f"SELECT {RUN} FROM {tables} WHERE {' AND '.join(condition for condition, _ in filters)} "
        f"ORDER BY {order} {direction} LIMIT ?",
        [*(argument for _, arguments in filters for argument in arguments), query.limit + 1],
        RUN_COLUMNS,
    )


_LIVE = Query(f"SELECT parent FROM @runs WHERE {IS_LIVE}", (int | None,))
_DELETED = Query("SELECT parent FROM @runs WHERE number = :number AND deleted = 1", (int | None,))
_TOMBSTONE = Query(
    f"""
    UPDATE @runs SET deleted = 1, held = 0, due_at = NULL
    WHERE {IS_LIVE} AND NOT EXISTS (
        SELECT 1 FROM @runs oldest CROSS JOIN @runs a
        WHERE oldest.number = :oldest AND a.number = oldest.parent AND a.deleted = 1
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
        WHERE run IN (SELECT gone FROM given
            WHERE NOT EXISTS (SELECT 1 FROM @runs WHERE number = given.gone))
        """,
    )
    for table in ("labels", "events", "streams", "dropped", "chunks")
]


async def delete(database: Database, uid: str) -> None:
    """Delete a run, and in the same transaction purge each deleted ancestor that only it kept.

    There is no recursive query, so the transaction must be told the line of deleted ancestors that
    it may purge. It does nothing if that line stops short of a deleted one. The line is then read,
    and the transaction is tried again.
    """
    number, salt = split_uid(uid)
    line = [number]
    while True:
        *_, live = await database.write(
            _TOMBSTONE(number=number, salt=salt, oldest=line[-1]),
            _EMPTY_INBOX(number=number),
            *(_PURGE(number=member) for member in line),
            *(purge([(member,) for member in line]) for purge in _PURGE_CONTENTS),
            _LIVE(number=number, salt=salt),
        )
        if not live:
            return
        line = [number, *await _deleted_ancestors(database, parent=live[0][0])]


async def _deleted_ancestors(database: Database, parent: int | None) -> list[int]:
    """Return the numbers of `parent` and its ancestors, up to the first that is not deleted."""
    line = []
    while parent is not None:
        [deleted] = await database.read(_DELETED(number=parent))
        if not deleted:
            break
        line.append(parent)
        parent = deleted[0][0]
    return line
