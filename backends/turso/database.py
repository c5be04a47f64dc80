"""One namespace's tables behind a transport, with a time limit on each request and a wait for the
write lock.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from typing import TypeVar

from backends.turso.errors import Busy
from backends.turso.transport import Row, Statement, Transport
from world import Unavailable

T = TypeVar("T")

CONNECT_SECONDS = 5.0


class Database:
    """`read` and `write` are one transaction each.

    They take lists of statements, and return the rows of each list.
    """

    def __init__(self, transport: Transport, namespace: str, timeout: float) -> None:
        self.errors = transport.errors
        self.reply_bytes = transport.reply_bytes
        self.prefix = f"durable_world_{namespace}_"
        """Safe in SQL without quotes.

        What follows it has no underscore, so two namespaces never make one name.
        """
        self._transport = transport
        self._timeout = timeout
        self._closed = False

    async def open(self) -> None:
        await self._patiently(self._transport.open, self._timeout)
        greeting = partial(self._transport.run, [Statement("SELECT 1", (), (int,))], write=False)
        await self._patiently(greeting, min(self._timeout, CONNECT_SECONDS))

    async def close(self) -> None:
        self._closed = True
        await self._transport.close()

    def read(self, *parts: Sequence[Statement]) -> Awaitable[list[list[Row]]]:
        return self._run(parts, write=False)

    def write(self, *parts: Sequence[Statement]) -> Awaitable[list[list[Row]]]:
        return self._run(parts, write=True)

    async def _run(self, parts: Sequence[Sequence[Statement]], *, write: bool) -> list[list[Row]]:
        statements = [
            Statement(_named(sql, self.prefix), arguments, columns)
            for sql, arguments, columns in chain(*parts)
        ]
        results = iter(
            await self._patiently(
                partial(self._transport.run, statements, write=write), self._timeout
            )
        )
        return [[*chain.from_iterable(islice(results, len(part)))] for part in parts]

    async def _patiently(self, request: Callable[[], Awaitable[T]], seconds: float) -> T:
        """Only a request that the database turned away as busy is sent again."""
        failure: Unavailable | None = None
        pause = 0.002
        try:
            async with asyncio.timeout(seconds):
                while not self._closed:
                    try:
                        return await request()
                    except Busy as busy:
                        failure = busy
                    await asyncio.sleep(random.uniform(0, pause))
                    pause = min(pause * 2, 0.1)
        except TimeoutError:
            late = (
                f"The database did not answer in time ({self.errors.location}). Check its address "
                "and its load."
            )
            raise Unavailable(str(failure or late)) from None
        raise Unavailable("The World was closed before the request was answered.")


@lru_cache(maxsize=512)
def _named(sql: str, prefix: str) -> str:
    return sql.replace("@", prefix)
