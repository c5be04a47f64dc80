"""A database, a fleet of workers and a client, with the faults that can be done to them."""

import asyncio
import os
import random
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from unittest.mock import patch

from harness import Runtime
from tests.support.processes import clean_environment
from tests.support.waiting import until
from tests.torture.app import LEASE
from tests.torture.fleet import SIZE, Fleet
from tests.torture.storage import holds_data, storage_for
from world import Lease, LeaseLost, Release


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    figures: dict = field(default_factory=dict)
    offenders: dict = field(default_factory=dict)

    @property
    def violations(self):
        return {name: found for name, found in self.offenders.items() if found}


@asynccontextmanager
async def open_rig(backend, folder, seed, enter_server, app, variables=(), lease=LEASE):
    """Yield the rig once all its workers, which run the module `app`, are serving.

    Only the workers get `variables`.
    """
    async with storage_for(backend, folder, enter_server) as storage:
        with (
            patch.dict(os.environ, clean_environment(**storage.variables), clear=True),
            closing(Fleet(folder, storage.variables | dict(variables), app)) as fleet,
        ):
            async with Runtime(worker=False) as client, asyncio.TaskGroup() as tasks:
                supervisor = tasks.create_task(fleet.supervise())
                await until(lambda: len(fleet.serving()) == SIZE, 120)
                rig = Rig(storage, fleet, client, tasks, random.Random(seed), lease)
                yield rig
                supervisor.cancel()
        if len(storage.servers) > 1:
            rig.report.figures["shards that hold data"] = sum(map(holds_data, storage.servers))


class Rig:
    def __init__(self, storage, fleet, client, tasks, chance, lease):
        self.fleet = fleet
        self.client = client
        self.tasks = tasks
        self.chance = chance
        self.report = Report()
        self.faults = [self.kill, self.pause]
        """Each takes the id of a worker's process, which those that strike the database ignore."""
        # So one round of the faults kills each shard of a cluster in turn.
        self.faults += [partial(self.restart, server) for server in storage.servers]
        if storage.proxy:
            self.faults.append(self.cut)
        self._storage = storage
        self.lease = lease

    async def kill(self, pid):
        self.fleet.kill(pid)
        self.report.faults["SIGKILL"] += 1

    async def end_leases(self):
        """Spare the next workers the wait for the leases of the dead ones."""
        world = self.client.world
        # A claim that was on its way may yet land. If it is missed, its lease has to run out.
        await asyncio.sleep(0.2)
        runs = await self.client.list(limit=None)
        for run in await asyncio.gather(*(world.runs.get(each.id) for each in runs)):
            if run.held:
                with suppress(LeaseLost):
                    await world.queue.release(Lease(run.uid, run.token), Release(0, delay_ms=0))

    async def pause(self, pid):
        self.tasks.create_task(self.fleet.pause(pid, self.lease * self.chance.uniform(1.2, 2)))
        await until(lambda: pid in self.fleet.stopped)
        self.report.faults["SIGSTOP past the lease"] += 1

    async def restart(self, server, pid):
        await asyncio.to_thread(server.kill)
        await asyncio.sleep(self.chance.uniform(0, self.lease))
        await asyncio.to_thread(server.start)
        if len(self._storage.servers) > 1:
            self.report.faults["shard killed"] += 1
        else:
            self.report.faults["database killed"] += 1

    async def cut(self, pid):
        self.report.faults["connections cut"] += await self._storage.proxy.cut()
        self.report.faults["replies swallowed"] = self._storage.proxy.lost_replies
