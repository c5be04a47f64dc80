"""Workflows on a server whose disk or memory fills up, and then has room again."""

import asyncio
from collections import Counter

import pytest

from conformance.servers import running
from conformance.servers.redis import Redis
from conformance.servers.server import write_file
from harness import Runtime, step, workflow
from tests.backends.redis_support import admin, leased, until, world_at
from world import NewMessage, Unavailable

pytestmark = pytest.mark.slow

RUNS = 4
PADDING = "x" * 5000


class SmallDisk(Redis):
    """A server whose files cannot grow past 1 MiB, until it starts again after `make_room`."""

    def _process(self, command):
        self._limit = write_file(self.directory / "limit", "2048")
        # With the signal ignored, a write is cut short and then fails, as it does on a full disk.
        script = 'trap "" XFSZ; ulimit -f "$(cat limit)"; exec "$@"'
        return super()._process(["sh", "-c", script, "sh", *command])

    def make_room(self):
        self._limit.write_text("unlimited")


async def survives(world, make_room):
    """Write until the server refuses, and check that all is there once it has room again."""
    effects = Counter()
    acknowledged = []
    is_over = False

    @step(replay="never")
    async def charge(run: int, number: int) -> str:
        effects[run, number] += 1
        await asyncio.sleep(0.005)
        if is_over:
            return ""
        return PADDING

    @workflow
    async def order(run: int) -> int:
        number = 0
        while await charge(run, number):
            number += 1
        return number + 1

    async def send():
        key = str(len(acknowledged))
        await world.queue.send(mailbox, NewMessage(key, "digest", (key + PADDING).encode()))
        acknowledged.append(key)

    mailbox = (await leased(world, "mailbox")).uid
    async with Runtime(order, world=world, lease=60) as runtime:
        try:
            runs = [await runtime.start(order, run) for run in range(RUNS)]
            await until(lambda: len(effects) > 2 * RUNS)
            with pytest.raises(Unavailable) as refusal:
                while True:
                    await send()
            await make_room(refusal.value)
            steps = len(effects)
            await until(lambda: len(effects) > steps + 5 * RUNS)
            await send()
        finally:
            is_over = True
        counts = [await run.result() for run in runs]
        assert effects == Counter((run, n) for run in range(RUNS) for n in range(counts[run]))
        stored = [entry.payload for entry in await world.queue.inbox(mailbox)]
        assert stored == [(key + PADDING).encode() for key in acknowledged]
        assert len(stored) > 5


@pytest.mark.parametrize("partitions", [1, 4])
async def test_a_full_disk_loses_nothing_acknowledged(partitions):
    with running(SmallDisk(docker=False)) as server:

        async def make_room(refusal):
            # With `appendfsync always`, Redis exits rather than answer for a write that it lost.
            await until(lambda: not server._runner.is_running())
            assert "Can't recover from AOF write error" in server._runner.log()
            server.make_room()
            await asyncio.to_thread(server.start)

        async with world_at(server.url, partitions=partitions) as world:
            await survives(world, make_room)


@pytest.mark.parametrize("partitions", [1, 4])
async def test_a_full_memory_loses_nothing_acknowledged(partitions):
    with running(Redis(maxmemory="4mb")) as server:

        async def make_room(refusal):
            assert "full" in str(refusal)
            async with admin(server.url) as client:

                async def has_refused_workers_too():
                    return (await client.info("errorstats"))["errorstat_OOM"]["count"] > 3

                await until(has_refused_workers_too)
                await client.config_set("maxmemory", "100mb")

        async with world_at(server.url, partitions=partitions) as world:
            await survives(world, make_room)
