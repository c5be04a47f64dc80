"""`durable-world start` and `send`, which are killed at each fault and then given again."""

import asyncio
import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager

from tests.torture.features.effects import UNHELD, gate_of
from tests.torture.features.kind import Kind
from tests.torture.features.shop import cashier, order
from tests.torture.features.verdict import judge_charge


class _Command(Kind):
    def words(self, job):
        raise NotImplementedError

    async def do(self, client, job):
        words = [*self.words(job), "--wait"]
        if not job.endswith(f"-{UNHELD}"):
            gate = gate_of(client.folder, job)
            with _running(client.folder, words) as (process, _):
                while process.poll() is None and not gate.exists():
                    await asyncio.sleep(0.05)
        while True:
            with _running(client.folder, words) as (process, output):
                while process.poll() is None:
                    await asyncio.sleep(0.05)
                if process.returncode == 0:
                    output.seek(0)
                    return {"result": output.read()}

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)


class Start(_Command):
    def definitions(self):
        return [order]

    def words(self, job):
        return ["start", "order", json.dumps(job), "--id", job]


class Send(_Command):
    def definitions(self):
        return [cashier]

    def words(self, job):
        return ["send", job, job, "--agent", "cashier", "--key", job]


@contextmanager
def _running(folder, words):
    """Yield the command's process and the file of its output. It is killed when the block ends."""
    command = [sys.executable, "-m", "tests.torture.features.command", *words]
    with (
        tempfile.TemporaryFile("w+") as output,
        (folder / "commands.log").open("a") as errors,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=errors) as process,
    ):
        try:
            yield process, output
        finally:
            process.kill()
