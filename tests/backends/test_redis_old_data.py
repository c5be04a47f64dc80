"""Finished runs cost nothing, and a namespace of release 0.1.0 is safe to share with it."""

import asyncio
import itertools
import random
import sys
from collections import Counter

import pytest

from backends.redis import scripts
from conformance.servers import running
from conformance.servers.redis import Redis, RedisCluster
from tests.backends.redis_cluster_support import admins
from tests.backends.redis_support import (
    admin,
    calls,
    calls_on_each,
    key,
    leased,
    message,
    unique,
    world_at,
)
from tests.support.released import released_environment
from world import MAX_BATCH, Batch, NewRun, RunQuery

pytestmark = pytest.mark.slow

STATUSES = ["pending", "running", "waiting", "blocked", "completed", "failed"]


@pytest.fixture(scope="module")
def url():
    """A server on which nothing else runs commands."""
    with running(Redis()) as server:
        yield server.url


@pytest.fixture(scope="module")
def cluster():
    with running(RedisCluster()) as cluster:
        yield cluster


async def add_finished(world, numbers):
    for start in range(numbers.start, numbers.stop, MAX_BATCH):
        some = range(start, min(start + MAX_BATCH, numbers.stop))
        await asyncio.gather(
            *(world.runs.create(NewRun(f"old {n}", "ab"[n % 2], "completed")) for n in some)
        )


async def ids_of(world, **filters):
    return [run.id for run in (await world.runs.list(RunQuery(**filters))).runs]


async def costs(world, servers):
    """The commands of each everyday request, with the same recent runs on top of the old ones."""
    recent = [NewRun(f"new {n}", "ab"[n % 2], "completed") for n in range(1000)]
    recent += [NewRun(f"due {n}", "a", "pending", message=message()) for n in range(5)]
    created = await asyncio.gather(*map(world.runs.create, recent))
    newest = [new.id for new in reversed(recent)]

    async def lists(expected, **filters):
        assert await ids_of(world, **filters) == expected

    async def claims():
        assert len(await world.queue.claim(["a", "b"], 10, 600_000)) == 5

    requests = {
        "claim": claims(),
        "status": lists(["blocked a", "blocked b"], statuses=["blocked"]),
        "no such status": lists([], statuses=["failed"]),
        "definition and status": lists(["blocked b"], definitions=["b"], statuses=["blocked"]),
        "definition": lists(["rare"], definitions=["rare"]),
        "approvals": lists(["asking"], labels={"asking": "yes"}, statuses=STATUSES),
        "newest": lists(newest[:50], newest_first=True, limit=50),
        "newest of any status": lists(newest[:50], statuses=STATUSES, newest_first=True, limit=50),
        "newest finished": lists(newest[5:55], statuses=["completed"], newest_first=True, limit=50),
    }
    found = {}
    for name, request in requests.items():
        found[name] = sum(map(Counter, await calls_on_each(servers, request)), Counter())
    await asyncio.gather(*(world.runs.delete(each.run.uid) for each in created))
    return found


async def check_flat(world, servers, few, many):
    for new in (
        NewRun("blocked a", "a", "blocked"),
        NewRun("blocked b", "b", "blocked"),
        NewRun("rare", "rare", "waiting"),
        NewRun("asking", "a", "waiting", {"asking": "yes"}),
    ):
        await world.runs.create(new)
    await add_finished(world, range(few))
    await costs(world, servers)  # This loads the scripts.
    among_few = await costs(world, servers)
    await add_finished(world, range(few, many))
    assert await costs(world, servers) == among_few
    print({name: (counts["evalsha"], counts.total()) for name, counts in among_few.items()})


SIZES = [
    (1000, 10_000),
    pytest.param(10_000, 1_000_000, marks=[pytest.mark.repeated, pytest.mark.timeout(1800)]),
]


@pytest.mark.parametrize(("few", "many"), SIZES)
async def test_requests_cost_the_same_among_more_finished_runs(url, few, many):
    async with world_at(url) as world, admin(url) as server:
        await check_flat(world, [server], few, many)


@pytest.mark.parametrize(("few", "many"), SIZES)
async def test_requests_cost_the_same_among_more_finished_runs_on_a_cluster(cluster, few, many):
    async with world_at(cluster.url) as world, admins(cluster) as servers:
        await check_flat(world, servers, few, many)


