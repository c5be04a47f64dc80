"""`Runtime`: a client of a World and, unless told otherwise, a worker too.

This is where the parts are wired together. Each kind of definition is given its driver here.
"""

import asyncio
import math
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, Self, TypeAlias

from backends import open_world
from harness.agents.adapting import AdaptedAgent, TurnDriverFactory
from harness.agents.agent import Agent
from harness.agents.driver import ServedAgent, SessionDriver
from harness.agents.fold import SESSION, SessionFold
from harness.agents.model_loop import ModelLoop
from harness.agents.resources import AgentResources
from harness.client.client import Client
from harness.client.retention import prune_oldest
from harness.durations import Duration, instant, optional_seconds, positive_seconds
from harness.engine.cache import RunCache
from harness.engine.driver import Definition, optional_count
from harness.engine.folding import Folded
from harness.engine.held_run import CrashPoint, Observer, WorkerSettings
from harness.engine.projections import Projection, ProjectionSlots
from harness.entities.definition import Entity
from harness.entities.driver import EntityDriver
from harness.errors import logger, summarise
from harness.log.classes import noting_imports
from harness.log.events import Started
from harness.runs.encryption import with_keys
from harness.runs.lifecycle import FINISHED, Status, is_open
from harness.runs.opening import open_when_up
from harness.runs.storage import Storage, random_id, refuse_workflow_code, transactions_of
from harness.runs.views import RunInfo
from harness.schedules import Schedule, ScheduleDriver
from harness.worker.execution import DriverFactory, why_it_would_block
from harness.worker.signals import on_stop_signals, plain_signals_in_children
from harness.worker.worker import HAND_BACK_SECONDS, ExecutionTask, Retention, Served, Worker
from harness.workflows.definition import Workflow
from harness.workflows.driver import WorkflowDriver, workflow_cache
from harness.workflows.reach import steps_named_by
from world import Created, Invalid, NotFound, RunQuery, WakeUp, World
from world.limits import check_number

Deps: TypeAlias = AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]]

_LONGEST_PRUNING_INTERVAL = 3600.0


@dataclass(slots=True)
class CheckReport:
    """What `Runtime.check` found."""

    checked: int = 0
    """How many runs were replayed."""
    blocked: list[tuple[RunInfo, str]] = field(default_factory=list)
    """Each run that this code would block, with the reason."""
    unknown: Counter[str] = field(default_factory=Counter)
    """How many open runs each definition has that the runtime lacks, as after a renaming."""


