"""Creating, migrating and dropping the Postgres schema that holds a namespace.

To change a table or a function, raise `FORMAT` and add sql/format_N.sql. Every migration replaces
all the functions. Older releases refuse a newer format, so an index, which they do not mind, is
added without raising it.
"""

import hashlib
import logging
from importlib.resources import files

from backends import refusals
from backends.postgres.database import Database
from world import WorldError

logger = logging.getLogger("durable_world")

FORMAT = 1

_FUNCTIONS = ("common", "runs", "events", "streams", "queue")
_PLANNING = (
    "SET enable_seqscan = off SET enable_bitmapscan = off SET plan_cache_mode = "
    "force_generic_plan SET jit = off"
)
_HAS_FORMAT = (
    "EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = '@schema@' AND tablename = "
    "'format')"
)

# A migration is one message to the server, so a client that is killed or paused cannot leave it
# half done or keep the lock.
_MIGRATE = """
DO $migrate$
DECLARE
    _found integer;
BEGIN
    -- IF NOT EXISTS would demand the right to create schemas, even of a user who owns this one.
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = '@schema@') THEN
        CREATE SCHEMA @schema@;
    END IF;
    IF NOT {has_format} THEN
        CREATE TABLE @schema@.format (
            version integer PRIMARY KEY, migrated_at timestamptz NOT NULL DEFAULT now()
        );
    END IF;
    SELECT coalesce(max(version), 0) INTO _found FROM @schema@.format;
    IF _found < {format} THEN
        {steps}
        {payload_key}
        {functions}
    END IF;
END $migrate$
"""
_STEP = (
    "IF _found < {version} THEN\n{sql}\nINSERT INTO @schema@.format VALUES ({version}); END IF;\n"
)


def schema_name(namespace: str) -> str:
    """Return a name that needs no quotes in SQL, as a namespace has only `a-z`, `0-9` and `_`."""
    return f"durable_world_{namespace}"


def lock_key(schema: str) -> int:
    """Return the key of the advisory lock under which the schema is migrated or dropped."""
    return int.from_bytes(hashlib.sha256(schema.encode()).digest()[:7])


async def migrate(database: Database, schema: str) -> None:
    """Bring the schema up to `FORMAT` in one transaction. A current one needs no lock or DDL."""
    found = await _stored_format(database, schema)
    if found < FORMAT:
        steps = "".join(
            _STEP.format(version=n, sql=_read(f"format_{n}")) for n in range(1, FORMAT + 1)
        )
        functions = "".join(map(_read, _FUNCTIONS)).replace("@planning@", _PLANNING)
        script = _MIGRATE.format(
            has_format=_HAS_FORMAT,
            format=FORMAT,
            steps=steps,
            payload_key=_read("payload_key"),
            functions=functions,
        )
        await _run_locked(database, schema, script)
        found = await _stored_format(database, schema)
    if found > FORMAT:
        raise refusals.newer_format(f"{database.location}, schema {schema},", found, FORMAT)


async def add_listing_index(database: Database, schema: str) -> bool:
    """Give a schema from 0.1.0 the index for listing, and return whether the schema has it.

    Listings are only slower without it, so a failure is logged, and the next opening tries again.
    """
    if await _has_listing_index(database, schema):
        return True
    reason = "The table is too large to lock, or an unfinished index has the name."
    try:
        await _run_locked(database, schema, _read("listing_index"))
    except WorldError as error:
        reason = str(error)
    if await _has_listing_index(database, schema):
        return True
    logger.warning(
        "Listing runs by status or name is slow, as %s.runs lacks the index runs_by_status. %s "
        "See 'Upgrading from 0.1.0' on the manual's page on Postgres.",
        schema,
        reason,
    )
    return False


async def _has_listing_index(database: Database, schema: str) -> bool:
    [(exists,)] = await database.fetch(
        "SELECT EXISTS (SELECT FROM pg_catalog.pg_index "
        "WHERE indexrelid = pg_catalog.to_regclass($1) AND indisvalid)",
        f"{schema}.runs_by_status",
    )
    return bool(exists)


async def destroy(database: Database, schema: str) -> None:
    await _run_locked(database, schema, "DROP SCHEMA IF EXISTS @schema@ CASCADE")


async def _stored_format(database: Database, schema: str) -> int:
    [(exists,)] = await database.fetch(f"SELECT {_HAS_FORMAT}".replace("@schema@", schema))
    if not exists:
        return 0
    [(version,)] = await database.fetch(f"SELECT coalesce(max(version), 0) FROM {schema}.format")
    return int(version)


async def _run_locked(database: Database, schema: str, script: str) -> None:
    key = lock_key(schema)
    locked = (
        f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({key}); "
        f"{script}"
    )
    await database.fetch(locked.replace("@schema@", schema), mode="script")


def _read(name: str) -> str:
    return files("backends.postgres").joinpath("sql", f"{name}.sql").read_text("utf-8")
