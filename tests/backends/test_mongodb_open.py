"""Settings, clients, logging in, hints and the schema."""

import asyncio
import socket
import sys
import traceback
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from bson.raw_bson import RawBSONDocument
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient, MongoClient

from backends import open_world
from backends.mongodb.namespace import HINTS, NAMESPACES, PIECES, RUNS
from conformance.servers import running
from conformance.servers.mongodb import MongoDB
from tests.backends.mongodb_support import LARGE, leased, log, message, mongodb, unique, watched
from tests.support.waiting import until
from world import Batch, Corrupt, Invalid, RunQuery, Unavailable, inbox_topic


def shown(error, world):
    return "".join(traceback.format_exception(error)) + repr(world)


@pytest.mark.parametrize(
    ("path", "variable", "expected"),
    [
        ("", "", "durable_world"),
        ("admin", "", "durable_world"),
        ("app", "", "app"),
        ("app", "chosen", "chosen"),
    ],
)
async def test_the_environment_names_the_server_and_the_database(
    mongodb_url, monkeypatch, path, variable, expected
):
    monkeypatch.setenv("WORKFLOW_MONGODB_URI", mongodb_url.replace("/?", f"/{path}?"))
    monkeypatch.setenv("WORKFLOW_MONGODB_DATABASE_NAME", variable)
    async with (
        open_world("mongodb", namespace=unique()) as world,
        AsyncMongoClient(mongodb_url) as client,
    ):
        await leased(world)
        assert await client[expected][RUNS].count_documents({"ns": world.namespace}) == 1
        assert set(await client[expected].list_collection_names()) == {
            HINTS,
            NAMESPACES,
            PIECES,
            RUNS,
        }


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "WORKFLOW_MONGODB_URI"),
        ({"url": "mysql://me:secret@127.0.0.1/db"}, "WORKFLOW_MONGODB_URI"),
        ({"url": "mongodb://me:1/secret@127.0.0.1/db"}, "Percent-encode"),
        ({"url": "mongodb://me:a@secret@127.0.0.1/db"}, "Percent-encode"),
        ({"url": "mongodb://me:1?secret@127.0.0.1/db"}, "Percent-encode"),
        ({"url": "mongodb://127.0.0.1/?password=secret"}, "option"),
        ({"url": "mongodb://127.0.0.1/?tls=secret"}, "option"),
        ({"url": "mongodb://127.0.0.1", "database": "a.secret"}, "WORKFLOW_MONGODB_DATABASE_NAME"),
        ({"url": "mongodb://127.0.0.1", "timeout": 0}, "timeout"),
        ({"url": "mongodb://127.0.0.1", "client": object()}, "not both"),
        ({"client": "secret"}, "AsyncMongoClient"),
    ],
)
def test_a_wrong_setting_is_refused_before_connecting(settings, named, monkeypatch):
    monkeypatch.delenv("WORKFLOW_MONGODB_URI", raising=False)
    with pytest.raises(Invalid, match=named) as refusal:
        mongodb(**settings)
    assert "secret" not in str(refusal.value)


async def test_a_user_with_read_write_is_enough_and_a_wrong_login_shows_no_password():
    password = unique()
    with running(MongoDB(options=["--auth"])) as server:
        address = f"127.0.0.1:{server.port}"
        with MongoClient(server.url) as client:
            client.admin.command("createUser", "root", pwd=password, roles=["root"])
        with MongoClient(server.url, username="root", password=password) as client:
            client.admin.command(
                "createUser", "me", pwd=password, roles=[{"role": "readWrite", "db": "app"}]
            )
        async with mongodb(f"mongodb://me:{password}@{address}/app?authSource=admin") as world:
            lease = await leased(world)
            await world.events.append(Batch(lease, 0, [LARGE]))
            assert (await log(world, lease.uid), await world.warnings()) == ([LARGE], [])
            await world.destroy()
        assert world.location == f"mongodb://{address}/app"
        for url, named in {
            f"me:{password}x@{address}/app?authSource=admin": "password",
            f"me:{password}@{address}/app": "authSource",
            f"me:{password}@{address}/other?authSource=admin": "readWrite",
            f"{address}/app": "Log in",
            f"me:{password}@{address}x/app": "port",
            f"me:{password}:%@{address}/app": "percent-encode",
        }.items():
            world = mongodb(f"mongodb://{url}")
            with pytest.raises(Invalid, match=named) as refusal:
                await world.open()
            assert password not in shown(refusal.value, world)


