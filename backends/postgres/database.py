"""Running one statement as one transaction, within a time limit, whatever lies between us and the
server.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Literal

import asyncpg

from backends.postgres.errors import translate
from backends.postgres.options import CLOSE_SECONDS, CONNECT_SECONDS, Options
from backends.postgres.pools import BorrowedPool, Connection, OwnPool
from world import Invalid, Unavailable

OLDEST_SERVER = 14
_ATTEMPTS = 3
_PROBE = """
SELECT pg_backend_pid(), current_setting('transaction_isolation'), current_setting('server_encoding'),
    current_setting('server_version_num')::integer / 10000, current_setting('synchronous_commit')
"""

Mode = Literal["cached", "replanned", "script"]


class Database:
    def __init__(self, options: Options) -> None:
        self.location = options.location
        self.behind_pooler = True
        self._options = options
        self._needs_begin = False
        self._synchronous_commit = "on"
        """The server's own level, unless that is off: every other level waits for the disk."""
        self._pool = self._make_pool()

    async def open(self) -> None:
        """Learn what the connections can do.

        Until then, they are used as if a pooler were in between.
        """
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._pool.acquire()
                try:
                    [probed] = await self._send(connection, _PROBE, (), "replanned")
                    pid, isolation, encoding, version, synchronous_commit = probed
                    # A pooler greets its client with a process id of its own making.
                    detected = pid != connection.get_server_pid()
                finally:
                    await self._pool.release(connection, reusable=False)
        except Exception as error:
            raise translate(error, self.location) from None
        if version < OLDEST_SERVER:
            raise Invalid(
                f"The server is Postgres {version} ({self.location}). Upgrade it to "
                f"{OLDEST_SERVER} or later."
            )
        if encoding != "UTF8":
            raise Invalid(
                f"The database's encoding is {encoding} ({self.location}). Use one made with "
                "ENCODING 'UTF8'."
            )
        if synchronous_commit != "off":
            self._synchronous_commit = synchronous_commit
        self.behind_pooler = detected if self._options.pooler is None else self._options.pooler
        if self._options.pool is None and not self.behind_pooler:
            await self._pool.close()
            self._pool = self._make_pool()
        else:
            self._needs_begin = isolation != "read committed" or synchronous_commit == "off"

    async def close(self) -> None:
        await self._pool.close()

    async def fetch(
        self, sql: str, *arguments: object, mode: Mode = "cached"
    ) -> Sequence[asyncpg.Record]:
        """`replanned` suits a query whose best plan depends on its arguments; `script` is several
        statements.
        """
        try:
            async with asyncio.timeout(self._options.timeout):
                connection = await self._pool.acquire()
                reusable = False
                try:
                    rows = await self._transact(connection, sql, arguments, mode)
                    reusable = True
                    return rows
                finally:
                    await self._pool.release(connection, reusable=reusable)
        except Exception as error:
            failure = translate(error, self.location)
            if isinstance(failure, Unavailable):
                self._pool.drop_idle()
            raise failure from None

    async def _transact(
        self, connection: Connection, sql: str, arguments: Sequence[object], mode: Mode
    ) -> Sequence[asyncpg.Record]:
        attempts = 0
        while True:
            try:
                if not self._needs_begin:
                    return await self._send(connection, sql, arguments, mode)
                async with _transaction(connection, self._synchronous_commit):
                    return await self._send(connection, sql, arguments, mode)
            except (asyncpg.DeadlockDetectedError, asyncpg.SerializationError) as error:
                # Both are rolled back whole. The second shows that the default isolation changed
                # since we opened.
                self._needs_begin |= isinstance(error, asyncpg.SerializationError)
                attempts += 1
                if attempts == _ATTEMPTS:
                    raise

    async def _send(
        self, connection: Connection, sql: str, arguments: Sequence[object], mode: Mode
    ) -> Sequence[asyncpg.Record]:
        if mode == "cached" and not self.behind_pooler:
            return await connection.fetch(sql, *arguments)
        if mode == "script":
            await connection.execute(sql)
            return []
        # The unnamed statement leaves nothing in the session, even if the application's pool caches
        # statements.
        return await (await connection.prepare(sql, name="")).fetch(*arguments)

    def _make_pool(self) -> OwnPool | BorrowedPool:
        options = self._options
        if options.pool is not None:
            return BorrowedPool(options.pool)
        assert options.url is not None
        return OwnPool(
            options.url,
            options.pool_size,
            direct=not self.behind_pooler,
            synchronous_commit=self._synchronous_commit,
        )


@asynccontextmanager
async def _transaction(connection: Connection, synchronous_commit: str) -> AsyncIterator[None]:
    """Run a block at READ COMMITTED and sync its commit, leaving no setting in the session.

    asyncpg's own transaction would, after a timeout, wait without limit for its ROLLBACK.
    """
    try:
        sync = f"SET LOCAL synchronous_commit = '{synchronous_commit}'"
        await connection.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; {sync}")
        yield
        await connection.execute("COMMIT")
    except BaseException:
        with suppress(Exception):
            await connection.execute("ROLLBACK", timeout=CLOSE_SECONDS)
        raise
