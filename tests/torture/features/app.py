"""The worker that is tortured. It serves the web apps too, so a kill cuts their clients off.

The variable KINDS names its kinds of job, PLANTED names its bugs, and LEASE gives its lease.
"""

import asyncio
import logging
import os
from contextlib import nullcontext

from starlette.applications import Starlette
from starlette.responses import Response

from backends import open_world
from harness import Runtime
from harness.cli.serving import listening
from tests.support.processes import note
from tests.torture.features import bugs, jobs
from tests.torture.proxy import HOST
from world import Unavailable


def web_app(runtime, kinds):
    routes = [route for kind in kinds for route in kind.routes(runtime)]
    handlers = {Unavailable: lambda request, error: Response(status_code=503)}
    return Starlette(routes=routes, exception_handlers=handlers)


async def serve():
    bugs.plant("worker")
    kinds = jobs.load(os.environ["KINDS"].split()).values()
    served = dict.fromkeys(each for kind in kinds for each in kind.definitions())
    options = {"lease": float(os.environ["LEASE"]), "poll": 0.2}
    for kind in kinds:
        options |= kind.runtime_options()
    async with open_world() as world:
        runtime = Runtime(*served, world=world, deps=nullcontext(world), **options)
        async with runtime, listening(web_app(runtime, kinds), HOST, 0) as url:
            note("worker", url=url)
            await runtime.serve()


if __name__ == "__main__":
    # A job that stops in a process of the worker's is counted as that worker's.
    os.environ["WORKER"] = str(os.getpid())
    logging.basicConfig(filename="workers.log", format=f"{os.getpid()} %(levelname)s %(message)s")
    try:
        asyncio.run(serve())
    except Exception:
        logging.exception("The worker ends.")
        raise SystemExit(1) from None
