"""The effect journal: the one way in which steps, model calls and tool calls get to run.

A program asks for calls, and is handed every record, stored or new, through one function. So a
replay is no separate mode: it is the same records in the same order. A call goes through

request -> begin (its intent is recorded) -> the commit -> launch (its body starts) -> collect (its
outcome)

and an outcome is handed over before it is stored, so that it shares a commit with the intent that
follows from it.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial

from harness.errors import describe
from harness.host import Boundary
from harness.log.codec import Packed
from harness.log.events import (
    Abandoned,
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
from harness.log.tenure import Tenure
from harness.log.writer import LogWriter
from harness.replay.attempt import attempt
from harness.replay.calls import Call, CurrentCall
from harness.replay.recovery import MAX_CRASHES, Attempts, settle
from harness.replay.verifying import is_verifiable, verify


class Journal:
    def __init__(self, tenure: Tenure, log: LogWriter) -> None:
        self.tenure = tenure
        self.log = log
        self.deliver: Callable[[Record], None] = _ignore
        self.seed = ""
        self.context: Packed = None
        self._turn: str | None = None
        self.trace: list[str] | None = None
        self.spans = tenure.host.telemetry and tenure.host.telemetry._spans(self)
        self._awaited: dict[str, Call] = {}
        """Requested, and without a final outcome.

        Each is also in `_grounded`, `_begun` or `_flying`.
        """
        self._grounded: dict[str, Call] = {}
        self._begun: list[Call] = []
        self._flying: dict[str, asyncio.Task[None]] = {}
        self._landed: deque[tuple[Call, Outcome | None, str | None]] = deque()
        self._withdrawn: dict[str, Call] = {}
        self._attempts: dict[str, Attempts] = {}
        """Every call with an intent and no final outcome, awaited or not."""
        self._unwinding: set[str] = set()
        """Cancelled steps whose bodies have yet to end.

        No other call may overtake their clean-up.
        """
        self._unannounced: list[str] = []
        self._is_aborted = False

    # For programs

    def request(self, call: Call) -> None:
        self._awaited[call.id] = self._grounded[call.id] = call

    def is_awaited(self, call_id: str) -> bool:
        return call_id in self._awaited

    def awaited(self) -> list[Call]:
        return list(self._awaited.values())

    def open_calls(self) -> list[str]:
        """Those that are awaited or have started, and have no final outcome."""
        return list(self._awaited | self._attempts)

    def has_started(self, call_id: str) -> bool:
        return call_id in self._attempts

    def first_arguments(self, call_id: str) -> Packed:
        """What the first intent of an open call recorded, or None."""
        if call_id not in self._attempts:
            return None
        return self._attempts[call_id].arguments

    def is_stopping(self, call_id: str) -> bool:
        """Whether a call that was withdrawn has yet to get its outcome."""
        return call_id not in self._awaited and (
            call_id in self._flying or call_id in self._withdrawn
        )

    @property
    def is_settled(self) -> bool:
        """No call has an intent without an outcome, so the journal holds nothing that a snapshot
        would lose.
        """
        return not self._attempts

    def withdraw(self, call_id: str, *, interrupt: bool = True) -> None:
        """Stop waiting for a call.

        It does not start, or start again; a body in flight is cancelled or left to end.
        """
        if (call := self._awaited.pop(call_id, None)) is not None:
            self._grounded.pop(call_id, None)
            if call_id in self._attempts and (interrupt or call_id not in self._flying):
                self._withdrawn[call_id] = call

    def record(self, record: Record, *, position: int | None = None, hint: bool = False) -> None:
        """Queue a new record for the next commit, and apply it at once."""
        self.log.add(record, position=position, hint=hint)
        self.apply(record)

    # For the task that drives the run

    @property
    def is_busy(self) -> bool:
        return bool(self._flying or self._begun)

    def next_start(self) -> int | None:
        """When the first call that waits to start may do so."""
        if not self._grounded or self._unwinding:
            return None
        return min(
            self._attempts[id].retry_at if id in self._attempts else 0 for id in self._grounded
        )

    def apply(self, record: Record) -> None:
        if record.at > self.log.time:
            self.log.time = record.at
        self.deliver(record)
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
        elif isinstance(record, Outcome):
            self._attempts.pop(record.call, None)
            self._awaited.pop(record.call, None)
            self._grounded.pop(record.call, None)
            self._withdrawn.pop(record.call, None)
        elif isinstance(record, Started):
            self.seed, self.context = record.seed, record.context
        elif isinstance(record, Verified) and record.verdict == "not_run":
            self._attempts[record.call].is_cleared = True
        elif isinstance(record, Retried):
            self._attempts.pop(record.call or "", None)
        elif isinstance(record, Traced):
            self.trace = record.ids
        elif isinstance(record, TurnStarted):
            self.trace, self._turn = None, record.turn
        elif self.spans and isinstance(record, TurnEnded | Finished):
            # A queued turn can be withdrawn while another goes on.
            if isinstance(record, Finished) or self._turn in (None, record.turn):
                self.spans.end(record)
        elif isinstance(record, ForkPoint):
            self.trace = None
            self._attempts.clear()
            self._withdrawn.clear()

    def collect(self) -> None:
        """Record the outcome of each body that has ended, in the order of their ending."""
        while self._landed:
            self.tenure.check()
            call, outcome, verdict = self._landed.popleft()
            del self._flying[call.id]
            self._unwinding.discard(call.id)
            if verdict is not None:
                self.record(Verified(call.id, verdict))
            if outcome is None:
                if call.id in self._awaited:
                    self._grounded[call.id] = call
                    continue
                outcome = Failure(
                    call.id, "Cancelled", "It was cancelled, and did not take effect."
                )
            if isinstance(outcome, Failure) and outcome.retry_at is not None:
                if call.id in self._awaited:
                    self._grounded[call.id] = call
                else:
                    outcome.retry_at = None
            if self.tenure.host.crash_point:
                self._reach("after_effect", call.name)
                self._unannounced.append(call.name)
            self.record(outcome)

    def settle(self) -> bool:
        """Close one call that must not run, or run again, and say whether there was one.

        One at a time, and ahead of any start, because the code may answer one outcome by
        withdrawing other calls.
        """
        while self._withdrawn:
            call_id, call = self._withdrawn.popitem()
            if call_id not in self._flying:
                self._close(call, Abandoned(call_id))
                return True
            if call.kind == "step":
                self._unwinding.add(call_id)
            # Behind the task's first turn: one that is cancelled before it would never report back.
            asyncio.get_running_loop().call_soon(self._flying[call_id].cancel)
        for call in self._grounded.values():
            if call.id in self._attempts and (
                outcome := settle(self._attempts[call.id], call.policy)
            ):
                self._close(call, outcome)
                return True
        return False

    def _close(self, call: Call, outcome: Outcome) -> None:
        if self.spans and (attempts := self._attempts[call.id]).failure is None:
            self.spans.begin()
            with self.spans.attempt(call, attempts.intent, is_past=True) as describe_span:
                describe_span(outcome)
        if is_verifiable(call, outcome):
            self._grounded.pop(call.id, None)
            self._flying[call.id] = asyncio.create_task(
                self._fly(call, self._attempts[call.id], outcome)
            )
        else:
            self.record(outcome)

    async def pass_results(self) -> None:
        """Under crash points, store outcomes on their own, so that a test can stop between one and
        the next intent.
        """
        if self._unannounced:
            await self.log.commit()
            names, self._unannounced = self._unannounced, []
            for name in names:
                self._reach("after_result", name)

    def begin(self) -> None:
        """Record the intent of each call that may start now."""
        if self._unwinding:
            return
        for call in list(self._grounded.values()):
            attempts = self._attempts.get(call.id)
            if attempts and attempts.retry_at > self.tenure.host.now():
                continue
            self._reach("before_intent", call.name)
            if self.spans:
                self.spans.begin()
            del self._grounded[call.id]
            self._begun.append(call)
            number, arguments = (
                (attempts.intent.attempt + 1, None) if attempts else (1, call.arguments)
            )
            self.record(
                Intent(call.id, call.kind, call.name, call.policy.replay, number, arguments)
            )

    def launch(self) -> None:
        """Start the bodies of the calls that were begun. Their intents must be stored by now."""
        begun, self._begun = self._begun, []
        for call in begun:
            self._reach("after_intent", call.name)
            self._flying[call.id] = self.tenure.loop.create_task(
                (self._fly_in_span if self.spans else self._fly)(call, self._attempts[call.id])
            )

    async def land_all(self) -> None:
        """Let the bodies in flight end, and queue their outcomes for the log without handing them
        over.
        """
        self.deliver = _ignore
        while self._flying:
            await self.tenure.wake_up.wait()
            self.tenure.check()
            self.collect()

    def abort(self) -> list[asyncio.Task[None]]:
        """Cancel the bodies in flight and return their tasks.

        Their intents stay open, for the next holder.
        """
        self._is_aborted, self.deliver = True, _ignore
        for task in self._flying.values():
            task.cancel()
        return list(self._flying.values())

    async def _fly_in_span(self, call: Call, attempts: Attempts) -> None:
        with self.spans.attempt(call, attempts.intent) as describe_span:
            await self._fly(call, attempts)
            describe_span(self._landed[-1][1])

    async def _fly(self, call: Call, attempts: Attempts, doubt: Outcome | None = None) -> None:
        """Run the body, unless there is already an outcome in `doubt`, and verify an outcome that
        is in doubt.
        """
        tenure, verdict = self.tenure, None
        current = CurrentCall(
            tenure.run.id, attempts.intent.attempt, tenure.host, self.context, self.seed, call
        )
        is_wanted = partial(self._is_wanted, call.id)
        try:
            outcome: Outcome | None = doubt or await attempt(
                tenure, call, current, attempts.failures, is_wanted
            )
        except (Exception, asyncio.CancelledError) as error:
            outcome = self._interrupted(call, error)
            if call.id in self._unwinding and not self._is_aborted:
                await current._wait_for_threads(call.policy.timeout)
        if (
            call.verify is not None
            and outcome is not None
            and is_verifiable(call, outcome)
            and not self._is_aborted
        ):
            # A thread that was left behind may still have its effect.
            may_rerun = attempts.intent.attempt < MAX_CRASHES and not current._has_threads
            outcome, verdict = await verify(call, current, outcome, may_rerun)
        self._landed.append((call, outcome, verdict))
        tenure.wake_up.notify()

    def _is_wanted(self, call_id: str) -> bool:
        """False once the journal may have cancelled the body."""
        return call_id in self._awaited and not self._is_aborted

    def _interrupted(self, call: Call, error: BaseException) -> Outcome:
        if call.id not in self._awaited:
            return Abandoned(call.id)
        if call.policy.replay == "never":
            return Uncertain(call.id, f"it was interrupted by {type(error).__name__}")
        return Failure(call.id, type(error).__name__, describe(error) or "It was interrupted.")

    def _reach(self, boundary: Boundary, name: str) -> None:
        if crash_point := self.tenure.host.crash_point:
            crash_point(boundary, name)


def _ignore(record: Record) -> None:
    """Delivery once the program is to be told no more."""
