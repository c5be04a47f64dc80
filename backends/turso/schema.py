"""A namespace's tables, their format version, and the way from any older version to this one.

To change a table, add an entry to `_MIGRATIONS`.
"""

from backends import refusals
from backends.turso.database import Database
from backends.turso.sql import Query
from backends.turso.transport import Statement
from world import Corrupt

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
        run INTEGER NOT NULL, position INTEGER NOT NULL, key TEXT NOT NULL, digest TEXT NOT NULL, payload BLOB,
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

_TABLES = ("format", "runs", "labels", "events", "messages", "streams", "dropped", "chunks")

_HAS_TABLE = Query("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = :name", (int,))
_VERSIONS = Query("SELECT version FROM @format", (int,))
_CREATE_FORMAT = Query("CREATE TABLE IF NOT EXISTS @format (version INTEGER PRIMARY KEY)")
_RECORD = Query("INSERT INTO @format (version) VALUES (:version)")


async def migrate(database: Database) -> None:
    """Writes nothing when the format is current, or newer."""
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
            if (latest := await _stored_format(database)) == found:
                raise
            found = latest
    if found > FORMAT:
        raise refusals.newer_format(
            f"{database.errors.location}, tables {database.prefix}*,", found, FORMAT
        )


async def destroy(database: Database) -> None:
    await database.write([Statement(f"DROP TABLE IF EXISTS @{table}") for table in _TABLES])


async def _stored_format(database: Database) -> int:
    [exists] = await database.read(_HAS_TABLE(name=f"{database.prefix}format"))
    if not exists:
        return 0
    [versions] = await database.read(_VERSIONS())
    return max((version for (version,) in versions), default=0)
