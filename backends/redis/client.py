"""Connections to one server: a pool for commands, and one for hints.

redis-py's clients send a command again when its reply is lost, so only its pool and connections are
used here. A command is sent twice only when the server says that it did not run it.
"""

import asyncio
import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, ConnectionPool

from backends.listener import Listener
from backends.redis.address import Address
from backends.redis.errors import disagreement, translate, translate_connect
from backends.redis.sentinel import PrimaryFinder
from backends.stalls import Request, Stalls, expire
from world import Hints, Unavailable, WorldError

CONNECT_SECONDS = 5.0
PING_SECONDS = 15.0
# A firewall may silently forget an idle connection, and the next request on it would hang until its
# timeout.
IDLE_SECONDS = 240
REPLICA_MS = 1000
"""How long a write waits for replicas. That is too short to be taken for a stall."""
REDIRECTIONS = 5
_SHARD_ANSWER_SECONDS = 2.5
"""How long a shard may ignore a new connection before the requests in flight to it are given up."""
# A server that has paused writes holds this back, as it does the World's own scripts.
_MAY_WRITE = "#!lua flags=allow-oom\nreturn 1"
# WAIT covers only what its own connection has written. A repeated write stores nothing, and would
# be acknowledged before its first attempt had reached a replica. So this script always writes.
_BARRIER = b"""#!lua flags=allow-oom
redis.call('HSET', KEYS[1], 'at', 1)
return redis.call('UNLINK', KEYS[1])
"""
_DEFAULT_PORT = 6379


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    """The checked arguments of `create_world`."""

    address: Address
    allow_eviction: bool
    allow_data_loss: bool
    replicas: int
    pool_size: int
    timeout: float
    partitions: int | None = None
    upgrade: bool = False

    @property
    def location(self) -> str:
        return self.address.location


@dataclass(slots=True)
class Command:
    """A command's words, and the script to send if the server does not know an EVALSHA's digest."""

    words: Sequence[bytes]
    source: bytes | None = None
    is_write: bool = False

    @property
    def key(self) -> bytes:
        """The one key that a script declares."""
        return self.words[3]

    def with_source(self) -> "Command":
        assert self.source is not None
        return Command([b"EVAL", self.source, *self.words[2:]], None, self.is_write)


class _Pool(ConnectionPool):
    """redis-py's pool, made to follow a cluster or Sentinels and to replace stale connections."""

    def __init__(self, options: Options) -> None:
        super().__init__(
            **options.address.arguments,
            max_connections=options.pool_size,
            protocol=2,
            socket_timeout=None,
            socket_connect_timeout=None,
        )
        self._location = options.location
        self._address = options.address
        self._finder = None
        if options.address.sentinels is not None:
            self._finder = PrimaryFinder(options.address)
        self._host: str | None = None
        self._port: int | None = None
        self._usable_until: dict[AbstractConnection, float] = {}
        """When each connection that was ever lent goes stale."""

    def redirect(self, host: str, port: int) -> None:
        """Send later commands to another node. An empty host means the one that was asked."""
        self._expire_connections(host or self._host, port)

    def start_over(self) -> None:
        """Send later commands to the address in the URL, over new connections."""
        self._expire_connections(None, None)

    async def abort(self) -> None:
        """Close every connection. Unlike `disconnect`, this does not wait for a silent server."""
        for connection in list(self._usable_until):
            await _disconnect(connection)

    async def connect_unpooled(self) -> AbstractConnection:
        """Open a connection that does not count against the pool. The caller must close it."""
        connection = self.make_connection()
        await self._connect(connection)
        return connection

    def make_connection(self) -> AbstractConnection:
        try:
            return self.connection_class(**self.connection_kwargs)
        except Exception as error:
            raise translate_connect(error, self._location) from None

    async def ensure_connection(self, connection: AbstractConnection) -> None:
        """Make a connection ready for a command. The base class calls this when it lends one."""
        now = time.monotonic()
        is_stale = self._usable_until.get(connection, -math.inf) < now
        # This comes first, so that it cannot undo an expiry during the awaits below.
        self._usable_until[connection] = now + (self._address.idle_seconds or IDLE_SECONDS)
        if is_stale or await _is_closed(connection):
            await _disconnect(connection)
            await self._connect(connection)

    def _expire_connections(self, host: str | None, port: int | None) -> None:
        self._host, self._port = host, port
        self._usable_until = dict.fromkeys(self._usable_until, -math.inf)

    async def _connect(self, connection: AbstractConnection) -> None:
        if self._finder is not None:
            primary = await self._finder.find()
            if self._host is not None and primary != (self._host, self._port):
                # The old primary may still take writes, which the new one will never have.
                self._expire_connections(*primary)
            self._host, self._port = primary
        if isinstance(connection, Connection):
            connection.host = self._host or self.connection_kwargs["host"]
            connection.port = self._port or self.connection_kwargs.get("port", _DEFAULT_PORT)
        try:
            try:
                async with asyncio.timeout(self._address.connect_seconds or CONNECT_SECONDS):
                    await connection.connect()  # type: ignore[no-untyped-call]
                    if self._finder is not None:
                        await self._finder.check_role(connection)
            except BaseException:
                await _disconnect(connection)
                raise
        except Exception as error:
            raise translate_connect(error, self._location) from None


