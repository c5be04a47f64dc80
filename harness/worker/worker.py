"""A worker's duties: claim due runs while it has slots, renew their leases, and hand them back."""

import asyncio
import bisect
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from harness.engine.driver import Definition
from harness.engine.gate import Gate
from harness.engine.held_run import HeldRun, WorkerSettings
from harness.engine.journal import Journal
from harness.engine.projections import ProjectionSlots
from harness.engine.scope import context_without
from harness.engine.threads import ThreadSlots
from harness.errors import logger, summarise
from harness.flow.tickets import Ticket
from harness.log.events import Finished, Record, Started
from harness.runs.labels import CULPRIT
from harness.runs.storage import Storage
from harness.worker.admission import Admission
from harness.worker.crashes import CONVICTED, TRIED_APART, Suspicion
from harness.worker.execution import DriverFactory, Execution
from harness.worker.quarantine import Quarantine
from harness.worker.slots import Slots
from harness.worker.unblocking import Unblocker
from harness.worker.watchdog import Watchdog
from world import DUE, Claim, Created, Release, Unavailable, WakeUp, WorldError

T = TypeVar("T")
ExecutionTask: TypeAlias = asyncio.Task[Finished | None]
"""The work on one run under one lease. It returns the run's end, if the run ends there."""

CLAIM_BATCH = 100
MAX_ALARMS = 1000
"""How many wake-ups of its parked runs a worker keeps, to be on time. Polling finds the rest."""
HAND_BACK_SECONDS = 2.0
_REMEMBERED_RUNS = 10_000
_REST_FACTOR = 20
"""A repeated duty rests for this many times as long as it took, up to `_MAX_REST` seconds."""
_MAX_REST = 300.0


class Served(NamedTuple):
    """A definition whose runs a worker executes, and the way to make a driver for one of them."""

    definition: Definition
    make_driver: DriverFactory


class Retention(NamedTuple):
    """How a worker deletes the runs that have grown too old, and every how many seconds."""

    prune: Callable[[], Awaitable[None]]
    interval: float


