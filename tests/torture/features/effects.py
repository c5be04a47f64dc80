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


def gate_of(folder, wave):
    return Path(folder) / f"gate-{wave}"


async def pass_point(job, point):
    """If this is the job's point, wait until the gate of its wave opens."""
    _, wave, own_point = job.rsplit("-", 2)
    gate = gate_of(os.environ["GATES"], wave)
    if int(own_point) == point and not gate.exists():
        note("held", job=job)
        await until(gate.exists, 300)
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
