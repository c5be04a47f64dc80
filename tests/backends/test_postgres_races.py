"""Two operations that queue for one run's lock, in a known order: the second began before the first
committed.
"""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest

from tests.backends.postgres_support import (
    admin,
    leased,
    message,
    postgres,
    schema,
    unique,
    until,
    until_blocked,
)
from world import Batch, Lease, LeaseLost, NewRun, NotFound, Parent, Release


@pytest.fixture
async def world(postgres_url):
    async with postgres(postgres_url) as world:
        yield world


@pytest.fixture
def race(postgres_url, world):
    async def race(*operations, lock="SELECT FROM {}.runs FOR UPDATE"):
        tasks = []
        async with admin(postgres_url) as sql, sql.transaction():
            await sql.execute(lock.format(schema(world)))
            for operation in operations:
                tasks.append(asyncio.ensure_future(operation))
                await until_blocked(sql, len(tasks))
        return await asyncio.gather(*tasks, return_exceptions=True)

    return race


def fork(world, uid, id="fork"):
    return world.runs.create(NewRun(id, "flow", "idle", parent=Parent(uid, 0)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("by_append", [False, True])
async def test_a_send_that_races_a_release_wakes_the_run(world, race, order, by_append):
    lease = await leased(world)
    if by_append:
        release = world.events.append(Batch(lease, 0, [b"event"], release=Release(0)))
    else:
        release = world.queue.release(lease, Release(0))
    await race(*[world.queue.send(lease.uid, message()), release][::order])
    assert len(await world.queue.claim(["flow"], 1, 1000)) == 1


async def test_racing_sends_of_one_key_store_one_message(world, race):
    uid = (await leased(world)).uid
    first, second = await race(world.queue.send(uid, message()), world.queue.send(uid, message()))
    assert first == second
    assert len(await world.queue.inbox(uid)) == 1


async def test_a_fork_ahead_of_a_delete_keeps_its_parent(world, race):
    uid = (await leased(world)).uid
    created, _ = await race(fork(world, uid), world.runs.delete(uid))
    assert created.new
    assert (await world.runs.get_by_uid(uid)).deleted


async def test_a_fork_behind_a_delete_is_not_created(world, race):
    uid = (await leased(world)).uid
    _, refusal = await race(world.runs.delete(uid), fork(world, uid))
    assert isinstance(refusal, NotFound)


async def test_deleting_the_last_two_forks_at_once_purges_every_row(world, race, postgres_url):
    lease = await leased(world)
    await world.events.append(Batch(lease, 0, [b"event"]))
    await world.streams.append(lease, "kept", 0, [b"chunk"])
    await world.streams.drop(lease, "dropped")
    await world.queue.send(lease.uid, message())
    middle = (await fork(world, lease.uid)).run.uid
    leaves = [(await fork(world, middle, id)).run.uid for id in "ab"]
    await world.runs.delete(lease.uid)
    await world.runs.delete(middle)
    assert await race(*map(world.runs.delete, leaves)) == [None, None]
    async with admin(postgres_url) as sql:
        for table in ("runs", "events", "messages", "streams", "dropped_streams", "chunks"):
            assert await sql.fetchval(f"SELECT count(*) FROM {schema(world)}.{table}") == 0


async def test_a_claim_sees_the_stream_write_that_it_waited_for(world, race):
    lease = (await world.runs.create(NewRun("run", "flow", "running", lease_ms=1))).lease
    await asyncio.sleep(0.002)
    _, claim = await race(
        world.streams.append(lease, "out", 0, [b"chunk"]), world.queue.claim_run("run", 1000)
    )
    assert claim.run.streams == {"out": 1}


async def test_a_claim_passes_over_locked_runs(world, postgres_url):
    for n in range(6):
        await world.runs.create(NewRun(str(n), "flow", "pending", message=message()))
    async with admin(postgres_url) as sql, sql.transaction():
        await sql.execute(f"SELECT FROM {schema(world)}.runs WHERE id < '3' FOR UPDATE")
        assert [claim.run.id for claim in await world.queue.claim(["flow"], 2, 60_000)] == [
            "3",
            "4",
        ]


async def test_a_lease_from_another_namespace_does_not_disturb_the_run_with_its_number(world):
    lease = await leased(world)
    foreign = Lease("f" * 20 + lease.uid[20:], 1)
    appends = (world.events.append(Batch(each, 0, [b"event"])) for each in (lease, foreign))
    stored, refused = await asyncio.gather(*appends, return_exceptions=True)
    assert stored is None
    assert isinstance(refused, LeaseLost)


async def test_groups_that_overlap_in_any_order_do_not_deadlock(postgres_url):
    namespace = unique()
    url = f"{postgres_url}?application_name={namespace}"
    deadlocks = "SELECT sum(deadlocks) FROM pg_stat_database"

    async def churn(world, seed):
        shuffled = random.Random(seed).sample
        for turn in range(12):
            some = shuffled(leases, len(leases))
            forks = await asyncio.gather(
                *(fork(world, lease.uid, f"{turn}-{lease.uid}") for lease in some)
            )
            new_runs.extend(created.run.uid for created in forks if created.new)
            await asyncio.gather(
                world.queue.renew(some, 60_000),
                *(world.events.append(Batch(lease, turn, [b"event"])) for lease in some),
                *(world.streams.append(lease, "out", turn, [b"chunk"]) for lease in some),
                *(world.runs.delete(created.run.uid) for created in forks[:2]),
            )

    async with admin(postgres_url) as sql:
        before = await sql.fetchval(deadlocks)
        async with AsyncExitStack() as stack:
            worlds = [
                await stack.enter_async_context(postgres(url, namespace=namespace))
                for _ in range(4)
            ]
            leases, new_runs = [await leased(worlds[0], str(n)) for n in range(15)], []
            await asyncio.gather(*(churn(world, seed) for seed, world in enumerate(worlds)))
        # A session reports its statistics as it ends.
        sessions = "SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = $1"
        await until(lambda: sql.fetchval(sessions, namespace))
        assert await sql.fetchval(deadlocks) == before
    assert len(new_runs) >= 12 * 15