class Runtime(Client):
    """The entry point: it starts and opens runs, and executes those of its definitions.

    It does no I/O until it is entered with `async with`. A worker waits there for a database that
    is down. Leaving the block lets calls in flight end, and hands their leases back.

    Args:
        definitions: The workflows, agents, entities, schedules and projections that it runs.
        world: Where runs are stored. The default is the one that the environment or `.env` names.
        worker: Whether this process executes runs, or is only a client.
        concurrency: How many runs it executes at once. Runs that wait do not count.
        threads: How many plain `def` steps and tools it runs at once. The default is `concurrency`,
            and at least 32.
        lease: How long after a worker's death its runs can be taken over.
        poll: The longest that anything goes unnoticed when a hint is lost.
        grace: How long calls in flight get to end when the runtime stops.
        cached_workflows: How many parked workflows it keeps in memory, to spare them a replay.
        retention: How long the worker keeps a finished run or an idle session of its definitions,
            after its last event or message. The default is to keep them for good.
        deps: An async context manager, or a function that makes one, for `current_call().deps`.
        carry: Context variables whose values are stored with each start and message, and are set in
            the steps and tools that follow from it. Give clients and workers the same.
        encryption_keys: The keys, as in WORKFLOW_ENCRYPTION_KEYS, which this overrides.
        telemetry: A `harness.telemetry.Telemetry`, in place of OpenTelemetry's global providers.
        clock: For tests: the time, in seconds since the epoch.
        ids: For tests: the source of random ids.
        crash_point: For tests: a hook that is called at each boundary of each call.
    """

    def __init__(
        self,
        *definitions: Definition | Projection,
        world: World | None = None,
        worker: bool = True,
        concurrency: int = 100,
        threads: int | None = None,
        lease: Duration = 10.0,
        poll: Duration = 0.5,
        grace: Duration = 25.0,
        cached_workflows: int = 1000,
        retention: Duration | None = None,
        deps: Deps | None = None,
        carry: Iterable[ContextVar[Any]] = (),
        encryption_keys: str | None = None,
        telemetry: Observer | None = None,
        clock: Callable[[], float] = time.time,
        ids: Callable[[], str] = random_id,
        crash_point: CrashPoint | None = None,
    ) -> None:
        super().__init__(definitions, worker)
        if world is not None and not isinstance(world, World):
            raise Invalid(f"world= takes what open_world() returns, not a {type(world).__name__}.")
        if not (deps is None or isinstance(deps, AbstractAsyncContextManager) or callable(deps)):
            raise Invalid(
                "deps= takes an async context manager. Wrap a ready object in "
                "contextlib.nullcontext()."
            )
        check_number("concurrency", concurrency, 1)
        check_number("value of cached_workflows=", cached_workflows)
        self.definitions: tuple[Definition | Projection, ...] = (
            *self._definitions.values(),
            *self._projections.values(),
        )
        self._carried = _checked_variables(carry)
        self.deps = deps
        self._world = world
        self._concurrency = concurrency
        self._threads = optional_count("threads=", threads) or max(concurrency, 32)
        self._lease = positive_seconds("lease=", lease)
        self._grace = 0.0
        if grace != 0:
            self._grace = positive_seconds("grace=", grace)
        self._cached_workflows = cached_workflows
        self._retention = optional_seconds("retention=", retention)
        if retention is not None and not worker:
            raise Invalid("retention= needs a worker. In a client, call prune() instead.")
        self._keys = encryption_keys
        self._telemetry = telemetry
        self._crash_point = crash_point
        poll = positive_seconds("poll=", poll)
        self._make_storage = partial(
            Storage, clock=clock, ids=ids, poll=poll, carried=self._carried
        )
        self._has_used_deps = False
        self._draining = asyncio.Lock()
        self._stack: AsyncExitStack | None = None
        self._make_worker: Callable[[], Worker] | None = None
        self._worker: Worker | None = None

    @property
    def world(self) -> World:
        """Where the runs are stored. It is open while the runtime is entered."""
        if self._open_storage is not None:
            return self._open_storage.world
        if self._world is None:
            self._world = open_world()
        return self._world

    @property
    def is_entered(self) -> bool:
        """Whether the runtime is inside its `async with` block, or entering or leaving it."""
        return self._stack is not None

    @property
    def is_working(self) -> bool:
        """Whether it has a worker that takes runs now."""
        return self._worker is not None and not self._worker.is_stopped

    def as_client(self) -> "Runtime":
        """Return a runtime with the same definitions, World and keys, and no worker."""
        return Runtime(
            *self.definitions,
            world=self._world,
            worker=False,
            carry=self._carried,
            encryption_keys=self._keys,
        )

    async def __aenter__(self) -> Self:
        await self._enter(math.inf)
        return self

    async def _enter(self, wait: float) -> None:
        """Enter the runtime. A worker waits up to `wait` seconds for a database that is down."""
        refuse_workflow_code()
        if self._stack is not None:
            raise RuntimeError("This Runtime is entered already.")
        stack = self._stack = AsyncExitStack()
        try:
            if not (self._is_worker and self._definitions):
                wait = 0
            world = await open_when_up(stack, with_keys(self.world, self._keys), wait)
            storage = self._make_storage(world)
            stack.enter_context(noting_imports())
            if self._is_worker and self._definitions:
                await self._start_worker(stack, storage, wait)
        except BaseException:
            await self.__aexit__()
            raise
        self._open_storage = storage

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._stack is not None
        try:
            await self._stack.aclose()
        finally:
            self._open_storage = self._worker = self._make_worker = self._stack = None

    async def serve(self) -> None:
        """Work until SIGTERM, SIGINT or Ctrl-Break on Windows, and then stop gracefully.

        A second signal cuts the grace short. This enters the runtime if need be.
        """
        if self._stack is None:
            async with self:
                return await self.serve()
        if self._worker is None:
            raise Invalid("Only a Runtime with definitions and worker=True can serve.")
        signalled = WakeUp()
        self._worker.watchdog.may_exit = True
        with on_stop_signals(signalled.notify):
            logger.info("Serving %s.", ", ".join(self._definitions))
            await signalled.wait()
            message = "Stopping. Calls in flight have %g s to end; signal again to cut them off."
            logger.info(message, self._grace)
            stopping = asyncio.create_task(self._worker.stop(self._grace))
            tasks = [stopping, asyncio.create_task(signalled.wait())]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def drain(self, *, deadline: Duration | datetime | None = None) -> bool:
        """Work off what is due, hand every lease back, and return by `deadline`.

        No call starts in the last part of the time, so that those in flight can end. Afterwards the
        runtime executes nothing until the next `drain`.

        Returns:
            True if it ran out of work, and False if it ran out of time.
        """
        seconds = 1e9
        if deadline is not None:
            seconds = max(0, instant("deadline=", deadline, time.time()) - time.time())
        end = asyncio.get_running_loop().time() + seconds
        try:
            async with asyncio.timeout_at(end):
                await self._draining.acquire()
        except TimeoutError:
            return False
        try:
            return await self._drain(end, end - asyncio.get_running_loop().time())
        finally:
            self._draining.release()

    async def _drain(self, end: float, seconds: float) -> bool:
        if self._stack is None:
            await self._enter(seconds)
            try:
                return await self._drain(end, end - asyncio.get_running_loop().time())
            finally:
                await self.__aexit__()
        if self._worker is None or self._make_worker is None:
            raise Invalid("Only a Runtime with definitions and worker=True can drain.")
        if self._worker.is_stopped:
            self._worker = self._make_worker()
        worker = self._worker
        cut_off = end - min(HAND_BACK_SECONDS, seconds * 0.2)
        try:
            async with asyncio.timeout_at(cut_off - min(self._grace, seconds * 0.3)):
                await worker.until_idle()
        except TimeoutError:
            return False
        finally:
            await worker.stop(min(self._grace, cut_off - asyncio.get_running_loop().time()))
        return True

    async def check(self) -> CheckReport:
        """Replay the open runs against this runtime's code, to learn whether a deploy is safe.

        This takes no lease, writes nothing and runs no step.
        """
        storage = self._storage
        report = CheckReport()
        open_statuses = [status.value for status in Status if status not in FINISHED]
        async with AsyncExitStack() as stack:
            drivers = Drivers(stack, ProjectionSlots({}, 0), self._agents, cached_workflows=0)
            async for run in storage.all_runs(RunQuery(statuses=open_statuses)):
                definition = self._definitions.get(run.definition)
                if definition is None and is_open(run):
                    report.unknown[run.definition] += 1
                # An idle entity is checked too, since every read of it runs the user's code.
                elif definition is not None and (is_open(run) or isinstance(definition, Entity)):
                    with suppress(NotFound):
                        reason = await why_it_would_block(storage, run, drivers.factory(definition))
                        report.checked += 1
                        if reason is not None:
                            report.blocked.append((RunInfo.of(run), reason))
        return report

    async def _create_workflow_run(
        self, definition: str, create: Callable[..., Awaitable[Created]], started: Started
    ) -> tuple[Created, ExecutionTask | None]:
        if self._worker is not None and self._worker.can_take(definition):
            return await self._worker.create(definition, create, started)
        return await create(), None

    async def _start_worker(self, stack: AsyncExitStack, storage: Storage, wait: float) -> None:
        # Registering a schedule writes, and waits for storage as long as the opening does.
        for_set_up = self._make_storage(storage.world, outage_seconds=wait)
        slots = ProjectionSlots.of(self._projections.values(), self._concurrency)
        drivers = Drivers(stack, slots, self._agents, self._cached_workflows)
        served = {}
        for name, definition in self._definitions.items():
            served[name] = Served(definition, await drivers.prepare(definition, for_set_up))
        stack.enter_context(plain_signals_in_children())
        settings = WorkerSettings(
            name=f"{socket.gethostname()}:{os.getpid()}",
            lease=self._lease,
            deps=await self._enter_deps(stack),
            observer=self._telemetry or _global_telemetry(),
            crash_point=self._crash_point,
        )
        retention = None
        if self._retention is not None:
            age_ms = round(self._retention * 1000)
            prune = partial(prune_oldest, storage.for_worker, list(served), age_ms)
            retention = Retention(prune, min(self._retention / 10, _LONGEST_PRUNING_INTERVAL))
        self._make_worker = partial(
            Worker, storage, settings, served, self._concurrency, self._threads, slots, retention
        )
        self._worker = self._make_worker()
        stack.push_async_callback(self._stop_worker)

    async def _stop_worker(self) -> None:
        if self._worker is not None and self.is_working:
            await self._worker.stop(self._grace)

    async def _enter_deps(self, stack: AsyncExitStack) -> object:
        """Enter `deps=`. A runtime can be entered many times, as by each `drain`."""
        deps = self.deps
        if deps is None:
            return None
        if not isinstance(deps, AbstractAsyncContextManager):
            return await stack.enter_async_context(deps())
        # What `@asynccontextmanager` returns works once, but can make another like itself.
        fresh = getattr(deps, "_recreate_cm", lambda: deps)()
        try:
            entered = await stack.enter_async_context(fresh)
        except Exception as error:
            if fresh is deps and self._has_used_deps:
                raise Invalid(
                    f"deps= cannot be entered a second time ({summarise(error)}). "
                    "Pass a function that makes it, as in deps=httpx.AsyncClient."
                ) from error
            raise
        self._has_used_deps = True
        return entered


