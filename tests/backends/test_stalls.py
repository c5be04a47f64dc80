"""Connections that die without a sign, and requests that are only slow, under default settings."""

import asyncio
import random
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import asyncpg
import pytest
from motor.motor_asyncio import AsyncIOMotorClient
from pymongo import AsyncMongoClient

from backends import open_world
from backends.mongodb import activity
from conformance.servers import MongoDB, PgBouncer, running
from harness import Runtime, step, workflow
from tests.backends.black_hole import BlackHole
from tests.backends.postgres_support import admin, leased, message, schema, unique
from tests.support.hrana_server import HranaServer
from tests.support.waiting import until
from world import Batch, NewRun, Unavailable

pytestmark = pytest.mark.slow

LEASE = 10
"""The default, in seconds."""
PAST_A_STALL = 4
"""Longer than it takes to give up a request that has stalled."""


@pytest.fixture(scope="module")
def bouncer_url(postgres_url):
    with running(PgBouncer(postgres_url, default_pool_size="20")) as bouncer:
        yield bouncer.url


@pytest.fixture
async def servers(postgres_url, bouncer_url, mongodb_url, redis_url, turso_url, tmp_path):
    """The backend and URL of each way to reach a server. A test tries all at once, to save time."""
    async with HranaServer(tmp_path / "hrana.db") as stand_in:
        yield {
            "postgres": ("postgres", postgres_url),
            "pgbouncer": ("postgres", bouncer_url),
            "mongodb": ("mongodb", mongodb_url),
            "redis": ("redis", redis_url),
            "tursodb": ("turso", turso_url),
            "http": ("turso", stand_in.url),
            "websocket": ("turso", f"ws://{stand_in.address}"),
        }


async def on_each(servers, check):
    outcomes = await asyncio.gather(
        *(check(*server) for server in servers.values()), return_exceptions=True
    )
    assert dict(zip(servers, outcomes, strict=True)) == dict.fromkeys(servers)


@asynccontextmanager
async def behind_proxy(backend, url):
    async with (
        BlackHole(url, frees_server="close=0" in url) as proxy,
        open_world(backend, url=proxy.url, namespace=unique()) as world,
    ):
        yield world, proxy


async def fill_the_pool(world):
    await asyncio.gather(*(world.runs.get("run") for _ in range(20)))


class Orders:
    """Twenty runs, each with a step that must not run twice and that ends when it is let go."""

    def __init__(self):
        self.effects = Counter()
        self.let_go = asyncio.Event()

        @step(replay="never")
        async def charge(number: int) -> int:
            self.effects[number] += 1
            await self.let_go.wait()
            return number

        @workflow
        async def order(number: int) -> int:
            return await charge(number)

        self.workflow = order

    async def start(self, runtime):
        self._runs = await asyncio.gather(*(runtime.start(self.workflow, n) for n in range(20)))
        await until(lambda: len(self.effects) == 20)

    async def finish(self):
        self.let_go.set()
        assert await asyncio.gather(*(run.result() for run in self._runs)) == list(range(20))
        assert self.effects == Counter(range(20))


async def finish_orders_through_a_stall(backend, url, connections=0):
    orders = Orders()
    async with (
        behind_proxy(backend, url) as (world, proxy),
        Runtime(orders.workflow, world=world) as runtime,
    ):
        await leased(world)
        await orders.start(runtime)
        await fill_the_pool(world)
        await until(lambda: proxy.connections >= connections)
        proxy.stall()
        began = time.monotonic()
        await orders.finish()
        assert time.monotonic() - began < LEASE


async def test_a_lone_worker_stores_its_finished_steps_within_the_lease(servers):
    await on_each(servers, finish_orders_through_a_stall)


async def test_a_stall_is_noticed_after_a_busy_moment_made_mongodb_seem_far_away(
    mongodb_url, monkeypatch
):
    monkeypatch.setattr(activity, "_round_trip_seconds", lambda client: 0.5)
    # With many idle connections, the question about the stall gets one that has stalled too.
    await finish_orders_through_a_stall("mongodb", f"{mongodb_url}&minPoolSize=50", connections=50)


