"""The plot that all these stories share: work under faults, calm until it ends, and an audit."""

import math

from harness import current_call
from harness.runs.lifecycle import DATA, FINISHED
from tests.simulation.audit import check_calls, check_inputs
from tests.simulation.trace import Promise


def story():
    """Return the story that is being played, from the body of a call."""
    return current_call().deps.story


class Story:
    """A subclass names its definitions, starts its clients in `begin`, and adds to the audit."""

    served = ()
    carried = ()
    retention = None
    keys = ""
    expected_errors = ()
    """Parts of the errors that workers have a reason to log."""
    unwatched = ()
    """The names of the calls whose bodies do not report to the outside."""

    def __init__(self, loop, cluster, clients, outside, until_no):
        self.loop = loop
        self.cluster = cluster
        self.clients = clients
        self.runtime = clients.runtime
        self.outside = outside
        self.storage = outside.storage
        self.rng = outside.rng
        self.require = outside.trace.require
        self.until_no = until_no

    @classmethod
    def definitions(cls, rng):
        """Return what the next process is started with."""
        return cls.served

    def worker_options(self):
        """Return further arguments for the `Runtime` of the next worker."""
        return {}

    async def play(self):
        async with self.runtime:
            for _ in range(self.rng.randint(2, 3)):
                self.cluster.start()
            self.begin()
            await self.cluster.storm(self.rng.uniform(2, 7))
            self.outside.trace.note("The faults stop.")
            self.cluster.start_spare()
            await self.calm()
            self.cluster.kill_all()
            await self.audit()

    def begin(self):
        raise NotImplementedError

    async def calm(self):
        await self.until_no(self.unfinished, Promise.NOT_STRANDED)

    async def audit(self):
        check_inputs(self.clients.acknowledged, self.outside)
        for run in self.storage.runs():
            check_calls(run.id, self.outside, self.unwatched)

    def restart_with(self, *definitions):
        """Replace all workers by one that has nothing in its caches."""
        self.cluster.kill_all()
        self.storage.spare_since = math.inf
        self.cluster.start(concurrency=100, definitions=definitions)

    def unfinished(self):
        found = [f"{run.id} is {run.status}" for run in self.storage.runs() if self.is_open(run)]
        return found + self.waiting_clients()

    def waiting_clients(self):
        return [f"the client waits in {name}" for name in self.clients.waiting()]

    def is_open(self, run):
        if run.status == DATA:
            return False
        has_mail = run.acknowledged < run.inbox_length
        return run.held or has_mail or run.status not in (*FINISHED, "idle")

    def chance(self, probability):
        return self.rng.random() < probability

    def count(self, what):
        """Count something that shows that a check had work to do."""
        self.outside.meters.counts[what] += 1
