"""A World in PostgreSQL, through asyncpg. docs/postgres.md is its manual."""

import math

import asyncpg

from backends.durability import allows_data_loss
from backends.postgres.options import Options, check_url
from backends.postgres.store import PostgresStore
from backends.settings import required_url, setting
from backends.store_world import StoreWorld
from world import Invalid, World
from world.limits import check_number

__all__ = ["PostgresStore", "create_world"]


def create_world(
    *,
    namespace: str,
    url: str | None = None,
    pool: "asyncpg.Pool[asyncpg.Record] | None" = None,
    listen_url: str | None = None,
    pool_size: int = 10,
    timeout: float = 30.0,
    pooler: bool | None = None,
    allow_data_loss: bool | None = None,
) -> World:
    """A World at `url` (or WORKFLOW_POSTGRES_URL), or on the application's `pool`, which it never
    closes.

    `listen_url` (or WORKFLOW_POSTGRES_LISTEN_URL) is a direct connection for hints. `timeout` is
    the seconds that a request may take. `pooler` says whether something like PgBouncer is in
    between; None finds out. `allow_data_loss` (or WORKFLOW_ALLOW_DATA_LOSS) accepts a server that
    can lose acknowledged writes.
    """
    if pool is None:
        url = required_url(
            url, "WORKFLOW_POSTGRES_URL", "postgresql://user:password@localhost/database"
        )
        check_url("WORKFLOW_POSTGRES_URL", url)
    elif url is not None:
        raise Invalid(
            "Give the Postgres backend a url or a pool, not both. Beside a pool, hints use "
            "listen_url."
        )
    elif not isinstance(pool, asyncpg.Pool):
        raise Invalid(
            f"The pool must come from asyncpg.create_pool, and is a {type(pool).__name__}."
        )
    if listen_url := listen_url or setting("WORKFLOW_POSTGRES_LISTEN_URL"):
        check_url("WORKFLOW_POSTGRES_LISTEN_URL", listen_url)
    check_number("pool_size", pool_size, 1, 10_000)
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise Invalid(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    accepted = allows_data_loss(allow_data_loss)
    options = Options(url, pool, listen_url, pool_size, timeout, pooler, accepted)
    return StoreWorld(PostgresStore(options), namespace)
