"""Processes of the real 0.1.0 and of this code share one store, as they do during a deploy."""

import asyncio
import json
import subprocess
import sys
from collections import Counter

import pytest

from harness import Runtime
from tests.compatibility import deployed_app as app
from tests.support.processes import clean_environment
from tests.support.released import released_environment
from tests.support.waiting import events_of, reaches, until

pytestmark = pytest.mark.slow


class Deployment:
    """Starts the program as either release, on one store, and counts its effects."""

    def __init__(self, folder, variables):
        self._folder = folder
        self._effects = folder / "effects.jsonl"
        self._effects.touch()
        new = clean_environment(**variables, EFFECTS=str(self._effects))
        old = {**new, "PYTHONPATH": released_environment()["PYTHONPATH"]}
        self._environments = {"old": old, "new": new}
        self.processes = []

    def start(self, release, *arguments):
        command = [sys.executable, app.__file__, *map(str, arguments)]
        process = subprocess.Popen(
            command, env=self._environments[release], cwd=self._folder, stdout=subprocess.PIPE
        )
        self.processes.append(process)
        return process

    async def run(self, release, *arguments):
        process = self.start(release, *arguments)
        output, _ = await asyncio.to_thread(process.communicate, timeout=90)
        assert process.returncode == 0
        return output

    async def stop(self, worker):
        worker.terminate()
        await until(lambda: worker.poll() is not None)

    def effects(self):
        return [json.loads(line) for line in self._effects.read_text().split("\n")[:-1]]

    def counts(self):
        return Counter(effect["key"] for effect in self.effects())


@pytest.fixture
async def deployment(tmp_path, variables):
    deployment = Deployment(tmp_path, variables)
    try:
        # The store is one that 0.1.0 made.
        await deployment.run("old", "open")
        yield deployment
    finally:
        for process in deployment.processes:
            process.kill()
            process.communicate()


@pytest.fixture
async def operator(deployment):
    async with Runtime(*app.DEFINITIONS, worker=False, poll=0.05) as runtime:
        yield runtime


def expected_outcome(number):
    order = []
    for stage in range(app.STAGES):
        key = f"order-{number} {stage}"
        order += [f"stage {stage}", f"{key} a: 1.50", f"{key} b: 1.50", f"{key} shipped"]
    return {"order": order, "messages": 4 * (app.STAGES - 1), "counter": 10 * app.STAGES}


async def test_a_deploy_and_a_rollback_lose_nothing_and_run_nothing_twice(deployment, operator):
    async def kill_inside_a_step(worker, key):
        run = await operator.start(app.cut_off, key, id=key)
        await until(lambda: key in deployment.counts())
        worker.kill()
        return run

    async def shipped(stage):
        keys = {f"order-{number} {stage} shipped" for number in range(app.RUNS)}
        await until(lambda: keys <= set(deployment.counts()))

        async def all_shipments_ended():
            return not await operator.list(name="shipment", status=["running", "waiting"])

        await until(all_shipments_ended)

    old = deployment.start("old", "serve")
    await deployment.run("new", "stage", 0)
    await shipped(0)
    killed = [await kill_inside_a_step(old, "killed old")]

    new = deployment.start("new", "serve")
    await deployment.run("old", "stage", 1)
    await shipped(1)
    killed.append(await kill_inside_a_step(new, "killed new"))

    # The deploy is rolled back, so 0.1.0 alone goes on from what the new code wrote.
    old = deployment.start("old", "serve")
    await deployment.run("old", "stage", 2)
    assert [await run.result(60) for run in killed] == ["possibly ran"] * 2

    deployment.start("new", "serve")
    await deployment.run("new", "stage", 3)
    await deployment.stop(old)

    expected = [expected_outcome(number) for number in range(app.RUNS)]
    for release in ("old", "new"):
        assert json.loads(await deployment.run(release, "outcomes")) == expected
    counts = deployment.counts()
    assert set(counts.values()) == {1}
    assert len(counts) == app.RUNS * (3 * app.STAGES + app.STAGES - 1) + len(killed)
    assert {effect["is_new"] for effect in deployment.effects()} == {False, True}
    for info in await operator.list(limit=None):
        assert await events_of(await operator.inspect(info.id), "blocked") == []


async def test_an_old_worker_runs_nothing_of_a_run_that_it_cannot_read(deployment, operator):
    new = deployment.start("new", "serve")
    runs = [await operator.start(app.endless, 0), await operator.start(app.classy)]
    await until(lambda: {"endless 1", "classy"} <= set(deployment.counts()))
    for run in runs:
        await reaches(run, "waiting")
    await deployment.stop(new)
    before = deployment.counts()

    deployment.start("old", "serve")
    for run in runs:
        await run.signal("next")
        await reaches(run, "blocked")
    assert deployment.counts() == before

    # The old worker is still there, and competes for these runs.
    deployment.start("new", "serve")
    assert [await run.result(90) for run in runs] == [1, "classy Receipt"]
    assert deployment.counts() == before + Counter(["endless ended", "classy Receipt"])


async def test_a_reply_that_an_old_worker_cannot_take_in_is_not_lost(deployment, operator):
    deployment.start("old", "serve", "consultation")
    deployment.start("new", "serve", "adviser")
    run = await operator.start(app.consultation)
    await reaches(run, "blocked")
    assert deployment.counts() == {"advice": 1}

    deployment.start("new", "serve")
    assert await run.result(90) == "Refund it."
    assert deployment.counts() == {"advice": 1, "Refund it.": 1}
    assert (await run.usage()).usd > 0