class Client:
    """Sends each command at most once, within a time limit, and raises only the contract's errors.

    With `is_shard`, it gives up early on a server that does not answer at all, since a replica may
    have taken its place.
    """

    def __init__(self, options: Options, *, is_shard: bool = False) -> None:
        self.location = options.location
        self._replicas = options.replicas
        self._is_shard = is_shard
        self._stalls = Stalls(self.location, self._find_idle, self._replace_connections)
        self.pool = _Pool(options)
        self._timeout = options.timeout
        # This serves waiters in order. BlockingConnectionPool lets a caller that has just released
        # a connection take it again, so that busy callers would starve the renewal of leases.
        self._turns = asyncio.Semaphore(options.pool_size)
        self._kept: AbstractConnection | None = None
        """A connection kept out of the pool, whose bookkeeping adds a fifth to an append's CPU."""
        self._closed = False

    async def execute(self, command: Command) -> Any:
        """Return the reply to a command. On a cluster, move on to the node that holds its key."""
        try:
            return await self._follow(command)
        except Exception as error:
            raise translate(error, self.location) from None

    async def execute_all(self, commands: Sequence[Command]) -> list[Any]:
        """Send independent commands in one round trip, and return their replies in order.

        The reply to a command that the server refuses or redirects is the driver's error.
        """
        try:
            return await self._execute(commands)
        except Exception as error:
            raise translate(error, self.location) from None

    async def execute_if_allowed(self, *command: bytes) -> Any:
        """Return the reply, or None if the command is disabled, as it is on many hosted servers."""
        try:
            return await self._follow(Command(command))
        except Exception as error:
            if isinstance(error, exceptions.ResponseError) and not str(error).startswith("BUSY"):
                return None
            raise translate(error, self.location) from None

    async def close(self) -> None:
        """Close every connection, which fails the requests in flight with `Unavailable`."""
        self._closed = True
        try:
            await self._stalls.close()
        finally:
            await self.pool.abort()

    async def _find_idle(self, requests: Sequence[Request]) -> Sequence[Request]:
        """Return the requests once the server has answered, as it does one thing at a time."""
        question: Sequence[str] = ("PING",)
        if any(request.is_write for request in requests):
            question = ("EVAL", _MAY_WRITE, "0")
        if self._is_shard:
            with suppress(Exception):
                async with asyncio.timeout(_SHARD_ANSWER_SECONDS):
                    await self._ask_anew(question)
        else:
            await self._ask_anew(question)
        return requests

    async def _ask_anew(self, question: Sequence[str]) -> None:
        try:
            connection = await self.pool.connect_unpooled()
            try:
                # A refusal is an answer too.
                with suppress(exceptions.ResponseError):
                    await _request(connection, *question)
            finally:
                await _disconnect(connection)
        except BaseException:
            # The address in the URL may lead to a live node where a redirection does not.
            self.pool.start_over()
            raise

    async def _replace_connections(self) -> None:
        self.pool.start_over()

    async def _follow(self, command: Command) -> Any:
        for _ in range(REDIRECTIONS):
            [reply] = await self._execute([command])
            if not isinstance(reply, exceptions.ResponseError):
                return reply
            if not isinstance(reply, exceptions.MovedError):
                raise reply
            self.pool.redirect(reply.host, reply.port)
        raise disagreement(self.location)

    async def _execute(self, commands: Sequence[Command]) -> list[Any]:
        try:
            async with asyncio.timeout(self._timeout) as limit, self._turns:
                replies = await self._round_trip(commands, limit)
                unknown = [
                    place
                    for place, reply in enumerate(replies)
                    if isinstance(reply, exceptions.NoScriptError)
                ]
                if unknown:
                    again = [commands[place].with_source() for place in unknown]
                    late_replies = await self._round_trip(again, limit)
                    for place, reply in zip(unknown, late_replies, strict=True):
                        replies[place] = reply
                return replies
        except (exceptions.ConnectionError, TimeoutError, Unavailable):
            # After a failover, the address in the URL leads to the new primary, and open
            # connections do not.
            self.pool.start_over()
            raise

    async def _round_trip(self, commands: Sequence[Command], limit: asyncio.Timeout) -> list[Any]:
        kept, self._kept = self._kept, None
        connection = kept or await self.pool.get_connection()  # type: ignore[no-untyped-call]
        packed = b"".join([_pack(command.words) for command in commands])
        request = Request(partial(expire, limit), packed, is_write=commands[0].is_write)
        try:
            if kept is not None:
                await self.pool.ensure_connection(kept)
            if self._closed:
                await _disconnect(connection)
                raise Unavailable("The World was closed before the request was sent.")
            # The driver has no public name for its stream.
            stream: Any = connection._writer
            request.transport = stream.transport
            self._stalls.watch(request)
            # If a call is interrupted, the driver disconnects. So no reply is left unread for the
            # next request to find.
            await connection.send_packed_command(packed, check_health=False)
            replies, written_key = [], None
            for command in commands:
                reply = await self._read_reply(connection)
                replies.append(reply)
                if command.is_write and not isinstance(reply, exceptions.ResponseError):
                    written_key = command.key
            if written_key and self._replicas:
                await self._replicate(connection, written_key)
            return replies
        finally:
            self._stalls.forget(request)
            if self._kept is None:
                self._kept = connection
            else:
                await self.pool.release(connection)

    async def _read_reply(self, connection: AbstractConnection) -> Any:
        try:
            return await connection.read_response()
        except exceptions.ResponseError as refusal:
            if isinstance(refusal, exceptions.ReadOnlyError):
                # The server has become a replica, and a new connection may lead to the primary.
                self.pool.start_over()
            return refusal

    async def _replicate(self, connection: AbstractConnection, names_key: bytes) -> None:
        """Return once enough replicas have all that the server has stored so far."""
        barrier = [b"EVAL", _BARRIER, b"1", names_key.removesuffix(b"names") + b"barrier"]
        wait = [b"WAIT", b"%d" % self._replicas, b"%d" % REPLICA_MS]
        try:
            await connection.send_packed_command(_pack(barrier) + _pack(wait), check_health=False)
            await connection.read_response()
            count = await connection.read_response()
        except exceptions.ResponseError as error:
            # A reply may be left unread. And the write has run, so no redirection may repeat it.
            await _disconnect(connection)
            raise translate(error, self.location) from None
        if count < self._replicas:
            raise Unavailable(
                f"Only {count} of the {self._replicas} replicas that a write needs have confirmed "
                f"it ({self.location}). Bring a replica back, or lower WORKFLOW_REDIS_REPLICAS."
            )


