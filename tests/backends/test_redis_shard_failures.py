"""A shard of a cluster is killed, or hangs."""

import asyncio
import itertools
import os
import re
import signal
from collections import Counter
from contextlib import suppress

import pytest

from conformance.checks import CHECKS
from conformance.expect import Violation
from conformance.servers import running
from conformance.servers.redis import RedisCluster
from harness import Runtime, step, workflow
from tests.backends.redis_cluster_support import SHARDS, home_shard, id_on
from tests.backends.redis_support import configured, leased, message, unique, until, world_at
from world import MAX_BATCH, Batch, NewRun, NotFound, Parent, RunQuery, Unavailable

pytestmark = pytest.mark.slow

RUNS_ON_A_SHARD = 4
CHECKED_AROUND_A_KILL = [
    name for name in CHECKS if name.startswith(("forks.", "claims.", "listing.", "fencing."))
]


@pytest.fixture(scope="module")
def cluster():
    """A cluster with no replicas. A test starts again what it has killed."""
    with running(RedisCluster(shards=SHARDS)) as cluster:
        yield cluster


async def restart(cluster, node):
    await asyncio.to_thread(node.start)
    await asyncio.to_thread(cluster.start)


async def succeeds(operation):
    try:
        await operation
    except Unavailable:
        return False
    return True


class Load:
    """Workflows of `never` steps on every shard, and a sender of messages to every shard."""

    def __init__(self, world):
        self.world = world
        self.effects = Counter()
        self.acknowledged = [[] for _ in range(SHARDS)]
        self.is_over = False

    def progress(self, shard):
        steps = sum(each == shard for each, _, _ in self.effects)
        return steps, len(self.acknowledged[shard])

    async def goes_on(self, shards):
        for shard in shards:
            steps, messages = self.progress(shard)

            def has_gone_on(shard=shard, steps=steps, messages=messages):
                steps_now, messages_now = self.progress(shard)
                return steps_now > steps + 5 * RUNS_ON_A_SHARD and messages_now > messages + 3

            await until(has_gone_on)

    async def _keep_sending(self, shard, uid):
        while not self.is_over:
            key = str(len(self.acknowledged[shard]))
            if await succeeds(self.world.queue.send(uid, message(key))):
                self.acknowledged[shard].append(key)
            await asyncio.sleep(0.05)

    async def survives(self, outage):
        """Check that each step has exactly one effect, and that no acknowledged message is lost."""
        world = self.world

        @step(replay="never")
        async def charge(shard: int, run: int, number: int) -> bool:
            self.effects[shard, run, number] += 1
            await asyncio.sleep(0.02)
            return self.is_over

        @workflow
        async def order(shard: int, run: int) -> int:
            number = 0
            while not await charge(shard, run, number):
                number += 1
            return number + 1

        mailboxes = [(await leased(world, id_on(world, n, "mailbox"))).uid for n in range(SHARDS)]
        # The lease outlasts an election on a busy machine, as the docs advise.
        async with Runtime(order, world=world, lease=60) as runtime:
            senders = asyncio.gather(*map(self._keep_sending, range(SHARDS), mailboxes))
            try:
                runs = {
                    (shard, run): await runtime.start(
                        order, shard, run, id=id_on(world, shard, str(run))
                    )
                    for shard, run in itertools.product(range(SHARDS), range(RUNS_ON_A_SHARD))
                }
                await self.goes_on(range(SHARDS))
                await outage()
                await self.goes_on(range(SHARDS))
            finally:
                self.is_over = True
                await senders
            counts = {name: await handle.result() for name, handle in runs.items()}
        assert self.effects == Counter(
            (*name, number) for name, count in counts.items() for number in range(count)
        )
        for uid, acknowledged in zip(mailboxes, self.acknowledged, strict=True):
            # A last message may be stored with no acknowledgement.
            stored = [entry.key for entry in await world.queue.inbox(uid)]
            assert stored[: len(acknowledged)] == acknowledged[:MAX_BATCH]
            assert (await world.runs.get_by_uid(uid)).inbox_length >= len(acknowledged)


async def test_a_shard_is_killed_under_load_and_restarts(cluster):
    async with world_at(cluster.url) as world:
        load, victim = Load(world), home_shard(world)

        async def outage():
            await asyncio.to_thread(cluster.nodes[victim].kill)
            try:
                await load.goes_on(set(range(SHARDS)) - {victim})
            finally:
                await restart(cluster, cluster.nodes[victim])

        await load.survives(outage)


async def test_a_replica_takes_over_from_the_node_in_the_url_under_load():
    with running(RedisCluster(replicas=1, cluster_node_timeout="3000")) as cluster:
        (primary, replica), other = cluster.shards[0], cluster.shards[1][0]
        async with world_at(primary.url, replicas=1) as world:
            load = Load(world)

            async def outage():
                await asyncio.to_thread(primary.kill)
                await load.goes_on([1, 2])
                await until(lambda: "master" in replica.description()[2])
                # Reads need no replica, so they show that the World has found the new primary.
                await until(lambda: succeeds(world.runs.list(RunQuery())))
                await restart(cluster, primary)
                assert "slave" in primary.description()[2]

            await load.survives(outage)

        await asyncio.to_thread(primary.kill)
        for name in CHECKED_AROUND_A_KILL[::4]:
            assert await CHECKS[name].run("redis", {"url": other.url})


