"""`durable-world doctor`."""

import sys
import time

from harness.cli.terminal import say
from world import RunQuery, World


async def doctor(world: World) -> None:
    """Exits with 1 if the World does not answer, and with 3 if it can lose acknowledged writes."""
    say(f"World:      {world.location}")
    say(f"Namespace:  {world.namespace}")
    async with world:
        began = time.perf_counter()
        await world.runs.list(RunQuery(limit=1))
        say(f"Answers:    yes, in {(time.perf_counter() - began) * 1000:.1f} ms")
        warnings = list(await world.warnings())
    if not world.persistent:
        warnings.append("This World keeps nothing once its process ends; use it for tests only.")
    if not warnings:
        say("Durability: no setting found that weakens it", "green")
    for warning in warnings:
        say(f"Durability: {warning}", "yellow")
    if warnings:
        sys.exit(3)
