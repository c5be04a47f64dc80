"""Getting a database that has our concerns and codec, whatever the client's or the URL's."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Any

from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import AsyncMongoClient, ReadPreference, WriteConcern
from pymongo.read_concern import ReadConcern

from backends.mongodb.options import CLOSE_SECONDS, CONNECT_SECONDS, Options
from backends.mongodb.requests import Requests
from world import Invalid

DEFAULT_DATABASE = "durable_world"
_OLDEST_WIRE_VERSION = 21  # MongoDB 7.0


async def connect(options: Options, requests: Requests, stack: AsyncExitStack) -> Any:
    """The driver's database, once the server has answered.

    A client that is made here is closed with `stack`.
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
    stack.push_async_callback(requests.close)
    hello = await requests.send(lambda: client.admin.command("hello"), CONNECT_SECONDS)
    if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
        raise Invalid(
            f"The server is too old ({options.location}). Upgrade it to MongoDB 7.0 or later."
        )
    # Asked for a majority, a standalone server answers before its journal is flushed, even with j
    # (seen on 8.3).
    standalone = not {"setName", "isreplicaset"} & set(hello) and hello.get("msg") != "isdbgrid"
    return client.get_database(
        # In a URL, admin only says where the user is defined.
        DEFAULT_DATABASE if name == "admin" and options.database is None else name,
        codec_options=CodecOptions(datetime_conversion=DatetimeConversion.DATETIME_MS),
        read_preference=ReadPreference.PRIMARY,
        write_concern=WriteConcern(1 if standalone else "majority", j=True),
        read_concern=ReadConcern("majority"),
    )


def _new_client(url: str) -> AsyncMongoClient[Any]:
    # The contract makes every write safe to send again, so the server need not record each for the
    # driver's retries.
    settings: dict[str, Any] = {"retryWrites": False}
    if "serverselectiontimeoutms=" not in url.lower():
        settings["serverSelectionTimeoutMS"] = int(CONNECT_SECONDS * 750)
    return AsyncMongoClient(url, **settings)


async def _close(client: AsyncMongoClient[Any]) -> None:
    # The driver first asks the server to end its sessions, and would wait for one that is gone.
    with suppress(TimeoutError):
        async with asyncio.timeout(CLOSE_SECONDS):
            await client.close()
            return
    await client.close()
