"""One run of a drill: it plays the people and the clock, and replaces the worker that dies."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.agents.agent import Agent
from harness.agents.approvals import ApprovalRequest
from harness.client.session import Session
from harness.client.turn import Turn
from harness.client.workflow_run import WorkflowRun
from harness.engine.calls import invoke
from harness.engine.driver import Definition
from harness.errors import RunFailed
from harness.log.codec import digest, pack
from harness.log.events import Blocked, Intent, Parked, Uncertain
from harness.runs.lifecycle import FINISHED, Status
from harness.runs.reading import last_of, read_log
from harness.testing.crash_probe import CrashProbe
from harness.testing.lab import POLL_SECONDS, Simulation
from harness.workflows.definition import Workflow

LEASE = 10.0
RUN_ID = "drill"


@dataclass(frozen=True, slots=True)
class Plan:
    """What all runs of a drill share."""

    subject: Agent | Workflow[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    context: object
    definitions: Sequence[Definition]
    deps: object
    signals: Sequence[tuple[str, object]]
    approve: bool | Callable[[ApprovalRequest], bool] | None
    answer: str | Callable[[ApprovalRequest], str] | None
    timeout: float
    seed: str


class Ending(NamedTuple):
    """How one run of a drill ended."""

    status: str
    """`completed`, `failed`, `blocked` or `stuck`."""
    text: str
    fingerprint: str = ""
    """A digest of the result. Unlike its repr, this ignores the order of dicts and sets."""

    def differs_from(self, other: "Ending") -> bool:
        if self.status != other.status:
            return True
        return (self.fingerprint or self.text) != (other.fingerprint or other.text)

    def __str__(self) -> str:
        if self.status == "completed":
            return self.text
        return f"{self.status}: {self.text}"


class Trial:
    """Runs the plan once on a new World, and sets `ending` and `possibly_ran`."""

    ending: Ending

    def __init__(self, plan: Plan, probe: CrashProbe) -> None:
        self.probe = probe
        self.possibly_ran: Counter[str] = Counter()
        self._plan = plan
        self._simulation = Simulation()
        self._signals = list(plan.signals)
        self._turns: list[Turn] = []
        ids = (digest([plan.seed, number]) for number in itertools.count())
        self._client = self._simulation.runtime(*plan.definitions, worker=False, ids=ids.__next__)

    async def run(self) -> None:
        timeout = self._plan.timeout
        async with self._client:
            handle = await self._start()
            try:
                async with asyncio.timeout(timeout) as limit:
                    self.ending = await self._run_workers(handle)
            except TimeoutError:
                if not limit.expired():
                    raise
                self.ending = Ending("stuck", f"it did not end within the timeout of {timeout:g} s")
            finally:
                await self.probe.finish_bodies(0)
            await self._count_uncertain_calls()

    async def _start(self) -> Session | WorkflowRun[Any]:
        plan = self._plan
        if isinstance(plan.subject, Workflow):
            return await self._client.start(
                plan.subject, *plan.args, id=RUN_ID, context=plan.context, **plan.kwargs
            )
        session = await self._client.session(plan.subject, id=RUN_ID, context=plan.context)
        self._turns = [await session.send(prompt) for prompt in plan.args]
        return session

    async def _run_workers(self, handle: Session | WorkflowRun[Any]) -> Ending:
        """Run a worker until the work ends. If it is killed, let its leases expire and go again."""
        plan, probe, simulation = self._plan, self.probe, self._simulation
        while True:
            deps = nullcontext(plan.deps)
            worker = simulation.runtime(
                *plan.definitions, lease=LEASE, deps=deps, crash_point=probe
            )
            async with worker:
                while not probe.is_down:
                    await asyncio.sleep(POLL_SECONDS)
                    if await simulation.busy_runs():
                        continue
                    ending = await self._ending(handle)
                    if ending is None:
                        ending = await self._move_on()
                    if ending is not None:
                        return ending
            await probe.finish_bodies()
            simulation.jump(simulation.clock() + LEASE)
            probe.is_down = False

    async def _ending(self, handle: Session | WorkflowRun[Any]) -> Ending | None:
        for run in await self._simulation.served_runs():
            if run.status == Status.BLOCKED:
                blocked = await last_of(self._simulation.storage, run, Blocked)
                if blocked is not None:
                    return Ending("blocked", blocked.reason)
        if await handle.status() not in (*FINISHED, Status.IDLE):
            return None
        try:
            result = await self._result(handle)
        except RunFailed as error:
            return Ending("failed", f"{error.type}: {error.message}")
        return Ending("completed", repr(result), digest(pack(result)))

    async def _result(self, handle: Session | WorkflowRun[Any]) -> object:
        if isinstance(handle, WorkflowRun):
            return await handle.result()
        replies = [(await turn.result()).text for turn in self._turns]
        if len(replies) == 1:
            return replies[0]
        return replies

    async def _move_on(self) -> Ending | None:
        """While all runs wait, answer a request, or else send a signal, or else skip to a timer."""
        simulation = self._simulation
        requests = await self._client.approvals()
        if requests:
            return await self._reply(requests[0])
        awaited: list[str] = []
        for run in await simulation.served_runs():
            if run.status != Status.WAITING:
                continue
            parked = await last_of(simulation.storage, run, Parked)
            if parked is None:
                continue
            awaited += parked.signals
            if await self._send_signal(run.id, parked.signals):
                return None
        due = await simulation.next_due()
        if due is None:
            what = "a run that is not in app="
            if awaited:
                what = f"the signal {awaited[0]!r}. Give it in signals= or --signal"
            return Ending("stuck", f"it waits for {what}")
        if not await simulation.busy_runs():
            simulation.jump(due)
        return None

    async def _send_signal(self, run_id: str, awaited: Sequence[str]) -> bool:
        """Send the first unused signal that the run waits for, and return whether there was one."""
        for index, (name, value) in enumerate(self._signals):
            if name in awaited:
                del self._signals[index]
                run = await self._client.run(run_id)
                await run.signal(name, value)
                return True
        return False

    async def _reply(self, request: ApprovalRequest) -> Ending | None:
        plan = self._plan
        session = await self._client.get(request.session_id)
        assert isinstance(session, Session)
        if request.question is not None:
            if plan.answer is None:
                return Ending("stuck", f"it asks {request.question!r}. Give answer= or --answer")
            await session.answer(request.call_id, await _reply_to(request, plan.answer))
        elif plan.approve is None:
            advice = "Give approve=, --approve or --deny"
            return Ending("stuck", f"{request.tool} needs approval. {advice}")
        elif await _reply_to(request, plan.approve):
            await session.approve(request.call_id)
        else:
            await session.deny(request.call_id)
        return None

    async def _count_uncertain_calls(self) -> None:
        simulation = self._simulation
        for info in await self._client.list(limit=None):
            names: dict[str, str] = {}
            run = await simulation.world.runs.get(info.id)
            for entry in await read_log(simulation.storage, run):
                record = entry.record
                if isinstance(record, Intent):
                    names[record.call] = record.name
                elif isinstance(record, Uncertain):
                    self.possibly_ran[names[record.call]] += 1


async def _reply_to(request: ApprovalRequest, given: object) -> Any:
    if callable(given):
        return await invoke(given, request)
    return given
