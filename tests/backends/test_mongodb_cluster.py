"""A real cluster of two shards: the contract, where the work goes, and a shard that dies."""

import asyncio
from collections import Counter

import pytest
from pymongo import AsyncMongoClient

from backends.mongodb.namespace import HINTS, NAMESPACES, RUNS, SHARDED, under
from conformance.checks import CHECKS
from conformance.expect import Violation
from conformance.servers import MongoDBCluster, running
from harness import Runtime, step, workflow
from tests.backends.mongodb_support import (
    LARGE,
    SMALL,
    SPILLING_CHECKS,
    in_the_release,
    leased,
    log,
    message,
    mongodb,
    profiled,
    spill_at_almost_every_write,
    unique,
)
from tests.backends.test_failover import survives
from tests.backends.test_mongodb_costs import assert_old_runs_cost_nothing
from tests.support.waiting import until
from world import Batch, Invalid, Lease, NewRun, Release, RunQuery, Unavailable

pytestmark = pytest.mark.slow

ACROSS_SHARDS = [
    "claims.claim_fills_its_limit",
    "forks.deleted_parent_stays_readable",
    "listing.pages_follow_creation_order",
    "listing.filter_by_definition_and_status",
    "listing.filter_by_parent",
]
"""Checks in which one operation spans runs. They also run while a shard is killed."""
IN_CI = [
    name
    for name in CHECKS
    if name.startswith(("claims.", "deletion.", "listing.", "runs.", "scrubbing."))
    or (name.startswith("forks.") and "purge" not in name)
    or name in ("races.one_create_wins", "races.fork_or_delete", "races.one_claim_wins")
]
"""The checks that the layout of a cluster bears on most. The others are marked `repeated`."""


@pytest.fixture(scope="module")
def cluster():
    with running(MongoDBCluster(options=["--setParameter=enableTestCommands=1"])) as cluster:
        yield cluster


@pytest.fixture
async def world(cluster):
    async with mongodb(cluster.url) as world:
        yield world
        await world.destroy()


def shard_urls(cluster):
    return [shard.url for shard in cluster.shards]


async def keys_on(shard, prefix):
    """Return the `_id`s on a shard that belong to a namespace, or to the run with this key."""
    async with AsyncMongoClient(shard.url) as client:
        return await client.durable_world[SHARDED].distinct("_id", under(prefix))


@pytest.mark.parametrize(
    "check",
    [pytest.param(name, marks=pytest.mark.repeated) for name in CHECKS if name not in IN_CI]
    + IN_CI,
)
async def test_conforms(check, cluster):
    if not await CHECKS[check].run("mongodb", {"url": cluster.url}):
        pytest.skip(f"The World has no {CHECKS[check].needs}, which are optional.")


@pytest.mark.repeated
@pytest.mark.parametrize("check", SPILLING_CHECKS)
async def test_conforms_when_almost_every_write_spills(check, cluster, monkeypatch):
    spill_at_almost_every_write(monkeypatch)
    await CHECKS[check].run("mongodb", {"url": cluster.url})


async def test_runs_spread_over_the_shards_and_an_id_is_taken_once(cluster, world):
    async with mongodb(cluster.url, namespace=world.namespace) as other:
        outcomes = await asyncio.gather(
            *(
                creator.runs.create(NewRun(f"order-{n}", "flow", "pending"))
                for n in range(400)
                for creator in (world, other)
            )
        )
    assert sum(outcome.new for outcome in outcomes) == 400
    assert len({outcome.run.uid for outcome in outcomes}) == 400
    counts = [len(await keys_on(shard, world.namespace)) for shard in cluster.shards]
    assert sum(counts) == 400
    assert min(counts) > 130


