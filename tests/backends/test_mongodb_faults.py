"""Servers and writers that die."""

import asyncio
import signal
import sys

import pytest
from pymongo import AsyncMongoClient, ReplaceOne

from backends.mongodb.documents import is_full
from backends.mongodb.pieces import spill
from conformance.servers import running
from conformance.servers.mongodb import MongoDB
from tests.backends.mongodb_support import (  # noqa: F401
    LARGE,
    SMALL,
    leased,
    log,
    message,
    mongodb,
    stored,
    world,
)
from tests.support.waiting import until
from world import Batch, NewRun, NotFound, Parent, Release, RunQuery, Unavailable, inbox_topic

# ruff: noqa: F811


@pytest.mark.parametrize("replica_set", [False, True])
async def test_acknowledged_writes_survive_a_killed_server_and_the_world_recovers(replica_set):
    acknowledged = {}

    def payload(seq):
        return (SMALL, b"tiny", LARGE)[seq % 3]

    async def write(lease):
        with pytest.raises(Unavailable):
            while True:
                count = acknowledged.setdefault(lease, 0)
                await world.events.append(Batch(lease, count, [payload(count)]))
                acknowledged[lease] += 1

    with running(MongoDB(replica_set=replica_set)) as server:
        async with mongodb(f"{server.url}&serverSelectionTimeoutMS=500") as world:
            leases = await asyncio.gather(*(leased(world, str(n)) for n in range(10)))
            writers = asyncio.gather(*map(write, leases))
            await until(lambda: sum(acknowledged.values()) > 400)
            await asyncio.to_thread(server.kill)
            await writers
            await asyncio.to_thread(server.start)

            async def answers():
                [outcome] = await asyncio.gather(
                    world.queue.renew(leases, 60_000), return_exceptions=True
                )
                return not isinstance(outcome, Unavailable)

            await until(answers)
            for lease, count in acknowledged.items():
                assert await log(world, lease.uid, 0, count) == list(map(payload, range(count)))
                await world.events.append(Batch(lease, count, [payload(count)]))
                assert (await world.runs.get_by_uid(lease.uid)).last_seq == count + 1
            heard = asyncio.Event()
            async with mongodb(server.url, namespace=world.namespace) as other:
                for key in "ab":  # The first may be mistaken for the end of the gap.
                    heard.clear()
                    with world.hints.listen(inbox_topic(leases[0].uid), heard.set):
                        await other.queue.send(leases[0].uid, message(key))
                        await until(heard.is_set)


async def test_nothing_is_acknowledged_on_the_word_of_a_write_that_is_not_journalled():
    with running(MongoDB(options=["--setParameter=enableTestCommands=1"])) as server:
        async with (
            mongodb(server.url) as world,
            mongodb(server.url, namespace=world.namespace, timeout=0.5) as impatient,
            AsyncMongoClient(server.url) as client,
        ):
            lease = await leased(world)
            pause = await client.admin.command(
                "configureFailPoint", "pauseJournalFlusherBeforeFlush", mode="alwaysOn"
            )
            await client.admin.command(
                "waitForFailPoint",
                "pauseJournalFlusherBeforeFlush",
                timesEntered=pause["count"] + 1,
                maxTimeMS=60_000,
            )
            sending = asyncio.create_task(world.queue.send(lease.uid, message()))

            async def visible():
                return (await world.runs.get("run")).inbox_length

            await until(visible)
            outcomes = await asyncio.gather(
                impatient.queue.send(lease.uid, message()),
                impatient.queue.inbox(lease.uid),
                return_exceptions=True,
            )
            assert [type(outcome) for outcome in outcomes] == [Unavailable, Unavailable]
            assert not sending.done()
            await client.admin.command(
                "configureFailPoint", "pauseJournalFlusherBeforeFlush", mode="off"
            )
            assert await sending == await world.queue.send(lease.uid, message())


DYING = """
import asyncio, os, signal, sys
from backends import open_world
from backends.mongodb import pieces, runs
from world import *

url, namespace, uid, token, operation = sys.argv[1:]
lease, large, stage = Lease(uid, int(token)), b"dead" * 10_000, pieces.stage

async def die(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)

async def stage_and_die(*arguments):
    await stage(*arguments)
    await die()

async def main():
    pieces.stage, runs._purge = stage_and_die, die
    async with open_world("mongodb", url=url, namespace=namespace) as world:
        await eval(operation)

asyncio.run(main())
"""


async def dies_in(operation, url, world, lease):
    """Run it in a process that is killed once it has staged a payload or committed a delete."""
    arguments = url, world.namespace, lease.uid, str(lease.token), operation
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", DYING, *arguments)
    assert await process.wait() == -signal.SIGKILL


async def swept(url, world, stored):
    await stored.end_grace()

    async def done():
        return not any(run.get("sweep_at") == 0 for run in await stored.runs())

    async with mongodb(url, namespace=world.namespace):
        await until(done)