class Drivers:
    """Gives each kind of definition its driver, and owns what the drivers of one worker share."""

    def __init__(
        self,
        stack: AsyncExitStack,
        slots: ProjectionSlots,
        agents: Mapping[str, Agent],
        cached_workflows: int,
    ) -> None:
        self._stack = stack
        self._slots = slots
        self._states: RunCache[Folded[Any]] = RunCache()
        self._workflows = workflow_cache(cached_workflows)
        self._agent_resources = AgentResources(stack, {each.name: each for each in agents.values()})
        stack.callback(self._workflows.clear)

    async def prepare(self, definition: Definition, storage: Storage) -> DriverFactory:
        """Set up what a worker needs to run the definition. What it lacks raises now."""
        make_turn_driver: TurnDriverFactory = ModelLoop
        if isinstance(definition, Schedule):
            await definition.register(storage)
        if isinstance(definition, Workflow) and storage.world.transactions is None:
            for step in steps_named_by(definition):
                if step.is_transaction:
                    transactions_of(
                        storage.world, f"The step {step.name!r}, with transaction=True,"
                    )
        if isinstance(definition, AdaptedAgent):
            serving = definition.adapter.serve(definition)
            make_turn_driver = await self._stack.enter_async_context(serving)
        if isinstance(definition, Agent):
            await self._agent_resources.prepare(definition)
        return self.factory(definition, make_turn_driver)

    def factory(
        self, definition: Definition, make_turn_driver: TurnDriverFactory = ModelLoop
    ) -> DriverFactory:
        """Return the way to make a driver. Without `prepare`, that driver can only load a run."""
        match definition:
            case Workflow():
                return partial(WorkflowDriver, definition.function, self._workflows)
            case Agent():
                fold = SESSION
                if isinstance(definition, AdaptedAgent) and definition.adapter.fold is not None:
                    fold = SessionFold(definition.adapter.fold)
                served = ServedAgent(definition, self._agent_resources, fold, make_turn_driver)
                return partial(SessionDriver, served, self._states, self._slots)
            case Entity():
                return partial(EntityDriver, definition.rules, self._states, self._slots)
            case Schedule():
                return partial(ScheduleDriver, definition, self._states)
        raise Invalid(f"A Runtime cannot run {definition!r}.")


def _checked_variables(carry: Iterable[ContextVar[Any]]) -> tuple[ContextVar[Any], ...]:
    if not isinstance(carry, Iterable):
        raise Invalid("carry= takes a list of context variables.")
    variables = tuple(carry)
    if not all(isinstance(each, ContextVar) for each in variables):
        raise Invalid("carry= takes a list of contextvars.ContextVar objects.")
    if len({each.name for each in variables}) < len(variables):
        raise Invalid("Carried variables are stored by name, so each needs a name of its own.")
    return variables


def _global_telemetry() -> Observer | None:
    """Return telemetry on the global providers, if the application uses OpenTelemetry's SDK."""
    if "opentelemetry.sdk.trace" not in sys.modules:
        return None
    from harness.telemetry import Telemetry

    return Telemetry()
