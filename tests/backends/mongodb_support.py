"""What the MongoDB tests share."""

import uuid
from contextlib import asynccontextmanager

import pytest
from pymongo import AsyncMongoClient, monitoring

from backends import open_world
from backends.mongodb.namespace import HINTS, PIECES, RUNS, under
from world import NewMessage, NewRun

LARGE = bytes(range(256)) * 64
"""Too large to be carried in the run's document."""
SMALL = b"s" * 4000
"""Carried, and a few of them fill the document."""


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
