"""What the MongoDB tests share."""

import asyncio
import sys
import uuid
from contextlib import asynccontextmanager

import pytest
from pymongo import AsyncMongoClient, monitoring

from backends import open_world
from backends.mongodb import documents, pieces
from backends.mongodb.client import APP_NAME
from backends.mongodb.namespace import HINTS, PIECES, RUNS, under
from conformance.checks import CHECKS
from tests.support.released import released_environment
from world import NewMessage, NewRun

LARGE = bytes(range(256)) * 64
"""Too large to be carried in the run's document."""
SMALL = b"s" * 4000
"""Carried, and a few of them fill the document."""


SPILLING_CHECKS = [
    *(
        name
        for name in CHECKS
        if name.startswith(("streams.", "inbox.", "model.")) or "appends" in name
    ),
    "races.concurrent_writes_lose_no_update",
    "races.one_append_wins",
    "races.one_message_a_key",
    "races.close_fences_chunks_in_flight",
    "races.sends_commit_in_order",
    "races.delete_is_final",
]


def spill_at_almost_every_write(monkeypatch):
    monkeypatch.setattr(documents, "ROOM", 300)
    monkeypatch.setitem(documents.HAS_ROOM, "carried", {"$lte": 300})
    monkeypatch.setattr(pieces, "INLINE_BYTES", 2)
    monkeypatch.setattr(pieces, "STREAMS_KEPT", 1)


def unique():
    return f"t{uuid.uuid4().hex[:12]}"


def mongodb(url=None, *, namespace=None, **settings):
    return open_world("mongodb", url=url, namespace=namespace or unique(), **settings)


def message(key="k", payload=b"payload"):
    return NewMessage(key, "digest", payload)


async def leased(world, id="run", **options):
    return (
        await world.runs.create(NewRun(id, "flow", "running", lease_ms=60_000, **options))
    ).lease


async def log(world, uid, *window):
    return [event.payload for event in await world.events.read(uid, *window)]


class Stored:
    """A namespace's documents, as an operator sees them."""

    def __init__(self, client, namespace):
        self.client = client
        self.database = client.durable_world
        self._ours = under(namespace)

    async def runs(self):
        return await self.database[RUNS].find(self._ours).to_list()

    async def pieces(self, part=""):
        return [
            piece
            for piece in await self.database[PIECES].find(self._ours).to_list()
            if part in piece["_id"]
        ]

    async def end_grace(self):
        await self.database[RUNS].update_many(
            {**self._ours, "sweep_at": {"$gte": 0}}, {"$set": {"sweep_at": 0}}
        )


@pytest.fixture
async def world(mongodb_url):
    async with mongodb(mongodb_url) as world:
        yield world
        await world.destroy()


@pytest.fixture
async def stored(mongodb_url, world):
    async with AsyncMongoClient(mongodb_url) as client:
        yield Stored(client, world.namespace)


class Commands(monitoring.CommandListener):
    """Records the commands that a World's operations send, but not those of its listener and its
    sweep.
    """

    def __init__(self):
        self.sent = []

    def started(self, event):
        command = event.command
        if (
            HINTS not in (command.get(event.command_name), command.get("collection"))
            and command.get("hint") != "sweep"
        ):
            self.sent.append(command)

    def succeeded(self, event):
        pass

    failed = succeeded

    def take(self):
        sent, self.sent = self.sent, []
        return sent


@asynccontextmanager
async def watched(url, **options):
    """A World on an application's client, with that client and its commands."""
    commands = Commands()
    async with (
        AsyncMongoClient(url, event_listeners=[commands], **options) as client,
        mongodb(client=client) as world,
    ):
        commands.take()
        yield world, client, commands


@asynccontextmanager
async def profiled(urls, database="durable_world"):
    """Fills a list for each server with the Worlds' operations that its own profiler saw.

    A cluster's balancer also asks the shards about the collections, at times of its own.
    """
    seen = [[] for _ in urls]
    databases = [AsyncMongoClient(url)[database] for url in urls]
    try:
        for each in databases:
            await each.drop_collection("system.profile")
            await each.create_collection("system.profile", capped=True, size=2**24)
            await each.command("profile", 2)
        yield seen
        ours = {
            "appName": APP_NAME,
            "ns": {"$regex": r"\.durable_world_(runs|pieces|sharded|namespaces)$"},
            "command.filter.sweep_at": {"$exists": False},
        }
        for each, operations in zip(databases, seen, strict=True):
            operations += await each["system.profile"].find(ours).to_list()
    finally:
        for each in databases:
            await each.command("profile", 0)
            await each.client.close()


RELEASED = """
import asyncio, sys
from backends import open_world
from world import *

async def main():
    _, url, database, namespace = sys.argv
    async with open_world("mongodb", url=url, database=database, namespace=namespace) as world:
        {}

asyncio.run(main())
"""


async def in_the_release(url, database, namespace, *statements):
    """Run the statements on a `world` of the real 0.1.0, and return all that it printed."""
    program = RELEASED.format("\n        ".join(statements))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", program, url, database, namespace),
        env=await asyncio.to_thread(released_environment),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await process.communicate()
    return output.decode().strip()
