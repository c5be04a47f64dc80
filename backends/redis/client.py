"""Sending one command, at most once and within a time limit, to the server that holds the
namespace.

The driver's clients send a command again when its reply is lost, so only its connections are used.
A command is sent twice only when the server says that it did not run it.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection

from backends.redis.errors import translate, translate_connect
from backends.redis.options import CONNECT_SECONDS, Options
from world import Unavailable

# A firewall may forget an idle connection in silence, and the next request on it would hang until
# its timeout.
IDLE_SECONDS = 240
_REDIRECTIONS = 5


class Client:
    def __init__(self, options: Options) -> None:
        self.location = options.location
        self._options = options
        self._node: dict[str, Any] = {}
        """The host and port that a cluster redirected to."""
        self._slots = asyncio.Semaphore(options.pool_size)
        self._idle: list[tuple[AbstractConnection, float]] = []
        self._busy: set[AbstractConnection] = set()
        self._closed = False

    async def connect(self) -> AbstractConnection:
        """A new connection, which the caller must `disconnect`."""
        arguments = {**self._options.address, **self._node}
        kind = arguments.pop("connection_class", Connection)
        try:
            connection: AbstractConnection = kind(
                **arguments, protocol=2, socket_timeout=None, socket_connect_timeout=None
            )
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    await connection.connect()  # type: ignore[no-untyped-call]
            except BaseException:
                await disconnect(connection)
                raise
        except Exception as error:
            raise translate_connect(error, self.location) from None
        return connection

    async def ask(self, command: Sequence[bytes], source: bytes | None = None) -> Any:
        """The reply to a command.

        `source` is the script to send if the server does not know an EVALSHA's digest.
        """
        try:
            return await self._ask(command, source)
        except Exception as error:
            raise translate(error, self.location) from None

    async def ask_if_allowed(self, *command: bytes) -> Any:
        """The reply, or None where the command is disabled or forbidden, as on hosted servers."""
        try:
            return await self._ask(command, None)
        except Exception as error:
            if isinstance(error, exceptions.ResponseError) and not str(error).startswith("BUSY"):
                return None
            raise translate(error, self.location) from None

    async def close(self) -> None:
        self._closed = True
        await self._drop_idle()
        for connection in list(self._busy):
            await disconnect(connection)

    async def _ask(self, command: Sequence[bytes], source: bytes | None) -> Any:
        try:
            async with asyncio.timeout(self._options.timeout), self._slots:
                for _ in range(_REDIRECTIONS):
                    try:
                        return await self._exchange(command)
                    except exceptions.NoScriptError:
                        assert source is not None
                        command = [b"EVAL", source, *command[2:]]
                    except exceptions.MovedError as moved:
                        # An empty host stands for the one that was asked.
                        self._node = {**self._node, "port": moved.port} | (
                            {"host": moved.host} if moved.host else {}
                        )
                        await self._drop_idle()
        except (exceptions.ConnectionError, exceptions.ReadOnlyError, TimeoutError, Unavailable):
            # After a failover, the address in the URL leads to the new primary, and open
            # connections do not.
            self._node = {}
            await self._drop_idle()
            raise
        raise Unavailable(
            f"The nodes of the Redis cluster disagree on who holds the data ({self.location}). "
            "Retry."
        )

    async def _exchange(self, command: Sequence[bytes]) -> Any:
        node = self._node
        connection = await self._take_idle() or await self.connect()
        self._busy.add(connection)
        reusable = False
        try:
            if self._closed:
                raise Unavailable("The World was closed before the request was sent.")
            await connection.send_packed_command(_pack(command), check_health=False)
            reply = await connection.read_response()
            reusable = True
            return reply
        except exceptions.ResponseError:
            reusable = True
            raise
        finally:
            self._busy.discard(connection)
            if reusable and node is self._node and not self._closed:
                self._idle.append((connection, time.monotonic()))
            else:
                await disconnect(connection)

    async def _take_idle(self) -> AbstractConnection | None:
        while self._idle:
            connection, since = self._idle.pop()
            if time.monotonic() - since < IDLE_SECONDS and not await _was_closed(connection):
                return connection
            await disconnect(connection)
        return None

    async def _drop_idle(self) -> None:
        while self._idle:
            await disconnect(self._idle.pop()[0])


async def disconnect(connection: AbstractConnection) -> None:
    await connection.disconnect(nowait=True)


async def _was_closed(connection: AbstractConnection) -> bool:
    """An idle connection that the server has closed is readable, or raises. redis-py 8 renamed the
    method.
    """
    can_read = getattr(connection, "can_read", None) or connection.can_read_destructive
    try:
        return bool(await can_read())
    except exceptions.ConnectionError:
        return True


def _pack(command: Sequence[bytes]) -> bytes:
    """The driver's packer would check and encode each argument, and these are bytes already."""
    pieces = [b"*%d" % len(command)]
    for word in command:
        pieces += (b"$%d" % len(word), word)
    pieces.append(b"")
    return b"\r\n".join(pieces)
