"""`python -m tests.compatibility NAME`: store a new set of fixtures, and pin the public names as
they are now.
"""

import asyncio
import shutil
import socket
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from backends import open_world
from conformance.servers import MongoDB, Postgres, Redis
from harness.transfer import Report, move_runs, writing
from tests.compatibility import app, dumps, scenario, since_0_2, surface

SERVERS = {"postgres": Postgres, "mongodb": MongoDB, "redis": Redis}


async def fill(backend, folder, url):
    app.effects.clear()
    async with open_world(backend, **dumps.variables(backend, folder, url)) as world:
        await since_0_2.leave_open(world)
        await scenario.leave_open(world)
        if backend == "memory":
            async with writing(folder / "runs.jsonl", resume=False) as archive:
                archive.location = "an archive"
                await move_runs(world, archive, [], Report(), keep=True)


def store(name):
    (target := Path(__file__).parent / "data" / name).mkdir(parents=True)
    socket.gethostname = lambda: "fixture"
    for backend in ("local", "turso", "memory", *SERVERS):
        with tempfile.TemporaryDirectory() as folder, SERVERS.get(backend, nullcontext)() as server:
            asyncio.run(fill(backend, Path(folder), server and server.url))
            dumps.dump(backend, Path(folder), server and server.url)
            made = shutil.make_archive(
                target / ("archive" if backend == "memory" else backend), "xztar", folder
            )
            print(Path(made).name)


if __name__ == "__main__":
    surface.PINNED.write_text("\n".join(surface.describe()) + "\n")
    for name in sys.argv[1:]:
        store(name)
