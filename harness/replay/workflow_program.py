"""A workflow's code, fed its records one at a time. After each it runs until it is idle, live and on replay alike."""

import asyncio
import itertools
import math
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import copy_context
from typing import Any

from harness.errors import Diverged, NotReplayable, PossiblyRan, StepFailed, Unencodable, describe, storable, summarise
from harness.log.classes import Classes
from harness.log.codec import Packed, digest, pack, unpack
from harness.log.events import (
    Abandoned,
    CancelRequested,
    Failure,
    Finished,
    Intent,
    Outcome,
    Parked,
    Patched,
    Record,
    Result,
    Signal,
    Started,
    TimerFired,
    Uncertain,
)
from harness.log.reader import Entry
from harness.replay.attempt import frames
from harness.replay.calls import Call
from harness.replay.journal import Journal
from harness.replay.loop import PrivateLoop
from harness.replay.program import Program, Rest
from harness.status import Status

Entrance = Callable[[Packed], Callable[[], Coroutine[Any, Any, Any]]]
"""Takes the stored arguments, and gives the function that runs the workflow on them."""

_PROGRESS = (Intent, Outcome, TimerFired, Parked, Signal, CancelRequested)
"""While one of these is still to be replayed, an earlier execution has been past the point that the code is at."""

_ADVICE = "Roll the code back, or guard the change with patched()."


class WorkflowProgram(Program):
    def __init__(self, journal: Journal, entrance: Entrance) -> None:
        super().__init__(journal)
        self.loop = PrivateLoop(self)  # type: ignore[abstract]
        self._entrance = entrance
        self._main: asyncio.Task[Any] | None = None
        self._fault: NotReplayable | None = None
        self._finished: Finished | None = None
        self._cancel_requested = False
        self._closed = False
        self._seed = ""
        self._occurrences: Counter[str] = Counter()
        self._callers: dict[str, tuple[asyncio.Future[Any], Call, Classes]] = {}
        self._signals: dict[str, deque[tuple[int, Packed]]] = {}
        self._signal_numbers = itertools.count()
        self._listeners: dict[str, deque[asyncio.Future[Packed]]] = {}
        self._patches: dict[str, bool] = {}
        self._unreplayed = 0

    # For workflow code, on the private loop

    def occurrence(self, identity: str) -> int:
        self._occurrences[identity] += 1
        return self._occurrences[identity]

    async def call(self, call: Call, classes: Classes) -> Any:
        future = self.loop.create_future()
        if not self._closed:
            self._callers[call.id] = future, call, classes
            self.journal.request(call)
        try:
            return await future
        except asyncio.CancelledError:
            if self._callers.pop(call.id, None) and not self._closed:
                self.journal.withdraw(call.id)
            raise

    def signal(self, name: str) -> Awaitable[Packed]:
        future = self.loop.create_future()
        self._listeners.setdefault(name, deque()).append(future)
        return future

    def entropy(self, use: str) -> int:
        """128 bits that are the same on every replay."""
        return int(digest([self._seed, use, self.occurrence(use)]), 16)

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = not self._unreplayed
            if self._patches[name] and not self._closed:
                self.journal.log.add(Patched(name))
        return self._patches[name]

    # For the worker

    def preview(self, history: Sequence[Entry]) -> None:
        for _, _, record in history:
            if isinstance(record, Patched):
                self._patches[record.name] = True
            self._unreplayed += isinstance(record, _PROGRESS)

    def apply(self, record: Record) -> None:
        if self._unreplayed and isinstance(record, _PROGRESS):
            self._unreplayed -= 1
        match record:
            case Intent():
                if record.call not in self._callers:
                    raise self._diverged(f"a call of {_show(record.name, record.arguments)}")
                return
            case Outcome():
                if not self._answer(record):
                    return
            case Started():
                self._start(record)
            case Signal():
                self._signals.setdefault(record.name, deque()).append((next(self._signal_numbers), record.value))
            case TimerFired():
                if not self.loop.fire(record.due):
                    raise self._diverged("the end of a sleep or a timeout that the code has not set")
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
        if not (self._main.done() or self._fault or self._callers or self._awaited_signals()) and (
            self.loop.next_timer() is None
        ):
            self._fault = NotReplayable(
                "The workflow waits for something that is not a step, a timer or a signal, such as a thread or a "
                "future of another event loop. Move that work into a @step."
            )
        if self._main.done() or self._fault:
            # Calls that the code left behind start no more, but one in flight ends: cutting it short helps nobody.
            self._closed = True
            for call_id in self._callers:
                self.journal.withdraw(call_id, interrupt=False)
            self._callers.clear()
            while self.journal.settle():
                pass
            if not self.journal.is_busy:
                self._finished = self._ending(self._main)
                self.journal.record(self._finished)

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

    def _start(self, started: Started) -> None:
        self._seed = started.seed
        # Apart from other runs' numbers, since asyncio keeps all tasks of the process in one set.
        self.loop.task_numbers = itertools.count(int(digest(started.seed)[:10], 16))
        self._main = self.loop.create_task(self._entrance(started.arguments)(), context=copy_context())

    def _answer(self, outcome: Outcome) -> bool:
        """Hand a final outcome to the code that awaits it, and say whether any did."""
        if outcome.call not in self._callers or (isinstance(outcome, Failure) and outcome.retry_at is not None):
            return False
        future, call, classes = self._callers[outcome.call]
        if isinstance(outcome, Abandoned):
            if self._is_over():
                return False
            raise self._diverged(f"that the code stopped waiting for {_show(call.name, call.arguments)}")
        if isinstance(outcome, Result):
            future.set_result(unpack(outcome.value, classes))
        elif isinstance(outcome, Failure):
            future.set_exception(StepFailed(call.name, outcome.error, outcome.message))
        elif isinstance(outcome, Uncertain):
            future.set_exception(PossiblyRan(f"The step {call.name!r} possibly ran: {outcome.reason}."))
        del self._callers[outcome.call]
        return True

    def _run(self) -> None:
        """Run until idle. Signals go in one at a time too, so the loser of a race between two does not eat one."""
        try:
            while not self._is_over():
                self.loop.run_until_idle()
                if not self._signals:
                    return
                names = [name for name in self._awaited_signals() if name in self._signals]
                if not names:
                    return
                name = min(names, key=lambda name: self._signals[name][0][0])
                self._listeners[name].popleft().set_result(self._signals[name].popleft()[1])
                if not self._signals[name]:
                    del self._signals[name]
        except NotReplayable as fault:
            self._fault = fault

    def _awaited_signals(self) -> list[str]:
        for name, listeners in list(self._listeners.items()):
            while listeners and listeners[0].done():
                listeners.popleft()
            if not listeners:
                del self._listeners[name]
        return list(self._listeners)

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
                return Finished(Status.COMPLETED, pack(main.result()))
            except Exception as reason:
                error = Unencodable(f"The workflow's result cannot be stored. {describe(reason)}")
        return Finished(Status.FAILED, None, type(error).__name__, describe(error), frames(error))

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
        return Diverged(f"The code no longer fits the log. The log has {recorded}, where the code {instead}. {_ADVICE}")


def cancelled() -> Finished:
    return Finished(Status.CANCELLED, None, "Cancelled", "It was cancelled.")


def _show(name: str, arguments: Packed) -> str:
    shown = ", ".join(f"{key}={value!r}" for key, value in (arguments or {}).items())
    return f"{name}({storable(shown, 200)})"


def running_workflow() -> WorkflowProgram | None:
    """The program whose code is calling, if any is."""
    loop = asyncio._get_running_loop()
    return loop.owner if isinstance(loop, PrivateLoop) else None
