"""Counted round trips, keys and documents: of an agent's turn, and among many finished runs."""

from collections import Counter

import pytest
from pymongo import AsyncMongoClient

from backends.mongodb import listing, schema
from backends.mongodb.namespace import NAMESPACES
from conformance.servers import MongoDB, running
from tests.backends.mongodb_support import (
    SMALL,
    in_the_release,
    leased,
    message,
    mongodb,
    profiled,
    unique,
    watched,
)
from tests.support.waiting import until
from world import Batch, Conflict, Lease, NewRun, NotFound, Receipt, Release, RunQuery

TEXT = bytes(1400)


async def turn(world, uid, number):
    """Make the writes, the claim and the read of the inbox that a turn of an agent makes."""
    await world.queue.send(uid, message(f"input {number}", TEXT))
    [claim] = await world.queue.claim(["flow"], 100, 60_000)
    lease, after = claim.lease, claim.run.last_seq
    await world.queue.inbox(uid, number)
    await world.events.append(Batch(lease, after, [TEXT], number + 1, status="running"))
    await world.streams.append(lease, f"reply {number}", 0, [TEXT])
    await world.streams.drop(lease, f"reply {number - 8}")
    await world.events.append(
        Batch(lease, after + 1, [TEXT], status="idle", release=Release(number + 1))
    )


async def test_a_turn_takes_eleven_round_trips_and_eight_of_them_wait_for_the_journal(mongodb_url):
    async with watched(mongodb_url) as (world, _, commands):
        uid = (await world.runs.create(NewRun("session", "flow", "idle"))).run.uid
        commands.take()
        turns = []
        for number in range(45):
            await turn(world, uid, number)
            sent = commands.take()
            turns.append((len(sent), sum("writeConcern" in command for command in sent)))
    # Until its first spill, a run has no pieces in which to look for a key or a stream.
    assert turns[0] == (9, 8)
    assert Counter(turns[5:]).most_common(1) == [((11, 8), 32)]
    # The other turns spill.
    assert [sum(counts) for counts in zip(*turns, strict=True)] == [547, 411]


async def test_a_stale_guess_lets_no_key_or_stream_in_twice(mongodb_url):
    async with (
        mongodb(mongodb_url) as world,
        mongodb(mongodb_url, namespace=world.namespace) as other,
    ):
        lease = await leased(world)
        for round in range(3):
            # The other World spills the message and shelves the streams, unseen by the first.
            first = await other.queue.send(lease.uid, message(f"key {round}"))
            await other.streams.drop(lease, f"dropped {round}")
            for n in range(30):
                await other.streams.append(lease, f"out {round} {n}", 0, [SMALL])
            for _ in ("stale", "fresh"):
                if round == 0:
                    repeat = await world.queue.send(lease.uid, message("key 0"))
                    assert repeat == first == Receipt(1, "digest")
                elif round == 1:
                    with pytest.raises(NotFound):
                        await world.streams.append(lease, "dropped 1", 0, [b"again"])
                else:
                    with pytest.raises(Conflict):
                        await world.streams.append(lease, "out 2 0", 0, [b"again"])


LISTINGS = {
    "the newest page": RunQuery(newest_first=True),
    "a rare status": RunQuery(statuses=["blocked"]),
    "no run's status": RunQuery(statuses=["failed"]),
    "the open statuses": RunQuery(statuses=["blocked", "pending", "running", "waiting"]),
    "the newest of any status": RunQuery(statuses=["blocked", "completed"], newest_first=True),
    "a rare definition": RunQuery(["rare"], newest_first=True),
    "a worker's blocked runs": RunQuery(["flow", "rare"], ["blocked"]),
    "a rare definition's common status": RunQuery(["rare"], ["completed"]),
    "the blocked runs of many definitions": RunQuery(["flow", *map(str, range(300))], ["blocked"]),
    "approvals": RunQuery(statuses=["waiting", "completed"], labels={"asking": "yes"}),
    "approvals, with the rare label first": RunQuery(labels={"asking": "yes", "tenant": "acme"}),
    "a tenant's approvals": RunQuery(
        statuses=["waiting", "completed"], labels={"tenant": "acme", "asking": "yes"}
    ),
}


async def add_finished_runs(world, count):
    """Copy a finished run's document, which is far quicker than running each."""
    namespace = world.store._namespace
    new = NewRun(unique(), "flow", "completed", labels={"tenant": "acme"})
    uid = (await world.runs.create(new)).run.uid
    model = await namespace.runs.find_one({"_id": namespace.key(uid)})
    counter = await namespace.namespaces.driver.find_one_and_update(
        {"_id": namespace.name}, {"$inc": {"ordinal": count}}
    )
    ordinals = range(counter["ordinal"] + 1, counter["ordinal"] + count + 1)
    for start in range(0, count, 5000):
        copies = []
        for ordinal in ordinals[start : start + 5000]:
            id = f"finished {ordinal}"
            key = namespace.key(namespace.new_uid(id))
            copies.append(
                namespace.runs.routed({**model, "_id": key, "id": id, "ordinal": ordinal})
            )
        await namespace.runs.driver.insert_many(copies, ordered=False)