async def test_all_the_work_for_a_run_goes_to_the_one_shard_that_has_it(cluster, world):
    await asyncio.gather(*(leased(world, str(n)) for n in range(40)))
    for home, shard in enumerate(cluster.shards):
        key, *_ = await keys_on(shard, world.namespace)
        run = await world.runs.get_by_uid(key.partition("/")[2])
        await world.queue.renew([Lease(run.uid, run.token)], 1)
        async with profiled(shard_urls(cluster)) as seen:
            lease = (await world.queue.claim_run(run.id, 60_000)).lease
            for n, payload in enumerate([LARGE, *[SMALL] * 19]):
                await world.queue.send(lease.uid, message(str(n), payload))
                await world.queue.inbox(lease.uid)
                await world.streams.append(lease, f"out {n}", 0, [payload])
                await world.events.append(Batch(lease, n, [payload], acknowledge=n + 1))
            await world.streams.read(lease.uid, "out 0")
            await world.streams.close(lease, "out 1")
            await world.streams.drop(lease, "out 0")
            await world.queue.renew([lease], 60_000)
            await world.queue.release(lease, Release(20))
            assert len(await log(world, lease.uid)) == 20
            assert len((await world.runs.get(run.id)).streams) == 19
        kinds = {piece.split("/")[2] for piece in await keys_on(shard, key)}
        assert kinds == {"log", "stream", "shelf", "inbox"}
        assert len(seen[home]) > 100
        assert seen[1 - home] == []


async def test_a_step_is_one_update_on_one_shard_and_a_claim_asks_each_shard_once(cluster, world):
    reached = {number: asyncio.Event() for number in (0, 20)}
    go_on = {number: asyncio.Event() for number in reached}

    @step(replay="never")
    async def charge(number: int) -> None:
        if number in reached:
            reached[number].set()
            await go_on[number].wait()

    @workflow
    async def order() -> None:
        for number in range(21):
            await charge(number)

    async def hints():
        async with AsyncMongoClient(cluster.url) as client:
            return await client.durable_world[HINTS].count_documents({"ns": world.namespace})

    async with Runtime(order, world=world, lease=600, poll=600) as runtime:
        run = await runtime.start(order)
        await reached[0].wait()
        await until(lambda: world.store._listener.notifier.is_idle)
        hints_before = await hints()
        async with profiled(shard_urls(cluster)) as seen:
            go_on[0].set()
            await reached[20].wait()
        assert await hints() == hints_before
        go_on[20].set()
        await run.result()
    assert sorted([each["op"] for each in shard] for shard in seen) == [[], ["update"] * 20]

    await world.runs.create(NewRun("due", "flow", "pending", message=message()))
    async with profiled(shard_urls(cluster)) as seen:
        assert len(await world.queue.claim(["flow"], 10, 60_000)) == 1
    commands = [[next(iter(each["command"])).lower() for each in shard] for shard in seen]
    assert sorted(commands) == [["find"], ["find", "findandmodify"]]


async def test_many_writers_spill_one_run_at_once(world):
    uid = (await leased(world)).uid
    keys = [str(n) for n in range(60)]
    await asyncio.gather(*(world.queue.send(uid, message(key, SMALL)) for key in keys))
    assert Counter(entry.key for entry in await world.queue.inbox(uid)) == Counter(keys)


async def test_old_runs_cost_no_shard_anything(cluster):
    await assert_old_runs_cost_nothing(cluster.url, shard_urls(cluster), 3_000, 8_000)


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.repeated)])
async def test_a_shard_is_killed_under_load_and_nothing_is_lost_or_repeated(cluster, victim):
    world, shard = mongodb(cluster.url), cluster.shards[victim]
    interrupted = []

    async def conforms(name):
        """A check may end in `Unavailable` while the shard is down, but in no wrong answer."""
        while True:
            try:
                return await CHECKS[name].run("mongodb", {"url": cluster.url})
            except (Violation, Unavailable) as error:
                if not isinstance(error.__cause__ or error, Unavailable):
                    raise
                interrupted.append(name)
                assert len(interrupted) < 100

    async def a_run_on(home):
        keys = await keys_on(home, impatient.namespace)
        return next(lease for lease in leases if f"{impatient.namespace}/{lease.uid}" in keys)

    async def kill_and_restart():
        assert await keys_on(shard, world.namespace)
        lost, spared = await a_run_on(shard), await a_run_on(cluster.shards[1 - victim])
        checks = asyncio.gather(*map(conforms, ACROSS_SHARDS))
        await asyncio.to_thread(shard.kill)
        try:
            with pytest.raises(Unavailable):
                await impatient.events.append(Batch(lost, 0, [b"event"]))
            with pytest.raises(Unavailable):
                await impatient.runs.list(RunQuery())
            await impatient.events.append(Batch(spared, 0, [LARGE]))
            assert await log(impatient, spared.uid) == [LARGE]
        finally:
            await asyncio.to_thread(shard.start)
        assert all(await checks)

    async with mongodb(cluster.url) as patient:
        leases = await asyncio.gather(*(leased(patient, str(n)) for n in range(40)))
    async with mongodb(cluster.url, namespace=patient.namespace, timeout=3) as impatient:
        await survives(world, kill_and_restart)


