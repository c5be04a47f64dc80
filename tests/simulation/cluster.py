"""The workers, and what befalls them: crashes, pauses, restarts and outages."""

import asyncio
import math
from contextlib import contextmanager, nullcontext

from harness import Runtime
from harness.runs.labels import CRASHES
from tests.simulation import app, tenant_app
from tests.simulation.loop import PROCESS, Process
from tests.simulation.storage import LEASE, POISON, POLL
from tests.simulation.trace import Promise

MAX_POISONINGS = 6


class WorkerProcess(Process):
    runtime = None
    """Set while it serves."""
    stop = None


class Cluster:
    def __init__(self, network, outside, story=None):
        self.workers = []
        self.app = app.build(outside.has_limits)
        self.tenant_app = tenant_app.build(outside, outside.has_limits)
        self.count = network.count
        self._story = story
        self._spare = None
        self.network = network
        self._outside = outside
        self._loop = network.loop
        self._rng = rng = network.rng
        self._started = 0
        self._is_calm = False
        self._trip_rate = rng.choice([0, 0.01, 0.03, 0.08])
        # Crash points change how the engine groups its commits, so most seeds go without.
        self._crash_point = (
            (lambda boundary, name: self._trip(PROCESS.get())) if rng.random() < 0.25 else None
        )
        network.on_write = outside.on_effect = self._trip
        outside.on_poison = self._poison
        outside.storage.is_spare_closed = self._is_spare_closed

    def runtime(self, process, definitions=None, **options):
        options = {"encryption_keys": "", "clock": self._loop.clock, **options}
        if self._story is not None:
            definitions = definitions or self._story.definitions(self._rng)
            options["carry"] = self._story.carried
            options["encryption_keys"] = self._story.keys
            if options.get("worker", True):
                options["retention"] = self._story.retention
                options |= self._outside.story.worker_options()
        return Runtime(
            *(definitions or self.app.served + self.tenant_app.served),
            world=self.network.connect(process),
            lease=LEASE,
            poll=POLL,
            cached_workflows=self._rng.choice([0, 1, 1000]),
            ids=lambda: f"{self._rng.getrandbits(128):032x}",
            **options,
        )

    def start(self, concurrency=None, definitions=None):
        self._started += 1
        worker = WorkerProcess(self._loop, f"worker-{self._started}")
        worker.stop = asyncio.Event()
        runtime = self.runtime(
            worker,
            definitions,
            concurrency=concurrency or self._rng.choice([1, 2, 8]),
            grace=self._rng.choice([0, 0.05, 1]),
            deps=nullcontext(self._outside),
            crash_point=self._crash_point,
        )
        self.workers.append(worker)
        self.network.trace.note("boots", who=worker)
        worker.spawn(self._serve(worker, runtime))
        return worker

    def start_spare(self):
        self._spare = self.start(concurrency=100)
        self._outside.storage.spare_since = self._loop.now

    def _is_spare_closed(self):
        runtime = self._spare.runtime
        return runtime is not None and runtime._worker._slots.is_closed

    def _poison(self):
        """Kill the worker that is running. A supervisor replaces it, even in the calm."""
        worker, network = self._loop.process, self.network
        if worker.is_dead or network.trace.is_closed:
            return
        network.count("poisoning", who=worker)
        self.kill(worker)
        deaths = network.faults["poisoning"]
        network.trace.require(
            deaths <= MAX_POISONINGS, Promise.POISON, f"{POISON} has killed {deaths} workers"
        )
        if worker is self._spare:
            self._outside.storage.spare_since = math.inf
            network.later(0, self.start_spare)
        elif not worker.stop.is_set():
            network.later(self._rng.random(), self.start)

    def kill(self, worker):
        self.network.trace.note("dies", who=worker)
        worker.is_dead = True
        self.workers.remove(worker)
        del self.network.worlds[worker]

    def kill_all(self):
        for worker in list(self.workers):
            self.kill(worker)

    @contextmanager
    def truce(self):
        """No fault strikes within this block."""
        before = self._is_calm, self.network.fault_rate
        self._is_calm, self.network.fault_rate = True, 0
        yield
        self._is_calm, self.network.fault_rate = before

    async def storm(self, seconds):
        """Strike at random for this long.

        It ends with a crash, so that there are leases to wait out.
        """
        rng, network, end = self._rng, self.network, self._loop.now + seconds
        while self._loop.now < end:
            await asyncio.sleep(rng.expovariate(0.8))
            if self.workers and rng.random() < 0.75:
                self._strike(rng.choice(self.workers))
            elif rng.random() < 0.1:
                network.count("long outage")
                network.down_until[None] = self._loop.now + 25
                await asyncio.sleep(25)
                end += 25
            else:
                self._cut_off(None)
        self._is_calm, network.fault_rate = True, 0
        network.down_until.clear()
        if self.workers:
            self.kill(rng.choice(self.workers))

    async def _serve(self, worker, runtime):
        try:
            async with runtime:
                worker.runtime = runtime
                await worker.stop.wait()
                worker.runtime = None
        except Exception as error:
            self.network.trace.fail(Promise.NO_ERRORS, f"{worker.name} ends with {error!r}")
        if not worker.is_dead:
            self.kill(worker)

    def _trip(self, process, operation=None):
        """Next to a write or an effect is where a fault hurts most."""
        # Writes to other runs are few, and each opens a gap between two logs.
        rate = self._trip_rate * (4 if operation in ("send", "create") else 1)
        if not self._is_calm and process in self.workers and self._rng.random() < rate:
            self._strike(process)

    def _strike(self, worker):
        rng, network = self._rng, self.network
        fault = rng.choice(["crash", "crash", "pause", "pause", "restart", "outage"])
        if worker.is_paused or self._holds_an_unlucky_run(worker):
            return
        if fault == "outage":
            self._cut_off(worker)
            return
        network.count(fault, who=worker)
        if fault == "pause":
            worker.is_paused = True
            network.later(LEASE * rng.uniform(0.7, 2.5), worker.resume)
            return
        if not worker.stop.is_set():
            network.later(rng.random(), self._replace)
        if fault == "crash":
            self.kill(worker)
        else:
            worker.stop.set()

    def _holds_an_unlucky_run(self, worker):
        """Six faults in a row at one call rightly block any run, so the storm stops short."""
        storage = self._outside.storage
        return any(
            int(run.labels.get(CRASHES, 0)) >= MAX_POISONINGS - 1 and run.id != POISON
            for run in storage.runs()
            if run.held and storage.holders[run.id][0] is worker
        )

    def _replace(self):
        if not self._is_calm:
            self.start()

    def _cut_off(self, worker):
        self.network.count("outage", who=worker)
        self.network.down_until[worker] = self._loop.now + LEASE * self._rng.uniform(0.1, 1.5)
