"""A disk that is really full loses nothing acknowledged, and work goes on once there is room."""

import asyncio
import os
from collections import Counter
from contextlib import ExitStack, suppress

import pytest

from backends import open_world
from conformance.servers import Postgres, running
from harness import Runtime, step, wait_for_signal, workflow
from harness.runs.storage import outage_limit
from tests.support.disks import shared_disk
from tests.support.waiting import reaches, until
from world import Unavailable

pytestmark = pytest.mark.slow

RUNS, STEPS = 8, 5
DISK = "size=200m,mode=0777"
effects = Counter()


@step
async def produce(key: str) -> str:
    effects[key] += 1
    return os.urandom(200_000).hex()


@workflow
async def job(id: str) -> int:
    await wait_for_signal("go")
    return sum([len(await produce(f"{id} {number}")) for number in range(STEPS)])


def fill(path, leaving):
    """Take all the free space but for so many bytes."""
    with path.open("wb") as ballast:
        space = os.fstatvfs(ballast.fileno())
        os.posix_fallocate(ballast.fileno(), 0, space.f_bavail * space.f_frsize - leaving)


class PostgresOnSmallDisk(Postgres):
    def __init__(self, stack):
        super().__init__(docker=False)
        self._stack = stack

    def prepare(self):
        self._stack.enter_context(shared_disk(self.directory, DISK))
        return super().prepare()


@pytest.fixture(params=["postgres", "turso"])
def place(request, tmp_path):
    """A backend, its URL, the folder of its disk, and what a supervisor does for its server."""
    with ExitStack() as stack:
        if request.param == "turso":
            stack.enter_context(shared_disk(tmp_path, DISK))
            yield "turso", f"file:{tmp_path}/world.db", tmp_path, lambda: None
            return
        with running(PostgresOnSmallDisk(stack)) as server:
            # Postgres stops if it cannot write its log.
            yield "postgres", server.url, server.directory, server.start
    with suppress(OSError):
        server.directory.rmdir()


async def test_a_worker_goes_on_when_there_is_room_again(place, caplog):
    backend, url, disk, restart_if_stopped = place
    effects.clear()
    async with Runtime(job, world=open_world(backend, url=url), poll=0.05, lease=60) as runtime:
        runs = [await runtime.start(job, str(number)) for number in range(RUNS)]
        for run in runs:
            await reaches(run, "waiting")
        fill(disk / "ballast", leaving=2_000_000)
        acknowledged = []
        with suppress(Unavailable), outage_limit(0.5):
            for run in runs:
                await run.signal("go", key="go")
                acknowledged.append(run)
        await until(lambda: "The worker waits for its storage" in caplog.text)
        assert acknowledged
        assert 0 < effects.total() < RUNS * STEPS

        (disk / "ballast").unlink()
        await asyncio.to_thread(restart_if_stopped)
        for run in runs[len(acknowledged) :]:
            await run.signal("go", key="go")
        assert [await run.result(90) for run in runs] == [400_000 * STEPS] * RUNS
        assert (await runtime.find_damage()).damaged == {}
    assert (len(effects), set(effects.values())) == (RUNS * STEPS, {1})
