"""A memory World with a clock that skips ahead."""

import asyncio
import time
from datetime import datetime
from typing import Any

from backends import open_world
from harness.durations import Duration, instant, positive_seconds
from harness.engine.driver import Definition
from harness.engine.projections import Projection
from harness.runs.storage import Storage
from harness.runtime import Runtime
from world import DUE, MAX_BATCH, Run, RunQuery

GLANCE_SECONDS = 0.001


class Lab:
    """Time passes as usual, and jumps only in `skip`.

    So a test can act before a timeout, however short its run.
    """

    def __init__(self) -> None:
        self.world = open_world("memory", namespace="lab", clock=self.clock)
        self._skipped = 0.0
        self._runtimes: list[Runtime] = []

    def clock(self) -> float:
        """The epoch time that the World and its runtimes see."""
        return time.time() + self._skipped

    def runtime(self, *definitions: Definition | Projection, **options: Any) -> Runtime:
        """A `Runtime` on this World and clock. Leaving it cuts its calls off, as a crash does."""
        defaults: dict[str, Any] = {"poll": 0.02, "grace": 0, "encryption_keys": ""}
        # With no cache, each wake-up replays the workflow, which is what a test should exercise.
        defaults["cached_workflows"] = 0
        self._runtimes.append(
            Runtime(*definitions, world=self.world, clock=self.clock, **defaults | options)
        )
        return self._runtimes[-1]

    async def settle(self, *, timeout: Duration = 30.0) -> None:
        """Return once every run that an entered runtime can execute has ended or waits."""
        loop = asyncio.get_running_loop()
        end = loop.time() + positive_seconds("timeout=", timeout)
        while busy := await self._busy():
            if loop.time() > end:
                raise TimeoutError(
                    f"The run {busy[0].id!r} is still at work. Calls take real time: raise "
                    "timeout=."
                )
            await asyncio.sleep(GLANCE_SECONDS)

    async def skip(self, duration: Duration | datetime, *, timeout: Duration = 30.0) -> None:
        """Move the clock on by a duration or to a time.

        It stops at each timer on the way, until the runs settle.
        """
        await self.settle(timeout=timeout)
        end = instant("The time to skip", duration, self.clock())
        while (due := await self._next_due()) is not None and due <= end:
            self._jump(due)
            await self.settle(timeout=timeout)
        self._jump(end)
        await self.settle(timeout=timeout)

    def _jump(self, to: float) -> None:
        self._skipped += max(0, to - self.clock())
        self.world.hints.publish(DUE)

    async def _busy(self) -> list[Run]:
        runs, now = await self._served(), self.clock() * 1000
        return [run for run in runs if run.held or (run.due_at is not None and run.due_at <= now)]

    async def _next_due(self) -> float | None:
        return min(
            (run.due_at / 1000 for run in await self._served() if run.due_at is not None),
            default=None,
        )

    async def _served(self) -> list[Run]:
        """Return the runs that an entered runtime can execute."""
        working = [runtime for runtime in self._runtimes if runtime.is_working]
        definitions = [each for runtime in working for each in runtime.definitions]
        names = [each.stored_name for each in definitions if isinstance(each, Definition)]
        if not names:
            return []
        return [run async for run in Storage(self.world).all_runs(RunQuery(names, limit=MAX_BATCH))]
