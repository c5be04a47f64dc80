"""The journal: the one way in which steps, model calls and tool calls get to run.

A driver requests calls, and is handed every record, stored or new, through one function. So a
replay is no separate mode: it is the same records in the same order. A call passes these stages:

    request   The call is pending.
    begin     If it has limits or needs a thread, it waits at the gate. Its intent is then queued.
    (commit)  The intent is stored.
    launch    Its body is running.
    collect   Its body has finished, and its outcome is queued in the log.

An outcome is handed to the driver before it is stored. That lets it share a commit with the intent
that follows from it.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.engine.attempts import attempt, is_verifiable, verify
from harness.engine.calls import CURRENT, Call, CurrentCall
from harness.engine.gate import Gate
from harness.engine.held_run import Boundary, HeldRun, RunSpans
from harness.engine.recovery import Attempts, settle
from harness.engine.scope import Scope, restored, set_all
from harness.engine.writer import LogWriter
from harness.errors import describe
from harness.flow.limits import RUNNING
from harness.log.codec import Packed
from harness.log.events import (
    Abandoned,
    ContinuedAsNew,
    Failure,
    Finished,
    ForkPoint,
    Intent,
    Outcome,
    Record,
    Retried,
    Started,
    Traced,
    TurnEnded,
    TurnStarted,
    Uncertain,
    Verified,
)

_PLAIN_SCOPE = Scope()

_MAX_VERIFIED_ATTEMPTS = 10
"""How often a call starts again because `verify=` says that it had no effect."""


class Probe(ABC):
    """A `crash_point=` hook that also sees each held run, and can replace each of its calls.

    The crash drill is built on one.
    """

    @abstractmethod
    def __call__(self, boundary: Boundary, name: str) -> None:
        """Called at each boundary of each call."""

    @abstractmethod
    def holds(self, held: HeldRun) -> None:
        """Called when the worker has claimed a run."""

    @abstractmethod
    def replace(self, call: Call, run_id: str, seed: str) -> Call:
        """Return the call to make in place of one that was requested."""


@dataclass(frozen=True, slots=True)
class SavedJournal:
    """What a journal knows from the log so far, for a later holder that reads only what is new."""

    seed: str = ""
    context: Packed = None
    trace: list[str] | None = None
    time: int = 0
    inherited: dict[str, Any] | None = None
    attempts: dict[str, Attempts] = field(default_factory=dict)
    pending: dict[str, Call] = field(default_factory=dict)
    """The calls that wait for a limit, or for their next attempt."""


class Journal:
    """Records the intent and the outcome of each call of one held run, and runs the bodies."""

    def __init__(self, held: HeldRun, make_gate: Callable[[], Gate] | None = None) -> None:
        """Without `make_gate`, the journal can only be loaded."""
        self.held = held
        """The run whose calls these are, with its lease and its storage."""
        self.log = LogWriter(held)
        self.on_record: Callable[[Record], None] = _ignore
        """The driver's `apply`. It is handed every record."""
        self.seed = ""
        """A random string of the run's, from which its keys and its children's ids are derived."""
        self.context: Packed = None
        """The `context=` that the run was created with."""
        self.inherited: dict[str, Any] = {}
        """What the run has from whoever created it. `Started.inherited` lists that."""
        self.scope = _PLAIN_SCOPE
        self.trace: list[str] | None = None
        """The ids of the first telemetry span of the running turn or workflow."""
        self.gate: Gate | None = None
        """It is made when it is first needed, so that calls with no limits pay nothing for it."""
        self.is_yielding = False
        """Whether the run must wait its turn again before it can do more."""

        self._make_gate = make_gate
        self._turn: str | None = None
        self._awaited: dict[str, Call] = {}
        """Calls that were requested and have no final outcome: pending, begun or running."""
        self._pending: dict[str, Call] = {}
        self._begun: list[Call] = []
        self._running: dict[str, asyncio.Task[object]] = {}
        self._finished: deque[tuple[Call, Outcome | None, str | None]] = deque()
        """Bodies that have ended, each with its outcome and the verdict of `verify=`."""
        self._withdrawn: dict[str, Call] = {}
        self._attempts: dict[str, Attempts] = {}
        """Every call with an intent and no final outcome, awaited or not."""
        self._unwinding: set[str] = set()
        """Cancelled steps and limited calls that still run. No other call may overtake them."""
        self._unreported: list[str] = []
        """The calls whose `after_result` crash point is still to come."""
        self.is_aborted = False
        self._spans: RunSpans | None = None
        if held.settings.observer is not None:
            self._spans = held.settings.observer.spans(held.run)
        self._crash_point = held.settings.crash_point
        self._probe: Probe | None = None
        if self._crash_point is not None and isinstance(self._crash_point, Probe):
            self._probe = self._crash_point
            self._probe.holds(held)

    # For drivers

    def request(self, call: Call) -> None:
        """Ask for a call. Its outcome arrives as a record, whether it runs now or ran before."""
        if self._probe is not None:
            call = self._probe.replace(call, self.held.run.id, self.seed)
        self._awaited[call.id] = self._pending[call.id] = call

    def withdraw(self, call_id: str, *, interrupt: bool = True) -> None:
        """Stop waiting for a call. It does not start, or start again.

        A body that is running is cancelled, or without `interrupt` is left to end.
        """
        call = self._awaited.pop(call_id, None)
        if call is None:
            return
        self._pending.pop(call_id, None)
        if self.gate is not None and call_id not in self._running:
            self.gate.end(call_id)
        if call_id in self._attempts and (interrupt or call_id not in self._running):
            self._withdrawn[call_id] = call

    def record(self, record: Record, *, position: int | None = None, hint: bool = False) -> None:
        """Queue a new record for the next commit, and apply it at once."""
        self.log.add(record, position=position, hint=hint)
        self.apply(record)

    def take_start(self) -> bool:
        """Return whether the run's limits let a turn begin. If not, the run yields."""
        may_start = self.gate is None or self.gate.take_start()
        self.is_yielding |= not may_start
        return may_start

    def may_call(self) -> bool:
        """Return whether the run's limits let it make calls. If not, the run yields."""
        may_call = self.gate is None or self.gate.may_call
        self.is_yielding |= not may_call
        return may_call

    def is_awaited(self, call_id: str) -> bool:
        return call_id in self._awaited

    def awaited(self) -> list[Call]:
        return list(self._awaited.values())

    def open_calls(self) -> list[str]:
        """Return the calls that are awaited or have started, and have no final outcome."""
        return list(self._awaited | self._attempts)

    def has_started(self, call_id: str) -> bool:
        """Return whether the call has an intent and no final outcome."""
        return call_id in self._attempts

    def will_restart(self, call_id: str) -> bool:
        """Return whether the call was cut off by a crash, and is about to start again."""
        attempts = self._attempts.get(call_id)
        call = self._pending.get(call_id)
        if call is None and self.gate is not None and self.gate.holds(call_id):
            call = self._awaited.get(call_id)
        if attempts is None or attempts.failure is not None or call is None:
            return False
        return settle(attempts, call.policy) is None

    def calls_in_flight(self) -> list[str]:
        """Return the calls whose latest attempt has an intent and no outcome."""
        return [id for id, attempts in self._attempts.items() if attempts.failure is None]

    def first_arguments(self, call_id: str) -> Packed:
        """Return what the first intent of an open call recorded, or None."""
        if call_id not in self._attempts:
            return None
        return self._attempts[call_id].arguments

    def is_stopping(self, call_id: str) -> bool:
        """Return whether the call was withdrawn and has yet to get its outcome."""
        if call_id in self._awaited:
            return False
        return call_id in self._running or call_id in self._withdrawn

    @property
    def has_open_calls(self) -> bool:
        """Whether a call has started and has no outcome yet. A snapshot would lose that call."""
        return bool(self._attempts)

    @property
    def is_busy(self) -> bool:
        """Whether a body is running, or about to."""
        return bool(self._running or self._begun)

    def next_start(self) -> int | None:
        """Return the time from which the first pending call may start."""
        if not self._pending or self._unwinding:
            return None
        return min(map(self._start_time, self._pending))

    def current_call(self, call: Call, number: int) -> CurrentCall[Any]:
        """Return what `current_call()` gives in this attempt at the call."""
        held = self.held
        deps = held.settings.deps
        run, storage = held.run, held.storage
        scope = self.scope
        if self.inherited:
            scope = scope.falling_back_on(self.inherited)
        return CurrentCall(run.id, number, deps, run, storage, self.context, scope, self.seed, call)

    @property
    def variables(self) -> dict[str, Packed]:
        """The carried context variables that calls see now, in stored form."""
        return dict(self.scope.variables or self.inherited.get("variables") or {})

    @contextmanager
    def as_if_in(self, call: Call) -> Iterator[None]:
        """Let the user's code in this block see what the body of a call does."""
        token = CURRENT.set(self.current_call(call, 1))
        try:
            with restored(self.held.storage.carried, self.variables):
                yield
        finally:
            CURRENT.reset(token)

    def save(self) -> SavedJournal:
        """Return the journal's state after the release, when no body is running."""
        return SavedJournal(
            self.seed,
            self.context,
            self.trace,
            self.log.time,
            self.inherited,
            self._attempts,
            self._awaited,
        )

    def restore(self, saved: SavedJournal) -> None:
        self.seed = saved.seed
        self.context = saved.context
        self.inherited = saved.inherited or {}
        self.trace = saved.trace
        self.log.time = saved.time
        self._attempts = dict(saved.attempts)
        self._pending = dict(saved.pending)
        self._awaited = dict(saved.pending)

    def apply(self, record: Record) -> None:
        """Take in one record, stored or new alike, and hand it to the driver."""
        if record.at > self.log.time:
            self.log.time = record.at
        if type(record) is Started or type(record) is ContinuedAsNew:
            # A workflow's code begins to run at this record, and may read these at once.
            self.seed = record.seed
            self.context = record.context
            self.inherited = record.inherited or {}
        self.on_record(record)
        if isinstance(record, Intent):
            earlier = self._attempts.get(record.call)
            if earlier is None:
                self._attempts[record.call] = Attempts(record, 0, record.arguments)
            else:
                self._attempts[record.call] = Attempts(record, earlier.failures, earlier.arguments)
        elif isinstance(record, Failure) and record.retry_at is not None:
            attempts = self._attempts[record.call]
            attempts.failures += 1
            attempts.failure = record
            if self.gate is not None:
                self.gate.end(record.call, record)
        elif isinstance(record, Outcome):
            self._attempts.pop(record.call, None)
            self._awaited.pop(record.call, None)
            self._pending.pop(record.call, None)
            self._withdrawn.pop(record.call, None)
            if self.gate is not None:
                self.gate.end(record.call, record)
        else:
            self._apply_other(record)

    def _apply_other(self, record: Record) -> None:
        match record:
            case ContinuedAsNew():
                self.trace = None
                self._end_span()
            case Verified(verdict="not_run"):
                self._attempts[record.call].is_cleared = True
            case Retried():
                self._attempts.pop(record.call or "", None)
            case Traced():
                self.trace = record.ids
            case TurnStarted():
                self.trace = None
                self._turn = record.turn
            case Finished():
                self._end_span(record)
            # A queued turn can be withdrawn while another goes on.
            case TurnEnded() if self._turn in (None, record.turn):
                self._end_span(record)
            case ForkPoint():
                self.trace = None
                self._attempts.clear()
                self._withdrawn.clear()

    # For the task that drives the run

    def open_gate(self) -> Gate:
        if self.gate is None:
            assert self._make_gate is not None
            self.gate = self._make_gate()
        return self.gate

    def begin(self, *, only_cut_off: bool = False) -> None:
        """Record the intent of each pending call that may start now."""
        if self._unwinding or (self.gate is not None and self._pending and not self.may_call()):
            return
        for call in list(self._pending.values()):
            earlier = self._attempts.get(call.id)
            if earlier and earlier.retry_at > self.held.storage.now():
                continue
            if only_cut_off and (earlier is None or earlier.failure is not None):
                continue
            if (call.policy.rules or call.policy.uses_thread) and not self.open_gate().admits(call):
                del self._pending[call.id]
                continue
            self._reach("before_intent", call.name)
            self._begin_span()
            del self._pending[call.id]
            self._begun.append(call)
            intent = Intent(call.id, call.kind, call.name, call.policy.replay, 1, call.arguments)
            if earlier:
                intent.attempt = earlier.intent.attempt + 1
                intent.arguments = None
            self.record(intent)
        if self.gate is not None:
            self.gate.drop_unwanted()

    def launch(self) -> None:
        """Start the bodies of the calls that were begun. Their intents must be stored by now."""
        begun, self._begun = self._begun, []
        for call in begun:
            self._reach("after_intent", call.name)
            attempts = self._attempts[call.id]
            if self._spans is None:
                body = self._run(call, attempts)
            else:
                body = self._run_in_span(self._spans, call, attempts)
            self._running[call.id] = self.held.loop.create_task(body)

    def collect(self) -> None:
        """Record the outcome of each body that has finished, in the order of their ending."""
        if self.gate is not None:
            self._collect_from(self.gate)
        while self._finished:
            self.held.check()
            call, outcome, verdict = self._finished.popleft()
            del self._running[call.id]
            self._unwinding.discard(call.id)
            if verdict is not None:
                self.record(Verified(call.id, verdict))
            if outcome is None:
                if self.gate is not None:
                    self.gate.end(call.id)
                if call.id in self._awaited:
                    self._pending[call.id] = call
                    continue
                message = "It was cancelled, and did not take effect."
                outcome = Failure(call.id, "Cancelled", message)
            if isinstance(outcome, Failure) and outcome.retry_at is not None:
                if call.id in self._awaited:
                    self._pending[call.id] = call
                else:
                    outcome.retry_at = None
            if self._crash_point is not None:
                self._reach("after_effect", call.name)
                self._unreported.append(call.name)
            self.record(outcome)

    def _collect_from(self, gate: Gate) -> None:
        for ready in gate.take_ready():
            if isinstance(ready, Failure):
                self.record(ready)
            elif ready.id in self._awaited:
                self._pending[ready.id] = ready

    def close_next(self) -> bool:
        """Close one call that must not run, or run again, and return whether there was one.

        Calls are closed one at a time, and ahead of any start, because the driver may answer one
        outcome by withdrawing other calls.
        """
        while self._withdrawn:
            call_id, call = self._withdrawn.popitem()
            if call_id not in self._running:
                self._close(call, Abandoned(call_id))
                return True
            if call.kind == "step" or any(rule.measure == RUNNING for rule in call.policy.rules):
                self._unwinding.add(call_id)
            # A task that is cancelled before its first step would never report back.
            self.held.loop.call_soon(self._running[call_id].cancel)
        for call in self._pending.values():
            if call.id in self._attempts:
                outcome = settle(self._attempts[call.id], call.policy)
                if outcome is not None:
                    self._close(call, outcome)
                    return True
        return False

    async def report_results(self) -> None:
        """Store outcomes by themselves, so that a crash point can stop before the next intent."""
        if self._unreported:
            await self.log.commit()
            names, self._unreported = self._unreported, []
            for name in names:
                self._reach("after_result", name)

    async def finish_running(self) -> None:
        """Let the running bodies end, and queue their outcomes without telling the driver."""
        self.on_record = _ignore
        while self._running:
            await self.held.wake_up.wait()
            self.held.check()
            self.collect()

    def abort(self) -> list[asyncio.Task[object]]:
        """Cancel the running bodies, and return their tasks. Their intents stay open."""
        self.is_aborted = True
        self.on_record = _ignore
        for task in self._running.values():
            task.cancel()
        self._end_span()
        return list(self._running.values())

    def _start_time(self, call_id: str) -> int:
        if call_id in self._attempts:
            return self._attempts[call_id].retry_at
        return 0

    def _close(self, call: Call, outcome: Outcome) -> None:
        attempts = self._attempts[call.id]
        if self._spans is not None and attempts.failure is None:
            self._begin_span()
            with self._spans.attempt(call, attempts.intent, is_past=True) as report:
                report(outcome)
        if is_verifiable(call, outcome):
            self._pending.pop(call.id, None)
            self._running[call.id] = asyncio.create_task(self._run(call, attempts, outcome))
        else:
            self.record(outcome)

    async def _run_in_span(self, spans: RunSpans, call: Call, attempts: Attempts) -> None:
        with spans.attempt(call, attempts.intent) as report:
            report(await self._run(call, attempts))

    async def _run(
        self, call: Call, attempts: Attempts, outcome: Outcome | None = None
    ) -> Outcome | None:
        """Run the body, unless it has an `outcome` already, and verify one that is in doubt."""
        current = self.current_call(call, attempts.intent.attempt)
        if self.held.storage.carried:
            set_all(self.held.storage.carried, self.variables)
        if outcome is None:
            is_wanted = partial(self._is_wanted, call.id)
            try:
                if self.held.is_lost or self.held.is_doubtful():
                    await self.held.confirm()
                # Renewing the lease can take long, so the start is counted only now.
                if self.gate is not None:
                    self.gate.launched(call)
                outcome = await attempt(self.held, call, current, attempts.failures, is_wanted)
            except (Exception, asyncio.CancelledError) as error:
                outcome = self._interrupted(call, error)
                if call.id in self._unwinding and not self.is_aborted:
                    await _wait_for_threads(current, call.policy.timeout)
        if current._abandoned_threads and self.gate is not None:
            self.gate.leave_thread(call.id, current._abandoned_threads[-1])
        verdict = None
        if call.verify is not None and is_verifiable(call, outcome) and not self.is_aborted:
            # A thread that was left behind may still have its effect.
            may_rerun = attempts.intent.attempt < _MAX_VERIFIED_ATTEMPTS
            may_rerun &= not current._abandoned_threads
            outcome, verdict = await verify(call, current, outcome, may_rerun)
        self._finished.append((call, outcome, verdict))
        self.held.wake_up.notify()
        return outcome

    def _is_wanted(self, call_id: str) -> bool:
        return call_id in self._awaited and not self.is_aborted

    def _interrupted(self, call: Call, error: BaseException) -> Outcome:
        if call.id not in self._awaited:
            return Abandoned(call.id)
        if call.policy.replay == "never":
            return Uncertain(call.id, f"it was interrupted by {type(error).__name__}")
        return Failure(call.id, type(error).__name__, describe(error) or "It was interrupted.")

    def _begin_span(self) -> None:
        if self._spans is not None:
            traced = self._spans.begin(self.trace)
            if traced is not None:
                self.record(traced)

    def _end_span(self, record: TurnEnded | Finished | None = None) -> None:
        if self._spans is not None:
            self._spans.end(record)

    def _reach(self, boundary: Boundary, name: str) -> None:
        if self._crash_point is not None:
            self._crash_point(boundary, name)


async def _wait_for_threads(current: CurrentCall[Any], timeout: float | None) -> None:
    threads = [asyncio.wrap_future(thread) for thread in current._abandoned_threads]
    if threads:
        with suppress(asyncio.CancelledError):
            await asyncio.wait(threads, timeout=timeout)


def _ignore(record: Record) -> None:
    """Take the place of a driver that is to be told no more."""
