"""A disk that is really full loses nothing acknowledged, and a worker goes on when there is room.

The test runs this file as a script, in a mount namespace of its own with a small tmpfs.
"""

import asyncio
import itertools
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from backends import open_world
from harness import Runtime, step, wait_for_signal, workflow
from tests.support.disks import on_a_private_disk
from tests.support.processes import ROOT
from tests.support.waiting import until
from world import NewMessage, NewRun, RunQuery, Unavailable

RUNS = 5
STEPS = 6

effects = Counter()
gate = asyncio.Event()


@step(replay="safe")
async def work(name: str, number: int) -> str:
    if number == STEPS // 2:
        await gate.wait()
    effects[name, number] += 1
    # It does not fit in what is left of a block, even compressed.
    return os.urandom(6000).hex()


@workflow
async def job(name: str) -> int:
    return sum([len(await work(name, number)) for number in range(STEPS)])


@workflow
async def waiter() -> str:
    return await wait_for_signal("go")


def watch_for_refusals(world):
    """Return the set that collects the uids of the runs whose events the disk refuses."""
    refused, append = set(), world.store.append

    async def watched(group):
        outcomes = await append(group)
        refused.update(
            batch.lease.uid for batch, error in zip(group, outcomes, strict=True) if error
        )
        return outcomes

    world.store.append = watched
    return refused


def fill(ballast):
    """Use up every block, and then every inode."""
    ballast.mkdir()
    with suppress(OSError), (ballast / "blocks").open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
    with suppress(OSError):
        for number in itertools.count():
            (ballast / str(number)).touch()
    space = os.statvfs(ballast)
    assert space.f_bavail == space.f_favail == 0


async def send_until_refused(world, uid):
    """Return the keys that were acknowledged. The last block of the log takes a few."""
    keys = []
    with suppress(Unavailable):
        for key in map(str, itertools.count()):
            await world.queue.send(uid, NewMessage(key, "digest", b"message"))
            keys.append(key)
    return keys


async def main(disk):
    def local():
        return open_world("local", data_dir=disk / "data", namespace="default")

    world = local()
    async with Runtime(job, waiter, world=world, lease=60, poll=0.05) as runtime:
        refused = watch_for_refusals(world)
        first = NewMessage("first", "digest", b"message")
        mailbox = (await world.runs.create(NewRun("mailbox", "none", "new", message=first))).run
        parked = await runtime.start(waiter, id="parked")
        jobs = [await runtime.start(job, str(name), id=str(name)) for name in range(RUNS)]
        await until(lambda: len(effects) == RUNS * STEPS // 2)
        await until(lambda: _is_parked(world))
        fill(disk / "ballast")
        gate.set()
        keys = await send_until_refused(world, mailbox.uid)
        assert keys
        with pytest.raises(Unavailable, match="No space"):
            await world.runs.create(NewRun("refused", "none", "new"))
        await until(lambda: len(refused) == RUNS)

        async with local() as reader:
            assert [each.key for each in await reader.queue.inbox(mailbox.uid)] == ["first", *keys]
            unfinished = await reader.runs.list(RunQuery(statuses=["running"]))
            assert len(unfinished.runs) == RUNS

        shutil.rmtree(disk / "ballast")
        await parked.signal("go", "woken")
        assert await parked.result(60) == "woken"
        assert [await each.result(60) for each in jobs] == [STEPS * 12_000] * RUNS
        await world.queue.send(mailbox.uid, NewMessage("last", "digest", b"message"))
    assert set(effects.values()) == {1}
    assert len(effects) == RUNS * STEPS
    async with local() as reader:
        inbox = await reader.queue.inbox(mailbox.uid)
        assert [each.key for each in inbox] == ["first", *keys, "last"]
        assert len((await reader.runs.list(RunQuery(statuses=["completed"]))).runs) == RUNS + 1
        assert (await reader.runs.create(NewRun("refused", "none", "new"))).new


async def _is_parked(world):
    run = await world.runs.get("parked")
    return run.status == "waiting" and not run.held


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs a mount namespace")
def test_a_worker_loses_nothing_on_a_full_disk_and_goes_on_afterwards(tmp_path):
    disk = on_a_private_disk(tmp_path, "size=2m,nr_inodes=1000")
    module = "tests.backends.test_local_full_disk"
    command = [*disk, sys.executable, "-m", module, tmp_path]
    ended = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False
    )
    assert ended.returncode == 0, ended.stderr


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
