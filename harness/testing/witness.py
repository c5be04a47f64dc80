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

LANDING_SECONDS = 5.0


class Point(NamedTuple):
    name: str
    number: int
    boundary: Boundary

    @property
    def call(self) -> str:
        return self.name if self.number == 1 else f"{self.name} #{self.number}"


class Repeat(NamedTuple):
    call: Call
    harm: str | None
    """The evidence that running it again was not harmless."""


class Witness(Probe):
    def __init__(
        self, target: Point | None, stand_ins: StandIns, observe: Callable[[], object] | None
    ) -> None:
        self.points: list[Point] = []
        self.repeats: list[Repeat] = []
        self.is_down = False
        """The worker is dead, and no other has started."""
        self._target = target
        self._stand_ins = stand_ins
        self._observe = observe
        self._counts: Counter[tuple[str, Boundary]] = Counter()
        self._held_runs: list[HeldRun] = []
        self._results: dict[tuple[str, str], str | None] = {}
        """Of each call that has run without raising, by run and call."""
        self._bodies: set[asyncio.Task[Any]] = set()
        self._alone = asyncio.Lock()
        # All runs of a drill share a seed, for `uuid()` and `random()`. A service must not take
        # them for repeats.
        self._salt = random_id()

    def __call__(self, boundary: Boundary, name: str) -> None:
        self._counts[name, boundary] += 1
        self.points.append(point := Point(name, self._counts[name, boundary], boundary))
        if point == self._target:
            self.is_down = True
            for held in self._held_runs:
                held.lose()
        if self.is_down:
            raise LeaseLost("The drill has killed this worker.")

    async def land(self, seconds: float = LANDING_SECONDS) -> None:
        """Let the bodies of a dead worker end.

        A thread cannot be stopped, and effects unrecorded are the hard case.
        """
        await self._until_quiet(seconds)
        for body in self._bodies:
            body.cancel()
        await self._until_quiet(1)

    async def _until_quiet(self, seconds: float) -> None:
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
        """An error is returned, since a dead worker is not there to catch it."""
        try:
            value = await call.body()
        except (Exception, SystemExit) as error:
            return error, None
        self._results[run, call.id] = _fingerprint(value)
        return None, value

    async def _repeat(self, call: Call, first_result: str | None) -> object:
        harm = None
        try:
            if self._observe is None or call.kind == "model":
                harm = "raised, though it had returned the first time"
                value = await call.body()
                harm = (
                    None
                    if _fingerprint(value) == first_result
                    else "gave another result than the first time"
                )
                return value
            # With no other body in flight, what changes is this one's doing.
            async with self._alone:
                await self._until_quiet(LANDING_SECONDS)
                before = copy.deepcopy(await invoke(self._observe))
                try:
                    return await call.body()
                finally:
                    if await invoke(self._observe) != before:
                        harm = "changed what observe() sees"
        except asyncio.CancelledError:
            harm = harm if self._observe else None
            raise
        finally:
            self.repeats.append(Repeat(call, None if call.kind == "model" else harm))


def _fingerprint(value: Any) -> str | None:
    try:
        return digest(pack(value))
    except Exception:
        return None
