"""A namespace that is spread over three shards: where its work goes, and what crashes leave."""

import asyncio

import pytest

from backends.redis import client, scripts, shards
from backends.redis.partitions import DEFAULT_PARTITIONS, Partitions
from conformance.servers import running
from conformance.servers.redis import RedisCluster
from harness import Runtime, step, workflow
from tests.backends.redis_cluster_support import (
    SHARDS,
    admins,
    home_shard,
    id_on,
    keys_of,
    partitions_of,
    shard_of,
    slot_of,
)
from tests.backends.redis_support import (
    calls_on_each,
    configured,
    exercise,
    leased,
    message,
    until,
    world_at,
)
from world import (
    Batch,
    Corrupt,
    Invalid,
    NewRun,
    NotFound,
    Parent,
    Release,
    RunQuery,
    Unavailable,
    inbox_topic,
)

pytestmark = pytest.mark.slow

EMPTY_KEYS = 3 * (DEFAULT_PARTITIONS + 1)


@pytest.fixture(scope="module")
def cluster():
    with running(RedisCluster(shards=SHARDS)) as cluster:
        yield cluster


@pytest.fixture
async def servers(cluster):
    async with admins(cluster) as servers:
        yield servers


@pytest.fixture
async def world(cluster):
    async with world_at(cluster.url) as world:
        yield world


@pytest.fixture
def before_script(monkeypatch):
    """Has a function awaited just before the next call of a script that `is_it` accepts."""

    def arrange(script, action, is_it=lambda request: True):
        call_all = shards.Shards.call_all

        async def intercept(self, calls):
            if any(call.script is script and is_it(call.request) for _, call in calls):
                monkeypatch.setattr(shards.Shards, "call_all", call_all)
                await action()
            return await call_all(self, calls)

        monkeypatch.setattr(shards.Shards, "call_all", intercept)

    return arrange


class Died(Exception):
    """Ends an operation as the death of its process would."""


async def die():
    raise Died


async def is_empty(servers, world):
    """Whether nothing is left of any run: no key, no member of an index, and no name."""
    partitions = partitions_of(world)
    for key in partitions.keys:
        server = servers[shard_of(key)]
        if sorted(set(await server.hkeys(key)) - {"fork_floor"}) != [
            "format",
            "generation",
            "last_number",
        ]:
            return False
        if await server.zcard(key.replace(b":names", b":index")) != 1:
            return False
    return len(await keys_of(servers, world)) == EMPTY_KEYS


async def messages_published(servers):
    """How many hints the nodes have sent to each other."""
    states = [await server.execute_command("CLUSTER INFO") for server in servers]
    return sum(int(count) for state in states for name, count in state.items() if "publish" in name)


# Where the work goes


