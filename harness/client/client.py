"""`Client`: starting, opening and listing runs. `Runtime` adds a worker to it."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar, overload

from harness.agents.agent import Agent
from harness.agents.approvals import ApprovalRequest
from harness.agents.fold import SESSION
from harness.client import approvals, retention
from harness.client.entity import EntityHandle
from harness.client.inspection import Inspection
from harness.client.rebuilding import rebuild
from harness.client.session import Session
from harness.client.workflow_run import WorkflowRun
from harness.durations import Duration, instant, seconds
from harness.engine.driver import Definition
from harness.engine.folding import Fold
from harness.engine.projections import Projection
from harness.entities.definition import Entity, open_entity
from harness.log.classes import NO_CLASSES
from harness.log.codec import digest
from harness.log.events import Started
from harness.runs.delivery import check_same, create_run, first_digest, pack_input
from harness.runs.erasure import finish_erasures
from harness.runs.labels import ASKING, checked_labels
from harness.runs.lifecycle import KINDS, Status, check_live, stored_name
from harness.runs.reading import started_of
from harness.runs.storage import Storage, refuse_workflow_code
from harness.runs.views import RunInfo
from harness.worker.worker import ExecutionTask
from harness.workflows.definition import Workflow
from harness.workflows.function import pack_arguments
from world import MAX_BATCH, Conflict, Created, Invalid, Run, RunQuery
from world.limits import check_number

T = TypeVar("T")
S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")

Statuses = Status | str | Iterable[Status | str] | None


class Client:
    """The part of a `Runtime` that starts, opens and lists runs, and needs no worker for it."""

    def __init__(self, definitions: Iterable[Definition | Projection], is_worker: bool) -> None:
        self._is_worker = is_worker
        self._definitions: dict[str, Definition] = {}
        """The definitions, by their stored names."""
        self._projections: dict[str, Projection] = {}
        for definition in definitions:
            self._add(definition)
        for projection in self._projections.values():
            for source in projection.sources:
                if source not in self._definitions:
                    raise Invalid(
                        f"The projection {projection.name!r} needs its source, {source}, in this "
                        "Runtime."
                    )
        self._agents = {
            name: each for name, each in self._definitions.items() if isinstance(each, Agent)
        }
        self._open_storage: Storage | None = None

    def _add(self, definition: Definition | Projection) -> None:
        if isinstance(definition, Projection):
            if self._projections.setdefault(definition.name, definition) is not definition:
                raise Invalid(
                    f"Two projections are named {definition.name!r}; give one another name=."
                )
        elif not isinstance(definition, Definition):
            raise Invalid(
                "A Runtime takes agents, workflows, entities and the like, one an argument; "
                f"not {definition!r}."
            )
        elif self._definitions.setdefault(definition.stored_name, definition) is not definition:
            raise Invalid(
                f"Two {definition.kind}s are named {definition.name!r}; give one another name."
            )

    @property
    def is_worker(self) -> bool:
        """Whether it was made with `worker=True`, and so executes the runs of its definitions."""
        return self._is_worker

    @property
    def _storage(self) -> Storage:
        refuse_workflow_code()
        if self._open_storage is None:
            raise RuntimeError(
                "The Runtime is not entered. Use it inside `async with Runtime(...) as runtime:`."
            )
        return self._open_storage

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
        """Start a run of a workflow. The run is stored when this returns.

        Args:
            workflow: The workflow, or its name if another process has its code.
            args: The workflow's arguments.
            id: The run's id. Starting again with the same id and input gives the same run. With
                another workflow, arguments, context or labels, it raises `Conflict`.
            context: Plain data that its steps read as `current_call().context`.
            labels: Names and values to list the run by.
            kwargs: The workflow's keyword arguments.
        """
        storage = self._storage
        name = self._stored_name(Workflow, workflow)
        known: object = workflow
        if isinstance(workflow, str):
            known = self._definitions.get(name)
        if isinstance(known, Workflow):
            arguments = known.function.pack_arguments(args, kwargs)
            returns = known.function.returns
        else:
            arguments = pack_arguments(args, kwargs)
            returns = NO_CLASSES
        started = Started(storage.ids(), pack_input("The context", context), arguments.stored)
        content_digest = digest([started.context, arguments.plain])
        labels = checked_labels(labels)
        if id is None:
            id = storage.ids()
        create = partial(
            create_run, storage, id, name, started, content_digest=content_digest, labels=labels
        )
        created, execution = await self._create_workflow_run(name, create, started)
        if not created.new:
            otherwise = "was used with other arguments or another context"
            run = check_live(created.run)
            await check_same(storage, run, name, labels, content_digest, otherwise)
        return WorkflowRun(storage, created.run, returns, execution)

    async def _create_workflow_run(
        self, definition: str, create: Callable[..., Awaitable[Created]], started: Started
    ) -> tuple[Created, ExecutionTask | None]:
        """Create the run. A runtime with a free slot overrides this, to start the work at once."""
        return await create(), None

    async def session(
        self,
        agent: Agent | str,
        *,
        id: str | None = None,
        create: bool = True,
        context: object = None,
        labels: Mapping[str, str] | None = None,
    ) -> Session:
        """Open a session of an agent.

        Args:
            agent: The agent, or its name if another process has its code.
            id: The session's id. Raises `Conflict` if that is another agent's, or was used with
                other labels or another context.
            create: Whether to create the session if there is none. If not, `NotFound` is raised.
            context: Plain data for the agent's functions and tools, fixed for the session's life.
            labels: Names and values to list the session by.
        """
        storage = self._storage
        name = self._stored_name(Agent, agent)
        agents = self._agents
        if isinstance(agent, Agent) and agents.get(name) is not agent:
            agents = {**agents, name: agent}
        started = Started(storage.ids(), pack_input("The context", context))
        context_digest = digest(started.context)
        labels = checked_labels(labels)
        if create:
            if id is None:
                id = storage.ids()
            created = await create_run(
                storage, id, name, started, content_digest=context_digest, labels=labels
            )
            if created.new:
                return Session(storage, created.run, agents)
            run = created.run
        elif id is None:
            raise Invalid("create=False needs the id= of a session.")
        else:
            run = await storage.runs.get(id)
        await check_same(storage, check_live(run), name, labels)
        # The digest of the first message would not do: a fork's covers more than the context.
        if (
            context is not None
            and digest((await started_of(storage, run)).context) != context_digest
        ):
            raise Conflict(f"The id {run.id!r} was used with another context. Use another id.")
        return Session(storage, run, agents)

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
        self._stored_name(Entity, entity)
        run = await open_entity(self._storage, entity, id, checked_labels(labels), create=create)
        return EntityHandle(self._storage, run, entity.rules)

    async def get(self, id: str) -> Session | WorkflowRun[Any]:
        """Return the handle of the session or the workflow's run with this id.

        Raises `NotFound`.
        """
        return await self._make_handle(check_live(await self._storage.runs.get(id)))

    async def inspect(self, id: str) -> Inspection:
        """Look at the run with this id, whatever its kind or state. Raises `NotFound`."""
        return Inspection(self._storage, await self._storage.runs.get(id), self._make_handle)

    async def _make_handle(self, run: Run) -> Session | WorkflowRun[Any]:
        storage = self._storage
        kind = RunInfo.of(run).kind
        if kind not in (Agent.kind, Workflow.kind):
            raise Invalid(f"{run.id!r} is of the kind {kind}, not a session or a workflow's run.")
        await first_digest(storage, run)  # Raises if this process lacks the run's encryption key.
        if kind == Agent.kind:
            return Session(storage, run, self._agents)
        known = self._definitions.get(run.definition)
        if isinstance(known, Workflow):
            return WorkflowRun(storage, run, known.function.returns)
        return WorkflowRun(storage, run, NO_CLASSES)

    async def run(self, id: str) -> WorkflowRun[Any]:
        """Return the handle of the workflow's run with this id. Raises `NotFound`."""
        handle = await self.get(id)
        if not isinstance(handle, WorkflowRun):
            raise Invalid(
                f"{id!r} is a session, not a workflow's run. Open it with runtime.session()."
            )
        return handle

    async def list(
        self,
        *,
        status: Statuses = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = 100,
    ) -> list[RunInfo]:
        """Return runs and sessions, newest first.

        Args:
            status: Only those with this status, or with one of these.
            name: Only those of the definition with this name.
            labels: Only those with all these labels.
            limit: How many to return at most. None means all.
        """
        if limit is not None:
            check_number("limit", limit, 1)
        wanted = statuses_of(status)
        stored = set(wanted)
        if Status.PENDING in wanted:
            # A session with an unread message is stored as idle and shown as pending.
            stored.add(Status.IDLE)
        query = RunQuery(
            definitions=definitions_named(name),
            statuses=sorted(each.value for each in stored),
            labels=labels or {},
            newest_first=True,
            limit=min(limit or MAX_BATCH, MAX_BATCH),
        )
        found = []
        async for run in self._storage.all_runs(query):
            info = RunInfo.of(run)
            if info.status in wanted:
                found.append(info)
            if len(found) == limit:
                break
        return found

    async def list_page(
        self,
        *,
        status: Statuses = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        asking: bool = False,
        cursor: str | None = None,
        limit: int = 100,
    ) -> tuple[builtins.list[RunInfo], str | None]:
        """Return one page of runs, newest first, and the next page's `cursor` if there is one.

        The filters are those of `list`, and `asking` keeps only the sessions that wait for a
        person. Unlike `list`, this finds a session under `idle` until a worker reads its message.
        """
        labels = dict(labels or {})
        if asking:
            labels[ASKING] = "yes"
        statuses = None
        if status is not None:
            statuses = sorted(each.value for each in statuses_of(status))
        query = RunQuery(
            definitions_named(name), statuses, labels, newest_first=True, limit=limit, cursor=cursor
        )
        page = await self._storage.runs.list(query)
        return [RunInfo.of(run) for run in page.runs], page.cursor

    async def approvals(
        self, *, labels: Mapping[str, str] | None = None, status: Statuses = None
    ) -> builtins.list[ApprovalRequest]:
        """Return the requests that wait for a person, in sessions with these labels and status."""
        statuses = sorted(each.value for each in statuses_of(status))
        return await approvals.waiting(self._storage, checked_labels(labels), statuses)

    async def delete(self, id: str, *, force: bool = False) -> None:
        """Delete the run with this id as its handle would, whatever its kind or state.

        If a deletion of this id was cut off, this finishes it instead, and leaves alone any run
        that has the id now. Raises `NotFound`.
        """
        storage = self._storage
        if not await finish_erasures(storage, id):
            await retention.delete(storage, await storage.runs.get(id), force=force)

    async def prune(
        self,
        *,
        older_than: Duration,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> builtins.list[RunInfo]:
        """Delete and return the finished runs and idle sessions that have long been inactive.

        Args:
            older_than: How long ago a run must last have had an event or a message.
            name: Only those of the definition with this name.
            labels: Only those with all these labels.
            dry_run: Return what would be deleted, and delete nothing.
        """
        age = instant("older_than=", seconds("older_than=", older_than), 0)
        query = RunQuery(definitions_named(name), labels=checked_labels(labels))
        before = self._storage.now() - round(age * 1000)
        runs = retention.prune(self._storage, before, query, dry_run=dry_run)
        return [RunInfo.of(run) async for run in runs]

    async def rebuild(
        self,
        projection: Projection | str,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> dict[str, str]:
        """Give a projection every event of every run again, and wait until it has had them.

        Returns the error for each run that it fails on, by the run's id.
        """
        name = projection
        if not isinstance(name, str):
            name = name.name
        if name not in self._projections:
            raise Invalid(
                f"There is no projection {name!r}. This Runtime has: "
                f"{', '.join(self._projections) or 'none'}."
            )
        folds: dict[str, Fold[Any]] = {}
        for source in self._projections[name].sources:
            definition = self._definitions[source]
            folds[source] = definition.rules if isinstance(definition, Entity) else SESSION
        return await rebuild(self._storage, name, folds, progress)

    def _stored_name(self, kind: type[Definition], definition: object) -> str:
        """Return the stored name of what a caller gave, which is a definition or its name."""
        if isinstance(definition, str):
            return stored_name(kind.kind, definition)
        if not isinstance(definition, kind):
            raise Invalid(
                f"Expected the {kind.kind} or its name, not {definition!r}. Open an agent with "
                "runtime.session(), and start a @workflow function with runtime.start()."
            )
        name = definition.stored_name
        if self._is_worker and name not in self._definitions:
            raise Invalid(
                f"This Runtime does not have the {kind.kind} {definition.name!r}, so it would "
                "never run here. Pass it to Runtime(...), or, if another process runs it, name "
                "it by string or set worker=False."
            )
        return name


def definitions_named(name: str | None) -> list[str] | None:
    """Return the stored names that a definition of this name can have, whatever its kind."""
    if name is None:
        return None
    return [stored_name(kind, name) for kind in KINDS]


def statuses_of(status: Statuses) -> set[Status]:
    if status is None:
        return set(Status)
    if isinstance(status, str):
        status = [status]
    try:
        return set(map(Status, status))
    except (TypeError, ValueError) as error:
        raise Invalid(f"{error}. The statuses are: {', '.join(Status)}.") from None
