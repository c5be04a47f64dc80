"""One run of a drill: start the work on a new World, play the people and the clock, and replace a
dead worker.
"""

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
from harness.runs.storage import Storage
from harness.testing.lab import GLANCE_SECONDS, Lab
from harness.testing.witness import Witness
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
    status: str
    """`completed`, `failed`, `blocked` or `stuck`."""
    text: str
    fingerprint: str = ""
    """Of a result. Unlike its repr, it ignores the order of dicts and sets."""

    def differs_from(self, other: "Ending") -> bool:
        return (self.status, self.fingerprint or self.text) != (
            other.status,
            other.fingerprint or other.text,
        )

    def __str__(self) -> str:
        return self.text if self.status == "completed" else f"{self.status}: {self.text}"


class Trial:
    ending: Ending

    def __init__(self, plan: Plan, witness: Witness) -> None:
        self.witness = witness
        self.possibly_ran: Counter[str] = Counter()
        self._plan = plan
        self._lab = Lab()
        self._signals = list(plan.signals)
        self._turns: list[Turn] = []
        ids = (digest([plan.seed, number]) for number in itertools.count())
        self._client = self._lab.runtime(*plan.definitions, worker=False, ids=ids.__next__)

    async def run(self) -> None:
        async with self._client:
            handle = await self._start()
            try:
                async with asyncio.timeout(self._plan.timeout) as limit:
                    while (ending := await self._work(handle)) is None:
                        await self.witness.land()
                        self._lab._jump(self._lab.clock() + LEASE)
                        self.witness.is_down = False
            except TimeoutError:
                if not limit.expired():
                    raise
                ending = Ending(
                    "stuck", f"it did not end within the timeout of {self._plan.timeout:g} s"
                )
            finally:
                await self.witness.land(0)
            self.ending = ending
            await self._count_doubts()

    async def _start(self) -> Session | WorkflowRun[Any]:
        plan = self._plan
        if isinstance(plan.subject, Workflow):
            return await self._client.start(
                plan.subject, *plan.args, id=RUN_ID, context=plan.context, **plan.kwargs
            )
        session = await self._client.session(plan.subject, id=RUN_ID, context=plan.context)
        self._turns = [await session.send(prompt) for prompt in plan.args]
        return session

    async def _work(self, handle: Session | WorkflowRun[Any]) -> Ending | None:
        """The life of one worker. None if it is killed."""
        witness, lab = self.witness, self._lab
        deps = nullcontext(self._plan.deps)
        async with lab.runtime(
            *self._plan.definitions, lease=LEASE, deps=deps, crash_point=witness
        ):
            while not witness.is_down:
                await asyncio.sleep(GLANCE_SECONDS)
                if not await lab._busy() and (
                    ending := await self._ending(handle) or await self._move_on()
                ):
                    return ending
        return None

    async def _ending(self, handle: Session | WorkflowRun[Any]) -> Ending | None:
        for run in await self._lab._served():
            if run.status == Status.BLOCKED and (
                blocked := await last_of(Storage(self._lab.world), run, Blocked)
            ):
                return Ending("blocked", blocked.reason)
        if await handle.status() not in (*FINISHED, Status.IDLE):
            return None
        try:
            if isinstance(handle, WorkflowRun):
                result = await handle.result()
            else:
                replies = [(await turn.result()).text for turn in self._turns]
                result = replies[0] if len(replies) == 1 else replies
        except RunFailed as error:
            return Ending("failed", f"{error.type}: {error.message}")
        return Ending("completed", repr(result), digest(pack(result)))

    async def _move_on(self) -> Ending | None:
        """All runs wait.

        Answer one request, or else send one signal, or else skip to the next timer.
        """
        for request in await self._client.approvals():
            return await self._reply(request)
        awaited: list[str] = []
        for run in await self._lab._served():
            if run.status == Status.WAITING and (
                parked := await last_of(Storage(self._lab.world), run, Parked)
            ):
                awaited += parked.signals
                for index, (name, value) in enumerate(self._signals):
                    if name in parked.signals:
                        del self._signals[index]
                        await (await self._client.run(run.id)).signal(name, value)
                        return None
        if (due := await self._lab._next_due()) is None:
            what = (
                f"the signal {awaited[0]!r}. Give it in signals= or --signal"
                if awaited
                else "a run that is not in app="
            )
            return Ending("stuck", f"it waits for {what}")
        if not await self._lab._busy():
            self._lab._jump(due)
        return None

    async def _reply(self, request: ApprovalRequest) -> Ending | None:
        session, is_question = (
            await self._client.get(request.session_id),
            request.question is not None,
        )
        assert isinstance(session, Session)
        if (given := self._plan.answer if is_question else self._plan.approve) is None:
            if is_question:
                return Ending("stuck", f"it asks {request.question!r}. Give answer= or --answer")
            return Ending(
                "stuck", f"{request.tool} needs approval. Give approve=, --approve or --deny"
            )
        reply: Any = await invoke(given, request) if callable(given) else given
        if is_question:
            await session.answer(request.call_id, reply)
        else:
            await (session.approve if reply else session.deny)(request.call_id)
        return None

    async def _count_doubts(self) -> None:
        for info in await self._client.list(limit=None):
            names: dict[str, str] = {}
            for _, _, record, _ in await read_log(
                Storage(self._lab.world), await self._lab.world.runs.get(info.id)
            ):
                if isinstance(record, Intent):
                    names[record.call] = record.name
                elif isinstance(record, Uncertain):
                    self.possibly_ran[names[record.call]] += 1
