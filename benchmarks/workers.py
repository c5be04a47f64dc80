"""A worker as a service, for the measures that need one in another process."""

import pkgutil
import resource
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from benchmarks.storage import world_at
from harness import Runtime


@asynccontextmanager
async def worker(
    definition: str, backend: str, url: str, namespace: str = "bench", concurrency: int = 100
) -> AsyncIterator[Callable[[str], Awaitable[float]]]:
    world, began = world_at(backend, url, namespace), time.perf_counter()
    async with Runtime(
        pkgutil.resolve_name(definition), world=world, concurrency=concurrency
    ) as runtime:

        async def answer(question: str) -> float:
            """`cpu` is the time used so far.

            The others wait until it is out of work: `seconds`, peak `megabytes`.
            """
            if question == "cpu":
                return time.process_time()
            await runtime.drain()
            return time.perf_counter() - began if question == "seconds" else _peak_bytes() / 1e6

        yield answer


def _peak_bytes() -> int:
    # On Linux, ru_maxrss starts from the size of the parent.
    with suppress(FileNotFoundError):
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
