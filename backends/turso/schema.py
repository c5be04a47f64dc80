"""A namespace's tables, their migrations, and how a run is found in them and read from its row.

To change a table, add an entry to `_MIGRATIONS`.
"""

from backends import refusals
from backends.turso.database import Database, Query
from backends.turso.transport import Columns, Row, Statement
from world import Corrupt, Parent, Run

# Times are milliseconds since the epoch. A payload comes last in its row, so reading the rest does
# not load it.
_FORMAT_1 = (
    # A uid is the salt and then the number, so it needs no index. AUTOINCREMENT never gives a
    # number twice.
    """CREATE TABLE @runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        salt TEXT NOT NULL,
        id TEXT NOT NULL,
        definition TEXT NOT NULL,
        status TEXT NOT NULL,
        parent INTEGER,
        parent_salt TEXT,
        parent_seq INTEGER,
        created_at INTEGER NOT NULL,
        updated_at INTEGER NOT NULL,
        last_seq INTEGER NOT NULL DEFAULT 0,
        inbox_length INTEGER NOT NULL,
        acknowledged INTEGER NOT NULL DEFAULT 0,
        token INTEGER NOT NULL,
        held INTEGER NOT NULL,
        due_at INTEGER,
        deleted INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE UNIQUE INDEX @byid ON @runs (id) WHERE deleted = 0",
    "CREATE INDEX @bydue ON @runs (definition, due_at) WHERE due_at IS NOT NULL",
    "CREATE INDEX @byparent ON @runs (parent) WHERE parent IS NOT NULL",
    "CREATE TABLE @labels (run INTEGER NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, "
    "PRIMARY KEY (run, name))",
    "CREATE INDEX @bylabel ON @labels (name, value, run)",
    """CREATE TABLE @events (
        run INTEGER NOT NULL, seq INTEGER NOT NULL, token INTEGER NOT NULL, payload BLOB NOT NULL,
        PRIMARY KEY (run, seq)
    )""",
    """CREATE TABLE @messages (
        run INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL, digest TEXT NOT NULL, \
payload BLOB,
        PRIMARY KEY (run, position), UNIQUE (run, key)
    )""",
    """CREATE TABLE @streams (
        run INTEGER NOT NULL, name TEXT NOT NULL, length INTEGER NOT NULL, closed INTEGER NOT NULL,
        PRIMARY KEY (run, name)
    )""",
    # Apart from streams, so that reading a run does not slow down as its dropped streams add up.
    "CREATE TABLE @dropped (run INTEGER NOT NULL, name TEXT NOT NULL, PRIMARY KEY (run, name))",
    """CREATE TABLE @chunks (
        run INTEGER NOT NULL, name TEXT NOT NULL, position INTEGER NOT NULL, token INTEGER NOT NULL,
        payload BLOB NOT NULL,
        PRIMARY KEY (run, name, position)
    )""",
)
_MIGRATIONS = (_FORMAT_1,)
FORMAT = len(_MIGRATIONS)

# Older releases refuse a newer format but do not mind an index, so these come without raising it.
_LISTING_INDEXES = (
    "CREATE INDEX IF NOT EXISTS @bystatus ON @runs (status)",
    "CREATE INDEX IF NOT EXISTS @bydefinition ON @runs (definition)",
)

_TABLES = ("format", "runs", "labels", "events", "messages", "streams", "dropped", "chunks")

_EXISTS = Query("SELECT 1 FROM sqlite_master WHERE name = :name", (int,))
_VERSIONS = Query("SELECT version FROM @format", (int,))
_CREATE_FORMAT = Query("CREATE TABLE IF NOT EXISTS @format (version INTEGER PRIMARY KEY)")
_RECORD = Query("INSERT INTO @format (version) VALUES (:version)")


async def migrate(database: Database) -> None:
    """Bring the tables to the current format. This writes nothing if it is current or newer."""
    found = await _stored_format(database)
    while found < FORMAT:
        try:
            await database.write(
                _CREATE_FORMAT(), _RECORD(version=found + 1), [*map(Statement, _MIGRATIONS[found])]
            )
            found += 1
        except Corrupt:
            # Of the processes that take one step at once, all but the first fail to record it, and
            # change nothing.
            latest = await _stored_format(database)
            if latest == found:
                raise
            found = latest
    if found > FORMAT:
        raise refusals.newer_format(
            f"{database.errors.location}, tables {database.prefix}*,", found, FORMAT
        )
    [is_indexed] = await database.read(_EXISTS(name=f"{database.prefix}bydefinition"))
    if not is_indexed:
        await database.write([*map(Statement, _LISTING_INDEXES)])


async def destroy(database: Database) -> None:
    await database.write([Statement(f"DROP TABLE IF EXISTS @{table}") for table in _TABLES])


async def _stored_format(database: Database) -> int:
    [exists] = await database.read(_EXISTS(name=f"{database.prefix}format"))
    if not exists:
        return 0
    [versions] = await database.read(_VERSIONS())
    return max((version for (version,) in versions), default=0)


SALT_BYTES = 10

RUN = """
    @runs.number, @runs.salt, @runs.id, @runs.definition, @runs.status,
    @runs.parent, @runs.parent_salt, @runs.parent_seq, @runs.created_at, @runs.updated_at,
    @runs.last_seq, @runs.inbox_length, @runs.acknowledged,
    @runs.token, @runs.held, @runs.due_at, @runs.deleted,
    (SELECT group_concat(l.name || char(31) || l.value, char(31))
        FROM @labels l WHERE l.run = @runs.number),
    (SELECT group_concat(s.name || char(31) || s.length, char(31))
        FROM @streams s WHERE s.run = @runs.number)
"""
"""The columns that `run_from` reads. No name holds a control character, so one separates names."""
RUN_COLUMNS: Columns = (
    *(int, str, str, str, str),
    *(int | None, str | None, int | None, int, int),
    *(int, int, int),
    *(int, int, int | None, int),
    *(str | None, str | None),
)

IS_RUN = "number = :number AND salt = :salt"
IS_LIVE = f"{IS_RUN} AND deleted = 0"
IS_HELD = f"{IS_RUN} AND held = 1 AND token = :token"
HELD_BY_GIVEN = (
    "@runs.number = given.run AND @runs.salt = given.run_salt AND held = 1 AND @runs.token = "
    "given.lease"
)


def split_uid(uid: str) -> tuple[int, str]:
    """Return the run's number and salt, which together are its uid.

    The salt is random, so a uid means nothing in another namespace or database.
    """
    return int(uid[2 * SALT_BYTES :], 16), uid[: 2 * SALT_BYTES]


def uid_of(number: int, salt: str) -> str:
    return f"{salt}{number:012x}"


def run_from(row: Row) -> Run:
    number, salt, id, definition, status = row[:5]
    parent_number, parent_salt, parent_seq, created_at, updated_at = row[5:10]
    last_seq, inbox_length, acknowledged, token, held, due_at, deleted, labels, streams = row[10:]
    try:
        parent = None
        if parent_number is not None:
            parent = Parent(uid_of(parent_number, parent_salt), parent_seq)
        return Run(
            id=id,
            uid=uid_of(number, salt),
            definition=definition,
            status=status,
            labels=_pairs(labels),
            parent=parent,
            created_at=created_at,
            updated_at=updated_at,
            last_seq=last_seq,
            streams={name: int(length) for name, length in _pairs(streams).items()},
            inbox_length=inbox_length,
            acknowledged=acknowledged,
            token=token,
            held=bool(held),
            due_at=due_at,
            deleted=bool(deleted),
        )
    except ValueError:
        raise Corrupt(
            f"The record of the run {id!r} is damaged. Inspect its labels and streams."
        ) from None


def _pairs(joined: str | None) -> dict[str, str]:
    if not joined:
        return {}
    items = joined.split("\x1f")
    return dict(zip(items[::2], items[1::2], strict=True))