async def test_what_a_dead_writer_staged_is_never_seen_and_is_freed_with_the_run(
    mongodb_url, world, stored
):
    lease = await leased(world)
    before = await world.runs.get("run")
    operations = (
        "world.events.append(Batch(lease, 0, [large], status='completed'))",
        "world.streams.append(lease, 'out', 0, [large])",
        "world.queue.send(uid, NewMessage('k', 'dead', large))",
    )
    await asyncio.gather(
        *(dies_in(operation, mongodb_url, world, lease) for operation in operations)
    )
    assert len(await stored.pieces("/blob/")) == 3
    assert await world.runs.get("run") == before

    await world.events.append(Batch(lease, 0, [LARGE]))
    await world.streams.append(lease, "out", 0, [LARGE])
    assert (await world.queue.send(lease.uid, message("k", LARGE))).digest == "digest"
    assert await log(world, lease.uid) == [LARGE]
    assert [chunk.payload for chunk in (await world.streams.read(lease.uid, "out")).chunks] == [
        LARGE
    ]
    assert [entry.payload for entry in await world.queue.inbox(lease.uid)] == [LARGE]
    await world.runs.delete(lease.uid)
    assert await stored.pieces() == []


async def test_a_dead_creator_holds_neither_the_id_nor_the_parent_and_is_swept(
    mongodb_url, world, stored
):
    parent = await leased(world)
    create = (
        "world.runs.create(NewRun('new', 'flow', 'pending', message=NewMessage('k', 'd', large), "
        "parent={}))"
    )
    await asyncio.gather(
        *(
            dies_in(create.format(to), mongodb_url, world, parent)
            for to in ("None", "Parent(uid, 0)")
        )
    )
    assert len(await stored.pieces("/blob/")) == 2
    assert [run.id for run in (await world.runs.list(RunQuery())).runs] == ["run"]
    assert await world.queue.claim(["flow"], 5, 60_000) == []
    assert (await world.runs.create(NewRun("new", "flow", "pending"))).new
    await world.runs.delete(parent.uid)
    with pytest.raises(NotFound):
        await world.runs.get_by_uid(parent.uid)

    await swept(mongodb_url, world, stored)
    assert ([run["id"] for run in await stored.runs()], await stored.pieces()) == (["new"], [])


async def test_the_sweep_finishes_a_dead_deleters_purge_and_spares_a_run_that_a_fork_keeps(
    mongodb_url, world, stored
):
    root = await leased(world, "root")
    parent = await leased(world, "parent", parent=Parent(root.uid, 0))
    fork = await leased(world, "fork", parent=Parent(parent.uid, 0))
    await leased(world, "sibling", parent=Parent(root.uid, 0))
    for lease in (root, parent, fork):
        await world.events.append(Batch(lease, 0, [LARGE]))
    for lease in (root, parent):
        await world.runs.delete(lease.uid)
    await dies_in("world.runs.delete(uid)", mongodb_url, world, fork)
    with pytest.raises(NotFound):
        await world.runs.get_by_uid(fork.uid)
    assert len(await stored.pieces()) == 3

    await swept(mongodb_url, world, stored)
    assert sorted(run["id"] for run in await stored.runs() if "id" in run) == ["root", "sibling"]
    assert len(await stored.pieces()) == 1
    assert await log(world, root.uid) == [LARGE]


async def test_a_parent_deleted_just_before_the_forks_commit_calls_it_off(
    world, stored, monkeypatch
):
    parent = await leased(world)
    runs = world.store._namespace.runs
    write_unique = runs.write_unique

    async def after_the_delete(operations):
        assert isinstance(operations[0], ReplaceOne)
        await world.runs.delete(parent.uid)
        return await write_unique(operations)

    monkeypatch.setattr(runs, "write_unique", after_the_delete)
    with pytest.raises(NotFound):
        await leased(world, "fork", parent=Parent(parent.uid, 0), message=message("first", LARGE))
    assert ([run["state"] for run in await stored.runs()], await stored.pieces()) == (["gone"], [])


async def test_a_spill_that_a_paused_writer_makes_late_harms_nothing(world, stored):
    old, namespace = await leased(world), world.store._namespace
    for after in range(8):
        await world.streams.append(old, "out", after, [SMALL])
    [full] = await stored.runs()
    assert is_full(full)

    await world.queue.release(old, Release(0))
    new = (await world.queue.claim_run("run", 60_000)).lease
    for after in range(8, 20):
        await world.streams.append(new, "out", after, [SMALL])
    before = await stored.runs(), await stored.pieces()
    await spill(namespace, [dict(full)])
    assert (await stored.runs(), await stored.pieces()) == before

    await world.runs.delete(old.uid)
    await spill(namespace, [dict(full)])
    assert await stored.pieces() == []
