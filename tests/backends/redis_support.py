"""What the Redis tests share."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import redis.asyncio

from backends import open_world
from tests.backends.postgres_support import exercise, leased, message, unique, until
from tests.support.listening import stop_listening

__all__ = [
    "Link",
    "admin",
    "calls",
    "calls_on_each",
    "configured",
    "exercise",
    "key",
    "leased",
    "message",
    "unique",
    "until",
    "world_at",
]


def world_at(url=None, *, namespace=None, **settings):
    return open_world("redis", url=url, namespace=namespace or unique(), **settings)


def key(world, name):
    return f"durable_world:{{{world.namespace}}}:{name}"


def admin(url):
    return redis.asyncio.Redis.from_url(url, decode_responses=True, protocol=2)


@asynccontextmanager
async def configured(url, **settings):
    """Change the server's settings for a block."""
    settings = {name.replace("_", "-"): value for name, value in settings.items()}
    async with admin(url) as server:
        before = await server.config_get(*settings)
        try:
            for name, value in settings.items():
                await server.config_set(name, value)
            yield server
        finally:
            for name, value in before.items():
                await server.config_set(name, value)


async def calls(server, operation):
    """How often the server runs each command for an operation, inside scripts too."""
    [counts] = await calls_on_each([server], operation)
    return counts


async def calls_on_each(servers, operation):
    for server in servers:
        await server.config_resetstat()
    await operation
    return [await _counts(server) for server in servers]


async def _counts(server):
    counts = {
        name.removeprefix("cmdstat_"): stat["calls"]
        for name, stat in (await server.info("commandstats")).items()
    }
    return {name: count for name, count in counts.items() if not name.startswith("config")}


class Link:
    """A network link to a test server, on a loopback port or a Unix socket, which can fail."""

    def __init__(self, url, *, path=None, tls=None):
        self._target = urlsplit(url)
        self._path = path
        self._tls = tls
        self._tasks = set()
        self.cut_after = None
        """The next request that holds these bytes reaches the server, and its reply ends the
        connection.
        """
        self.silent = False
        self.swallowed = b""
        self.sent = b""

    async def __aenter__(self):
        if self._path:
            self._server = await asyncio.start_unix_server(self._serve, self._path)
            self.url = f"unix://:{self._target.password}@{self._path}"
        else:
            self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self._tls)
            port = self._server.sockets[0].getsockname()[1]
            self.url = (
                f"redis{'s' if self._tls else ''}://:{self._target.password}@127.0.0.1:{port}"
            )
        return self

    async def __aexit__(self, *exc_info):
        await stop_listening(self._server)
        await until(lambda: not self._tasks)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        cutting = False

        async def pump(source, sink, asks):
            nonlocal cutting
            with suppress(OSError):
                while (data := await source.read(2**16)) and (asks or not cutting):
                    if asks and self.cut_after and self.cut_after in data:
                        cutting, self.cut_after = True, None
                    if self.silent:
                        self.swallowed += data
                    else:
                        self.sent += data if asks else b""
                        sink.write(data)
            sink.close()
            with suppress(OSError):
                await sink.wait_closed()

        upstream_reader, upstream_writer = await asyncio.open_connection(
            "127.0.0.1", self._target.port
        )
        await asyncio.gather(
            pump(reader, upstream_writer, True), pump(upstream_reader, writer, False)
        )
        self._tasks.discard(asyncio.current_task())