def test_the_places_of_runs_and_partitions_are_stored_format():
    partitions = Partitions("default", 16)
    assert [slot_of(key) // 1024 for key in partitions.keys] == list(range(16))
    assert partitions.of_id("order-1") == b"durable_world:{default.206}:names"
    assert partitions.of_uid(partitions.new_uid("order-1")) == partitions.of_id("order-1")


async def test_runs_spread_over_all_shards_and_keep_their_order(world, servers):
    ids = [f"order {number}" for number in range(1500)]
    await asyncio.gather(*(world.runs.create(NewRun(id, "flow", "pending")) for id in ids))
    for server in servers:
        assert 400 < len(await server.keys(f"*{world.namespace}*:run:*")) < 620
    for newest_first, expected in ((False, ids), (True, ids[::-1])):
        page = await world.runs.list(RunQuery(newest_first=newest_first, limit=1000))
        rest = await world.runs.list(
            RunQuery(newest_first=newest_first, limit=1000, cursor=page.cursor)
        )
        assert [run.id for run in (*page.runs, *rest.runs)] == expected


async def test_a_page_is_whole_even_if_one_partition_has_all_of_it(world):
    partitions = partitions_of(world)
    ids = [str(n) for n in range(2000) if partitions.of_id(str(n)) == partitions.keys[0]][:60]
    for id in (*ids, "another", "and another"):
        await world.runs.create(NewRun(id, "flow", "pending"))
    assert [run.id for run in (await world.runs.list(RunQuery(limit=50))).runs] == ids[:50]


@pytest.mark.parametrize("shard", range(SHARDS))
async def test_each_write_of_a_step_is_one_script_on_one_shard(world, servers, shard):
    async def costs(id):
        lease = await leased(world, id_on(world, shard, id))
        operations = {
            "append": world.events.append(Batch(lease, 0, [b"result", b"intent"])),
            "stream": world.streams.append(lease, "out", 0, [b"chunk"]),
            "send": world.queue.send(lease.uid, message()),
            "read": world.events.read(lease.uid),
            "renew": world.queue.renew([lease], 60_000),
            "release": world.queue.release(lease, Release(1, 0)),
        }
        return {name: await calls_on_each(servers, each) for name, each in operations.items()}

    await costs("loads the scripts")
    found = await costs("counted")
    for name, counts in found.items():
        assert counts[shard]["evalsha"] == 1, name
        assert counts[:shard] + counts[shard + 1 :] == [{}, {}], name
    assert found["append"][shard] == {
        "evalsha": 1,
        "hget": 1,
        "zscore": 2,
        "hmget": 1,
        "time": 1,
        "hset": 1,
        "spublish": 1,
    }
    assert await messages_published(servers) == 0


async def test_the_steps_of_a_real_workflow_write_to_one_shard(world, servers):
    steps = 200
    counts = []

    @step(replay="never")
    async def work(number: int) -> int:
        return number

    @step(replay="safe")
    async def count_writes() -> None:
        stats = [await server.info("commandstats") for server in servers]
        counts.append([each.get("cmdstat_hset", {"calls": 0})["calls"] for each in stats])

    @workflow
    async def chain() -> None:
        await count_writes()
        for number in range(steps):
            await work(number)
        await count_writes()

    async with Runtime(chain, world=world, lease=600) as runtime:
        handle = await runtime.start(chain)
        await handle.result()
    written = [after - before for before, after in zip(*counts, strict=True)]
    assert steps <= written.pop(shard_of(partitions_of(world).of_id(handle.id))) < 1.5 * steps
    assert written == [0, 0]


async def test_a_claim_asks_all_shards_at_once_and_writes_only_where_runs_are_due(
    world, servers, monkeypatch
):
    trips, in_flight = [], set()
    execute_all = client.Client.execute_all

    async def counted(self, commands):
        in_flight.add(self)
        trips.append(len(in_flight))
        try:
            return await execute_all(self, commands)
        finally:
            in_flight.remove(self)

    async def claim(count):
        for number in range(count):
            id = id_on(world, 1, f"{count} {number}")
            await world.runs.create(NewRun(id, "flow", "pending", message=message()))
        trips.clear()
        return await calls_on_each(servers, world.queue.claim(["flow"], 10, 60_000))

    monkeypatch.setattr(client.Client, "execute_all", counted)
    await claim(2)
    idle = await claim(0)
    assert trips == [1, 2, 3]
    peek = {"evalsha": 1, "hget": 1, "zscore": 2, "time": 1, "zrangebylex": 1}
    assert idle == [
        {name: count * partitions for name, count in peek.items()} for partitions in (5, 6, 5)
    ]
    busy = await claim(1)
    assert trips == [1, 2, 3, 1]
    assert (busy[0], busy[1]["evalsha"], busy[2]) == (idle[0], idle[1]["evalsha"] + 1, idle[2])


async def test_hints_reach_another_process_from_every_shard(cluster, world):
    async with world_at(cluster.url, namespace=world.namespace) as other:
        for shard in range(SHARDS):
            uid = (await leased(world, id_on(world, shard))).uid
            heard = asyncio.Event()
            with other.hints.listen(inbox_topic(uid), heard.set):
                await world.queue.send(uid, message())
                await until(heard.is_set)


async def move_slot(cluster, servers, slot, source, target, midway):
    """Move a slot as redis-cli does, a key at a time."""
    source_id, target_id = [cluster.nodes[n].description()[0] for n in (source, target)]
    await servers[target].execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    await servers[source].execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    list_keys = ("CLUSTER", "GETKEYSINSLOT", slot, 1)
    while keys := await servers[source].execute_command(*list_keys):
        address = "127.0.0.1", cluster.nodes[target].port
        await servers[source].migrate(*address, keys, 0, 10_000, auth=cluster.password)
        await midway()
    for server in (servers[target], *servers):
        await server.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)


