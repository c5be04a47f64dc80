"""The entry point: a client of a World and, unless told otherwise, a worker too."""

import asyncio
import builtins
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from backends import open_world
from harness.agent.agent import Agent
from harness.agent.requests import ApprovalRequest
from harness.client import approvals, retention
from harness.client.listing import definitions_named, list_runs, statuses_of
from harness.client.messages import first_digest, new_message, pack_input
from harness.client.session import Session
from harness.client.views import RunInfo
from harness.client.whereabouts import check_live
from harness.client.workflow_run import WorkflowRun
from harness.durations import Duration, instant, positive_seconds, seconds
from harness.entity.definition import Entity
from harness.entity.handle import EntityHandle, open_run
from harness.errors import summarise
from harness.host import CrashPoint, Host, logger, random_id
from harness.kin.labels import check_same_labels, checked_labels
from harness.log.classes import NO_CLASSES, noting_imports
from harness.log.codec import digest
from harness.log.encryption import with_keys
from harness.log.events import Started
from harness.log.patience import patiently
from harness.log.reader import started_of
from harness.projection.definition import Projection
from harness.projection.rebuilding import rebuild
from harness.replay.loop import refuse_workflow_code
from harness.replay.program import Definition, stored_name
from harness.replay.workflows import Workflow, pack_arguments
from harness.status import Status
from harness.worker.forking import plain_signals_in_children
from harness.worker.worker import HAND_BACK_SECONDS, Worker
from world import Conflict, Invalid, NewRun, Run, RunQuery, WakeUp, World
from world.limits import check_number

if TYPE_CHECKING:
    from harness.telemetry import Telemetry

T = TypeVar("T")
S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")
Deps = AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]]


