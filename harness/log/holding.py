"""Holding a run from outside a worker, as an operator's command does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from harness.log.patience import patiently
from world import Claim, Lease, LeaseLost, Release, World, WorldError

LEASE_MS = 4000


async def claim(world: World, id: str, *, outwait: bool) -> Claim | None:
    """None if the run is held.

    `outwait` first lets the lease of a command that was killed run out.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + outwait * (LEASE_MS / 1000 + 1)
    while (
        not (claimed := await patiently(partial(world.queue.claim_run, id, LEASE_MS)))
        and loop.time() < deadline
    ):
        await asyncio.sleep(0.1)
    return claimed


@asynccontextmanager
async def holding(world: World, lease: Lease, release: Release) -> AsyncIterator[None]:
    """Keep the lease through the block, and then release it, unless the block did.

    Fencing guards the writes.
    """

    async def renew() -> None:
        while True:
            await asyncio.sleep(LEASE_MS / 4000)
            with suppress(WorldError):
                await world.queue.renew([lease], LEASE_MS)

    loop = asyncio.get_running_loop()
    began, renewing = loop.time(), asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        await asyncio.wait([renewing])
        if release.delay_ms is not None:
            release = Release(
                release.seen, max(0, release.delay_ms - round((loop.time() - began) * 1000))
            )
        with suppress(WorldError):
            await world.queue.release(lease, release)


async def wake(world: World, id: str) -> None:
    """Make a run due now, unless it is held. Writes nothing to its log."""
    if claimed := await claim(world, id, outwait=False):
        with suppress(LeaseLost):
            await patiently(partial(world.queue.release, claimed.lease, Release(0, 0)))
