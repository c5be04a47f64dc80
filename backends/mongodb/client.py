"""Connecting to MongoDB, and sending requests through PyMongo or motor with a time limit."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import (
    AsyncMongoClient,
    DeleteMany,
    ReadPreference,
    ReturnDocument,
    UpdateOne,
    WriteConcern,
)
from pymongo.errors import BulkWriteError
from pymongo.read_concern import ReadConcern

from backends.listener import cancel_and_wait
from backends.mongodb import activity
from backends.mongodb.errors import DUPLICATE_KEY, damaged, translate, why_unreachable
from backends.settings import redact
from backends.stalls import Stalls
from world import Invalid, Unavailable

CONNECT_SECONDS = 4.0
CLOSE_SECONDS = 1.0
DEFAULT_DATABASE = "durable_world"
APP_NAME = "durable-world"
"""How the server's logs and its profiler name this client, unless the URL has an `appName`."""
_OLDEST_WIRE_VERSION = 21  # MongoDB 7.0

Document = dict[str, Any]
Reply = TypeVar("Reply")


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    """The checked arguments of `create_world`. Exactly one of `url` and `client` is set."""

    url: str | None
    client: Any
    database: str | None
    timeout: float
    allow_data_loss: bool

    @property
    def location(self) -> str:
        server = "the application's MongoDB client"
        if self.url is not None:
            server = redact(self.url)
        if self.database is None:
            return server
        return f"{server}, database {self.database}"


class Requests:
    """Runs the driver's requests with a time limit, and raises only the contract's errors.

    Each request has a task of its own, and runs on if its caller is cancelled. That is because
    PyMongo answers a cancellation by closing the connection, which a second one would cut short.
    """

    def __init__(self, client: Any, location: str, timeout: float) -> None:
        self.location = location
        self.closed = False
        self.timeout = timeout
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._stalls = Stalls(
            location,
            partial(activity.find_idle, client),
            partial(activity.replace_connections, client),
        )
        # Listening takes one connection, and one stays free to find out about a stall.
        pool_size = client.options.pool_options.max_pool_size or sys.maxsize
        self._turns = asyncio.Semaphore(max(1, pool_size - 2))

    async def send(self, request: Callable[[], Awaitable[Reply]], sent: object = ()) -> Reply:
        """Send a request that has a short reply. `sent` holds its payloads."""
        return await self.send_unwatched(partial(self._stalls.write, request, sent), self.timeout)

    async def read(self, request: Callable[[], Awaitable[Reply]]) -> Reply:
        """Send a request that changes nothing, and so may be sent twice."""
        return await self.send_unwatched(partial(self._stalls.read, request), self.timeout)

    async def send_unwatched(
        self, request: Callable[[], Awaitable[Reply]], timeout: float
    ) -> Reply:
        if not self.closed:
            task = asyncio.create_task(self._run(request, timeout), name="durable-world mongodb")
            self._in_flight.add(task)
            task.add_done_callback(self._forget)
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise Unavailable("The World was closed before the request was answered.")

    async def close(self) -> None:
        self.closed = True
        await self._stalls.close()
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=CLOSE_SECONDS)
        await cancel_and_wait(self._in_flight)

    async def _run(self, request: Callable[[], Awaitable[Reply]], timeout: float) -> Reply:
        try:
            async with asyncio.timeout(timeout), self._turns:
                return await request()
        except Exception as error:
            raise translate(error, self.location) from None

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._in_flight.discard(task)
        if not task.cancelled():
            # Unless it is retrieved, asyncio logs the error of a request whose caller has left.
            task.exception()


class Update(NamedTuple):
    """A filter, and the operators or the pipeline to apply to a document that passes it."""

    where: Document
    change: Document | list[Document]


