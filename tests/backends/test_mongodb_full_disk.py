"""A server whose filesystem really fills up."""

import asyncio
import random
import subprocess
from pathlib import Path

import pytest

from conformance.servers import MongoDB, running
from conformance.servers.server import CannotStart, user_arguments
from tests.backends.mongodb_support import leased, log, mongodb
from tests.backends.test_failover import survives
from tests.support.disks import on_a_private_disk
from tests.support.waiting import until
from world import Batch, Unavailable

pytestmark = pytest.mark.slow


class OnASmallDisk(MongoDB):
    """A server whose data is on a tmpfs. The mount is private, and ends with the test process."""

    def __init__(self):
        journal = "--wiredTigerEngineConfigString=log=(file_max=2MB,prealloc=false)"
        super().__init__(options=[journal], docker=False)

    def _program(self):
        self._disk = self.directory / "disk"
        self._inside("mkdir", self._disk).check_returncode()
        self._holder = subprocess.Popen(
            [*on_a_private_disk(self._disk, "size=64m"), "sh", "-c", "echo mounted && exec cat"],
            cwd=self.directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **user_arguments(),
        )
        if not self._holder.stdout.readline():
            self._holder.communicate()
            raise CannotStart("This machine lets no user mount a tmpfs.")
        disk = f"/proc/{self._holder.pid}/root{self._disk}"
        self._ballast = Path(disk, "ballast")
        enter = ["nsenter", f"--target={self._holder.pid}", "--user", "--mount"]
        inside = ["env", f"--chdir={self._disk}"]
        return [*enter, "--preserve-credentials", *inside, *super()._program()]

    def _inside(self, *command):
        return subprocess.run(command, capture_output=True, text=True, **user_arguments())

    def fill(self):
        done = self._inside("dd", "if=/dev/zero", f"of={self._ballast}", "bs=4096")
        assert "No space left" in done.stderr

    def free(self):
        self._inside("rm", self._ballast).check_returncode()

    def __exit__(self, *exc_info):
        super().__exit__(*exc_info)
        self._holder.communicate()


async def test_a_full_disk_loses_nothing_acknowledged_and_work_resumes_when_space_returns():
    acknowledged = []

    async def fill_and_free():
        lease = await leased(world, "writer")
        with pytest.raises(Unavailable):
            for seq in range(10_000):
                if seq == 20:
                    await asyncio.to_thread(server.fill)
                payload = random.Random(seq).randbytes((100, 4000, 20_000)[seq % 3])
                await world.events.append(Batch(lease, seq, [payload]))
                acknowledged.append(payload)
        # MongoDB ends itself when it cannot write its journal, so it needs a restart.
        await until(lambda: "No space left on device" in server._runner.log())
        await until(lambda: not server._runner.is_running())
        await asyncio.to_thread(server.free)
        await asyncio.to_thread(server.start)
        await until(answers)
        await world.events.append(Batch(lease, seq, [payload]))
        assert await log(world, lease.uid) == [*acknowledged, payload]

    async def answers():
        [outcome] = await asyncio.gather(world.runs.get("writer"), return_exceptions=True)
        return not isinstance(outcome, Unavailable)

    with running(OnASmallDisk()) as server:
        world = mongodb(server.url)
        await survives(world, fill_and_free)
