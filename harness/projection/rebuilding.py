"""Starting a projection over.

Each run's holder does the feeding, so a rebuild keeps the order and survives a crash.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from harness.agent.fold import SESSION
from harness.client.listing import all_runs
from harness.client.messages import send
from harness.client.whereabouts import check_live
from harness.host import Host
from harness.log.events import Reproject
from harness.log.patience import patiently
from harness.projection.definition import Projection
from harness.status import Status
from world import NotFound, Run, RunQuery, WakeUp, run_topic

_AT_ONCE = 32


async def rebuild(
    host: Host, projection: Projection, progress: Callable[[int, int], None]
) -> dict[str, str]:
    runs = [run async for run in all_runs(host.world, RunQuery(projection.sources))]
    total, done, errors = len(runs), 0, dict[str, str]()

    async def work() -> None:
        nonlocal done
        while runs:
            run = runs.pop()
            with suppress(NotFound):
                if error := await _rebuild_one(host, projection.name, run):
                    errors[run.id] = error
            progress(done := done + 1, total)

    workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    return errors


async def _rebuild_one(host: Host, name: str, run: Run) -> str | None:
    fold, wake_up, target = (
        getattr(host.definitions.get(run.definition), "fold", SESSION),
        WakeUp(),
        None,
    )
    with host.world.hints.listen(run_topic(run.uid), wake_up.notify):
        place = await send(host, run, host.ids(), Reproject(name), None)
        while True:
            run = check_live(await patiently(partial(host.world.runs.get_by_uid, run.uid)))
            if run.status == Status.BLOCKED:
                return "The run is blocked."
            if run.acknowledged >= place:
                book = (await fold.read(host.world, run)).book
                target = book.count if target is None else target
                if book.of(name).count >= target or book.of(name).failures:
                    return book.of(name).error or None
            await wake_up.wait(host.poll)
