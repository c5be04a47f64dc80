"""What operations cost, counted in the server's commands, and what they leave behind."""

import asyncio

import pytest

from conformance.servers import running
from conformance.servers.redis import Redis
from tests.backends.redis_support import admin, calls, key, leased, message, world_at
from world import Batch, NewRun, NotFound, Parent, RunQuery


@pytest.fixture(scope="module")
def url():
    """A server on which nothing else runs commands."""
    with running(Redis()) as server:
        yield server.url


@pytest.fixture
async def server(url):
    async with admin(url) as server:
        yield server


@pytest.fixture
async def world(url):
    async with world_at(url) as world:
        yield world


async def create(world, count, **options):
    runs = (NewRun(f"idle {number}", "flow", "waiting", **options) for number in range(count))
    return await asyncio.gather(*map(world.runs.create, runs))


async def test_a_plain_append_is_one_script_with_one_write_and_so_is_a_group(world, server):
    leases = [created.lease for created in await create(world, 100, lease_ms=60_000)]
    await world.events.append(Batch(leases[0], 0, [b"loads the script"]))
    lone = await calls(
        server, world.events.append(Batch(leases[0], 1, [b"result", b"intent"], hint=False))
    )
    assert lone == {"evalsha": 1, "hget": 1, "zscore": 2, "hmget": 1, "time": 1, "hset": 1}

    async def together():
        await asyncio.gather(
            *(world.events.append(Batch(lease, 0, [b"1", b"2"])) for lease in leases[1:])
        )

    assert await calls(server, together()) == lone | {"hmget": 99, "hset": 99, "publish": 1}


async def test_a_claim_costs_the_same_beside_runs_that_are_not_due(world, server):
    async def cost(id):
        await world.runs.create(NewRun(id, "flow", "pending", message=message()))
        return await calls(server, world.queue.claim(["flow"], 10, 60_000))

    await cost("loads the script")
    alone = await cost("a")
    await create(world, 500, lease_ms=60_000)
    assert await cost("b") == alone


async def test_reading_a_run_costs_the_same_after_many_dropped_streams(world, server):
    lease = await leased(world)
    await world.streams.append(lease, "kept", 0, [b"1"])
    await world.runs.get("run")
    before = await calls(server, world.runs.get("run"))
    for turn in range(50):
        await world.streams.append(lease, str(turn), 0, [b"1"])
        await world.streams.drop(lease, str(turn))
    assert await calls(server, world.runs.get("run")) == before
    assert await server.hkeys(key(world, f"streams:{lease.uid}")) == ["kept"]
    assert await server.keys(key(world, "chunks:*")) == [key(world, f"chunks:{lease.uid}:kept")]


async def test_listing_scans_in_steps_and_finds_labels_and_statuses_by_their_index(world, server):
    await world.runs.create(NewRun("first", "flow", "rare", {"rare": "yes"}, created_at=1))
    await create(world, 1200)
    await world.runs.create(NewRun("last", "flow", "rare", {"rare": "yes"}, created_at=1))

    async def listed(ids, **filters):
        assert [run.id for run in (await world.runs.list(RunQuery(**filters))).runs] == ids

    await listed(["last", "first"], statuses=["rare"], newest_first=True)
    await listed([f"idle {number}" for number in range(1000)], statuses=["waiting"], limit=1000)
    assert (await calls(server, listed(["first", "last"], created_before=2)))["evalsha"] == 5
    assert (await calls(server, listed(["first", "last"], statuses=["rare"])))["hmget"] == 4
    assert (await calls(server, listed(["first", "last"], labels={"rare": "yes"})))["hmget"] == 4


async def test_large_payloads_are_read_in_steps(world, server):
    lease = await leased(world)
    payloads = [bytes([number]) * 3 * 2**20 for number in range(3)]
    await world.streams.append(lease, "out", 0, payloads)
    await world.streams.close(lease, "out")
    page = await world.streams.read(lease.uid, "out")
    assert [chunk.payload for chunk in page.chunks] == payloads
    assert page.ended
    assert (await calls(server, world.streams.read(lease.uid, "out")))["evalsha"] == 2


async def test_a_long_chain_is_purged_in_steps_and_leaves_nothing(world, server):
    chain = [await leased(world)]
    for number in range(150):
        new = NewRun(
            str(number),
            "flow",
            "running",
            {"a": "1"},
            message(),
            Parent(chain[-1].uid, 0),
            lease_ms=60_000,
        )
        chain.append((await world.runs.create(new)).lease)
        await world.streams.append(chain[-1], "out", 0, [b"1"])
        await world.events.append(
            Batch(chain[-1], 0, [b"1"], labels={"b": "2"}, definition="other")
        )
        await world.runs.delete(chain[-2].uid)
    assert (await calls(server, world.runs.delete(chain[-1].uid)))["evalsha"] == 3
    with pytest.raises(NotFound):
        await world.runs.get_by_uid(chain[0].uid)
    assert len(await server.keys(key(world, "*"))) == 3
    assert sorted(await server.hkeys(key(world, "names"))) == ["format", "last_number"]
    assert (
        await server.zrange(key(world, "index"), 0, -1)
        == await server.zrange(key(world, "due"), 0, -1)
        == [""]
    )


async def test_destroying_sweeps_in_steps_and_leaves_nothing(world, server):
    await create(world, 2500)
    assert (await calls(server, world.destroy()))["scan"] >= 3
    assert await server.keys(key(world, "*")) == []