async def examined(servers, database, operation):
    """Return the keys and the documents that the servers examined for an operation."""
    async with profiled(servers, database) as seen:
        await operation
    operations = [each for of_server in seen for each in of_server]
    assert operations
    return tuple(
        sum(each.get(count, 0) for each in operations) for count in ("keysExamined", "docsExamined")
    )


async def assert_old_runs_cost_nothing(url, servers, few, many):
    database = unique()
    async with mongodb(url, database=database) as world, AsyncMongoClient(url) as client:
        await until(lambda: world.store._namespace.has_filter_indexes)
        await add_finished_runs(world, few // 2)
        for n in range(5):
            labels = {"tenant": "acme", "asking": "yes"}
            await world.runs.create(NewRun(f"asking {n}", "flow", "waiting", labels=labels))
            await world.runs.create(NewRun(f"blocked {n}", "flow", "blocked"))
            await world.runs.create(NewRun(f"rare {n}", "rare", "completed"))
        due = await leased(world, "due")
        costs = []
        for more in (few - few // 2, many - few):
            await add_finished_runs(world, more)
            await world.queue.renew([due], 1)
            cost = {
                name: await examined(servers, database, world.runs.list(query))
                for name, query in LISTINGS.items()
            }
            cost["a claim"] = await examined(
                servers, database, world.queue.claim(["flow", "rare"], 100, 600_000)
            )
            claimed = await world.runs.get("due")
            assert claimed.token == due.token + 1
            due = Lease(claimed.uid, claimed.token)
            costs.append(cost)
        await client.drop_database(database)
    for cost in costs:
        # This listing counts the runs of a common label, until it knows that the label is common.
        assert max(cost.pop("a tenant's approvals")) <= listing.COMMON * len(servers) + 5
    assert costs[0] == costs[1]
    assert max(map(max, costs[1].values())) < 110 * len(servers)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("few", "many"), [(2000, 10_000), pytest.param(10_000, 1_000_000, marks=pytest.mark.repeated)]
)
async def test_claims_and_listings_examine_no_more_among_more_finished_runs(mongodb_url, few, many):
    await assert_old_runs_cost_nothing(mongodb_url, [mongodb_url], few, many)


async def test_a_step_writes_no_index_key(mongodb_url):
    database = unique()
    async with mongodb(mongodb_url, database=database) as world:
        lease = await leased(world, message=message())
        async with profiled([mongodb_url], database) as [seen]:
            await world.events.append(Batch(lease, 0, [b"step"]))
            await world.events.append(Batch(lease, 1, [b"step"], acknowledge=1, status="running"))
            await world.streams.append(lease, "out", 0, [b"chunk"])
            await world.events.append(Batch(lease, 2, [b"end"], status="completed"))
    assert [each.get("keysInserted", 0) for each in seen] == [0, 0, 0, 2]


@pytest.mark.slow
async def test_a_namespace_of_the_release_gains_its_indexes_while_both_versions_work(monkeypatch):
    monkeypatch.setattr(schema, "INDEX_WAIT_SECONDS", 0.5)
    monkeypatch.setattr(schema, "INDEX_RETRY_SECONDS", 0.1)
    create = "await world.runs.create(NewRun({!r}, 'flow', 'blocked'))"
    blocked = RunQuery(["flow"], ["blocked"])

    async def ids():
        return [run.id for run in (await world.runs.list(blocked)).runs]

    async def builds():
        return (await client.admin.command("serverStatus"))["indexBuilds"]["total"]

    with running(MongoDB(options=["--setParameter=enableTestCommands=1"])) as server:
        place = server.url, "durable_world", "old"
        assert await in_the_release(*place, create.format("before")) == ""
        async with AsyncMongoClient(server.url) as client:
            builds_before = await builds()
            pause = "configureFailPoint", "hangAfterStartingIndexBuildUnlocked"
            await client.admin.command(*pause, mode="alwaysOn")
            async with mongodb(server.url, namespace="old") as world:
                await world.runs.create(NewRun("new", "flow", "blocked"))
                assert await in_the_release(*place, create.format("during")) == ""
                async with mongodb(server.url) as neighbour:
                    await leased(neighbour)
                assert await ids() == ["before", "new", "during"]
                assert not world.store._namespace.has_filter_indexes

                await client.admin.command(*pause, mode="off")
                await until(lambda: world.store._namespace.has_filter_indexes)
                assert await in_the_release(*place, create.format("after")) == ""
                async with profiled([server.url]) as [seen]:
                    assert await ids() == ["before", "new", "during", "after"]
                assert [each["command"]["hint"] for each in seen] == ["definition_status"]
            assert (await client.durable_world[NAMESPACES].find_one("old"))["format"] == 1
            # Had a request that was given up ended the build, a large one could never finish.
            assert await builds() == builds_before + 1
