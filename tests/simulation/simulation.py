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
from harness.client import erasing
from harness.engine import cache, folding, gate, writer
from harness.errors import logger
from harness.flow import store as ledger_store
from harness.runs import keys, leasing
from harness.runs import storage as run_storage
from harness.runs.lifecycle import FINISHED
from harness.transfer import into_world, out_of_world
from harness.worker import intake
from tests.simulation import app
from tests.simulation.audit import audit
from tests.simulation.clients import Clients
from tests.simulation.cluster import Cluster
from tests.simulation.loop import Spinning, VirtualLoop
from tests.simulation.network import Network
from tests.simulation.outside import Outside
from tests.simulation.scenes import Scenes
from tests.simulation.storage import LEASE, POISON, Storage
from tests.simulation.stories import STORIES
from tests.simulation.tenants import Tenants
from tests.simulation.trace import Promise, Trace
from tests.simulation.vigil import Vigil, is_vigil

CORE = "core"
"""The story that is told here. The others, in `stories`, each have an application of their own."""

PATIENCE = 60
"""Seconds of calm in which everything must end. The hourly recheck of limits comes too late."""

RAISED_ON_PURPOSE = ("The %s %r raised in the run", "approval= of the tool %r raised")

KNOBS = [
    (folding, "SNAPSHOT_EVERY", 4),
    (writer, "MAX_BATCH", 2),
    (cache, "MAX_RUNS", 1),
    (session_driver, "CHUNK_GRACE_MS", 200),
    (session_driver, "MAX_STREAMS", 1),
    # It is below zero to offset the allowance for each ticket.
    (ledger_store, "_LEAST_BYTES", -4000),
    (ledger_store, "_CHANGES_A_CHUNK", 2),
    (gate, "_MAX_ASKED", 1),
    (intake, "_BATCH", 2),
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


def simulate(seed, story=CORE):
    return _Simulation(seed, STORIES.get(story)).run()


class _Simulation:
    def __init__(self, seed, story):
        self._rng = rng = random.Random(seed)
        self._loop = loop = VirtualLoop(self._on_error)
        self._trace = trace = Trace(loop)
        self._storage = Storage(loop, trace)
        self._network = Network(loop, trace, self._storage, rng)
        self._outside = Outside(loop, trace, self._storage, rng, story is None)
        self._cluster = Cluster(self._network, self._outside, story)
        self._clients = Clients(loop, self._cluster, self._outside)
        self._play = self._core_story
        if story is not None:
            parts = loop, self._cluster, self._clients, self._outside, self._until_no
            self._outside.story = story(*parts)
            self._play = self._outside.story.play

    def run(self):
        with self._isolated():
            try:
                self._loop.run(self._play(), lambda: self._trace.is_closed)
            except Spinning as error:
                self._trace.fail(Promise.FREE_WAITING, f"{error} is in a busy loop")
            finally:
                self._trace.is_closed = True
                self._loop.unwind()
        stored = Counter(record.type for log in self._storage.logs.values() for record in log)
        stored["ledger rewrite"] = max(0, self._storage.ledger_stream() - 1)
        stored["seed with limits" if self._outside.has_limits else "seed without limits"] = 1
        return Report(self._trace, self._network.faults + stored + self._outside.meters.counts)

    async def _core_story(self):
        clients, cluster = self._clients, self._cluster
        vigil = Vigil(clients, cluster, self._outside)
        async with clients.runtime:
            for _ in range(self._rng.randint(2, 3)):
                cluster.start()
            clients.begin()
            Tenants(clients, cluster, self._outside).begin()
            clients.spawn("vigil", vigil.begin)
            await cluster.storm(self._rng.uniform(2, 7))

            self._trace.note("The faults stop.")
            cluster.start_spare()
            await self._until_no(lambda: self._unfinished(but=is_vigil), Promise.NOT_STRANDED)
            await self._until_no(
                lambda: vigil.holdings() + self._unfinished_vigil(), Promise.FREE_WAITING
            )
            await self._until_no(self._leaked_tickets, Promise.EMPTY_LEDGER)
            self._storage.spare_since = math.inf
            if self._outside.has_limits:
                await Scenes(self._loop, clients, cluster, self._outside, self._until_no).play_one()
                await self._until_no(self._leaked_tickets, Promise.EMPTY_LEDGER)

            self._trace.note("The long wait.")
            cluster.kill_all()
            await vigil.end("vigil")
            await asyncio.sleep(app.LONG_WAIT.total_seconds())
            cluster.start_spare()
            await self._until_no(self._unfinished, Promise.NOT_STRANDED)
            await self._until_no(
                lambda: list(map(str, self._storage.tickets())), Promise.EMPTY_LEDGER
            )
            cluster.kill_all()
            await audit(clients, self._outside)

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
            or run.status not in (("blocked",) if run.id == POISON else (*FINISHED, "idle"))
            or (run.acknowledged < run.inbox_length and run.id != POISON)
        ]
        return found + [f"the client waits in {name}" for name in self._clients.waiting()]

    def _leaked_tickets(self):
        """A dead worker's grant may stay a while if it keeps nobody waiting. Nothing else may."""
        return [
            str(ticket)
            for ticket in self._storage.tickets()
            if not ticket.is_granted
            or not self._storage.leased_to[ticket.run_id, ticket.token].is_dead
        ]

    def _unfinished_vigil(self):
        return [f"{run.id} is due" for run in self._storage.runs() if self._is_active(run)]

    def _on_error(self, context):
        self._trace.fail(Promise.NO_ERRORS, f"{context['message']}: {context.get('exception')!r}")

    def _on_log(self, record):
        """A filter that lets nothing through to the real handlers."""
        self._trace.note("logs", message := record.getMessage())
        # The application's own functions raise on purpose, and that is logged with its traceback.
        is_unexpected = record.exc_info and not record.msg.startswith(RAISED_ON_PURPOSE)
        # A repeated append does not recognise its own events once one of them is damaged.
        is_of_damage = any(repr(id) in message for id in self._storage.blockable)
        story = self._outside.story
        is_expected = story is not None and any(each in message for each in story.expected_errors)
        is_error = record.levelno >= logging.ERROR and not (is_of_damage or is_expected)
        self._trace.require(not (is_error or is_unexpected), Promise.NO_ERRORS, message)
        return False

    @contextmanager
    def _isolated(self):
        """Take away what differs between processes: uids, the time, the logging level, the warnings
        that were given already, and when the collector runs.
        """
        run_storage._warn_of_outage.cache_clear()
        uids = SimpleNamespace(uuid4=lambda: uuid.UUID(int=self._rng.getrandbits(128)))
        wall_clock = SimpleNamespace(time=self._loop.clock)
        with ExitStack() as stack:
            stack.enter_context(patch.object(memory, "uuid", uids))
            for module in (into_world, out_of_world):
                stack.enter_context(patch.object(module, "time", wall_clock))
            # A client's leases and its lock are as short as a worker's, so the same waits apply.
            stack.enter_context(patch.object(keys, "LEASE_MS", int(LEASE * 1000)))
            stack.enter_context(patch.object(erasing, "LEASE_MS", int(LEASE * 500)))
            stack.enter_context(patch.object(leasing, "LEASE_MS", int(LEASE * 1000)))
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