async def test_a_partition_moves_to_another_shard_while_it_is_written():
    with running(RedisCluster(shards=2)) as cluster:
        async with (
            admins(cluster) as servers,
            world_at(cluster.url, partitions=2) as world,
            world_at(cluster.url, namespace=world.namespace) as other,
        ):
            partitions = Partitions(world.namespace, 2)
            id = next(
                id for id in map(str, range(99)) if partitions.of_id(id) == partitions.keys[0]
            )
            lease = await leased(world, id)
            await world.streams.append(lease, "out", 0, [b"1"])
            acknowledged = []

            async def write():
                batch = Batch(lease, len(acknowledged), [b"x"], status=str(len(acknowledged)))
                try:
                    await world.events.append(batch)
                    acknowledged.append(batch)
                    await world.streams.read(lease.uid, "out")
                except Unavailable:
                    pass

            await write()
            await move_slot(cluster, servers, slot_of(partitions.keys[0]), 0, 1, write)
            before = len(acknowledged)
            await write()
            assert len(acknowledged) == before + 1
            [run] = (await other.runs.list(RunQuery(statuses=[str(before)]))).runs
            assert run.last_seq == len(acknowledged)

            heard = asyncio.Event()

            async def is_heard():
                await world.queue.send(lease.uid, message())
                return heard.is_set()

            with other.hints.listen(inbox_topic(lease.uid), heard.set):
                await until(is_heard)


# Forks whose parent is on another shard


async def family(world):
    """A parent with one event, and the request for a fork on another shard."""
    parent = await leased(world, id_on(world, 0, "parent"))
    await world.events.append(Batch(parent, 0, [b"past"]))
    return parent, NewRun(id_on(world, 1, "fork"), "flow", "pending", parent=Parent(parent.uid, 1))


@pytest.mark.parametrize("has_sibling", [False, True])
async def test_a_fork_that_died_after_its_pin_keeps_nothing(
    world, servers, before_script, has_sibling
):
    parent, fork = await family(world)
    before_script(scripts.CREATE, die)
    with pytest.raises(Died):
        await world.runs.create(fork)
    if has_sibling:
        sibling = (await world.runs.create(fork)).run
    await world.runs.delete(parent.uid)
    if has_sibling:
        assert len(await world.events.read(parent.uid)) == 1
        await world.runs.delete(sibling.uid)
    assert await is_empty(servers, world)


async def test_a_slow_fork_is_refused_once_its_parent_is_purged(world, servers, before_script):
    parent, fork = await family(world)
    before_script(scripts.CREATE, lambda: world.runs.delete(parent.uid))
    with pytest.raises(NotFound, match="Cannot fork"):
        await world.runs.create(fork)
    assert await is_empty(servers, world)


async def test_a_slow_fork_that_is_ruled_out_with_another_starts_again(
    cluster, world, servers, before_script
):
    parent, fork = await family(world)
    unrelated = await leased(world, "unrelated")

    async def rule_out_a_later_fork():
        async with world_at(cluster.url, namespace=world.namespace) as other:
            before_script(scripts.CREATE, lambda: other.runs.delete(unrelated.uid))
            with pytest.raises(NotFound):
                await other.runs.create(
                    NewRun(fork.id, "flow", "pending", parent=Parent(unrelated.uid, 0))
                )

    before_script(scripts.CREATE, rule_out_a_later_fork)
    created = await world.runs.create(fork)
    assert created.new
    await world.runs.delete(parent.uid)
    assert len(await world.events.read(parent.uid)) == 1
    await world.runs.delete(created.run.uid)
    assert await is_empty(servers, world)


@pytest.mark.parametrize("finisher", ["read", "scrub", "repeat"])
async def test_a_parent_is_gone_once_its_last_fork_is_even_if_the_deleter_died(
    world, servers, before_script, finisher
):
    parent, fork = await family(world)
    uid = (await world.runs.create(fork)).run.uid
    await world.runs.delete(parent.uid)
    before_script(scripts.TIDY, die, lambda request: "unpin" in request)
    with pytest.raises(Died):
        await world.runs.delete(uid)
    assert not await is_empty(servers, world)
    if finisher == "read":
        with pytest.raises(NotFound):
            await world.events.read(parent.uid)
    elif finisher == "scrub":
        await world.scrub()
    else:
        await world.runs.delete(uid)
    assert await is_empty(servers, world)


