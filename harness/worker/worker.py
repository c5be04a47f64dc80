"""A worker's duties: claim due runs while it has slots, renew their leases, and hand them back."""

import asyncio
import bisect
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from harness.engine.driver import Definition
from harness.engine.held_run import HeldRun, WorkerSettings
from harness.engine.projections import ProjectionSlots
from harness.errors import logger, summarise
from harness.log.events import Finished, Record, Started
from harness.runs.leasing import wake
from harness.runs.lifecycle import Status
from harness.runs.storage import Storage
from harness.worker.execution import DriverFactory, Execution
from world import DUE, Claim, Created, NotFound, Release, RunQuery, Unavailable, WakeUp, WorldError

T = TypeVar("T")
ExecutionTask: TypeAlias = asyncio.Task[Finished | None]
"""The work on one run under one lease. It returns the run's end, if the run ends there."""

CLAIM_BATCH = 100
MAX_ALARMS = 1000
"""How many wake-ups of its parked runs a worker keeps, to be on time. Polling finds the rest."""
HAND_BACK_SECONDS = 2.0


class Served(NamedTuple):
    """A definition whose runs a worker executes, and the way to make a driver for one of them."""

    definition: Definition
    make_driver: DriverFactory


class Worker:
    """Executes the runs of some definitions, at most `concurrency` at once, until it is stopped."""

    def __init__(
        self,
        storage: Storage,
        settings: WorkerSettings,
        served: Mapping[str, Served],
        concurrency: int,
        projection_slots: ProjectionSlots,
    ) -> None:
        self._storage = storage.for_worker
        self._queue = storage.world.queue
        self._settings = settings
        self._served = served
        self._concurrency = concurrency
        self._projection_slots = projection_slots
        self._context = copy_context()
        self._executions: dict[Execution, ExecutionTask] = {}
        self._creations: set[asyncio.Task[Any]] = set()
        self._load: Counter[str] = Counter()
        """The slots that are taken or reserved, by definition."""
        self._groups = deque(_claim_groups(served))
        """The definitions that are claimed together. The groups take turns at being first."""
        self._idle_waiters: list[asyncio.Future[None]] = []
        self._alarms: list[int] = []
        self._wake_up = WakeUp()
        self._wants_slot = False
        self._last_error: str | None = None
        self.is_stopped = False

        world = storage.world
        logger.info("The worker uses %s (namespace %s).", world.location, world.namespace)
        self._claimer = self._spawn(self._keep_claiming())
        self._renewer = self._spawn(self._keep_renewing())
        self._unblocker = self._spawn(self._wake_blocked())

    def can_take(self, definition: str) -> bool:
        return definition in self._served and not self.is_stopped and self._room_for(definition) > 0

    async def create(
        self, definition: str, create_run: Callable[..., Awaitable[Created]], started: Started
    ) -> tuple[Created, ExecutionTask | None]:
        """Create a run that is already leased to this worker, which saves a claim, and start it."""

        async def create_and_start() -> tuple[Created, ExecutionTask | None]:
            asked_at = asyncio.get_running_loop().time()
            created = await create_run(lease_ms=self._settings.lease_ms)
            if created.lease is None:
                return created, None
            return created, self._start(Claim(created.run, created.lease), asked_at, started)

        # The task is the worker's, so that a caller who gives up leaves no run leased to nobody.
        self._load[definition] += 1
        task = self._spawn(create_and_start())
        self._creations.add(task)
        task.add_done_callback(partial(self._after_creation, definition))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            caller = asyncio.current_task()
            if task.cancelled() and not (caller and caller.cancelling()):
                raise Unavailable(
                    "The Runtime stopped before the run was acknowledged. Start it again."
                ) from None
            raise

    def _after_creation(self, definition: str, task: asyncio.Task[Any]) -> None:
        self._load[definition] -= 1
        self._creations.remove(task)
        if self._wants_slot or self._idle_waiters:
            self._wake_up.notify()

    async def until_idle(self) -> None:
        """Return once nothing is being executed and a claim has found nothing due."""
        await asyncio.wait([self._unblocker])
        waiter = asyncio.get_running_loop().create_future()
        self._idle_waiters.append(waiter)
        self._wake_up.notify()
        await waiter

    async def stop(self, grace: float) -> None:
        """Take no more runs, give calls in flight `grace` seconds to end, and hand leases back.

        Cancelling this cuts the grace short. The next holder treats a call that was cut off as it
        would after a crash.
        """
        self.is_stopped = True
        self._wake_up.notify()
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
        leases = [execution.held.lease for execution in self._executions]
        tasks: list[asyncio.Task[Any]] = [self._claimer, self._renewer, self._unblocker]
        tasks += [*self._creations, *self._executions.values()]
        for task in tasks:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                await asyncio.wait(tasks)
                releases = (self._queue.release(lease, Release(0, 0)) for lease in leases)
                await asyncio.gather(*releases, return_exceptions=True)
        await asyncio.wait(tasks)
        self._executions.clear()

    # Executing

    def _start(
        self, claim: Claim, asked_at: float, first_message: Record | None = None
    ) -> ExecutionTask:
        held = HeldRun(self._storage, self._settings, claim, asked_at)
        execution = Execution(held, self._served[claim.run.definition].make_driver, first_message)
        if self.is_stopped:
            execution.stop()
        self._load[claim.run.definition] += 1
        task = self._executions[execution] = self._spawn(self._execute(execution))
        return task

    async def _execute(self, execution: Execution) -> Finished | None:
        try:
            await execution.run()
        finally:
            del self._executions[execution]
            self._load[execution.held.run.definition] -= 1
        if execution.due is not None:
            bisect.insort(self._alarms, execution.due)
            del self._alarms[MAX_ALARMS:]
        is_next_alarm = self._alarms[:1] == [execution.due]
        # A message that came during the release made the run due after its hint found it held.
        if self._wants_slot or self._idle_waiters or execution.held.has_messages or is_next_alarm:
            self._wake_up.notify()
        return execution.finished

    # Claiming

    async def _keep_claiming(self) -> None:
        with self._storage.world.hints.listen(DUE, self._wake_up.notify):
            while not self.is_stopped:
                del self._alarms[: bisect.bisect(self._alarms, self._storage.now())]
                with self._surviving_errors():
                    if await self._claim():
                        continue
                wait = self._storage.poll
                if self._alarms:
                    wait = min(wait, (self._alarms[0] - self._storage.now()) / 1000)
                await self._wake_up.wait(wait)

    async def _claim(self) -> bool:
        """Fill the free slots, and return whether more runs may be due."""
        # After a pause our own runs look abandoned. Claiming one would throw its calls away.
        if any(not each.held.is_lost and each.held.is_doubtful() for each in self._executions):
            await self._renew()
        has_deferred_work = self._projection_slots.deferred_until + 50 > self._storage.now()
        is_idle = not (self._executions or self._creations or has_deferred_work)
        waiters = list(self._idle_waiters)
        self._wants_slot = has_more = False
        self._groups.rotate()
        for group in self._groups:
            wanted = min(self._room_for(group[0]), CLAIM_BATCH)
            if wanted <= 0:
                self._wants_slot = True
                continue
            count = await self._claim_from(group, wanted)
            has_more |= count == wanted
            is_idle &= count == 0
        if is_idle and not (self._executions or self._creations):
            for waiter in waiters:
                self._idle_waiters.remove(waiter)
                if not waiter.done():
                    waiter.set_result(None)
        return has_more

    async def _claim_from(self, group: list[str], wanted: int) -> int:
        asked_at = asyncio.get_running_loop().time()
        # The slots are reserved for the runs that the request in flight may lease.
        self._load[group[0]] += wanted
        try:
            claims = await self._queue.claim(group, wanted, self._settings.lease_ms)
        finally:
            self._load[group[0]] -= wanted
        for claim in claims:
            self._start(claim, asked_at)
        return len(claims)

    def _room_for(self, name: str) -> int:
        definition = self._served[name].definition
        load = self._load
        if self._projection_slots.feeding:
            load = load - Counter(self._projection_slots.feeding.values())
        if definition.has_own_slots:
            return self._concurrency - load[name]
        shared = [each for each in load if not self._served[each].definition.has_own_slots]
        free = self._concurrency - sum(load[each] for each in shared)
        if definition.concurrency is None:
            return free
        return min(free, definition.concurrency - self._load[name])

    # Other duties

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(min(self._settings.lease / 4, self._storage.poll))
            if self._executions:
                with self._surviving_errors():
                    await self._renew()

    async def _renew(self) -> None:
        runs = [execution.held for execution in self._executions]
        asked_at = asyncio.get_running_loop().time()
        lengths = await self._queue.renew([held.lease for held in runs], self._settings.lease_ms)
        for held, length in zip(runs, lengths, strict=True):
            held.renewed(length, asked_at)

    async def _wake_blocked(self) -> None:
        """Make the blocked runs due. A worker that starts may bring the code that they need."""
        with self._surviving_errors():
            async for run in self._storage.all_runs(RunQuery(list(self._served), [Status.BLOCKED])):
                with self._surviving_errors(), suppress(NotFound):
                    await wake(self._storage, run.id)

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """Let a duty outlive any error. An outage is logged when it starts and when it ends."""
        try:
            yield
        except Exception as error:
            summary = summarise(error)
            if summary != self._last_error:
                self._last_error = summary
                is_unexpected = not isinstance(error, WorldError)
                logger.warning("The worker will try again: %s", summary, exc_info=is_unexpected)
        else:
            if self._last_error is not None:
                self._last_error = None
                logger.info("The worker reaches its World again.")

    def _spawn(self, duty: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # A run must behave the same whoever started it, so it does not get the caller's context.
        return asyncio.create_task(duty, context=self._context.copy())


def _claim_groups(served: Mapping[str, Served]) -> list[list[str]]:
    """Return a group for each definition with a limit of its own, and one for all the others."""
    groups = []
    unlimited = []
    for name, (definition, _) in served.items():
        if definition.concurrency is not None or definition.has_own_slots:
            groups.append([name])
        else:
            unlimited.append(name)
    if unlimited:
        groups.append(unlimited)
    return groups
