"""A workflow's code, fed its records one at a time.

After each it runs until it is idle, live and on replay alike.
"""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any

from harness.errors import (
    Diverged,
    NotReplayable,
    PossiblyRan,
    RunFailed,
    StepFailed,
    Unencodable,
    describe,
    storable,
    summarise,
)
from harness.host import logger
from harness.log.classes import Classes
from harness.log.codec import Packed, digest, pack
from harness.log.events import (
    Abandoned,
    CancelRequested,
    Checked,
    Failure,
    Finished,
    ForkPoint,
    Intent,
    Outcome,
    Parked,
    Patched,
    Record,
    Replied,
    Result,
    Signal,
    Started,
    TimerFired,
    Uncertain,
)
from harness.replay.attempt import frames
from harness.replay.calls import Call, current_call
from harness.replay.family import Family
from harness.replay.history import read_history
from harness.replay.inputs import Inputs, Misfit
from harness.replay.journal import Journal
from harness.replay.loop import PrivateLoop
from harness.replay.matching import is_same_data
from harness.replay.policy import Policy
from harness.replay.program import Program, Rest
from harness.status import Status

Entrance = Callable[[Packed, Inputs], Callable[[], Coroutine[Any, Any, Any]]]
"""Takes the stored arguments, and gives the function that runs the workflow on them."""

_PROGRESS = (Intent, Outcome, TimerFired, Parked, Signal, Replied, CancelRequested)
"""While one of these is still to be replayed, an earlier execution has been past the point that the
code is at.
"""

_ACTIONS = (Intent, Outcome, TimerFired, Parked)
"""Those of them that an earlier execution wrote because of what its code had been handed."""

_ADVICE = "Roll the code back, or guard the change with patched()."


@dataclass(slots=True, eq=False)
class _Sent:
    """A signal that no wait has taken yet."""

    name: str
    value: Packed
    number: int
    """Its place among all the run's signals."""
    ordinal: int
    """Its place among those with its name."""
    misfits: list[object] = field(default_factory=list)
    """The types that it was offered to and does not fit."""