class Collection:
    """The operations that this backend needs of a collection, on either driver."""

    def __init__(self, driver: Any, requests: Requests) -> None:
        self.driver = driver
        self._location = requests.location
        self._send = requests.send
        self._read = requests.read

    def routed(self, document: Document) -> Document:
        """Return a filter or a new document with what a cluster needs to find its shard.

        The methods here call this themselves. Whoever builds an operation of the driver must too.
        """
        return document

    def index_for(self, where: Document) -> str | None:
        """Return the name of the index for a filter that several indexes could serve."""
        if "id" in where:
            return "id"
        return None

    async def find(
        self, where: Document, fields: Document | None = None, **options: Any
    ) -> list[Document]:
        # By default the first reply stops at 101 documents.
        options = {"batch_size": 10_000, "hint": self.index_for(where), **options}
        found: list[Document] = await self._read(
            lambda: self.driver.find(self.routed(where), fields, **options).to_list(None)
        )
        return found

    async def find_one(self, where: Document, fields: Document | None = None) -> Document | None:
        found: Document | None = await self._read(
            lambda: self.driver.find_one(self.routed(where), fields, hint=self.index_for(where))
        )
        return found

    async def exists(self, where: Document) -> bool:
        return await self.find_one(where, {"_id": True}) is not None

    async def count(self, where: Document, index: str, limit: int) -> int:
        """Return how many documents match, counting no further than `limit`."""
        count: int = await self._read(
            lambda: self.driver.count_documents(self.routed(where), hint=index, limit=limit)
        )
        return count

    async def update_and_get(
        self, update: Update, fields: Document | None = None
    ) -> Document | None:
        """Update one document, and return it as the update left it, or None if none matched."""
        where = self.routed(update.where)
        options = {"return_document": ReturnDocument.AFTER, "hint": self.index_for(where)}
        found: Document | None = await self._send(
            lambda: self.driver.find_one_and_update(where, update.change, fields, **options), update
        )
        return found

    async def update(self, *updates: Update) -> int:
        """Apply each update to one document, in one round trip, and return how many matched."""
        if len(updates) == 1:
            [(where, change)] = updates
            hint = self.index_for(where)
            result = await self._send(
                lambda: self.driver.update_one(self.routed(where), change, hint=hint), updates
            )
        else:
            operations = [
                UpdateOne(self.routed(where), change, hint=self.index_for(where))
                for where, change in updates
            ]
            result = await self._send(
                lambda: self.driver.bulk_write(operations, ordered=False), updates
            )
        return int(result.matched_count)

    async def update_all(self, update: Update) -> int:
        """Update every document that matches, and return how many did."""
        where, hint = self.routed(update.where), self.index_for(update.where)
        result = await self._send(
            lambda: self.driver.update_many(where, update.change, hint=hint), update
        )
        return int(result.matched_count)

    async def delete_all(self, where: Document) -> None:
        hint = self.index_for(where)
        await self._send(lambda: self.driver.delete_many(self.routed(where), hint=hint))

    async def insert(self, documents: Sequence[Document]) -> None:
        routed = [self.routed(document) for document in documents]
        await self._send(lambda: self.driver.insert_many(routed, ordered=False), documents)

    def upsert(self, id: str, change: Document) -> object:
        """Return the driver's operation that updates a document, or makes it if it is missing."""
        where = self.routed({"_id": id})
        return UpdateOne(where, change, upsert=True, hint=self.index_for(where))

    def deletion(self, where: Document) -> object:
        """Return the driver's operation that deletes the matching documents of one run."""
        return DeleteMany(self.routed(where), hint=self.index_for(where))

    async def write(self, operations: Sequence[object]) -> None:
        """Apply upserts and deletions in any order."""
        # Of two upserts that make one document at once, the server may refuse the second. It then
        # finds the document when it is sent again.
        for _attempt in range(2):
            if operations:
                _, refused = await self.write_unique(operations)
                operations = [operations[position] for position in refused]
        if operations:
            raise damaged(self._location, "a piece has the wrong shard key")

    async def write_unique(self, operations: Sequence[object]) -> tuple[int, set[int]]:
        """Apply the driver's operations in any order, going on past duplicate keys.

        Returns how many matched, and the position of each one that a unique index refused.
        """
        return await self._send(lambda: self._write_unique(operations), _documents(operations))

    async def _write_unique(self, operations: Sequence[object]) -> tuple[int, set[int]]:
        try:
            result = await self.driver.bulk_write(operations, ordered=False)
        except BulkWriteError as error:
            refused = error.details["writeErrors"]
            other_failures = [failure for failure in refused if failure["code"] != DUPLICATE_KEY]
            if other_failures or error.details["writeConcernErrors"]:
                # The first failure is the one reported, and a duplicate would read as damage.
                refused[:] = other_failures
                raise
            return error.details["nMatched"], {failure["index"] for failure in refused}
        return result.matched_count, set()