class RedisListener(Listener):
    """Subscribes to the channels on which one server's scripts publish hints.

    `command` is SUBSCRIBE, or SSUBSCRIBE for the channels of partitions.
    """

    def __init__(
        self, client: Client, command: str, channels: Collection[str], hints: Hints
    ) -> None:
        super().__init__("Redis", hints)
        self.channels = channels
        self._client = client
        self._command = command

    async def _listen(self) -> None:
        connection = await self._client.pool.connect_unpooled()
        try:
            await self._subscribe(connection)
            self._on_connected()
            while True:
                reply = await connection.read_response(timeout=PING_SECONDS)
                if reply is None:
                    # A link that has died silently shows only when something is sent.
                    reply = await _request(connection, "PING")
                if reply[0] == b"sunsubscribe":
                    # The node no longer has the channel's slot.
                    return
                self._pass_on(reply)
        finally:
            await _disconnect(connection)

    async def _subscribe(self, connection: AbstractConnection) -> None:
        # One command may not name the channels of several slots.
        commands = [_pack([self._command.encode(), name.encode()]) for name in self.channels]
        async with asyncio.timeout(CONNECT_SECONDS):
            await connection.send_packed_command(b"".join(commands), check_health=False)
            unconfirmed = len(commands)
            while unconfirmed:
                try:
                    reply = await connection.read_response()
                except exceptions.MovedError:
                    # The next request for that slot finds its node. The other channels still work.
                    unconfirmed -= 1
                    continue
                if reply[0].endswith(b"subscribe"):
                    unconfirmed -= 1
                self._pass_on(reply)

    def _pass_on(self, reply: Any) -> None:
        if reply[0] in (b"message", b"smessage"):
            self._on_notification(reply[2].decode(errors="replace"))

    def _translate(self, error: Exception) -> WorldError:
        return translate(error, self._client.location)


async def _request(connection: AbstractConnection, *command: str) -> Any:
    async with asyncio.timeout(CONNECT_SECONDS):
        await connection.send_command(*command)
        return await connection.read_response()


async def _disconnect(connection: AbstractConnection) -> None:
    await connection.disconnect(nowait=True)


async def _is_closed(connection: AbstractConnection) -> bool:
    """Return whether either side has closed an idle connection."""
    if not connection.is_connected:
        return True
    # A connection that the server has closed is readable, or raises. redis-py 8 renamed the method.
    can_read = getattr(connection, "can_read", None) or connection.can_read_destructive
    try:
        return bool(await can_read())
    except exceptions.ConnectionError:
        return True


def _pack(command: Sequence[bytes]) -> bytes:
    """Encode a command. The driver's packer is slower, as it checks and converts each argument."""
    pieces = [b"*%d" % len(command)]
    for word in command:
        pieces += (b"$%d" % len(word), word)
    pieces.append(b"")
    return b"\r\n".join(pieces)
