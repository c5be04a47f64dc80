"""The tortured worker with a planted bug: it runs every open call again, `never` or not."""

import asyncio

from harness.engine import journal
from tests.torture import app


async def slow_effect(name, **details):
    """Long enough in a `never` call that a fault finds one open."""
    await quick_effect(name, **details)
    await asyncio.sleep(name == "never")


if __name__ == "__main__":
    journal.settle = lambda attempts, policy: None
    quick_effect, app.effect = app.effect, slow_effect
    asyncio.run(app.main())