@pytest.mark.parametrize("listens", [False, True], ids=["dead", "silent"])
async def test_a_server_that_does_not_answer_fails_the_opening_briefly(listens, monkeypatch):
    monkeypatch.setattr("backends.mongodb.client.CONNECT_SECONDS", 0.2)
    password = unique()
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()
        world = mongodb(f"mongodb://me:{password}@127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(Unavailable, match="Check the address") as failure:
            await world.open()
    assert password not in shown(failure.value, world)
    assert len(str(failure.value)) < 200


async def test_the_applications_client_is_left_open_and_its_codec_and_pool_size_do_not_matter(
    mongodb_url,
):
    async with AsyncMongoClient(
        mongodb_url, document_class=RawBSONDocument, maxPoolSize=1
    ) as client:
        async with mongodb(client=client) as world:
            lease = await leased(world)
            await world.events.append(Batch(lease, 0, [b"event"]))
            assert (await log(world, lease.uid), await world.warnings()) == ([b"event"], [])
        assert (await client.admin.command("ping"))["ok"]
    with pytest.raises(Invalid, match="closed"):
        await world.open()


async def test_hints_cross_between_worlds_on_either_driver_even_from_one_that_closes_at_once(
    mongodb_url,
):
    with closing(AsyncIOMotorClient(mongodb_url)) as client:
        first = mongodb(mongodb_url)
        second = mongodb(client=client, namespace=first.namespace)
        for listener, sender in ((first, second), (second, first)):
            heard = asyncio.Event()
            async with listener:
                lease = await leased(listener, unique())
                with listener.hints.listen(inbox_topic(lease.uid), heard.set):
                    async with sender:
                        await sender.queue.send(lease.uid, message())
                    await until(heard.is_set)


async def test_a_newer_format_is_refused(mongodb_url):
    world = mongodb(mongodb_url)
    async with world, AsyncMongoClient(mongodb_url) as client:
        await client.durable_world[NAMESPACES].update_one(
            {"_id": world.namespace}, {"$set": {"format": 99}}
        )
    with pytest.raises(Corrupt, match=r"format 99.*Upgrade"):
        await world.open()


async def test_opening_an_existing_namespace_writes_nothing(mongodb_url):
    async with (
        watched(mongodb_url) as (first, client, commands),
        mongodb(client=client, namespace=first.namespace),
    ):
        assert [next(iter(command)) for command in commands.take()] == [
            "hello",
            "serverStatus",
            "replSetGetConfig",
            "find",
        ]


async def test_a_destroyed_namespace_is_named_as_such(mongodb_url):
    async with (
        mongodb(mongodb_url) as world,
        mongodb(mongodb_url, namespace=world.namespace) as other,
    ):
        await other.destroy()
        with pytest.raises(Corrupt, match="destroyed"):
            await leased(world)


async def test_a_replica_set_gets_majority_writes_and_is_refused_if_it_does_not_journal_them():
    with running(MongoDB(replica_set=True)) as server:
        async with watched(server.url, w=1) as (world, client, commands):
            await leased(world)
            assert [command["writeConcern"] for command in commands.take()] == [
                {"w": "majority", "j": True}
            ] * 2
            assert await world.warnings() == []
            config = (await client.admin.command("replSetGetConfig"))["config"]
            changed = {
                **config,
                "version": config["version"] + 1,
                "writeConcernMajorityJournalDefault": False,
            }
            await client.admin.command("replSetReconfig", changed, force=True)
            [warning] = await world.warnings()
        with pytest.raises(Invalid, match=r"JournalDefault.*WORKFLOW_ALLOW_DATA_LOSS=1"):
            await mongodb(server.url).open()
        async with mongodb(server.url, allow_data_loss=True) as accepted:
            await leased(accepted)
    assert "writeConcernMajorityJournalDefault" in warning


async def test_a_weak_write_concern_in_the_url_is_overridden(mongodb_url):
    url = urlsplit(mongodb_url)._replace(path="/", query="w=0&journal=false").geturl()
    async with watched(url) as (world, _, commands):
        await leased(world)
        concerns = [command["writeConcern"] for command in commands.take()]
    assert concerns == [{"w": 1, "j": True}] * 2


OPENERS = """
import asyncio, os, signal, sys
from pymongo.asynchronous.collection import AsyncCollection
import backends.mongodb
from backends import open_world
from world import NewRun

async def main():
    _, url, database = sys.argv
    async with open_world("mongodb", url=url, database=database, namespace="first") as world:
        for id in (str(os.getpid()), "shared"):
            await world.runs.create(NewRun(id, "flow", "pending"))

async def die(*arguments):
    os.write(gate, b"x" * 15)
    os.kill(os.getpid(), signal.SIGKILL)

# Forking spares sixteen imports.
# The first dies halfway through the schema, as it lets the others start.
waiting, gate = os.pipe()
for n in range(16):
    if os.fork() == 0:
        if n:
            os.close(gate)
            os.read(waiting, 1)
        else:
            AsyncCollection.create_indexes = die
        asyncio.run(main())
        os._exit(0)
os.close(gate)
print(sorted(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(16)))
"""


async def test_sixteen_processes_open_an_empty_database_and_one_is_killed_midway(mongodb_url):
    database = unique()
    openers = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OPENERS, mongodb_url, database, stdout=asyncio.subprocess.PIPE
    )
    codes, _ = await openers.communicate()
    assert codes.decode().strip() == str([-9, *[0] * 15])
    async with mongodb(mongodb_url, database=database, namespace="first") as world:
        ids = [run.id for run in (await world.runs.list(RunQuery())).runs]
    assert (len(ids), ids.count("shared")) == (16, 1)
