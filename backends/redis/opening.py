"""Opening a namespace: making it if it is new, and finding out which layout it has."""

import asyncio
from contextlib import AsyncExitStack

import orjson

from backends.redis import durability, scripts
from backends.redis.client import CONNECT_SECONDS, Command, Options
from backends.redis.errors import translate
from backends.redis.layout import Layout, sweep
from backends.redis.one_slot import OneSlot
from backends.redis.partitions import DEFAULT_PARTITIONS, Partitions
from backends.redis.scripts import Call
from backends.redis.spread import Spread
from world import Hints


async def open_layout(options: Options, namespace: str, hints: Hints) -> Layout:
    """Return the open layout of a namespace. First finish what a crash has left half done."""
    home = OneSlot(options, namespace, hints)
    async with AsyncExitStack() as to_close:
        to_close.push_async_callback(home.close)
        settings = await _check_server(home, options)
        partitions = 1
        if settings.get("cluster-enabled") == "yes":
            partitions = DEFAULT_PARTITIONS
        opening = Call(scripts.OPEN, {"partitions": options.partitions or partitions})
        while True:
            record = orjson.loads(await home.call(opening))
            if "destruction" in record:
                await sweep(home.call, record["destruction"])
            elif "partitions" in record:
                stored = Partitions(namespace, record["partitions"])
                spread = Spread(options, stored, record["generation"], hints)
                if await _open_spread(spread, record["state"]):
                    return spread
            else:
                break
        while options.upgrade and await home.call(Call(scripts.UPGRADE, {})):
            pass
        await home.listen()
        to_close.pop_all()
    return home


async def _check_server(home: OneSlot, options: Options) -> durability.Settings:
    try:
        async with asyncio.timeout(CONNECT_SECONDS + (options.address.connect_seconds or 0)):
            # On a cluster this leads to the node whose settings count.
            await home.client.execute(Command([b"EXISTS", home.key]))
    except TimeoutError as error:
        raise translate(error, options.location) from None
    return await durability.check_server(home.client, options)


async def _open_spread(spread: Spread, state: str) -> bool:
    """Open a namespace that is ready. Otherwise finish its making or its destruction.

    Returns whether it is open. If not, its record must be read again.
    """
    async with AsyncExitStack() as to_close:
        to_close.push_async_callback(spread.close)
        await spread.connect()
        if state == "making":
            await spread.make()
        elif state == "destroying":
            await spread.destroy()
        else:
            await spread.listen()
            to_close.pop_all()
            return True
    return False
