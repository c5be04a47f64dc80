"""Watching the calls of one run of a drill, and killing its worker at one boundary."""

import asyncio
import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from harness.engine.calls import Call, invoke
from harness.engine.held_run import Boundary, HeldRun
from harness.engine.journal import Probe
from harness.log.codec import digest, pack
from harness.runs.storage import random_id
from harness.testing.stand_ins import StandIns
from world import LeaseLost

FINISH_SECONDS = 5.0


class Point(NamedTuple):
    """A place to crash: one boundary, at the `number`th time that calls of one name reach it."""

    name: str
    number: int
    boundary: Boundary

    @property
    def call(self) -> str:
        if self.number == 1:
            return self.name
        return f"{self.name} #{self.number}"


class Repeat(NamedTuple):
    """A call that ran again, although it had already returned once."""

    call: Call
    harm: str | None
    """The evidence that running it again was not harmless."""


class CrashProbe(Probe):
    """Notes each point that one run passes and each call that it repeats, and crashes at `target`.

    The crash takes away all the worker's leases. Bodies that are running go on, as they might in a
    process that is cut off from storage.
    """

    def __init__(
        self, target: Point | None, stand_ins: StandIns, observe: Callable[[], object] | None
    ) -> None:
        self.points: list[Point] = []
        self.repeats: list[Repeat] = []
        self.is_down = False
        """Whether the worker is dead, and no other has started."""
        self._target = target
        self._stand_ins = stand_ins
        self._observe = observe
        self._counts: Counter[tuple[str, Boundary]] = Counter()
        self._held_runs: list[HeldRun] = []
        self._results: dict[tuple[str, str], str | None] = {}
        """The fingerprint of each call that has returned, by the ids of its run and itself."""
        self._bodies: set[asyncio.Task[Any]] = set()
        self._alone = asyncio.Lock()
        # All runs of a drill share a seed, for `uuid()` and `random()`. The salt keeps their
        # idempotency keys apart, so that a service does not take one run for a repeat of another.
        self._salt = random_id()

    def __call__(self, boundary: Boundary, name: str) -> None:
        self._counts[name, boundary] += 1
        point = Point(name, self._counts[name, boundary], boundary)
        self.points.append(point)
        if point == self._target:
            self.is_down = True
            for held in self._held_runs:
                held.lose()
        if self.is_down:
            raise LeaseLost("The drill has killed this worker.")

    async def finish_bodies(self, seconds: float = FINISH_SECONDS) -> None:
        """Give the bodies of a dead worker this long to end, and then cancel them.

        A thread cannot be stopped, and an effect that was never recorded is the case to test.
        """
        await self._wait_for_bodies(seconds)
        for body in self._bodies:
            body.cancel()
        await self._wait_for_bodies(1)

    async def _wait_for_bodies(self, seconds: float) -> None:
        if self._bodies:
            await asyncio.wait(self._bodies, timeout=seconds)

    def holds(self, held: HeldRun) -> None:
        self._held_runs.append(held)
        if self.is_down:
            held.lose()

    def replace(self, call: Call, run_id: str, seed: str) -> Call:
        call = self._stand_ins.for_call(call)
        key = call.idempotency_key or digest([self._salt, seed, call.id])
        return replace(call, body=partial(self._body, run_id, call), idempotency_key=key)

    async def _body(self, run: str, call: Call) -> object:
        self._stand_ins.warn_if_real(call)
        if call.kind == "message":
            return await call.body()
        if (run, call.id) in self._results:
            return await self._repeat(call, self._results[run, call.id])
        async with self._alone:
            body = asyncio.create_task(self._first(run, call))
        self._bodies.add(body)
        body.add_done_callback(self._bodies.remove)
        try:
            failure, value = await asyncio.shield(body)
        except asyncio.CancelledError:
            if not self.is_down:
                body.cancel()
                await asyncio.wait([body])
            raise
        if failure is not None:
            raise failure
        return value

    async def _first(self, run: str, call: Call) -> tuple[BaseException | None, object]:
        """Run a body, and return its error or its value. A dead worker could catch no error."""
        try:
            value = await call.body()
        except (Exception, SystemExit) as error:
            return error, None
        self._results[run, call.id] = _fingerprint(value)
        return None, value

    async def _repeat(self, call: Call, first_result: str | None) -> object:
        """Run a body again, and note any evidence that doing so was harmful."""
        if call.kind == "model":
            try:
                return await call.body()
            finally:
                self.repeats.append(Repeat(call, None))
        if self._observe is None:
            return await self._repeat_comparing_results(call, first_result)
        return await self._repeat_observing(call, self._observe)

    async def _repeat_comparing_results(self, call: Call, first_result: str | None) -> object:
        harm: str | None = "raised, though it had returned the first time"
        try:
            value = await call.body()
            harm = None
            if _fingerprint(value) != first_result:
                harm = "gave another result than the first time"
            return value
        except asyncio.CancelledError:
            harm = None
            raise
        finally:
            self.repeats.append(Repeat(call, harm))

    async def _repeat_observing(self, call: Call, observe: Callable[[], object]) -> object:
        harm = None
        try:
            # With no other body in flight, what changes is this one's doing.
            async with self._alone:
                await self._wait_for_bodies(FINISH_SECONDS)
                before = copy.deepcopy(await invoke(observe))
                try:
                    return await call.body()
                finally:
                    if await invoke(observe) != before:
                        harm = "changed what observe() sees"
        finally:
            self.repeats.append(Repeat(call, harm))


def _fingerprint(value: Any) -> str | None:
    try:
        return digest(pack(value))
    except Exception:
        return None
