"""How the test's clients outlast an outage."""

from contextlib import suppress

from world import Unavailable


async def insist(request):
    """Repeat a request that outlasted the client's patience."""
    while True:
        with suppress(Unavailable):
            return await request()