async def test_a_slow_shard_is_not_taken_for_a_stalled_connection(cluster, world, caplog):
    lease = await leased(world)
    [shard] = [shard for shard in cluster.shards if await keys_on(shard, world.namespace)]
    async with AsyncMongoClient(shard.url) as client:
        await client.admin.command("fsync", lock=True)
        try:
            append = asyncio.create_task(world.events.append(Batch(lease, 0, [b"event"])))
            watched = world.store._namespace.requests._stalls._requests
            await until(lambda: append.done() or any(each.ticks > 7 for each in watched))
        finally:
            await client.admin.command("fsyncUnlock")
    await append
    assert "stalled" not in caplog.text


async def test_the_balancer_moves_runs_under_load_and_nothing_is_lost_or_repeated(cluster):
    database = unique()

    async def move_everything():
        async with AsyncMongoClient(cluster.url) as client:
            name = f"{database}.{SHARDED}"
            collection = await client.config.collections.find_one({"_id": name})
            chunks = await client.config.chunks.find({"uuid": collection["uuid"]}).to_list()
            [other] = {each.set_name for each in cluster.shards} - {chunks[0]["shard"]}
            bounds = {"min": chunks[0]["min"], "max": chunks[0]["max"]}
            await client.admin.command("moveRange", name, toShard=other, **bounds)
            assert await client.config.chunks.distinct("shard", {"uuid": collection["uuid"]}) == [
                other
            ]

    await survives(mongodb(cluster.url, database=database), move_everything)


async def test_the_release_refuses_a_sharded_namespace_and_so_does_a_direct_connection(
    cluster, world
):
    said = await in_the_release(cluster.url, "durable_world", world.namespace, "print('opened')")
    assert "Corrupt" in said and "format 2" in said and "opened" not in said
    async with AsyncMongoClient(cluster.url) as client:
        primary = (await client.config.databases.find_one({"_id": "durable_world"}))["primary"]
    [shard] = [shard for shard in cluster.shards if shard.set_name == primary]
    with pytest.raises(Invalid, match="mongos"):
        await mongodb(shard.url, namespace=world.namespace).open()


async def test_a_namespace_that_the_release_made_on_a_cluster_is_shared_with_it(cluster):
    place = cluster.url, "durable_world", unique()
    uid = await in_the_release(
        *place, "print((await world.runs.create(NewRun('old', 'flow', 'new'))).run.uid)"
    )
    async with mongodb(cluster.url, namespace=place[2]) as world:
        assert (await world.runs.create(NewRun("old", "flow", "new"))).run.uid == uid
        await world.events.append(Batch(await leased(world, "new"), 0, [LARGE, b"event"]))
    read = "print((await world.events.read((await world.runs.get('new')).uid))[1].payload)"
    assert await in_the_release(*place, read) == "b'event'"


async def test_a_user_who_may_not_shard_is_warned_until_an_administrator_has(cluster, caplog):
    database = unique()
    async with AsyncMongoClient(cluster.url) as client:

        async def format_of_a_new_namespace():
            refusal = {"failCommands": ["shardCollection"], "errorCode": 13}
            await client.admin.command(
                "configureFailPoint", "failCommand", mode="alwaysOn", data=refusal
            )
            try:
                async with mongodb(cluster.url, database=database) as world:
                    await leased(world)
            finally:
                await client.admin.command("configureFailPoint", "failCommand", mode="off")
            return (await client[database][NAMESPACES].find_one(world.namespace))["format"]

        assert await format_of_a_new_namespace() == 1
        assert (
            f"""sh.shardCollection("{database}.{SHARDED}", {{'slot': 'hashed'}})""" in caplog.text
        )
        await client.admin.command(
            "shardCollection", f"{database}.{SHARDED}", key={"slot": "hashed"}
        )
        assert await format_of_a_new_namespace() == 2
        assert [await client[database][name].count_documents({}) for name in (RUNS, SHARDED)] == [
            1,
            1,
        ]


async def test_many_worlds_shard_an_empty_database_at_once(cluster):
    database = unique()

    async def create():
        async with mongodb(cluster.url, database=database, namespace="first") as world:
            return (await world.runs.create(NewRun("shared", "flow", "pending"))).new

    assert Counter(await asyncio.gather(*(create() for _ in range(8)))) == {True: 1, False: 7}
