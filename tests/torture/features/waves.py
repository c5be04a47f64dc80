"""Jobs of every kind start in waves. Once they have stopped at their points, a fault strikes."""

import asyncio
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import httpx2

from harness import RunFailed
from tests.support.waiting import until
from tests.torture.app import LEASE
from tests.torture.features import jobs
from tests.torture.features.client import Client
from tests.torture.features.effects import POINTS, UNHELD, gate_of, gates_in, kind_of
from tests.torture.features.verdict import judge
from tests.torture.fleet import SIZE
from tests.torture.rig import open_rig

PATIENCE = 240
"""A job that has not ended this many seconds after its start is stranded."""
QUIET_SECONDS = 45
"""If no further job has stopped for this long, the fault strikes without the rest."""
HEAVY_LEASE = 8.0
LASTING_LEASE = 40.0
APP = "tests.torture.features.app"


async def torture_features(
    backend, folder, waves, seed, *, kinds=jobs.KINDS, enter_server=lambda server: server
):
    """The first wave's fault kills every worker. The later waves get each fault in turn.

    Of `kinds`, those that the backend cannot do are left out.
    """
    lease = _lease_for(kinds, waves)
    kinds = jobs.load(kinds, backend)
    headers = {"accept": "application/json, text/event-stream"}
    with _surroundings(kinds, folder, lease) as variables:
        async with (
            asyncio.timeout(120 + waves * PATIENCE),
            open_rig(backend, folder, seed, enter_server, APP, variables, lease) as rig,
            httpx2.AsyncClient(trust_env=False, timeout=20, headers=headers) as http,
        ):
            return await _Waves(rig, kinds, Client(rig, folder, http)).run(waves)


def _lease_for(kinds, waves):
    if waves == 1:
        # No fault has to outlast it, so no job need lose one by accident, and miss its point.
        return LASTING_LEASE
    if jobs.HEAVY.keys() & kinds:
        # On a busy machine, these can keep a worker from renewing a short one.
        return HEAVY_LEASE
    return LEASE


@contextmanager
def _surroundings(kinds, folder, lease):
    """Yield the workers' variables."""
    gates_in(folder).mkdir()
    with ExitStack() as stack:
        # Killed workers leave their sandboxes here. The path must be short enough for a socket's.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        variables = {"KINDS": " ".join(kinds), "LEASE": lease, "TMPDIR": scratch}
        for kind in kinds.values():
            variables |= stack.enter_context(kind.surroundings(folder))
        yield variables


class _Waves:
    def __init__(self, rig, kinds, client):
        self._rig = rig
        self._kinds = kinds
        self._client = client
        self._outcomes = {}
        """What the client was given for each job, or None if that did not end well."""

    async def run(self, waves):
        rig, began, deck = self._rig, time.monotonic(), [self._kill_all]
        for kind in self._kinds.values():
            await kind.prepare(self._client)
        for wave in range(waves):
            deck = deck or rig.chance.sample(rig.faults, len(rig.faults))
            await self._wave(wave, deck.pop())
        ended = {job: outcome for job, outcome in self._outcomes.items() if outcome is not None}
        for job, outcome in ended.items():
            outcome |= await self._kinds[kind_of(job)].read_back(self._client, job)
        results = [outcome["result"] for outcome in ended.values()]
        rig.report.figures |= {
            "jobs": len(self._outcomes),
            "jobs that stopped at their points": len(self._holders()),
            "`never` calls possibly ran": sum("possibly ran" in str(each) for each in results),
            "seconds": round(time.monotonic() - began),
        }
        rig.report.offenders = judge(self._kinds, rig.fleet.effects(), self._outcomes)
        rig.report.offenders["workers that died unaided"] = rig.fleet.deaths
        return rig.report

    def _holders(self):
        """Return the worker in which each job last stopped, or None if it stopped in the client."""
        held = (each for each in self._rig.fleet.effects() if each["name"] == "held")
        return dict.fromkeys(self._client.held) | {each["job"]: each["pid"] for each in held}

    async def _wave(self, wave, strike):
        rig = self._rig
        await until(lambda: len(rig.fleet.serving()) == SIZE, PATIENCE)
        tasks = self._begin(wave, POINTS)
        await self._wait_for_stops(tasks)
        load = Counter(pid for job, pid in self._holders().items() if job in tasks)
        busiest = max(rig.fleet.serving(), key=load.__getitem__)
        tasks |= self._begin(wave, [UNHELD])
        await asyncio.sleep(rig.chance.uniform(0, 0.3))
        # A kill is over at once. The other faults go on while the jobs try to store their results.
        striking = rig.tasks.create_task(strike(busiest))
        await asyncio.sleep(0.05)
        gate_of(self._client.folder, min(tasks)).touch()
        await asyncio.wait([striking, *tasks.values()])

    async def _wait_for_stops(self, tasks):
        """Runs that have lost several leases are retried one at a time, so not all can stop."""
        fewest, since = len(tasks), time.monotonic()
        while fewest and time.monotonic() < since + QUIET_SECONDS:
            await asyncio.sleep(0.05)
            moving = sum(not tasks[job].done() for job in tasks.keys() - self._holders().keys())
            if moving < fewest:
                fewest, since = moving, time.monotonic()

    async def _kill_all(self, busiest):
        for pid in self._rig.fleet.serving():
            await self._rig.kill(pid)
        if self._rig.lease == LASTING_LEASE:
            await self._rig.end_leases()

    def _begin(self, wave, points):
        names = [f"{kind}-{wave}-{point}" for kind in self._kinds for point in points]
        return {job: self._rig.tasks.create_task(self._do(job)) for job in names}

    async def _do(self, job):
        self._outcomes[job] = None
        try:
            async with asyncio.timeout(PATIENCE):
                self._outcomes[job] = await self._kinds[kind_of(job)].do(self._client, job)
        except (TimeoutError, RunFailed) as error:
            with (self._client.folder / "failures.log").open("a") as log:
                print(job, repr(error), file=log)
