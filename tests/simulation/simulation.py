"""One seed's story: work under faults, calm until all of it ends, three days with no worker, and an
audit.
"""

import asyncio
import gc
import logging
import math
import random
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from backends import memory
from harness.agents import driver as session_driver
from harness.engine import cache, folding, writer
from harness.errors import logger
from harness.runs.lifecycle import FINISHED
from tests.simulation import app
from tests.simulation.audit import audit
from tests.simulation.clients import Clients
from tests.simulation.cluster import Cluster
from tests.simulation.loop import Spinning, VirtualLoop
from tests.simulation.network import Network
from tests.simulation.outside import Outside
from tests.simulation.storage import Storage
from tests.simulation.trace import Promise, Trace
from tests.simulation.vigil import Vigil, is_vigil

PATIENCE = 60
"""Seconds of calm in which everything must end."""

KNOBS = [
    (folding, "SNAPSHOT_EVERY", 4),
    (writer, "MAX_BATCH", 2),
    (cache, "MAX_RUNS", 1),
    (session_driver, "CHUNK_GRACE_MS", 200),
    (session_driver, "MAX_STREAMS", 1),
]
"""Some seeds shrink these limits, so that short runs take the paths of long ones."""


@dataclass(frozen=True)
class Report:
    trace: Trace
    counts: Counter
    """Faults by kind, and stored events by type."""

    @property
    def violation(self):
        return self.trace.violation


def simulate(seed):
    return _Simulation(seed).run()


class _Simulation:
    def __init__(self, seed):
        self._rng = rng = random.Random(seed)
        self._loop = loop = VirtualLoop(self._on_error)
        self._trace = trace = Trace(loop)
        self._storage = Storage(loop, trace)
        self._network = Network(loop, trace, self._storage, rng)
        self._outside = Outside(trace, self._storage, rng)
        self._cluster = Cluster(self._network, self._outside)
        self._clients = Clients(loop, self._cluster, self._outside)

    def run(self):
        with self._isolated():
            try:
                self._loop.run(self._story(), lambda: self._trace.is_closed)
            except Spinning as error:
                self._trace.fail(Promise.FREE_WAITING, f"{error} is in a busy loop")
            finally:
                self._trace.is_closed = True
                self._loop.unwind()
        stored = Counter(record.type for log in self._storage.logs.values() for record in log)
        return Report(self._trace, self._network.faults + stored)

    async def _story(self):
        clients, cluster = self._clients, self._cluster
        vigil = Vigil(clients, cluster, self._outside)
        async with clients.runtime:
            for _ in range(self._rng.randint(2, 3)):
                cluster.start()
            clients.begin()
            clients.spawn("vigil", vigil.begin)
            await cluster.storm(self._rng.uniform(2, 7))

            self._trace.note("The faults stop.")
            self._start_spare()
            await self._until_no(lambda: self._unfinished(but=is_vigil), Promise.NOT_STRANDED)
            await self._until_no(
                lambda: vigil.holdings() + self._unfinished_vigil(), Promise.FREE_WAITING
            )

            self._trace.note("The long wait.")
            cluster.kill_all()
            self._storage.spare_since = math.inf
            await vigil.end("vigil")
            await asyncio.sleep(app.LONG_WAIT.total_seconds())
            self._start_spare()
            await self._until_no(self._unfinished, Promise.NOT_STRANDED)
            cluster.kill_all()
            await audit(clients, self._outside)

    def _start_spare(self):
        self._cluster.start(concurrency=100)
        self._storage.spare_since = self._loop.now

    async def _until_no(self, trouble, promise):
        deadline = self._loop.now + PATIENCE
        while found := trouble():
            if self._loop.now > deadline:
                self._trace.fail(promise, f"after {PATIENCE} s of calm, {'; '.join(found)}")
            await asyncio.sleep(0.1 + self._rng.random() / 10)

    def _is_active(self, run):
        return run.held or (run.due_at or math.inf) < (self._loop.clock() + PATIENCE) * 1000

    def _unfinished(self, but=lambda run: False):
        found = [
            f"{run.id} is {run.status}"
            for run in self._storage.runs()
            if not but(run)
            if self._is_active(run)
            or run.status not in (*FINISHED, "idle")
            or run.acknowledged < run.inbox_length
        ]
        return found + [f"the client waits in {name}" for name in self._clients.waiting()]

    def _unfinished_vigil(self):
        return [f"{run.id} is due" for run in self._storage.runs() if self._is_active(run)]

    def _on_error(self, context):
        self._trace.fail(Promise.NO_ERRORS, f"{context['message']}: {context.get('exception')!r}")

    def _on_log(self, record):
        """A filter that lets nothing through to the real handlers."""
        self._trace.note("logs", message := record.getMessage())
        # The application's own tools raise on purpose, and that is logged with its traceback.
        is_unexpected = record.exc_info and not record.msg.startswith("The %s %r raised in the run")
        self._trace.require(
            record.levelno < logging.ERROR and not is_unexpected, Promise.NO_ERRORS, message
        )
        return False

    @contextmanager
    def _isolated(self):
        """Take away what differs between processes: uids, the logging level, and when the collector
        runs.
        """
        uids = SimpleNamespace(uuid4=lambda: uuid.UUID(int=self._rng.getrandbits(128)))
        with ExitStack() as stack:
            stack.enter_context(patch.object(memory, "uuid", uids))
            for module, name, value in KNOBS:
                if self._rng.random() < 0.3:
                    self._trace.note(name, "=", value)
                    stack.enter_context(patch.object(module, name, value))
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
            stack.enter_context(patch.object(logger, "filters", [self._on_log]))
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            yield
