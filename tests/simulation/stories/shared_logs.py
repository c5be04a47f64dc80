"""Processes race to append to one shared log, and discard its start. Some die in mid-write."""

import asyncio

from harness.drivers import SharedLogs
from tests.simulation.clients import insist
from tests.simulation.loop import Process
from tests.simulation.stories.story import Story
from tests.simulation.stories.values import collect
from tests.simulation.trace import Promise
from world import Unavailable

LOG = "shared"


def _logs_of(runtime):
    logs = SharedLogs(runtime.world, "simulated", encryption_keys="")
    # Its own has the real clock and random ids.
    logs._storage = runtime._storage
    return logs


class SharedLogWriters(Story):
    served = (collect,)
    """A shared log needs no worker. These have nothing to do, and must leave it alone."""

    def begin(self):
        self._entries = {}
        """What a writer or a reader was told is at each position."""
        self._refused = set()
        self._discardable = 0
        for number in range(3):
            self.clients.spawn(f"writer-{number}", self._supervise)

    async def _supervise(self, name):
        process = Process(self.loop, name)
        writing = process.spawn(self._write(self.cluster.runtime(process, worker=False)))
        lifetime = None
        if self.chance(0.3):
            lifetime = self.rng.random()
        await asyncio.wait([writing], timeout=lifetime)
        if writing.done():
            writing.result()
        else:
            process.is_dead = True
            self.cluster.count("writer killed", who=process)

    async def _write(self, runtime):
        async with runtime:
            logs = _logs_of(runtime)
            for _ in range(self.rng.randint(3, 6)):
                log = await insist(logs.create, LOG, {}, {})
                await self._read(log)
                await self.outside.take_time()
                await self._append(log)
                if self.chance(0.2):
                    until = self.rng.randint(0, log.length)
                    self._discardable = max(self._discardable, until)
                    await insist(log.discard, until, wait=False)

    async def _append(self, log):
        entry = self.outside.mark().encode()
        try:
            has_won = await log.append(log.length + 1, entry)
        except Unavailable:
            # The entry may or may not be stored.
            return
        if has_won:
            self._note(log.length + 1, entry)
        else:
            self.count("lost race")
            self._refused.add(entry)

    async def _read(self, log):
        detail = f"{log.discarded} entries are discarded, and {self._discardable} may be"
        self.require(log.discarded <= self._discardable, Promise.SHARED_LOG, detail)
        entries = await insist(log.read, log.discarded, log.length)
        for position, entry in enumerate(entries or (), log.discarded + 1):
            self._note(position, entry)

    def _note(self, position, entry):
        first = self._entries.setdefault(position, entry)
        detail = f"position {position} has {first} and {entry}"
        self.require(first == entry, Promise.SHARED_LOG, detail)

    async def audit(self):
        log = await _logs_of(self.runtime).create(LOG, {}, {})
        await self._read(log)
        entries = list(self._entries.values())
        is_whole = max(self._entries, default=0) <= log.length
        self.require(is_whole, Promise.SHARED_LOG, f"the log ends at {log.length}")
        is_right = len(set(entries)) == len(entries) and self._refused.isdisjoint(entries)
        detail = f"{entries} has a repeat, or one of the refused {sorted(self._refused)}"
        self.require(is_right, Promise.SHARED_LOG, detail)
