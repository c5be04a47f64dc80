"""`Client`: starting, opening and listing runs. `Runtime` adds a worker to it."""

import builtins
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, overload

from harness.agents.agent import Agent
from harness.agents.approvals import ApprovalRequest
from harness.agents.fold import SESSION
from harness.agents.replies import ReplyT
from harness.client import approvals, erasing, retention
from harness.client.damage import DamageReport, find_damage
from harness.client.entity import EntityHandle
from harness.client.erasing import Erased
from harness.client.inspection import Inspection
from harness.client.listing import Page, Statuses, definitions_named, page_of_runs, usage_of
from harness.client.rebuilding import rebuild
from harness.client.session import Session
from harness.client.webhooks import deliver_webhook
from harness.client.workflow_run import WorkflowRun
from harness.durations import Duration, instant, optional_seconds, seconds
from harness.engine.calls import calling_run
from harness.engine.driver import Definition
from harness.engine.folding import Fold
from harness.engine.projections import Projection
from harness.engine.scope import PLAIN_CONTEXT, capture
from harness.entities.definition import Entity, open_entity, open_entity_from
from harness.flow.limits import distinct_rules
from harness.flow.store import read_ledger
from harness.flow.views import LimitInfo, QueueInfo, limits_of, queues_of
from harness.log.classes import NO_CLASSES
from harness.log.codec import Packed, digest, pack, unpack
from harness.log.events import Started
from harness.memory import Memory, Notes
from harness.models import Usage
from harness.runs.delivery import check_same, create_run, first_digest, pack_input, undo_if_orphaned
from harness.runs.erasure import finish_erasures
from harness.runs.keys import StartOptions, start_keyed
from harness.runs.labels import checked_labels, user_labels
from harness.runs.ledger_run import LEDGER_ID
from harness.runs.lifecycle import check_live, stored_name
from harness.runs.reading import started_of
from harness.runs.storage import Storage, refuse_workflow_code
from harness.runs.views import RunInfo
from harness.worker.worker import ExecutionTask
from harness.workflows.definition import PositionalWorkflow, Workflow, given_once
from harness.workflows.function import pack_arguments
from world import MAX_BATCH, Conflict, Created, Invalid, NotFound, Run, RunQuery

P = ParamSpec("P")
Ts = TypeVarTuple("Ts")
T = TypeVar("T")
S = TypeVar("S")
E = TypeVar("E")
C = TypeVar("C")


