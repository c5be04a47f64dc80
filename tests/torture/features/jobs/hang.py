"""A workflow whose code keeps its worker's event loop until a person mends it and retries it.

Only the job that stops at point 0 hangs. The others are its neighbours.
"""

import os
import time

from harness import Status, workflow
from harness.runs.lifecycle import FINISHED
from tests.support.waiting import events_of, until
from tests.torture.features.effects import gates_in
from tests.torture.features.kind import Kind
from tests.torture.features.shop import order
from tests.torture.features.verdict import judge_charge
from tests.torture.insisting import insist


def hangs(job):
    return job.endswith("-0")


def mend_of(folder, job):
    return gates_in(folder) / f"{job} mended"


def keep_the_event_loop(job):
    while hangs(job) and not mend_of(os.environ["GATES"], job).exists():
        time.sleep(0.05)


@workflow
async def hanging_order(job: str) -> str:
    outcome = await order(job)
    keep_the_event_loop(job)
    return outcome


class Hang(Kind):
    def definitions(self):
        return [hanging_order]

    async def do(self, client, job):
        run = await insist(lambda: client.runtime.start(hanging_order, job, id=job))

        async def has_stopped():
            return await insist(run.status) in (Status.BLOCKED, *FINISHED)

        await until(has_stopped, None)
        mend_of(client.folder, job).touch()
        if await insist(run.status) == Status.BLOCKED:
            await insist(run.retry)
        result = await insist(run.result)
        blocks = await insist(lambda: events_of(run, "blocked"))
        return {"result": result, "blocks": len(blocks)}

    def judge(self, job, effects, outcome):
        was_blocked = outcome["blocks"] > 0
        return judge_charge(effects, outcome) | {
            "not blocked": hangs(job) and not was_blocked,
            "neighbour blocked": not hangs(job) and was_blocked,
        }