async def test_a_scrub_purges_a_parent_that_only_dead_forks_pin(world, servers, before_script):
    parent, fork = await family(world)
    for _ in range(25):
        before_script(scripts.CREATE, die)
        with pytest.raises(Died):
            await world.runs.create(fork)
    before_script(scripts.PINS, die)
    with pytest.raises(Died):
        await world.runs.delete(parent.uid)
    assert not await is_empty(servers, world)
    await world.scrub()
    assert await is_empty(servers, world)


async def test_reading_a_line_of_deleted_runs_does_not_walk_it_for_each(cluster, world, servers):
    line = [(await leased(world)).uid]
    for number in range(30):
        new = NewRun(str(number), "flow", "pending", parent=Parent(line[-1], 0))
        line.append((await world.runs.create(new)).run.uid)
        await world.runs.delete(line[-2])
    async with world_at(cluster.url, namespace=world.namespace) as reader:

        async def read_all():
            for uid in reversed(line):
                await reader.events.read(uid)

        counts = await calls_on_each(servers, read_all())
    assert sum(each.get("evalsha", 0) for each in counts) < 5 * len(line)


# The namespace


async def test_a_shard_that_can_lose_writes_is_refused(cluster, world):
    for shard in cluster.shards:
        async with configured(shard[0].url, appendfsync="everysec"):
            with pytest.raises(Invalid, match="appendfsync everysec"):
                await world_at(cluster.url, namespace=world.namespace).open()
            [warning] = await world.warnings()
            assert "everysec" in warning


async def test_the_number_of_partitions_is_fixed_when_a_namespace_is_made(
    cluster, servers, monkeypatch
):
    monkeypatch.setenv("WORKFLOW_REDIS_PARTITIONS", "256")
    async with world_at(cluster.url) as world:
        assert len(await keys_of(servers, world)) == 3 * 257
        uid = (await leased(world)).uid
        async with world_at(cluster.url, namespace=world.namespace, partitions=1) as other:
            assert (await other.runs.get("run")).uid == uid


@pytest.mark.parametrize("script", [scripts.MAKE_PARTITION, scripts.FINISH_MAKING])
async def test_opening_finishes_a_making_that_was_cut_short(cluster, before_script, script):
    world = world_at(cluster.url)
    before_script(script, die)
    with pytest.raises(Died):
        await world.open()
    async with world:
        await exercise(world)


@pytest.mark.parametrize("script", [scripts.BEGIN_DESTROY, scripts.SWEEP, scripts.REMOVE_RECORD])
async def test_opening_finishes_a_destruction_that_was_cut_short(
    cluster, world, servers, before_script, script
):
    await asyncio.gather(*(leased(world, str(number)) for number in range(100)))
    before_script(script, die)
    with pytest.raises(Died):
        await world.destroy()
    with pytest.raises(Corrupt, match="destroyed"):
        await leased(world)
    async with world_at(cluster.url, namespace=world.namespace) as again:
        assert await is_empty(servers, again)
        await again.destroy()
    assert await keys_of(servers, world) == []


async def test_a_late_destroyer_spares_the_next_namespace_of_that_name(cluster, world):
    await world.destroy()
    async with world_at(cluster.url, namespace=world.namespace) as next_one:
        uid = (await leased(next_one)).uid
        await world.destroy()
        assert (await next_one.runs.get("run")).uid == uid
        await leased(next_one, "another")


async def test_a_lost_record_does_not_make_the_namespace_look_new(cluster, world, servers):
    await leased(world)
    server = servers[home_shard(world)]
    await server.delete(*await server.keys(f"durable_world:{{{world.namespace}}}:*"))
    for _ in range(2):
        with pytest.raises(Corrupt):
            await world_at(cluster.url, namespace=world.namespace).open()


async def test_a_lost_partition_is_an_error_and_stops_no_other(cluster, world, servers):
    lost, sound = id_on(world, 0), id_on(world, 1)
    for id in (lost, sound):
        await world.runs.create(NewRun(id, "flow", "pending", message=message()))
    prefix = partitions_of(world).of_id(lost).removesuffix(b"names")
    await servers[0].delete(*await servers[0].keys(prefix + b"*"))
    async with world_at(cluster.url, namespace=world.namespace) as again:
        assert [claim.run.id for claim in await again.queue.claim(["flow"], 9, 60_000)] == [sound]
        for operation in (
            again.runs.get(lost),
            leased(again, lost),
            again.runs.list(RunQuery()),
            again.queue.claim(["flow"], 9, 60_000),
        ):
            with pytest.raises(Corrupt):
                await operation