class WorkflowProgram(Program):
    def __init__(self, journal: Journal, entrance: Entrance, returns: Classes) -> None:
        super().__init__(journal)
        self.loop = PrivateLoop(self)  # type: ignore[abstract]
        self._entrance = entrance
        self._returns = returns
        self._main: asyncio.Task[Any] | None = None
        self._fault: NotReplayable | None = None
        self._misfit: Diverged | None = None
        self._finished: Finished | None = None
        self._cancel_requested = False
        self._closed = False
        self._seed = ""
        self._occurrences: dict[str, int] = {}
        self._callers: dict[str, tuple[asyncio.Future[Any], Call]] = {}
        self._intents: dict[str, Intent] = {}
        """Each call's first, while there is a replay to match.

        Those that a retry took back are here too.
        """
        self._adopted: set[str] = set()
        self._unreplayed_actions = 0
        self.inputs = Inputs(self._write, lambda: self._unreplayed_actions > 0)
        self._signals: dict[str, deque[_Sent]] = {}
        self._signal_numbers = itertools.count()
        self._listeners: dict[str, list[tuple[asyncio.Future[Any], Classes]]] = {}
        self._patches: dict[str, bool] = {}
        self._unreplayed = 0
        self._history: list[Record] = []
        self._salvaged: dict[str, Outcome] = {}
        self._waiters: dict[str, list[asyncio.Future[None]]] = {}
        self.family = Family()
        self.reads_mail_first = not journal.tenure.run.acknowledged

    # For workflow code, on the private loop

    def occurrence(self, identity: str) -> int:
        count = self._occurrences[identity] = self._occurrences.get(identity, 0) + 1
        return count

    def call_id(self, identity: str) -> str:
        """The id of the next call with this name and these arguments."""
        id = f"{identity}:{self.occurrence(identity)}"
        while id in self._adopted:
            id = f"{identity}:{self.occurrence(identity)}"
        return id

    async def call(self, call: Call) -> Any:
        future = self.loop.create_future()
        if not self._closed:
            self._callers[call.id] = future, call
            self.journal.request(call)
        try:
            return await future
        except asyncio.CancelledError:
            if self._callers.pop(call.id, None) and not self._closed:
                self.journal.withdraw(call.id)
            raise

    def classes_for(self, annotation: Any) -> Classes:
        """What the workflow can know of the classes in an annotation that its code gives."""
        return self._returns.beside(annotation)

    def signal(self, name: str, classes: Classes) -> Awaitable[Any]:
        future = self.loop.create_future()
        self._listeners.setdefault(name, []).append((future, classes))
        return future

    async def message(
        self, name: str, arguments: dict[str, Packed], body: Callable[[str], Awaitable[object]]
    ) -> tuple[str, Any]:
        """An idempotent effect on another run.

        Gives the call's id, which its body is handed, and its result.
        """
        id = self.call_id(f"{name}:{digest(arguments)}")
        call = Call(
            id, "message", name, Policy("safe"), lambda: body(current_call()._call.id), arguments
        )
        result = await self.call(call)
        return call.id, result

    def decode(self, key: str, tree: Packed, classes: Classes) -> Awaitable[Any]:
        """Rebuild a child's result.

        If its classes no longer fit, the run is blocked: the code is not told.
        """
        future = self.loop.create_future()
        try:
            future.set_result(self.inputs.decode(key, tree, classes))
        except Diverged as error:
            self._misfit = error
        return future

    async def reply(self, token: str) -> Replied:
        if token not in self.family.replies:
            self._waiters.setdefault(token, []).append(future := self.loop.create_future())
            await future
        return self.family.replies[token]

    def entropy(self, use: str) -> int:
        """128 bits that are the same on every replay."""
        return int(digest([self._seed, use, self.occurrence(use)]), 16)

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = not self._unreplayed
            if self._patches[name]:
                self._write(Patched(name))
        return self._patches[name]

    # For the worker

    async def load(self) -> None:
        history = await read_history(self.journal.tenure.host.world, self.journal.tenure.run)
        self._history, self._salvaged, self._intents = (
            history.records,
            history.salvaged,
            history.intents,
        )
        for checked in history.checked:
            self.inputs.remember(checked)
        for record in self._history:
            if isinstance(record, Patched):
                self._patches[record.name] = True
            self._unreplayed += isinstance(record, _PROGRESS)
            self._unreplayed_actions += isinstance(record, _ACTIONS)
        for count, record in enumerate(self._history, 1):
            self.journal.apply(record)
            if count % 200 == 0:
                await asyncio.sleep(0)

    def apply(self, record: Record) -> None:
        self.family.apply(record)
        if self._unreplayed and isinstance(record, _PROGRESS):
            self._unreplayed -= 1
            self._unreplayed_actions -= isinstance(record, _ACTIONS)
        match record:
            case Intent():
                if record.call not in self._callers and not self._adopt(record.call):
                    raise self._diverged(f"a call of {_show(record.name, record.arguments)}")
                return
            case Outcome():
                if not self._answer(record):
                    return
            case Started() if self._main is not None:
                self._seed = record.seed
                return
            case Replied() | ForkPoint():
                for token in [token for token in self._waiters if token in self.family.replies]:
                    for future in self._waiters.pop(token):
                        if not future.done():
                            future.set_result(None)
            case Started():
                self._start(record)
            case Signal():
                ordinal = self.occurrence(f"signal {record.name}")
                sent = _Sent(record.name, record.value, next(self._signal_numbers), ordinal)
                self._signals.setdefault(record.name, deque()).append(sent)
            case TimerFired():
                if not self.loop.fire(record.due):
                    raise self._diverged(
                        "the end of a sleep or a timeout that the code has not set"
                    )
            case CancelRequested() if self._main is not None and not self._cancel_requested:
                self._cancel_requested = True
                self._main.cancel()
            case Finished():
                self._finished = record
                return
            case Parked() if self._error() is not None:
                raise self._diverged("a wait")
            case _:
                return
        self.loop.now = record.at
        self._run()

    async def advance(self) -> None:
        if self._main is None or self._finished is not None:
            return
        while self._salvaged and (known := self._next_salvaged()):
            self.journal.record(replace(self._salvaged.pop(known)))
        if not (self._callers or self._is_over() or self._is_waiting()):
            self._fault = NotReplayable(
                "The workflow waits for something that is not a step, a timer or a signal, such "
                "as a thread or a future of another event loop. Move that work into a @step."
            )
        if self._main.done() or self._fault:
            # Calls that the code left behind start no more, but one in flight ends: cutting it
            # short helps nobody.
            self._closed = True
            for call_id in self._callers:
                self.journal.withdraw(call_id, interrupt=False)
            self._callers.clear()
            while self.journal.settle():
                pass
            if not self.journal.is_busy:
                self._finished = self._ending(self._main)
                self.journal.record(self._finished)

    def _next_salvaged(self) -> str | None:
        """An awaited call whose outcome a retry took back."""
        for id in self._callers:
            if id in self._salvaged:
                return id
        return next((id for id in self._salvaged if self._adopt(id)), None)

    async def before_rest(self) -> None:
        if self._finished is not None:
            await self.family.wind_up(self.journal, self._finished)

    async def abandon(self, mail: Sequence[Record]) -> bool:
        ends = [record for record in self._history if isinstance(record, Finished)]
        if not ends and not any(isinstance(record, CancelRequested) for record in mail):
            return False
        self.family = Family()
        for record in (*self._history, *mail):
            self.family.apply(record)
        self._finished = ends[-1] if ends else cancelled()
        return True

    def rest(self) -> Rest:
        if self._finished is not None:
            return Rest(Status(self._finished.status), finished=self._finished)
        return Rest(Status.WAITING, self._awaited_signals())

    def due(self) -> int | None:
        due = None if self._is_over() else self.loop.next_timer()
        return None if due is None or due == math.inf else int(due)

    def fire(self, until: int) -> bool:
        due = self.due()
        if due is None or due > until:
            return False
        self.journal.record(TimerFired(due))
        return True

    async def close(self) -> None:
        self._closed = True
        self.loop.discard()
        # It refers back to this program, whose memory is to be freed at once.
        del self.inputs

    def _start(self, started: Started) -> None:
        self._seed = started.seed
        # Apart from other runs' numbers, since asyncio keeps all tasks of the process in one set.
        self.loop.task_numbers = itertools.count(int(digest(started.seed)[:10], 16))
        self._main = self.loop.create_task(
            self._entrance(started.arguments, self.inputs)(), context=copy_context()
        )

    def _answer(self, outcome: Outcome) -> bool:
        """Hand a final outcome to the code that awaits it, and say whether any did."""
        if isinstance(outcome, Failure) and outcome.retry_at is not None:
            return False
        if outcome.call not in self._callers:
            # A salvaged outcome has no intent ahead of it, at which its call would have been
            # matched.
            is_salvaged = not self.journal.has_started(outcome.call)
            if not (is_salvaged and self._adopt(outcome.call)):
                return False
        future, call = self._callers[outcome.call]
        if isinstance(outcome, Abandoned):
            if self._is_over():
                return False
            raise self._diverged(
                f"that the code stopped waiting for {_show(call.name, call.arguments)}"
            )
        if isinstance(outcome, Result):
            future.set_result(self.inputs.decode(f"result:{call.id}", outcome.value, call.returns))
        else:
            future.set_exception(_error_of(call, outcome))
        del self._callers[outcome.call]
        return True

    def _adopt(self, call_id: str) -> bool:
        """Give a logged call's id to the awaited call that differs from it only by its classes."""
        intent = self._intents.get(call_id)
        if intent is None or call_id.startswith(f"{intent.name}:="):
            return False
        for future, call in self._callers.values():
            is_new = not self.journal.has_started(call.id) and call.id not in self._salvaged
            is_keyed = call.id.startswith(f"{call.name}:=")
            if not is_new or is_keyed or (call.kind, call.name) != (intent.kind, intent.name):
                continue
            if call.id not in self._intents and is_same_data(intent.arguments, call.arguments):
                self.journal.withdraw(call.id)
                del self._callers[call.id]
                call.id = call_id
                self._adopted.add(call_id)
                self._callers[call_id] = future, call
                self.journal.request(call)
                return True
        return False

    def _run(self) -> None:
        """Run until idle.

        Signals go in one at a time too, so the loser of a race between two does not eat one.
        """
        try:
            while not self._is_over():
                self.loop.run_until_idle()
                if self._misfit is not None:
                    raise self._misfit
                if not self._signals or not self._offer_signal():
                    return
        except NotReplayable as fault:
            self._fault = fault

    def _offer_signal(self) -> bool:
        """Offer the oldest signal that a wait has not passed over, and say whether there was one."""
        offers = []
        for name in self._awaited_signals():
            for listener in self._listeners[name]:
                queue = self._signals.get(name, ())
                sent = next(
                    (each for each in queue if listener[1].annotation not in each.misfits), None
                )
                if sent is not None:
                    offers.append((sent, listener))
        if not offers:
            return False
        sent, (future, classes) = min(offers, key=lambda offer: offer[0].number)
        key = f"signal:{sent.name}:{sent.ordinal}:{len(sent.misfits)}"
        try:
            future.set_result(self.inputs.signal(key, sent.value, classes))
        except Misfit:
            sent.misfits.append(classes.annotation)
            return True
        except ValueError as error:
            # Only in a log of 0.1.0, which raised pydantic's error in the workflow.
            future.set_exception(error)
        self._signals[sent.name].remove(sent)
        if not self._signals[sent.name]:
            del self._signals[sent.name]
        return True

    def _awaited_signals(self) -> list[str]:
        for name, listeners in list(self._listeners.items()):
            listeners[:] = [each for each in listeners if not each[0].done()]
            if not listeners:
                del self._listeners[name]
        return list(self._listeners)

    def _write(self, record: Record) -> None:
        """Add a record that the code itself causes, and that is read back ahead of a replay."""
        if isinstance(record, Checked) and record.error:
            logger.warning(
                "The run %r passes over a signal. %s", self.journal.tenure.run.id, record.error
            )
        if not self._closed:
            self.journal.log.add(record)

    def _is_waiting(self) -> bool:
        for_child = any(
            not future.done() for futures in self._waiters.values() for future in futures
        )
        return for_child or bool(self._awaited_signals()) or self.loop.next_timer() is not None

    def _is_over(self) -> bool:
        return self._fault is not None or (self._main is not None and self._main.done())

    def _error(self) -> BaseException | None:
        if self._fault or self._main is None or not self._main.done():
            return self._fault
        return asyncio.CancelledError() if self._main.cancelled() else self._main.exception()

    def _ending(self, main: asyncio.Task[Any]) -> Finished:
        error = self._error()
        if isinstance(error, asyncio.CancelledError) and self._cancel_requested:
            return cancelled()
        if error is None:
            try:
                return Finished(Status.COMPLETED, pack(main.result(), self._returns))
            except Exception as reason:
                error = Unencodable(f"The workflow's result cannot be stored. {describe(reason)}")
        return Finished(
            Status.FAILED,
            None,
            type(error).__name__,
            describe(error),
            frames(error),
            _call_behind(error),
        )

    def _diverged(self, recorded: str) -> Diverged:
        new = [call for call in self.journal.awaited() if not self.journal.has_started(call.id)]
        if error := self._error():
            instead = f"raised {summarise(error)}"
        elif self._is_over():
            instead = "returned"
        elif new:
            instead = "calls " + " and ".join(_show(call.name, call.arguments) for call in new[:3])
        else:
            instead = "is waiting"
        return Diverged(
            f"The code no longer fits the log. The log has {recorded}, where the code {instead}. "
            f"{_ADVICE}"
        )