def is_only_an_outage(error):
    """Whether a check ended for `Unavailable` alone, with no broken rule behind it."""
    if isinstance(error, Violation):
        return isinstance(error.__cause__, Unavailable)
    # Destroying the check's namespace fails too, and must not hide what the check found.
    earlier = error.__context__
    while earlier is not None and not isinstance(earlier, Violation):
        earlier = earlier.__context__
    return isinstance(error, Unavailable) and (earlier is None or is_only_an_outage(earlier))


async def test_conformance_checks_fail_only_as_unavailable_while_a_shard_is_killed(cluster):
    outcomes = Counter()
    waiting = list(CHECKED_AROUND_A_KILL)

    async def check_all():
        while waiting:
            name = waiting.pop()
            try:
                assert await CHECKS[name].run("redis", {"url": cluster.url})
                outcomes["passed"] += 1
            except Exception as error:
                if not is_only_an_outage(error):
                    raise
                outcomes["unavailable"] += 1
                waiting.append(name)
                await asyncio.sleep(0.1)

    async def kill():
        await until(lambda: outcomes["passed"] >= 8)
        await asyncio.to_thread(cluster.nodes[1].kill)
        try:
            await until(lambda: outcomes["unavailable"])
        finally:
            await restart(cluster, cluster.nodes[1])

    await asyncio.gather(check_all(), check_all(), kill())
    assert outcomes["passed"] == len(CHECKED_AROUND_A_KILL)


def world_with_home_on_the_first_shard(cluster):
    worlds = (world_at(cluster.url, namespace=unique()) for _ in itertools.count())
    return next(world for world in worlds if home_shard(world) == 0)


async def test_a_shard_that_is_down_holds_up_only_what_needs_it(cluster):
    async with world_with_home_on_the_first_shard(cluster) as world:
        up, down = [await leased(world, id_on(world, shard)) for shard in (1, 2)]
        orphan = NewRun(id_on(world, 1, "fork"), "flow", "pending", parent=Parent(down.uid, 0))
        fork = (await world.runs.create(orphan)).run
        await world.runs.delete(down.uid)
        down = await leased(world, id_on(world, 2))
        due = [id_on(world, shard, "due") for shard in range(SHARDS)]
        for id in due:
            await world.runs.create(NewRun(id, "flow", "pending", message=message()))

        await asyncio.to_thread(cluster.nodes[2].kill)
        try:
            async with world_at(cluster.url, namespace=world.namespace) as newcomer:
                claims = await newcomer.queue.claim(["flow"], 9, 600_000)
            assert sorted(claim.run.id for claim in claims) == sorted(due[:2])
            for operations in (
                [world.events.append(Batch(lease, 0, [b"1"])) for lease in (up, down)],
                [world.streams.append(lease, "out", 0, [b"1"]) for lease in (up, down)],
                [leased(world, id_on(world, shard, "new")) for shard in (1, 2)],
            ):
                assert await asyncio.gather(*map(succeeds, operations)) == [True, False]
            await world.runs.delete(fork.uid)

            # None of these may answer as if the shard were empty.
            before = (await world.runs.get_by_uid(up.uid)).due_at
            for operation in (
                world.queue.claim(["flow"], 9, 600_000),
                world.runs.list(RunQuery()),
                world.queue.renew([up, down], 3_600_000),
                world.scrub(),
            ):
                assert not await succeeds(operation)
            assert (await world.runs.get_by_uid(up.uid)).due_at > before
        finally:
            await restart(cluster, cluster.nodes[2])

        await until(lambda: succeeds(world.runs.list(RunQuery())))
        assert [claim.run.id for claim in await world.queue.claim(["flow"], 9, 1)] == due[2:]
        with pytest.raises(NotFound):
            await world.runs.get_by_uid(orphan.parent.uid)


async def test_a_shard_that_comes_back_unable_to_keep_writes_gets_none(cluster):
    async with world_with_home_on_the_first_shard(cluster) as maker:
        lease = await leased(maker, id_on(maker, 2))
    await asyncio.to_thread(cluster.nodes[2].kill)
    async with world_at(cluster.url, namespace=maker.namespace) as world:
        await restart(cluster, cluster.nodes[2])

        async def is_refused():
            with pytest.raises(Unavailable) as refusal:
                await world.events.append(Batch(lease, 0, [b"1"]))
            return "appendfsync no" in str(refusal.value)

        async with configured(cluster.nodes[2].url, appendfsync="no"):
            await until(is_refused)
        await until(lambda: succeeds(world.events.append(Batch(lease, 0, [b"1"]))))


async def test_a_shard_that_hangs_delays_no_write_to_another_and_few_claims(cluster):
    pid = int(re.search(r"process_id:(\d+)", cluster.nodes[2].ask("INFO server"))[1])
    async with world_with_home_on_the_first_shard(cluster) as world:
        up, hung = [await leased(world, id_on(world, shard)) for shard in (1, 2)]
        ids = [id_on(world, 1, f"due {number}") for number in range(20)]
        for id in ids:
            await world.runs.create(NewRun(id, "flow", "pending", message=message()))
        os.kill(pid, signal.SIGSTOP)
        try:
            stuck = asyncio.create_task(succeeds(world.events.append(Batch(hung, 0, [b"1"]))))
            for after in range(5):
                await world.events.append(Batch(up, after, [b"1"]))
            assert not stuck.done()
            # A request may take 30 s, and a connection 5 s. Claims that each waited would not fit.
            async with asyncio.timeout(25):
                assert not await stuck
                claims = [await world.queue.claim(["flow"], 1, 600_000) for _ in ids]
            assert sorted(claim.run.id for [claim] in claims) == sorted(ids)
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        await until(lambda: succeeds(world.events.append(Batch(hung, 0, [b"1"]))))
        assert len(await world.events.read(hung.uid)) == 1
