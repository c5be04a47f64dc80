"""A worker's duties: claim due runs while it has slots, renew their leases, and hand them back when
it stops.
"""

import asyncio
import bisect
from collections import Counter, deque
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from harness.client.listing import all_runs
from harness.errors import summarise
from harness.host import Host, logger
from harness.log.events import Finished, Record, Started
from harness.log.holding import wake
from harness.log.patience import FOREVER, patiently
from harness.log.tenure import Tenure
from harness.projection.feeding import Feeders
from harness.replay.program import Definition
from harness.status import Status
from harness.worker.execution import Execution
from world import (
    DUE,
    Claim,
    Created,
    NewRun,
    NotFound,
    Release,
    RunQuery,
    Unavailable,
    WakeUp,
    WorldError,
)

T = TypeVar("T")

CLAIM_BATCH = 100
MAX_ALARMS = 1000
"""The nearest wake-ups of runs that this worker parked are kept, to be on time for them.

Polling finds the rest.
"""

HAND_BACK_SECONDS = 2.0


class Worker:
    def __init__(self, host: Host, definitions: Mapping[str, Definition], concurrency: int) -> None:
        self._host = host
        self._queue = host.world.queue
        self._definitions = definitions
        self._concurrency = concurrency
        self._context = copy_context()
        self._executions: dict[Execution, asyncio.Task[Finished | None]] = {}
        self._creations: set[asyncio.Task[Any]] = set()
        self._load: Counter[str] = Counter()
        """Slots that are taken or reserved, by definition."""
        capped = [
            name
            for name, definition in definitions.items()
            if definition.concurrency is not None or definition.has_own_slots
        ]
        groups = [
            *([name] for name in capped),
            [name for name in definitions if name not in capped],
        ]
        self._groups = deque(filter(None, groups))
        """The definitions that are claimed together. They take turns at being first."""
        self._watchers: list[asyncio.Future[None]] = []
        self._feeders = host.shared(Feeders)
        self._alarms: list[int] = []
        self._bell = WakeUp()
        self._wants_slot = False
        self._stopping = False
        self._trouble: str | None = None
        world = host.world
        logger.info("The worker uses %s (namespace %s).", world.location, world.namespace)
        self._claimer = self._spawn(self._keep_claiming())
        self._duties = [self._spawn(self._keep_renewing()), self._spawn(self._wake_blocked())]

    def can_take(self, definition: str) -> bool:
        return (
            definition in self._definitions
            and not self._stopping
            and self._room_for(definition) > 0
        )

    async def create(
        self, new: NewRun, started: Started
    ) -> tuple[Created, asyncio.Task[Finished | None] | None]:
        """Create a run that is leased to this worker, which saves a claim.

        The task gives its end, if it ends here.
        """
        # In a task of the worker's, so that a caller who gives up does not leave the run leased to
        # nobody.
        self._load[new.definition] += 1
        task = self._spawn(self._create(new, started))
        self._creations.add(task)
        task.add_done_callback(partial(self._created, new.definition))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if task.cancelled() and not getattr(asyncio.current_task(), "cancelling", int)():
                raise Unavailable(
                    "The Runtime stopped before the run was acknowledged. Start it again."
                ) from None
            raise

    async def _create(
        self, new: NewRun, started: Started
    ) -> tuple[Created, asyncio.Task[Finished | None] | None]:
        asked_at = asyncio.get_running_loop().time()
        created = await patiently(partial(self._host.world.runs.create, new))
        if created.lease is None:
            return created, None
        return created, self._adopt(Claim(created.run, created.lease), asked_at, started)

    def _created(self, definition: str, task: asyncio.Task[Any]) -> None:
        self._load[definition] -= 1
        self._creations.remove(task)
        if self._wants_slot or self._watchers:
            self._bell.notify()

    async def until_idle(self) -> None:
        """Return once nothing is being executed and a claim has found nothing due."""
        await asyncio.wait([self._duties[-1]])
        self._watchers.append(watcher := asyncio.get_running_loop().create_future())
        self._bell.notify()
        await watcher

    @property
    def is_stopped(self) -> bool:
        return self._stopping

    async def stop(self, grace: float) -> None:
        """Take no more runs, let calls in flight end for up to `grace` seconds, and hand every
        lease back.

        Cancelling this cuts the grace short. A call that is cut off is settled by the next holder,
        as after a crash.
        """
        self._stopping = True
        self._bell.notify()
        for execution in self._executions:
            execution.stop()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await asyncio.wait([self._claimer, *self._creations])
                    while self._executions:
                        await asyncio.wait(self._executions.values())
        finally:
            await self._abort()

    async def _abort(self) -> None:
        leases = [execution.tenure.lease for execution in self._executions]
        tasks: list[asyncio.Task[Any]] = [
            self._claimer,
            *self._duties,
            *self._creations,
            *self._executions.values(),
        ]
        for task in tasks:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                await asyncio.wait(tasks)
                releases = (self._queue.release(lease, Release(0, 0)) for lease in leases)
                await asyncio.gather(*releases, return_exceptions=True)
        await asyncio.wait(tasks)
        self._executions.clear()

    @contextmanager
    def _reserving(self, definition: str, slots: int) -> Iterator[None]:
        """Keep slots for runs that a request in flight may lease."""
        self._load[definition] += slots
        try:
            yield
        finally:
            self._load[definition] -= slots

    def _adopt(
        self, claim: Claim, asked_at: float, first_message: Record | None = None
    ) -> asyncio.Task[Finished | None]:
        execution = Execution(
            Tenure(self._host, claim, asked_at),
            self._definitions[claim.run.definition],
            first_message,
        )
        if self._stopping:
            execution.stop()
        self._load[claim.run.definition] += 1
        task = self._executions[execution] = self._spawn(self._execute(execution))
        return task

    async def _execute(self, execution: Execution) -> Finished | None:
        try:
            await execution.run()
        finally:
            del self._executions[execution]
            self._load[execution.tenure.run.definition] -= 1
        if execution.due is not None:
            bisect.insort(self._alarms, execution.due)
            del self._alarms[MAX_ALARMS:]
        # Mail that came during the release made the run due, after its hint had found it held.
        if (
            self._wants_slot
            or self._watchers
            or execution.tenure.has_mail
            or self._alarms[:1] == [execution.due]
        ):
            self._bell.notify()
        return execution.finished

    async def _keep_claiming(self) -> None:
        with self._host.world.hints.listen(DUE, self._bell.notify):
            while not self._stopping:
                del self._alarms[: bisect.bisect(self._alarms, self._host.now())]
                with self._reporting():
                    if await self._claim():
                        continue
                wait = self._host.poll
                if self._alarms:
                    wait = min(wait, (self._alarms[0] - self._host.now()) / 1000)
                await self._bell.wait(wait)

    async def _claim(self) -> bool:
        """Fill the free slots, and say whether more runs may be due."""
        # After a pause or an outage our own runs look abandoned. Claiming one would throw its calls
        # away.
        if any(not each.tenure.lost and each.tenure.is_doubtful() for each in self._executions):
            await self._renew()
        is_working = (
            self._executions
            or self._creations
            or self._feeders.deferred_until + 50 > self._host.now()
        )
        watchers = [] if is_working else list(self._watchers)
        self._wants_slot = has_more = False
        self._groups.rotate()
        for group in self._groups:
            if (wanted := min(self._room_for(group[0]), CLAIM_BATCH)) <= 0:
                self._wants_slot = True
                continue
            asked_at = asyncio.get_running_loop().time()
            with self._reserving(group[0], wanted):
                claims = await self._queue.claim(group, wanted, self._host.lease_ms)
                for claim in claims:
                    self._adopt(claim, asked_at)
            has_more |= len(claims) == wanted
            watchers = [] if claims else watchers
        for watcher in [] if self._executions or self._creations else watchers:
            self._watchers.remove(watcher)
            if not watcher.done():
                watcher.set_result(None)
        return has_more

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(min(self._host.lease / 4, self._host.poll))
            if self._executions:
                with self._reporting():
                    await self._renew()

    async def _renew(self) -> None:
        tenures = [execution.tenure for execution in self._executions]
        asked_at = asyncio.get_running_loop().time()
        lengths = await self._queue.renew([tenure.lease for tenure in tenures], self._host.lease_ms)
        for tenure, length in zip(tenures, lengths, strict=True):
            tenure.renewed(length, asked_at)

    async def _wake_blocked(self) -> None:
        """A worker that starts may bring the code that a blocked run needs."""
        with self._reporting():
            async for run in all_runs(
                self._host.world, RunQuery(list(self._definitions), [Status.BLOCKED]), FOREVER
            ):
                with suppress(NotFound), self._reporting():
                    await wake(self._host.world, run.id)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """A duty outlives any error.

        An outage is reported when it starts and when it ends, not at each poll.
        """
        try:
            yield
        except Exception as error:
            if (trouble := summarise(error)) != self._trouble:
                self._trouble = trouble
                logger.warning(
                    "The worker will try again: %s",
                    trouble,
                    exc_info=not isinstance(error, WorldError),
                )
        else:
            if self._trouble is not None:
                self._trouble = None
                logger.info("The worker reaches its World again.")

    def _room_for(self, name: str) -> int:
        definition, feeding = self._definitions[name], self._feeders.runs.values()
        load = self._load - Counter(feeding) if feeding else self._load
        if definition.has_own_slots:
            return self._concurrency - load[name]
        free = self._concurrency - sum(
            count for each, count in load.items() if not self._definitions[each].has_own_slots
        )
        return (
            free
            if definition.concurrency is None
            else min(free, definition.concurrency - self._load[name])
        )

    def _spawn(self, duty: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # Not the caller's context: a run must behave the same whichever process or request started
        # it.
        return asyncio.create_task(duty, context=self._context.copy())
