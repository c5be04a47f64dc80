"""One byte of the ledger of limits changes, so that it would forget a start that it has counted."""

import asyncio
import math
import re
from dataclasses import replace

from harness import Limit, current_call, step, workflow
from harness.runs.ledger_run import LEDGER_ID
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise

CAP = 3
ONE_START = re.compile(rb'(\["spend","\w+",[^,]+,|\["uses","\w+",[^,]+,\[\[\d+,)[1-9]\]')
"""An amount that was counted, as a change or a snapshot has it."""


@step(replay="safe")
async def draw() -> str:
    story().note_draw(current_call().run_id)
    return await outside().act("draw", "safe")


@step(replay="safe")
async def stroll() -> str:
    return await outside().act("stroll", "safe")


@workflow(limits=[Limit(starts=CAP, per=3600)])
async def rationed() -> None:
    await draw()


@workflow(name="rationed", limits=[Limit(starts=100, per=3600)])
async def plentiful() -> None:
    await draw()


@workflow
async def free() -> None:
    await stroll()


class DamagedLedger(Story):
    served = (rationed, free)
    expected_errors = ("does not match its checksum",)

    def begin(self):
        self.storage.has_limits = True
        self._drawn = set()
        self._allowed = CAP
        self._damaged = None
        for number in range(2):
            self.clients.spawn(f"rationed-{number}", self._start, rationed)
            self.clients.spawn(f"free-{number}", self._start, free)
        self.clients.spawn(LEDGER_ID, self._damage)

    def note_draw(self, id):
        self._drawn.add(id)
        detail = f"{sorted(self._drawn)} have started, under a cap of {CAP}"
        self.require(len(self._drawn) <= self._allowed, Promise.DAMAGE, detail)

    async def _start(self, id, definition):
        await insist(self.runtime.start, definition, id=id)

    async def _damage(self, id):
        while not self._places():
            await asyncio.sleep(0.05)
        chunks, index = self.rng.choice(self._places())
        payload = ONE_START.sub(rb"\g<1>0]", chunks[index].payload, count=1)
        self._damaged = chunks[index] = replace(chunks[index], payload=payload)
        self.cluster.count("damaged ledger", index + 1)

    def _streams(self):
        if not self.storage.ledger_stream():
            return []
        return self.storage.stored(LEDGER_ID).chunks.values()

    def _places(self):
        return [
            (chunks, index)
            for chunks in self._streams()
            for index, chunk in enumerate(chunks)
            if ONE_START.search(chunk.payload)
        ]

    async def calm(self):
        # Limited runs are meant to wait now, however many slots are free.
        self.storage.spare_since = math.inf
        await super().calm()
        self.restart_with(rationed, free)
        for number in range(2, 2 + CAP):
            await self._start(f"rationed-{number}", rationed)
        await self._start("free-late", free)
        await asyncio.sleep(5)
        await super().calm()
        await self._check_the_search()
        await self._delete_the_ledger()

    def is_open(self, run):
        return run.id.startswith("free") and super().is_open(run)

    async def _check_the_search(self):
        # A worker that had read the chunk before it changed may have replaced the stream since.
        due = [LEDGER_ID for chunks in self._streams() if self._damaged in chunks]
        if due:
            self.count("ledger refused")
        named = list((await self.runtime.find_damage()).damaged)
        self.require(named == due, Promise.DAMAGE_FOUND, f"it names {named}, and not {due}")

    async def _delete_the_ledger(self):
        """That must wake the runs that waited, as no ledger knows of them any more."""
        self._allowed = math.inf
        await self.runtime.delete(LEDGER_ID)
        # A grant counts even if its run is handed back unstarted, so the new cap leaves room.
        self.restart_with(plentiful, free)
        await self.until_no(self._not_started, Promise.NOT_STRANDED)

    def _not_started(self):
        ids = [run.id for run in self.storage.runs() if run.id.startswith("rationed")]
        return [f"{id} has not started" for id in ids if id not in self._drawn]

    async def audit(self):
        """The last runs may still be at work, and the checks are done."""
