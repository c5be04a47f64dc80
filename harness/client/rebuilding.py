"""Starting a projection over.

Each run's own worker does the feeding, so a rebuild keeps the order and survives a crash.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from harness.engine.folding import Fold
from harness.log.events import Reproject
from harness.runs.lifecycle import Status
from harness.runs.storage import Storage
from harness.runs.tracking import TrackedRun
from world import NotFound, RunQuery

_AT_ONCE = 32


async def rebuild(
    storage: Storage,
    name: str,
    folds: Mapping[str, Fold[Any]],
    progress: Callable[[int, int], None],
) -> dict[str, str]:
    """Rebuild a projection from the runs of the definitions in `folds`, and return its errors."""
    runs = [run async for run in storage.all_runs(RunQuery(list(folds)))]
    total = len(runs)
    done = 0
    errors: dict[str, str] = {}

    async def work() -> None:
        nonlocal done
        while runs:
            run = runs.pop()
            with suppress(NotFound):
                error = await _rebuild_one(TrackedRun(storage, run), name, folds[run.definition])
                if error:
                    errors[run.id] = error
            done += 1
            progress(done, total)

    workers = [asyncio.create_task(work()) for _ in range(_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
    return errors


async def _rebuild_one(tracked: TrackedRun, name: str, fold: Fold[Any]) -> str:
    """Wait until the projection has had the run's events so far, and return its error if any."""
    storage = tracked.storage
    target = None
    with storage.watch(tracked.run) as changes:
        position = await tracked.send(storage.ids(), Reproject(name))
        while tracked.run.status != Status.BLOCKED:
            if tracked.run.acknowledged >= position:
                checkpoints = (await fold.read(storage, tracked.run)).checkpoints
                if target is None:
                    target = checkpoints.count
                reached = checkpoints.of(name)
                if reached.count >= target or reached.failures:
                    return str(reached.error)
            await changes.wait()
            await tracked.refresh()
    return "The run is blocked."