def _documents(operations: Sequence[object]) -> Iterator[object]:
    """Yield what each of the driver's operations writes, for which it has no public name."""
    for operation in operations:
        yield getattr(operation, "_doc", ())


class Connection(NamedTuple):
    """The driver's database, and the way to send requests to it."""

    database: Any
    requests: Requests
    is_cluster: bool
    """Whether the server is a mongos, the router of a sharded cluster."""


async def connect(options: Options, stack: AsyncExitStack) -> Connection:
    """Return the connection, once the server has answered.

    The database has this backend's concerns and codec, whatever the client or the URL says. A
    client that is made here is closed with `stack`.
    """
    client = options.client
    try:
        if options.url is not None:
            client = _new_client(options.url)
            stack.push_async_callback(_close, client)
        name = options.database or client.get_default_database(DEFAULT_DATABASE).name
    except Exception:
        raise Invalid(
            f"Cannot use the MongoDB URL ({options.location}). Check its port, database and "
            "options, and percent-encode the password."
        ) from None
    requests = Requests(client, options.location, options.timeout)
    stack.push_async_callback(requests.close)
    seconds = CONNECT_SECONDS
    if "serverselectiontimeoutms=" in (options.url or "").lower():
        seconds = max(seconds, client.options.server_selection_timeout)
    try:
        hello = await requests.send_unwatched(lambda: client.admin.command("hello"), seconds)
    except Unavailable as error:
        raise why_unreachable(client.topology_description, options.location) or error from None
    if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
        raise Invalid(
            f"The server is too old ({options.location}). Upgrade it to MongoDB 7.0 or later."
        )
    write_concern = WriteConcern("majority", j=True)
    is_replica_set = "setName" in hello or "isreplicaset" in hello
    is_cluster = hello.get("msg") == "isdbgrid"
    if not is_replica_set and not is_cluster:
        # Asked for a majority, a standalone server answers before its journal is flushed, even with
        # j set (seen on 8.3).
        write_concern = WriteConcern(1, j=True)
    if name == "admin" and options.database is None:
        # In a URL, admin only says where the user is defined.
        name = DEFAULT_DATABASE
    database = client.get_database(
        name,
        codec_options=CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS),
        read_preference=ReadPreference.PRIMARY,
        write_concern=write_concern,
        read_concern=ReadConcern("majority"),
    )
    return Connection(database, requests, is_cluster)


def _new_client(url: str) -> AsyncMongoClient[Any]:
    # The contract makes every write safe to send again, so the server need not record each for the
    # driver's retries.
    settings: dict[str, Any] = {"retryWrites": False}
    if "serverselectiontimeoutms=" not in url.lower():
        settings["serverSelectionTimeoutMS"] = int(CONNECT_SECONDS * 750)
    if "appname=" not in url.lower():
        settings["appname"] = APP_NAME
    return AsyncMongoClient(url, **settings)


async def _close(client: AsyncMongoClient[Any]) -> None:
    # The driver first asks the server to end its sessions, and would wait for one that is gone.
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_SECONDS):
            await client.close()
            return
    await client.close()