class Runtime:
    """Does no I/O until it is entered with `async with`.

    Leaving lets calls in flight end, and hands leases back.

    world        Where runs are stored. By default the one that the environment or `.env` names.
    worker       Whether this process also executes runs of `definitions`.
    concurrency  How many runs it executes at once. Runs that wait do not count.
    lease        How long after a worker's death its runs can be taken over.
    poll         The longest that anything goes unnoticed when a hint is lost.
    grace        How long calls in flight get to end when the runtime stops.
    deps         An async context manager, or a function that makes one, for `current_call().deps`.
    encryption_keys  As in WORKFLOW_ENCRYPTION_KEYS, which it overrides.
    telemetry    A `harness.telemetry.Telemetry`, if the global OpenTelemetry providers are not to be used.
    clock, ids, crash_point  For tests: the time, the source of random ids, and a hook at each boundary of a call.
    """

    def __init__(
        self,
        *definitions: Definition | Projection,
        world: World | None = None,
        worker: bool = True,
        concurrency: int = 100,
        lease: Duration = 10.0,
        poll: Duration = 0.5,
        grace: Duration = 25.0,
        deps: Deps | None = None,
        encryption_keys: str | None = None,
        telemetry: "Telemetry | None" = None,
        clock: Callable[[], float] = time.time,
        ids: Callable[[], str] = random_id,
        crash_point: CrashPoint | None = None,
    ) -> None:
        self._definitions: dict[str, Definition] = {}
        self._projections = {
            each.name: each for each in definitions if isinstance(each, Projection)
        }
        for definition in definitions:
            if isinstance(definition, Projection):
                if self._projections[definition.name] is not definition:
                    raise Invalid(
                        f"Two projections are named {definition.name!r}; give one another name=."
                    )
                continue
            if not isinstance(definition, Definition):
                raise Invalid(
                    "A Runtime takes agents, workflows, entities and the like, one an argument; "
                    f"not {definition!r}."
                )
            name = stored_name(definition.kind, definition.name)
            if self._definitions.setdefault(name, definition) is not definition:
                raise Invalid(
                    f"Two {definition.kind}s are named {definition.name!r}; give one another name."
                )
        by_source: dict[str, builtins.list[Projection]] = {}
        for each in self._projections.values():
            for source in each.sources:
                if source not in self._definitions:
                    raise Invalid(
                        f"The projection {each.name!r} needs its source, {source}, in this Runtime."
                    )
                by_source.setdefault(source, []).append(each)
        if world is not None and not isinstance(world, World):
            raise Invalid(f"world= takes what open_world() returns, not a {type(world).__name__}.")
        if deps is not None and not (
            isinstance(deps, AbstractAsyncContextManager) or callable(deps)
        ):
            raise Invalid(
                "deps= takes an async context manager. Wrap a ready object in "
                "contextlib.nullcontext()."
            )
        check_number("concurrency", concurrency, 1)
        self.definitions = definitions
        self._world = world
        self._is_worker = worker
        self._concurrency = concurrency
        self._grace = 0.0 if grace == 0 else positive_seconds("grace=", grace)
        self._deps = deps
        self._has_used_deps = False
        self._keys = encryption_keys
        self._make_host = partial(
            Host,
            clock=clock,
            ids=ids,
            crash_point=crash_point,
            concurrency=concurrency,
            telemetry=telemetry,
            definitions=self._definitions,
            projections=by_source,
            lease=positive_seconds("lease=", lease),
            poll=positive_seconds("poll=", poll),
        )
        self._entered: Host | None = None
        self._worker: Worker | None = None
        self._draining = asyncio.Lock()
        self._stack: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        refuse_workflow_code()
        if self._stack is not None:
            raise RuntimeError("This Runtime is entered already.")
        stack = self._stack = AsyncExitStack()
        try:
            world = await stack.enter_async_context(with_keys(self.world, self._keys))
            host = self._make_host(world=world, name=f"{socket.gethostname()}:{os.getpid()}")
            if host.telemetry is None and "opentelemetry.sdk.trace" in sys.modules:
                from harness.telemetry import Telemetry

                host.telemetry = Telemetry()
            stack.enter_context(noting_imports())
            if self._is_worker and self._definitions:
                await self._start_worker(stack, host)
        except BaseException:
            await self.__aexit__()
            raise
        self._entered = host
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._stack is not None
        try:
            await self._stack.aclose()
        finally:
            self._entered = self._worker = self._stack = None

    async def _start_worker(self, stack: AsyncExitStack, host: Host) -> None:
        stack.push_async_callback(host.close)
        for definition in self._definitions.values():
            await definition.prepare(host)
        stack.enter_context(plain_signals_in_children())
        if self._deps is not None:
            host.deps = await self._enter_deps(stack, self._deps)
        self._worker = Worker(host, self._definitions, self._concurrency)
        stack.push_async_callback(self._stop_worker)

    async def _enter_deps(self, stack: AsyncExitStack, deps: Deps) -> Any:
        """A Runtime can be entered many times, as by each `drain`, and its deps are entered with
        it.
        """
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

    async def _stop_worker(self) -> None:
        if self._worker is not None and not self._worker.is_stopped:
            await self._worker.stop(self._grace)

    async def drain(self, *, deadline: Duration | datetime | None = None) -> bool:
        """Work off what is due, hand every lease back, and return by `deadline`, a duration or a
        time.

        Returns whether it ran out of work rather than of time. No call starts in the last part of
        the time, so that those in flight can end. Afterwards the runtime executes nothing until the
        next `drain`.
        """
        loop = asyncio.get_running_loop()
        total = (
            1e9
            if deadline is None
            else max(0, instant("deadline=", deadline, time.time()) - time.time())
        )
        end = loop.time() + total
        try:
            async with asyncio.timeout_at(end):
                await self._draining.acquire()
        except TimeoutError:
            return False
        try:
            return await self._drain(end, end - loop.time())
        finally:
            self._draining.release()

    async def _drain(self, end: float, total: float) -> bool:
        if self._stack is None:
            async with self:
                return await self._drain(end, total)
        if self._worker is None:
            raise Invalid("Only a Runtime with definitions and worker=True can drain.")
        if self._worker.is_stopped:
            self._worker = Worker(self._host, self._definitions, self._concurrency)
        worker, cut_off = self._worker, end - min(HAND_BACK_SECONDS, total * 0.2)
        try:
            async with asyncio.timeout_at(cut_off - min(self._grace, total * 0.3)):
                await worker.until_idle()
        except TimeoutError:
            return False
        finally:
            await worker.stop(min(self._grace, cut_off - asyncio.get_running_loop().time()))
        return True

    async def serve(self) -> None:
        """Work until SIGTERM or SIGINT, then stop gracefully.

        A second signal cuts the grace short.
        """
        if self._stack is None:
            async with self:
                return await self.serve()
        if self._worker is None:
            raise Invalid("Only a Runtime with definitions and worker=True can serve.")
        loop, wake_up = asyncio.get_running_loop(), WakeUp()
        with ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, wake_up.notify)
                handlers.callback(loop.remove_signal_handler, number)
            logger.info("Serving %s.", ", ".join(self._definitions))
            await wake_up.wait()
            logger.info(
                "Stopping. Calls in flight have %g s to end; signal again to cut them off.",
                self._grace,
            )
            tasks = [
                asyncio.create_task(self._worker.stop(self._grace)),
                asyncio.create_task(wake_up.wait()),
            ]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    @property
    def world(self) -> World:
        """Where the runs are. It is open while the runtime is entered."""
        if self._entered is not None:
            return self._entered.world
        if self._world is None:
            self._world = open_world()
        return self._world

    @property
    def _host(self) -> Host:
        refuse_workflow_code()
        if self._entered is None:
            raise RuntimeError(
                "The Runtime is not entered. Use it inside `async with Runtime(...) as runtime:`."
            )
        return self._entered

    @overload
    async def start(
        self,
        workflow: Workflow[..., T],
        /,
        *args: Any,
        id: str | None = None,
        context: object = None,
        labels: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> WorkflowRun[T]: ...
    @overload
    async def start(
        self,
        workflow: str,
        /,
        *args: Any,
        id: str | None = None,
        context: object = None,
        labels: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> WorkflowRun[Any]: ...
    async def start(
        self,
        workflow: Workflow[..., Any] | str,
        /,
        *args: Any,
        id: str | None = None,
        context: object = None,
        labels: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> WorkflowRun[Any]:
        """Start a run, which is stored when this returns. The same id and input give the same run.

        Raises `Conflict` if the id was used with other arguments, labels or context, or another
        workflow.
        """
        host, name = self._host, self._name(Workflow, workflow)
        known = workflow if isinstance(workflow, Workflow) else self._definitions.get(name)
        arguments = (known.pack_arguments if isinstance(known, Workflow) else pack_arguments)(
            args, kwargs
        )
        started = Started(host.ids(), pack_input("The context", context), arguments.stored)
        message = new_message(host, Started.type, started, [started.context, arguments.plain])
        new = partial(
            NewRun,
            host.ids() if id is None else id,
            name,
            Status.PENDING.value,
            checked_labels(labels),
            message,
        )
        execution = None
        if (worker := self._worker) is not None and worker.can_take(name):
            created, execution = await worker.create(new(lease_ms=host.lease_ms), started)
        else:
            created = await patiently(partial(host.world.runs.create, new()))
        if not created.new:
            await self._check_same(
                created.run, name, message.digest, "other arguments or another context"
            )
            check_same_labels(created.run, checked_labels(labels))
        return WorkflowRun(
            host,
            created.run,
            known.returns if isinstance(known, Workflow) else NO_CLASSES,
            execution,
        )

    async def run(self, id: str) -> WorkflowRun[Any]:
        """The handle of a workflow's run that exists. Raises `NotFound`."""
        if not isinstance(handle := await self.get(id), WorkflowRun):
            raise Invalid(
                f"{id!r} is a session, not a workflow's run. Open it with runtime.session()."
            )
        return handle

    async def get(self, id: str) -> Session | WorkflowRun[Any]:
        """The handle of whichever session or workflow's run has this id. Raises `NotFound`."""
        host = self._host
        run = check_live(await patiently(partial(host.world.runs.get, id)))
        kind, known = RunInfo.of(run).kind, self._definitions.get(run.definition)
        if kind not in (Agent.kind, Workflow.kind):
            raise Invalid(f"{id!r} is of the kind {kind}, not a session or a workflow's run.")
        await first_digest(host, run)
        if kind == Agent.kind:
            return Session(host, run)
        return WorkflowRun(host, run, known.returns if isinstance(known, Workflow) else NO_CLASSES)

    async def session(
        self,
        agent: Agent | str,
        *,
        id: str | None = None,
        create: bool = True,
        context: object = None,
        labels: Mapping[str, str] | None = None,
    ) -> Session:
        """Open the session with this id, creating it unless `create` is False.

        Raises `Conflict` if it belongs to another agent, or was made with other `labels` or another
        `context`.
        """
        host, name = self._host, self._name(Agent, agent)
        started = Started(host.ids(), pack_input("The context", context))
        message = new_message(host, Started.type, started, started.context)
        if create:
            new = NewRun(
                host.ids() if id is None else id,
                name,
                Status.IDLE.value,
                checked_labels(labels),
                message,
            )
            created = await patiently(partial(host.world.runs.create, new))
            if created.new:
                return Session(host, created.run, agent)
            run = created.run
        elif id is None:
            raise Invalid("create=False needs the id= of a session.")
        else:
            run = await patiently(partial(host.world.runs.get, id))
        await self._check_same(run, name, None, "another context")
        # Not by the first message's digest, which for a fork or a sub-task covers more than this.
        if (
            context is not None
            and digest((await started_of(host.world, run)).context) != message.digest
        ):
            raise Conflict(f"The id {run.id!r} was used with another context. Use another id.")
        check_same_labels(run, checked_labels(labels))
        return Session(host, run, agent)

    async def entity(
        self,
        entity: Entity[S, E, C],
        id: str,
        *,
        create: bool = True,
        labels: Mapping[str, str] | None = None,
    ) -> EntityHandle[S, E, C]:
        """Open the entity with this id, creating it unless `create` is False."""
        if not isinstance(entity, Entity):
            raise Invalid(
                f"runtime.entity() takes an Entity, whose code reads the events; not {entity!r}."
            )
        self._name(Entity, entity)
        run = await open_run(self._host, entity.name, id, checked_labels(labels), create=create)
        return EntityHandle(self._host, run, entity)

    async def rebuild(
        self,
        projection: Projection | str,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> dict[str, str]:
        """Give the projection every event of every run again, and wait.

        Returns the error for each run that fails.
        """
        name = projection if isinstance(projection, str) else projection.name
        if name not in self._projections:
            raise Invalid(
                f"There is no projection {name!r}. This Runtime has: "
                f"{', '.join(self._projections) or 'none'}."
            )
        return await rebuild(self._host, self._projections[name], progress)

    async def list(
        self,
        *,
        status: Status | str | Iterable[Status | str] | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = 100,
    ) -> list[RunInfo]:
        """Runs and sessions, newest first, that have one of these statuses, this definition and all
        these labels.
        """
        return await list_runs(self._host.world, status, name, labels or {}, limit)

    async def approvals(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        status: Status | str | Iterable[Status | str] | None = None,
    ) -> builtins.list[ApprovalRequest]:
        """Every request that waits for a person, in sessions with all these labels and one of these
        statuses.
        """
        statuses = sorted(each.value for each in statuses_of(status))
        return await approvals.waiting(self._host, checked_labels(labels), statuses)

    async def prune(
        self,
        *,
        older_than: Duration,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> builtins.list[RunInfo]:
        """Delete, and return, the finished runs and idle sessions that nothing has happened to for
        this long.
        """
        age = instant("older_than=", seconds("older_than=", older_than), 0)
        query = RunQuery(definitions_named(name), labels=checked_labels(labels))
        runs = retention.prune(
            self._host, self._host.now() - round(age * 1000), query, dry_run=dry_run
        )
        return [RunInfo.of(run) async for run in runs]

    def _as_client(self) -> "Runtime":
        return Runtime(
            *self.definitions, world=self._world, worker=False, encryption_keys=self._keys
        )

    def _name(self, kind: type[Definition], definition: object) -> str:
        if isinstance(definition, str):
            return stored_name(kind.kind, definition)
        if not isinstance(definition, kind):
            verb = (
                "Open an agent with runtime.session(), and start a @workflow function with "
                "runtime.start()."
            )
            raise Invalid(f"Expected the {kind.kind} or its name, not {definition!r}. {verb}")
        name = stored_name(kind.kind, definition.name)
        if self._is_worker and name not in self._definitions:
            raise Invalid(
                f"This Runtime does not have the {kind.kind} {definition.name!r}, so it would "
                "never run here. Pass it to Runtime(...), or, if another process runs it, name "
                "it by string or set worker=False."
            )
        return name

    async def _check_same(self, run: Run, name: str, digest: str | None, otherwise: str) -> None:
        if check_live(run).definition != name:
            info = RunInfo.of(run)
            raise Conflict(
                f"The id {run.id!r} belongs to the {info.kind} {info.name!r}. Use another id."
            )
        if digest not in (await first_digest(self._host, run), None):
            raise Conflict(f"The id {run.id!r} was used with {otherwise}. Use another id.")
