"""What the jobs do to the outside, and where they stop for a fault."""

import asyncio
import os
import random
import uuid
from pathlib import Path

from tests.support.processes import note
from tests.support.waiting import until

POINTS = (0, 1)
UNHELD = 2


def kind_of(job):
    return job.rsplit("-", 2)[0]


def gates_in(folder):
    return Path(folder) / "gates"


def gate_of(folder, job):
    """Return the file that is made once the fault of the job's wave has struck."""
    return gates_in(folder) / job.rsplit("-", 2)[1]


def must_stop(job, point):
    return job.endswith(f"-{point}") and not gate_of(os.environ["GATES"], job).exists()


async def pass_point(job, point):
    """If this is the job's point, wait until the gate of its wave opens."""
    if must_stop(job, point):
        note("held", job=job, pid=int(os.environ["WORKER"]))
        await until(gate_of(os.environ["GATES"], job).exists, 300)
    await asyncio.sleep(random.uniform(0, 0.05))


async def charge(job: str) -> str:
    """Charge for a job, and return the receipt."""
    receipt = f"receipt-{uuid.uuid4().hex}"
    note("never", job=job, receipt=receipt)
    await pass_point(job, 1)
    return receipt


async def confirm(job: str, outcome: str) -> str:
    """Show the outcome of the charge, which is stored by now, and so must never change."""
    note("seen", job=job, outcome=outcome)
    await pass_point(job, 0)
    return outcome