async def test_a_rival_takes_nothing_from_a_worker_whose_new_connections_also_stall_briefly(
    servers,
):
    async def check(backend, url):
        orders = Orders()
        async with (
            behind_proxy(backend, url) as (world, proxy),
            open_world(backend, url=url, namespace=world.namespace) as rival,
            Runtime(orders.workflow, world=world) as runtime,
        ):
            await orders.start(runtime)
            # This lease ends just after the worker's would, if they were renewed no more.
            proxy.stalls_new = True
            proxy.stall()
            await rival.runs.create(NewRun("clock", "clock", "running", lease_ms=LEASE * 1000))
            await asyncio.sleep(2)
            proxy.stalls_new = False
            while not await rival.queue.claim(["clock"], 1, 1000):
                await asyncio.sleep(0.2)
            assert await rival.queue.claim([orders.workflow.name], 20, 1000) == []
            await orders.finish()

    await on_each(servers, check)


async def test_a_large_payload_crosses_a_slow_link_both_ways(servers):
    payload = random.Random(0).randbytes(PAST_A_STALL * 100_000)

    async def check(backend, url):
        async with behind_proxy(backend, url) as (world, proxy):
            lease = await leased(world)
            proxy.bytes_per_second = 100_000
            await world.events.append(Batch(lease, 0, [payload]))
            [event] = await world.events.read(lease.uid)
            proxy.bytes_per_second = None
            is_intact = event.payload == payload
            assert is_intact

    await on_each(servers, check)


async def test_a_request_that_the_server_is_slow_to_carry_out_is_left_alone(
    postgres_url, bouncer_url
):
    async def behind_a_lock(url):
        async with (
            open_world("postgres", url=url, namespace=unique()) as world,
            admin(postgres_url) as sql,
        ):
            lease = await leased(world)
            async with sql.transaction():
                await sql.execute(f"SELECT FROM {schema(world)}.runs FOR UPDATE")
                sending = asyncio.create_task(world.queue.send(lease.uid, message()))
                await asyncio.sleep(PAST_A_STALL)
            assert (await sending).position == 1

    async def behind_a_frozen_disk(url):
        async with (
            open_world("mongodb", url=url, namespace=unique()) as world,
            AsyncMongoClient(url) as client,
        ):
            lease = await leased(world)
            await client.admin.command("fsync", lock=True)
            appending = asyncio.create_task(world.events.append(Batch(lease, 0, [b"event"])))
            await asyncio.sleep(PAST_A_STALL + 1)
            assert not appending.done()
            await client.admin.command("fsyncUnlock")
            await appending

    login, server = unique(), urlsplit(postgres_url)
    async with admin(postgres_url) as sql:
        await sql.execute(
            f"CREATE ROLE {login}_owner;"
            f"GRANT CREATE ON DATABASE {server.path[1:]} TO {login}_owner;"
            f"CREATE ROLE {login} LOGIN PASSWORD 'x' IN ROLE {login}_owner;"
            f"ALTER ROLE {login} SET role = {login}_owner"
        )
    with running(MongoDB()) as mongodb:
        await asyncio.gather(
            behind_a_lock(f"postgresql://{login}:x@127.0.0.1:{server.port}{server.path}"),
            behind_a_lock(postgres_url),
            behind_a_lock(bouncer_url),
            behind_a_frozen_disk(mongodb.url),
        )


async def test_the_applications_own_clients_and_transactions_recover_too(postgres_url, mongodb_url):
    async def check(kind, url):
        async with AsyncExitStack() as stack:
            proxy = await stack.enter_async_context(BlackHole(url))
            if kind == "pool":
                pool = await asyncpg.create_pool(proxy.url)
                stack.callback(pool.terminate)
                world = open_world("postgres", pool=pool, namespace=unique())
            elif kind == "motor":
                client = AsyncIOMotorClient(proxy.url)
                stack.push_async_callback(asyncio.to_thread, client.close)
                stack.callback(proxy.cut)
                world = open_world("mongodb", client=client, namespace=unique())
            else:
                world = open_world("postgres", url=proxy.url, namespace=unique())
            await stack.enter_async_context(world)
            lease = await leased(world)

            async def write():
                if kind != "transaction":
                    return await world.queue.renew([lease], 60_000)
                async with world.transactions.begin() as transaction:
                    return await transaction.connection.fetchval("SELECT 1")

            await asyncio.gather(*(write() for _ in range(8)))
            proxy.stall()
            began = time.monotonic()
            with pytest.raises(Unavailable):
                await write()
            assert await write()
            assert time.monotonic() - began < LEASE

    kinds = {"pool": postgres_url, "transaction": postgres_url, "motor": mongodb_url}
    await on_each({kind: (kind, url) for kind, url in kinds.items()}, check)