class Client:
    """The part of a `Runtime` that starts, opens and lists runs, and needs no worker for it."""

    def __init__(self, definitions: Iterable[Definition | Projection], is_worker: bool) -> None:
        self._is_worker = is_worker
        self._definitions: dict[str, Definition] = {}
        """The definitions, by their stored names."""
        self._projections: dict[str, Projection] = {}
        for definition in definitions:
            self._add(definition)
        self._add_needed()
        for projection in self._projections.values():
            for source in projection.sources:
                if source not in self._definitions:
                    raise Invalid(
                        f"The projection {projection.name!r} needs its source, {source}, in this "
                        "Runtime."
                    )
        distinct_rules(
            rule
            for each in self._definitions.values()
            for rule in (*each.run_rules, *each.call_rules)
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

    def _add_needed(self) -> None:
        """Add the workflows, agents and entities that the definitions run as their tools."""
        unseen = list(self._definitions.values())
        while unseen:
            for needed in unseen.pop().needs:
                known = self._definitions.get(needed.stored_name)
                if known is None or known.original is not needed.original:
                    self._add(needed)
                    unseen.append(needed)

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
        self, workflow: Workflow[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> WorkflowRun[T]: ...
    @overload
    async def start(
        self,
        workflow: PositionalWorkflow[*Ts, T],
        /,
        *args: *Ts,
        id: str | None = None,
        context: object = None,
        labels: Mapping[str, str] | None = None,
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
    async def start(  # type: ignore[misc]  # mypy cannot match `*args: Any` to these overloads
        self,
        workflow: object,
        /,
        *args: Any,
        id: str | None = None,
        context: object = None,
        labels: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> WorkflowRun[Any]:
        """Start a run of a workflow. The run is stored when this returns.

        Args:
            workflow: The workflow, or its name if another process has its code. For a priority, a
                singleton or a debounce, pass what its `options(...)` returns.
            args: The workflow's arguments.
            id: The run's id. Starting again with the same id and input gives the same run. With
                another workflow, arguments, context or labels, it raises `Conflict`.
            context: Data that the workflow and its steps read with `current_context()`.
            labels: Names and values to list, limit and erase the run by. In a step or a tool, the
                labels of the calling run are added to them.
            kwargs: The workflow's keyword arguments.
        """
        storage = self._storage
        name = self._stored_name(Workflow, workflow)
        options = _start_options(workflow)
        id = given_once("id", id, options.id)
        context = given_once("context", context, options.context)
        labels = given_once("labels", labels, options.user_labels)
        known = workflow
        if isinstance(workflow, str):
            known = self._definitions.get(name)
        if isinstance(known, Workflow):
            arguments = known.function.pack_arguments(args, kwargs)
            returns = known.function.returns
        else:
            arguments = pack_arguments(args, kwargs)
            returns = NO_CLASSES
        started = Started(storage.ids(), pack_input("The context", context), arguments.stored)
        started.inherited = _inherited(storage)
        content_digest = digest([started.context, arguments.plain])
        labels, caller = checked_labels(labels), calling_run(storage)
        new_labels = {**_with_inherited(labels, caller), **options.labels}
        create = partial(_create, storage, caller, name, started, content_digest)
        if options.key is not None:
            if id is not None:
                raise Invalid("A start with key= chooses the run's id itself. Leave id= out.")
            run = await start_keyed(storage, name, started, new_labels, options, create)
            return WorkflowRun(storage, run, returns)
        if id is None:
            id = storage.ids()
        create = partial(create, id, new_labels)
        if options.connection is not None:
            created, execution = await create(connection=options.connection), None
        elif options.priority:
            created, execution = await create(), None
        else:
            created, execution = await self._create_workflow_run(name, create, started)
        if not created.new:
            otherwise = "was used with other arguments or another context"
            run = check_live(created.run)
            if options.connection is not None and await storage.find(id) is None:
                raise Conflict(f"This transaction has already started {id!r}. Start it once.")
            await check_same(
                storage, run, name, _expected(labels, caller, run), content_digest, otherwise
            )
        return WorkflowRun(storage, created.run, returns, execution)

    async def _create_workflow_run(
        self, definition: str, create: Callable[..., Awaitable[Created]], started: Started
    ) -> tuple[Created, ExecutionTask | None]:
        """Create the run. A runtime with a free slot overrides this, to start the work at once."""
        return await create(), None

    async def session(
        self,
        agent: Agent[ReplyT] | str,
        *,
        id: str | None = None,
        create: bool = True,
        context: object = None,
        labels: Mapping[str, str] | None = None,
    ) -> Session[ReplyT]:
        """Open a session of an agent.

        Args:
            agent: The agent, or its name if another process has its code.
            id: The session's id. Raises `Conflict` if that is another agent's, or was used with
                other labels or another context.
            create: Whether to create the session if there is none. If not, `NotFound` is raised.
            context: Data for the agent's functions and tools, fixed for the session's life. It must
                fit the agent's `context=` type, if it has one.
            labels: Names and values to list, limit and erase the session by.
        """
        storage = self._storage
        name = self._stored_name(Agent, agent)
        agents = self._agents
        if isinstance(agent, Agent) and agents.get(name) is not agent:
            agents = {**agents, name: agent}
        context_type = PLAIN_CONTEXT
        if name in agents:
            context_type = agents[name].context_type
        if context is None and id is not None and not context_type.allows_none():
            # A session that exists can be opened without its context.
            create = create and await storage.find(id) is None
        started = Started(storage.ids(), None)
        if create or context is not None:
            started.context = context_type.pack(context)
        context_digest = _plain_digest(started.context)
        labels, caller = checked_labels(labels), calling_run(storage)
        if create:
            if id is None:
                id = storage.ids()
            new_labels = {**_with_inherited(labels, caller), **_start_options(agent).labels}
            created = await _create(storage, caller, name, started, context_digest, id, new_labels)
            if created.new:
                return Session(storage, created.run, agents)
            run = created.run
        elif id is None:
            raise Invalid("create=False needs the id= of a session.")
        else:
            run = await storage.runs.get(id)
        await check_same(storage, check_live(run), name, _expected(labels, caller, run))
        # The digest of the first message would not do: a fork's covers more than the context.
        if (
            context is not None
            and _plain_digest((await started_of(storage, run)).context) != context_digest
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
        labels, caller = checked_labels(labels), calling_run(self._storage)
        if create and caller is not None:
            run = await open_entity_from(self._storage, entity, id, caller, labels)
        else:
            run = await open_entity(self._storage, entity, id, labels, create=create)
        return EntityHandle(self._storage, run, entity.rules)

    def notes(self, memory: Memory, *, labels: Mapping[str, str]) -> Notes:
        """Return the notes that a memory has for the sessions with these labels."""
        if not isinstance(memory, Memory):
            raise Invalid(f"runtime.notes() takes a Memory, not {memory!r}.")
        self._stored_name(Entity, memory.entity)
        return Notes(memory, self._storage, checked_labels(labels), None)

    async def get(self, id: str) -> Session | WorkflowRun[Any]:
        """Return the handle of the session or the workflow's run with this id.

        Raises `NotFound`.
        """
        return await self._make_handle(check_live(await self._find(id)))

    async def inspect(self, id: str) -> Inspection:
        """Look at the run with this id, whatever its kind or state. Raises `NotFound`."""
        return Inspection(self._storage, await self._find(id), self._make_handle)

    async def deliver_webhook(
        self, sender: str, token: str, value: object, *, delivery_id: str
    ) -> None:
        """Hand a value to the webhook whose URL ends in `/SENDER/TOKEN`, as `webhook_app` does.

        It is stored when this returns. A second delivery with the same id is ignored. Raises
        `NotFound` for a token that no run has made, and `Conflict` if its run has ended.
        """
        await deliver_webhook(self._storage, sender, token, value, delivery_id)

    async def _find(self, id: str) -> Run:
        if id == LEDGER_ID:
            raise NotFound(f"{id!r} holds the ledger of limits, and is no run. See queues().")
        return await self._storage.runs.get(id)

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
        subtasks: bool = True,
        asking: bool = False,
        id_contains: str = "",
        limit: int | None = 100,
        scan: int | None = None,
        cursor: str | None = None,
    ) -> Page[RunInfo]:
        """Return a page of runs and sessions, newest first.

        Args:
            status: Only those with this status, or with one of these.
            name: Only those of the definition with this name.
            labels: Only those with all these labels.
            subtasks: Whether to include sub-tasks and the children of workflows.
            asking: Only the sessions that wait for a person.
            id_contains: Only those with this text in their id. Only the local backend has an index
                for this. The others read the runs that pass the other filters one after another.
            limit: How many to return at most. None means all.
            scan: How many runs to look at, at most. The page can then be short or empty, and still
                have a `cursor`.
            cursor: The `cursor` of the page before.
        """
        labels = dict(labels or {})
        if asking:
            labels = approvals.asking_with(labels)
        query = RunQuery(definitions_named(name), labels=labels, newest_first=True, cursor=cursor)
        page = await page_of_runs(self._storage, query, status, subtasks, limit, id_contains, scan)
        return Page(map(RunInfo.of, page), page.cursor, page.scanned)

    async def approvals(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        status: Statuses = None,
        subtasks: bool = True,
        limit: int | None = None,
        cursor: str | None = None,
    ) -> Page[ApprovalRequest]:
        """Return the requests that wait for a person, those of the oldest session first.

        Args:
            labels: Only in sessions with all these labels.
            status: Only in sessions with this status, or with one of these.
            subtasks: Whether to include the requests of sub-tasks and of workflows' children.
            limit: How many sessions a page covers at most. Each has all its requests on one page.
            cursor: The `cursor` of the page before.
        """
        query = RunQuery(labels=approvals.asking_with(checked_labels(labels)), cursor=cursor)
        page = await page_of_runs(self._storage, query, status, subtasks, limit)
        return Page(await approvals.waiting(self._storage, page), page.cursor, page.scanned)

    async def delete(self, id: str, *, force: bool = False) -> None:
        """Delete the run with this id as its handle would, whatever its kind or state.

        If a deletion of this id was cut off, this finishes it instead, and leaves alone any run
        that has the id now. With `force`, it also takes the uid of a run whose record is damaged,
        as `find_damage` gives it. Raises `NotFound`.
        """
        storage = self._storage
        if force and await retention.delete_unreadable(storage, id):
            return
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

    async def erase(self, *, labels: Mapping[str, str], dry_run: bool = False) -> Erased:
        """Delete every run, session and entity that has all these labels, open or not.

        If it is cut off, call it again. With `dry_run`, it only reports what it would delete.
        """
        if not checked_labels(labels):
            raise Invalid('erase() needs at least one label, as in labels={"tenant": "acme"}.')
        return await erasing.erase(self._storage, labels, dry_run=dry_run)

    async def find_damage(self, *, timeout: Duration | None = None) -> DamageReport:
        """Read back every stored event, message and chunk, and report the runs that are damaged.

        This takes no lease, writes nothing and runs none of your code.

        Args:
            timeout: How long to go on starting to read further runs. The newest come first.
        """
        return await find_damage(self._storage, optional_seconds("timeout=", timeout))

    async def usage(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        since: datetime | None = None,
    ) -> Usage:
        """Return the tokens and the cost of the model calls in all sessions with these labels.

        It reads their logs, so deleted sessions do not count.

        Args:
            labels: Only sessions with all these labels.
            name: Only sessions of the agent with this name.
            since: Only calls that finished at this time or later.
        """
        first = 0
        if since is not None:
            if not isinstance(since, datetime):
                raise Invalid(f"since= takes a datetime, not {since!r}.")
            first = round(instant("since=", since, 0) * 1000)
        query = RunQuery(definitions_named(name), labels=checked_labels(labels), limit=MAX_BATCH)
        return await usage_of(self._storage, query, first)

    async def queues(self) -> builtins.list[QueueInfo]:
        """Return what waits for a limit or for its turn, by definition and label, oldest first."""
        return queues_of(await read_ledger(self._storage), self._storage.now())

    async def limits(self) -> builtins.list[LimitInfo]:
        """Return how much is used of each limit and budget that a worker has applied so far."""
        return limits_of(await read_ledger(self._storage))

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


def _start_options(definition: object) -> StartOptions:
    if isinstance(definition, Workflow | Agent):
        return definition.start_options
    return StartOptions()


def _inherited(storage: Storage) -> dict[str, Any] | None:
    variables = capture(storage.carried)
    if variables is None:
        return None
    return {"variables": variables}


def _plain_digest(context: Packed) -> str:
    """Return a digest that a context has whether it was given as an object or as plain data."""
    return digest(pack(unpack(context)))


def _with_inherited(labels: Mapping[str, str], caller: Run | None) -> Mapping[str, str]:
    if caller is None:
        return labels
    return checked_labels({**user_labels(caller.labels), **labels})


def _expected(labels: Mapping[str, str], caller: Run | None, existing: Run) -> Mapping[str, str]:
    """Return the labels that a run must have if it is opened again with these."""
    inherited = _with_inherited(labels, caller)
    if labels and inherited == user_labels(existing.labels):
        return inherited
    return labels


async def _create(
    storage: Storage,
    caller: Run | None,
    definition: str,
    started: Started,
    content_digest: str,
    id: str,
    labels: Mapping[str, str],
    lease_ms: int | None = None,
    connection: object = None,
) -> Created:
    created = await create_run(
        storage,
        id,
        definition,
        started,
        content_digest=content_digest,
        labels=labels,
        lease_ms=lease_ms,
        connection=connection,
    )
    if caller is not None and connection is None:
        await undo_if_orphaned(storage, caller, created)
    return created