def cancelled() -> Finished:
    return Finished(Status.CANCELLED, None, "Cancelled", "It was cancelled.")


def _error_of(call: Call, outcome: Outcome) -> Exception:
    error: StepFailed | PossiblyRan
    if isinstance(outcome, Failure):
        error = StepFailed(call.name, outcome.error, outcome.message)
    else:
        assert isinstance(outcome, Uncertain)
        error = PossiblyRan(f"The step {call.name!r} possibly ran: {outcome.reason}.")
    error._call = call.id
    return error


def _call_behind(error: BaseException) -> str | None:
    causes = [error]
    for cause in itertools.islice(causes, 100):
        if isinstance(cause, StepFailed | PossiblyRan | RunFailed) and cause._call is not None:
            return cause._call
        causes += filter(
            None,
            [
                *(cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()),
                cause.__cause__ or cause.__context__,
            ],
        )
    return None


def _show(name: str, arguments: Packed) -> str:
    shown = ", ".join(f"{key}={value!r}" for key, value in (arguments or {}).items())
    return f"{name}({storable(shown, 200)})"


def running_workflow() -> WorkflowProgram | None:
    """The program whose code is calling, if any is."""
    loop = asyncio._get_running_loop()
    return loop.owner if isinstance(loop, PrivateLoop) else None