class Worker:
    """Executes the runs of some definitions, at most `concurrency` at once, until it is stopped."""

    def __init__(
        self,
        storage: Storage,
        settings: WorkerSettings,
        served: Mapping[str, Served],
        concurrency: int,
        threads: int,
        projection_slots: ProjectionSlots,
        retention: Retention | None = None,
    ) -> None:
        self._storage = storage.for_worker
        self._queue = storage.world.queue
        self._settings = settings
        self._served = served
        self._projection_slots = projection_slots
        # A carried variable that is set here must not reach a run whose sender left it unset.
        self._context = context_without(storage.carried)
        self._executions: dict[Execution, ExecutionTask] = {}
        self._creations: set[asyncio.Task[Any]] = set()
        self._groups: deque[list[str] | None] = deque([None, *_claim_groups(served)])
        """The definitions that are claimed together. A group that gets a run goes to the back.

        None stands for the runs that the ledger lets in.
        """
        self._clean_tokens: OrderedDict[str, int] = OrderedDict()
        """For the runs that it has parked lately, the token of that lease."""
        self._stuck: dict[str, str] = {}
        """Why each run was interrupted that could not be blocked, as its lease had run out."""
        self._idle_waiters: list[asyncio.Future[None]] = []
        self._alarms: list[int] = []
        self._wake_up = WakeUp()
        self._next_look = 0.0
        """The loop's time from which runs may be due that a claim has not seen."""
        self._starts = 0
        self._wants_slot = False
        self._last_error: str | None = None
        self.is_stopped = False

        definitions = {name: each.definition for name, each in served.items()}
        self._slots = Slots(definitions, concurrency, projection_slots)
        self._threads = ThreadSlots(threads)
        self.admission = Admission(
            storage, settings, definitions, self._slots, self._start, self._wake_up.notify
        )
        self._quarantine = Quarantine(self._slots, settings.lease, self._sharing, self._look)
        self._unblocker = Unblocker(
            self._storage, served, lambda definition: self._slots.room_for(definition) > 0
        )
        self.watchdog = Watchdog(settings.lease)
        world = storage.world
        logger.info("The worker uses %s (namespace %s).", world.location, world.namespace)
        self._claimer = self._spawn(self._keep_claiming())
        self._duties = [
            self._spawn(self._keep_renewing()),
            self._spawn(self._quarantine.keep_trying()),
        ]
        self._first_times: list[asyncio.Event] = []
        """Each is set once a repeated duty has been done for the first time."""
        self._repeat(self._unblocker.wake_untried, max(settings.lease, storage.poll))
        if retention is not None:
            self._repeat(retention.prune, retention.interval)

    def can_take(self, definition: str) -> bool:
        """Return whether a new run of this definition could be executed here at once."""
        if self.is_stopped or self._slots.room_for(definition) <= 0:
            return False
        return not self.admission.is_ordered(definition)

    async def create(
        self, definition: str, create_run: Callable[..., Awaitable[Created]], started: Started
    ) -> tuple[Created, ExecutionTask | None]:
        """Create a run that is already leased to this worker, which saves a claim, and start it."""

        async def create_and_start() -> tuple[Created, ExecutionTask | None]:
            asked_at = asyncio.get_running_loop().time()
            created = await create_run(lease_ms=self._settings.lease_ms)
            if created.lease is None:
                return created, None
            claim = Claim(created.run, created.lease)
            return created, self._start(claim, asked_at, first_message=started)

        # The task is the worker's, so that a caller who gives up leaves no run leased to nobody.
        self._slots.taken[definition] += 1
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
        self._slots.taken[definition] -= 1
        self._creations.remove(task)
        if self._wants_slot or self._idle_waiters:
            self._look()
        elif self.admission.has_waiting:
            self._wake_up.notify()

    async def until_idle(self) -> None:
        """Return once nothing is being executed and a claim has found nothing due."""
        for first_time in self._first_times:
            await first_time.wait()
        waiter = asyncio.get_running_loop().create_future()
        self._idle_waiters.append(waiter)
        self._look()
        await waiter

    async def stop(self, grace: float) -> None:
        """Take no more runs, give calls in flight `grace` seconds to end, and hand leases back.

        Cancelling this cuts the grace short. The next holder treats a call that was cut off as it
        would after a crash.
        """
        self.is_stopped = self.admission.is_stopping = True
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
            try:
                await self._abort()
            finally:
                self.admission.close()
                self.watchdog.stop()

    async def _abort(self) -> None:
        leases = [execution.held.lease for execution in self._executions]
        tasks: list[asyncio.Task[Any]] = [self._claimer, *self._duties]
        tasks += [*self._creations, *self._executions.values()]
        for task in tasks:
            task.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(HAND_BACK_SECONDS):
                await asyncio.wait(tasks)
                releases = (self._queue.release(lease, Release(0, 0)) for lease in leases)
                await asyncio.gather(*releases, return_exceptions=True)
                await self.admission.flush()
        await asyncio.wait(tasks)
        self._executions.clear()

    # Executing

    def _start(
        self,
        claim: Claim,
        asked_at: float,
        tickets: Sequence[Ticket] = (),
        had_parked: bool = False,
        first_message: Record | None = None,
    ) -> ExecutionTask:
        run = claim.run
        definition, make_driver = self._served[run.definition]
        held = HeldRun(self._storage, self._settings, claim, asked_at)
        if run.uid in self._stuck:
            held.mark_stuck(self._stuck.pop(run.uid))
        rules = definition.run_rules
        tickets = tickets or self.admission.waiting_calls(run.uid)
        journal = Journal(held, partial(Gate, held, self.admission, self._threads, rules, tickets))
        if tickets:
            journal.open_gate()
        suspicion = Suspicion(journal, self._clean_tokens.pop(run.uid, 0), had_parked)
        execution = Execution(journal, make_driver, suspicion, first_message)
        if self.is_stopped:
            execution.stop()
        elif TRIED_APART <= execution.crashes < CONVICTED and CULPRIT not in run.labels:
            self._quarantine.add(execution)
        elif self._slots.is_closed and not definition.has_own_slots:
            execution.stop()
        self._starts += 1
        self._slots.taken[run.definition] += 1
        self.admission.own_leases.add(claim.lease)
        task = self._executions[execution] = self._spawn(self._execute(execution))
        return task

    async def _execute(self, execution: Execution) -> Finished | None:
        held = execution.held
        try:
            await execution.run()
        finally:
            del self._executions[execution]
            self._slots.taken[held.run.definition] -= 1
            self.admission.own_leases.discard(held.lease)
            self._quarantine.ended(execution)
        if execution.finished is None:
            self._remember(execution)
        if execution.due is not None:
            bisect.insort(self._alarms, execution.due)
            del self._alarms[MAX_ALARMS:]
        is_next_alarm = self._alarms[:1] == [execution.due]
        # A message that came during the release made the run due after its hint found it held.
        if self._wants_slot or self._idle_waiters or held.has_messages or is_next_alarm:
            self._look()
        elif self.admission.has_waiting or self.is_stopped:
            self._wake_up.notify()
        return execution.finished

    def _remember(self, execution: Execution) -> None:
        held = execution.held
        self._unblocker.note(held.run.uid, execution.is_blocked)
        if held.stuck is not None and held.is_lost:
            self._stuck[held.run.uid] = held.stuck
        if execution.has_loaded:
            self._clean_tokens[held.run.uid] = held.lease.token
        if len(self._clean_tokens) > _REMEMBERED_RUNS:
            self._clean_tokens.popitem(last=False)

    def _sharing(self) -> list[Execution]:
        """Return the executions that take shared slots."""
        return [
            execution
            for execution in self._executions
            if not self._served[execution.held.run.definition].definition.has_own_slots
        ]

    # Claiming

    def _look(self) -> None:
        """Have the World asked for due runs."""
        self._next_look = 0
        self._wake_up.notify()

    async def _keep_claiming(self) -> None:
        loop = asyncio.get_running_loop()
        with self._storage.world.hints.listen(DUE, self._look):
            while not self.is_stopped:
                due_alarms = bisect.bisect(self._alarms, self._storage.now())
                del self._alarms[:due_alarms]
                looks = bool(due_alarms) or loop.time() >= self._next_look
                if looks:
                    self._next_look = loop.time() + self._storage.poll
                    with self._surviving_errors():
                        if await self._claim():
                            self._next_look = 0
                            continue
                else:
                    await self._admit(has_turn=False)
                    if self._idle_waiters and not self.admission.is_busy and not self._executions:
                        self._look()
                wait = min(self._next_look - loop.time(), self.admission.delay())
                if self._alarms:
                    wait = min(wait, (self._alarms[0] - self._storage.now()) / 1000)
                await self._wake_up.wait(wait)
        # Each run that ends in the grace frees its share of the limits for other workers at once.
        while self._executions:
            await self._admit(has_turn=False)
            await self._wake_up.wait(self.admission.delay())

    async def _admit(self, has_turn: bool) -> bool:
        """Let the ledger fill free slots, and return whether more of its runs may be due.

        Trouble with the ledger must not keep runs that have no limits from being claimed.
        """
        try:
            return await self.admission.work(has_turn)
        except Exception as error:
            self._log_failure(error)
            return False

    async def _claim(self) -> bool:
        """Fill the free slots, and return whether more runs may be due."""
        # After a pause our own runs look abandoned. Claiming one would throw its calls away.
        if any(not each.held.is_lost and each.held.is_doubtful() for each in self._executions):
            await self._renew()
        has_deferred_work = self._projection_slots.deferred_until + 50 > self._storage.now()
        is_idle = not (self._executions or self._creations or has_deferred_work)
        waiters = list(self._idle_waiters)
        self._wants_slot = has_more = False
        outage = None
        for group in list(self._groups):
            starts = self._starts
            if group is None:
                has_more |= await self._admit(has_turn=True)
            else:
                try:
                    has_more |= await self._claim_from(group)
                except Unavailable as error:
                    # If only one shard is down, the next group may have runs on the others.
                    outage = error
            if self._starts > starts:
                is_idle = False
                self._groups.remove(group)
                self._groups.append(group)
        if outage is not None:
            raise outage
        is_idle = is_idle and not (has_more or (waiters and self.admission.is_busy))
        if is_idle and not (self._executions or self._creations):
            for waiter in waiters:
                self._idle_waiters.remove(waiter)
                if not waiter.done():
                    waiter.set_result(None)
        return has_more

    async def _claim_from(self, group: list[str]) -> bool:
        """Claim for the definitions that need no ledger, and return whether more may be due."""
        group = [name for name in group if not self.admission.is_ordered(name)]
        if not group:
            return False
        wanted = min(self._slots.room_for(group[0]), CLAIM_BATCH)
        if wanted <= 0:
            self._wants_slot = True
            return False
        asked_at = asyncio.get_running_loop().time()
        # The slots are reserved for the runs that the request in flight may lease.
        self._slots.taken[group[0]] += wanted
        try:
            claims = await self._queue.claim(group, wanted, self._settings.lease_ms)
        finally:
            self._slots.taken[group[0]] -= wanted
        for claim in claims:
            self._start(claim, asked_at)
        return len(claims) == wanted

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

    def _repeat(self, duty: Callable[[], Awaitable[None]], seconds: float) -> None:
        """Do something now, and then at this interval, or less often if it takes long."""
        first_time = asyncio.Event()

        async def keep_doing() -> None:
            clock = asyncio.get_running_loop().time
            while True:
                began = clock()
                with self._surviving_errors():
                    await duty()
                first_time.set()
                await asyncio.sleep(max(seconds, min((clock() - began) * _REST_FACTOR, _MAX_REST)))

        self._first_times.append(first_time)
        self._duties.append(self._spawn(keep_doing()))

    @contextmanager
    def _surviving_errors(self) -> Iterator[None]:
        """Let a duty outlive any error. An outage is logged when it starts and when it ends."""
        try:
            yield
        except Exception as error:
            self._log_failure(error)
        else:
            if self._last_error is not None and not self.admission.is_failing:
                self._last_error = None
                logger.info("The worker reaches its World again.")

    def _log_failure(self, error: Exception) -> None:
        summary = summarise(error)
        if summary != self._last_error:
            self._last_error = summary
            is_unexpected = not isinstance(error, WorldError)
            logger.warning("The worker will try again: %s", summary, exc_info=is_unexpected)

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
