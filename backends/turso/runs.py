"""Creating, finding and listing runs."""

import secrets
from collections.abc import Sequence

from backends import paging, refusals
from backends.turso.database import Database
from backends.turso.records import IS_RUN, RUN, RUN_COLUMNS, SALT_BYTES, run_from, split
from backends.turso.sql import NOW, GroupQuery, Query, marks
from backends.turso.transport import Statement, Value
from world import Created, Lease, NewRun, Run, RunPage, RunQuery, WorldError

_HAS_ID = "@runs.id = given.id AND @runs.deleted = 0"
_IS_NEW = f"{_HAS_ID} AND @runs.salt = given.salt"
_IS_PARENT = "p.number = given.parent AND p.salt = given.parent_salt AND p.deleted = 0"

_INSERT = GroupQuery(
    "member id salt definition status parent parent_salt parent_seq created_at messages lease_ms",
    f"""
    INSERT INTO @runs (
        id, salt, definition, status, parent, parent_salt, parent_seq, created_at, updated_at, inbox_length, token,
        held, due_at
    )
    SELECT id, salt, definition, status, parent, parent_salt, parent_seq, coalesce(created_at, now), now, messages,
        lease_ms IS NOT NULL, lease_ms IS NOT NULL, coalesce(now + lease_ms, CASE WHEN messages > 0 THEN now END)
    FROM given CROSS JOIN (SELECT {NOW} AS now) clock
    WHERE NOT EXISTS (SELECT 1 FROM @runs WHERE {_HAS_ID}) AND (
        given.parent IS NULL OR EXISTS (SELECT 1 FROM @runs p WHERE {_IS_PARENT} AND p.last_seq >= given.parent_seq)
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
                (new.id, salt, m.key, m.digest, m.payload)
                for new, salt in salted
                if (m := new.message)
            ]
        ),
        _WITH_IDS([(new.id,) for new in group]),
        _LIVE_PARENTS([split(new.parent.uid) for new in group if new.parent]),
    )
    runs = {run.id: run for run in map(run_from, rows)}
    outcomes: list[Created | WorldError] = []
    for new, salt in salted:
        if run := runs.get(new.id):
            made = run.uid.startswith(salt)
            outcomes.append(
                Created(
                    run, new=made, lease=Lease(run.uid, run.token) if made and run.held else None
                )
            )
        elif new.parent is None:
            raise database.errors.malformed()
        else:
            refusal = (
                refusals.past_parent if split(new.parent.uid) in parents else refusals.no_parent
            )
            outcomes.append(refusal(new.parent))
    return outcomes


def _row(member: int, new: NewRun, salt: str) -> tuple[Value, ...]:
    parent = (*split(new.parent.uid), new.parent.seq) if new.parent else (None, None, None)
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
    return run_from(rows[0]) if rows else None


async def get_by_uid(database: Database, uid: str) -> Run | None:
    number, salt = split(uid)
    [rows] = await database.read(_BY_UID(number=number, salt=salt))
    return run_from(rows[0]) if rows else None


async def list_runs(database: Database, query: RunQuery) -> RunPage:
    statement = _listing(query)
    if any(names is not None and not names for names in (query.definitions, query.statuses)):
        return RunPage([], None)
    [rows] = await database.read([statement])
    return paging.page(query, [(row[0], run_from(row)) for row in rows])


def _listing(query: RunQuery) -> Statement:
    """Walks the first label's index if there is one, else the parent's, else the runs, each in
    order of creation.
    """
    tables, order = "@runs", "@runs.number"
    filters: list[tuple[str, Sequence[Value]]] = [("deleted = 0", ())]
    if labels := list(query.labels.items()):
        tables, order = "@labels lead CROSS JOIN @runs", "lead.run"
        filters.append(("lead.name = ? AND lead.value = ? AND @runs.number = lead.run", labels[0]))
    for label in labels[1:]:
        # Not EXISTS, which a planner may turn into a join, of which it takes only so many.
        filters.append(
            ("(SELECT o.value FROM @labels o WHERE o.run = @runs.number AND o.name = ?) = ?", label)
        )
    if query.parent_uid is not None:
        filters.append(
            ("parent IS NOT NULL AND parent = ? AND parent_salt = ?", split(query.parent_uid))
        )
    for column, names in (("definition", query.definitions), ("status", query.statuses)):
        if names is not None:
            filters.append((f"{column} IN ({marks(len(names))})", names))
    bounds = {
        f"{order} {'<' if query.newest_first else '>'} ?": paging.cursor_ordinal(query),
        "created_at < ?": query.created_before,
        "updated_at < ?": query.updated_before,
    }
    filters += [(condition, [bound]) for condition, bound in bounds.items() if bound is not None]
    return Statement(
        f"SELECT {RUN} FROM {tables} WHERE {' AND '.join(condition for condition, _ in filters)} "
        f"ORDER BY {order} {'DESC' if query.newest_first else 'ASC'} LIMIT ?",
        [*(argument for _, arguments in filters for argument in arguments), query.limit + 1],
        RUN_COLUMNS,
    )
