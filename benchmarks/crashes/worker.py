"""One worker process. It is also the run's client, so a crash takes down both."""

import asyncio
import importlib
import multiprocessing
import os
from dataclasses import dataclass
from pathlib import Path

from benchmarks.crashes import outside
from benchmarks.crashes.cases import Case
from benchmarks.crashes.record import Record
from benchmarks.crashes.setups import Application, Setup, Stopped


@dataclass(frozen=True)
class Job:
    """What the first worker of a trial and its replacement have in common."""

    setup: Setup
    address: str
    run_id: str
    record: Record
    log: Path


def main(job: Job, crash: Case | None) -> None:
    with job.log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    outside.set_up(job.record, crash)
    # A worker that is paused while it awaits the result would only see that request time out.
    reports = crash is None or crash.point is None
    asyncio.run(_work(job, reports))


async def _work(job: Job, reports: bool) -> None:
    system = importlib.import_module(job.setup.module)
    async with system.application(job.address, job.run_id, **job.setup.options) as application:
        # A replacement repeats a request that got no answer, and never one that was acknowledged.
        if not outside.passed("start acknowledged"):
            await application.start()
            outside.reach("start acknowledged")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_approve(application))
            if reports:
                tasks.create_task(_report(application, job.record))
            await _until_orphaned()
            os._exit(1)


async def _approve(application: Application) -> None:
    if outside.passed("approval acknowledged"):
        return
    if not outside.passed("approval sent"):
        await outside.until_passed("waiting")
        await asyncio.sleep(outside.SETTLE_SECONDS)
        outside.reach("approval sent")
    await application.approve()
    outside.reach("approval acknowledged")


async def _report(application: Application, record: Record) -> None:
    try:
        in_doubt = await application.result()
    except Stopped as reason:
        record.add("end", state="stopped", in_doubt=[], reason=str(reason))
    else:
        record.add("end", state="finished", in_doubt=in_doubt)


async def _until_orphaned() -> None:
    """Keep working until the trial kills this process, or the comparison itself has died."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive():
        await asyncio.sleep(0.5)
