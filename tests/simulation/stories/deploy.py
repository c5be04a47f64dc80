"""A fleet has two versions of a workflow, and neither can replay a run that the other began."""

import asyncio
import math

from harness import step, wait_for_signal, workflow
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story
from tests.simulation.trace import Promise

ABSENCE = 130
"""After this long, a blocked run's own timer does not come due again within the patience."""


@step
async def process(what: str) -> str:
    return await outside().act(what, "never")


def order_in(version):
    @workflow(name="order")
    async def order() -> None:
        await asyncio.gather(process(f"begin {version}"), return_exceptions=True)
        await wait_for_signal("go")
        await asyncio.gather(process(f"end {version}"), return_exceptions=True)

    return order


OLD, NEW = order_in("old"), order_in("new")


class Deploy(Story):
    @classmethod
    def definitions(cls, rng):
        return [rng.choice([OLD, NEW])]

    def begin(self):
        self.storage.may_block = True
        for number in range(3):
            self.clients.spawn(f"order-{number}", self._order)

    async def _order(self, id):
        run = await insist(self.runtime.start, OLD, id=id)
        await self.clients.think()
        await insist(run.signal, "go", key="go")

    async def calm(self):
        for version in (OLD, NEW):
            self.cluster.start(definitions=[version])
        await self.until_no(self.unfinished, Promise.UNBLOCKED)
        await self._block_while_the_new_worker_is_away()

    async def _block_while_the_new_worker_is_away(self):
        """The new worker has long since made the search that it makes as it starts."""
        self.cluster.kill_all()
        self.storage.spare_since = math.inf
        new = self.cluster.start(definitions=[NEW])
        run = await self.runtime.start(NEW, id="late")
        await self._until_it_is("waiting", Promise.NOT_STRANDED)
        new.is_paused = True
        for _ in range(self.rng.randint(1, 2)):
            self.cluster.start(definitions=[OLD])
        await run.signal("go")
        await self._until_it_is("blocked", Promise.REPLAY)
        await asyncio.sleep(ABSENCE)
        new.resume()
        await self._until_it_is("completed", Promise.UNBLOCKED)

    async def _until_it_is(self, status, promise):
        def trouble():
            run = self.storage.run("late")
            if run.status == status and not run.held:
                return []
            return [f"{run.id} is {run.status}"]

        await self.until_no(trouble, promise)

    async def audit(self):
        await super().audit()
        for run in self.storage.runs():
            versions = {name.split()[1] for id, name in self.outside.calls if id == run.id}
            self.require(len(versions) < 2, Promise.REPLAY, f"{run.id} ran both versions")