@pytest.mark.parametrize("partitions", [1, 4])
async def test_listings_through_the_index_match_a_scan(url, partitions):
    choose = random.Random(partitions)
    # One name starts with another, so that ranges that overlapped would show.
    definitions, statuses = ["a", "a b", "ab"], ["s", "s0", "s:"]
    async with world_at(url, partitions=partitions) as world:
        leases = await asyncio.gather(*(leased(world, str(number)) for number in range(700)))
        runs = {
            str(number): (choose.choice(definitions), choose.choice(statuses))
            for number in range(700)
        }
        await asyncio.gather(
            *(
                world.events.append(Batch(lease, 0, [b"1"], definition=definition, status=status))
                for lease, (definition, status) in zip(leases, runs.values(), strict=True)
            )
        )
        for wanted_definitions, wanted_statuses, step in itertools.product(
            (None, ["a"], ["ab", "a b"]), (None, ["s"], ["s:", "s0", "running"]), (1, -1)
        ):
            expected = [
                id
                for id, (definition, status) in runs.items()
                if definition in (wanted_definitions or definitions)
                and status in (wanted_statuses or statuses)
            ]
            found, cursor = [], None
            while not found or cursor:
                page = await world.runs.list(
                    RunQuery(
                        wanted_definitions,
                        wanted_statuses,
                        newest_first=step < 0,
                        limit=choose.choice((7, 300)),
                        cursor=cursor,
                    )
                )
                found += (run.id for run in page.runs)
                cursor = page.cursor
            assert found == expected[::step]


async def test_too_many_statuses_for_the_index_are_scanned(url):
    async with world_at(url) as world:
        runs = (NewRun(str(n), "ab"[n == 1100], f"status {n}") for n in range(1101))
        await asyncio.gather(*map(world.runs.create, runs))
        assert await ids_of(world, definitions=["b"]) == ["1100"]


RELEASED = """
import asyncio, sys
from backends import open_world
from world import *

async def main():
    url, namespace, *ids = sys.argv[1:]
    async with open_world("redis", url=url, namespace=namespace) as world:
        for id in ids:
            await world.runs.create(NewRun(id, "flow", "pending"))
            claim = await world.queue.claim_run(id, 60_000)
            batch = Batch(claim.lease, claim.run.last_seq, [b"1"], status="blocked")
            await world.events.append(batch)
            await world.queue.release(claim.lease, Release(0))

asyncio.run(main())
"""


async def block_with_release(url, namespace, *ids):
    """Have the real 0.1.0 open a namespace and block these runs. Return its last line of errors."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", RELEASED, url, namespace, *ids),
        env=await asyncio.to_thread(released_environment),
        stderr=asyncio.subprocess.PIPE,
    )
    _, errors = await process.communicate()
    assert bool(process.returncode) == bool(errors)
    return errors.decode().strip().rpartition("\n")[2]


@pytest.mark.parametrize("is_cluster", [False, True])
async def test_a_listing_misses_no_run_that_0_1_0_has_blocked(url, cluster, is_cluster):
    if is_cluster:
        url = cluster.url
    namespace = unique()
    assert await block_with_release(url, namespace, "old") == ""
    async with world_at(url, namespace=namespace) as world:
        await world.runs.create(NewRun("new", "flow", "pending"))
        assert await ids_of(world, statuses=["blocked"]) == ["old"]
        assert await block_with_release(url, namespace, "new", "later") == ""
        assert await ids_of(world, statuses=["blocked"]) == ["old", "new", "later"]
        assert await ids_of(world, statuses=["pending"]) == []


@pytest.mark.parametrize(("is_cluster", "format"), [(False, 2), (True, 3)])
async def test_0_1_0_refuses_a_namespace_that_it_would_not_keep_up(
    url, cluster, is_cluster, format
):
    if is_cluster:
        url = cluster.url
    async with world_at(url) as world:
        await leased(world)
        error = await block_with_release(url, world.namespace, "other")
        assert "Corrupt" in error and f"format {format}" in error
        assert await ids_of(world) == ["run"]


async def test_an_upgrade_that_is_cut_short_misses_no_run_and_can_be_finished(url, monkeypatch):
    namespace = unique()
    assert await block_with_release(url, namespace, "first") == ""
    async with world_at(url, namespace=namespace) as world, admin(url) as server:
        early, doomed = await leased(world, "early"), await leased(world, "doomed")
        await add_finished(world, range(2500))
        late = await leased(world, "late")
        assert await block_with_release(url, namespace, "last") == ""

        assert await world.store._run(scripts.UPGRADE, {})
        assert "format 2" in await block_with_release(url, namespace, "refused")
        for lease in (early, late):
            await world.events.append(Batch(lease, 0, [b"1"], status="blocked"))
        await world.runs.delete(doomed.uid)

        async def finds_them():
            assert await ids_of(world, statuses=["blocked"]) == ["first", "early", "late", "last"]

        await finds_them()
        assert (await calls(server, finds_them()))["hmget"] > 2500
        monkeypatch.setenv("WORKFLOW_REDIS_UPGRADE", "1")
        async with world_at(url, namespace=namespace):
            assert (await calls(server, finds_them()))["hmget"] == 8
        assert await server.zlexcount(key(world, "index"), "[status\n", "(status\v") == 2504
