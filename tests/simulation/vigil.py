"""Runs that wait for days, through the faults and beyond: for a signal, a timer, a child or a
person.
"""

import asyncio

from harness.log.events import Input, Signal, Started
from harness.runs.ledger_run import LEDGER_ID
from tests.simulation import app
from tests.simulation.clients import insist
from tests.simulation.storage import POLL
from tests.simulation.trace import Promise
from world import DUE, run_topic

IDLE_TASKS = 5
"""A worker's main task, claimer, renewer, quarantine and search for blocked runs."""


def is_vigil(run):
    return run.id.startswith("vigil")


class Vigil:
    def __init__(self, clients, cluster, outside):
        self._clients = clients
        self._cluster = cluster
        self._outside = outside
        self._require = outside.trace.require
        self._is_workflow = outside.rng.random() < 0.6

    async def begin(self, id):
        runtime = self._clients.runtime
        if self._is_workflow:
            self._run = await insist(runtime.start, app.vigil, id=id)
            self._clients.acknowledge(id, Started)
        else:
            self._run, mark = (
                await insist(runtime.session, app.keeper, id=id),
                self._outside.mark(id),
            )
            await insist(self._run.send, mark, key=mark)
            self._clients.acknowledge(id, Input, mark)

    def holdings(self):
        """What is still held, when all other runs have ended."""
        held = [f"{run.id} is leased" for run in self._outside.storage.runs() if run.held]
        for worker in self._cluster.workers:
            if worker.runtime is None:
                held.append(f"{worker.name} is still stopping")
                continue
            if (tasks := len(worker.tasks())) > IDLE_TASKS:
                held.append(f"{worker.name} has {tasks} tasks")
            if set(worker.runtime.world.hints.topics()) - self._ledger_topics() != {DUE}:
                held.append(f"{worker.name} listens for a run")
            # A claim in flight reserves slots, so only a quiet moment shows none in use.
            if slots := worker.runtime._worker._slots.taken.total():
                held.append(f"{worker.name} has {slots} slots in use")
        return held

    def _ledger_topics(self):
        if not self._outside.has_limits:
            return set()
        return {run_topic(uid) for uid in self._outside.storage.uids_of(LEDGER_ID)}

    async def end(self, id):
        """With no worker left, answer the wait.

        A workflow then meets changed code, before the right code is back.
        """
        if not self._is_workflow:
            for request in await self._run.approvals():
                await self._clients.review(id, request, approves=True)
            return
        storage = self._outside.storage
        await self._run.signal("go", mark := self._outside.mark(id))
        self._clients.acknowledge(id, Signal, mark)
        storage.may_block = True
        self._cluster.start(definitions=[app.changed_vigil])
        await asyncio.sleep(POLL)
        has_guessed = (id, "changed") in self._outside.calls or storage.run(id).status != "blocked"
        self._require(
            not has_guessed, Promise.REPLAY, f"{id} went on with code that does not fit its log"
        )
        self._cluster.kill_all()
        storage.may_block = False
