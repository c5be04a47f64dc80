"""The gate, at which the calls of one held run wait for their limits and for a thread.

A call passes it before its intent is stored, so waiting here leaves nothing in the log. The gate
also keeps the ticket under which the run itself executes, and tells the ledger when that is over.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from harness.engine.calls import Call
from harness.engine.held_run import HeldRun
from harness.engine.threads import ThreadSlots
from harness.flow import transitions
from harness.flow.ledger import Ledger
from harness.flow.limits import STARTS, Rule
from harness.flow.tickets import WHOLE_RUN, Purpose, Ticket, buckets_of, needs_of
from harness.log.events import Failure, Outcome
from world import Run

RECHECK_MS = 3_600_000
"""A run that waits for a limit is woken after this long anyway, so no fault can strand it."""

_MAX_ASKED = 100
"""How many of a run's calls under the same limits have tickets at once. The others wait here."""


class Admitter(Protocol):
    """A worker's way to the ledger."""

    def ticket_for(self, run: Run, token: int, call: Call) -> Ticket: ...

    def report(self, change: Callable[[Ledger], None]) -> int:
        """Queue a change to the ledger, and return its number. Changes are stored in order."""

    def watch(self, gate: "Gate") -> None:
        """Have `gate.review` called whenever the ledger changes, until that returns False."""


@dataclass(slots=True)
class _Asked:
    """A call that has a ticket, or is about to."""

    call: Call
    report: int
    """The number of the change that enters its ticket."""
    is_in_line: bool = False


class Gate:
    """The calls of one held run that need more than the lease in order to start."""

    def __init__(
        self,
        held: HeldRun,
        admitter: Admitter,
        threads: ThreadSlots,
        rules: tuple[Rule, ...],
        tickets: Iterable[Ticket],
    ) -> None:
        """`rules` are the run's own, and `tickets` those that it had when it was claimed."""
        self._held = held
        self._rules = rules
        self._admitter = admitter
        self._threads = threads
        self._inherited = {ticket.call: ticket for ticket in tickets}
        self._has_tickets = bool(self._inherited)
        self._run_ticket = self._inherited.pop(WHOLE_RUN, None)
        self._has_used_start = False
        self._has_begun_run = False
        self.lacks_start = False
        """Whether a workflow or a turn is to begin, and the ticket does not allow it."""

        self.waiting: dict[str, Call] = {}
        """The calls that wait for a limit or a thread."""
        self._unasked: dict[tuple[Rule, ...], deque[Call]] = {}
        self._asked: dict[tuple[Rule, ...], dict[str, _Asked]] = {}
        self._for_thread: deque[Call] = deque()
        self._is_in_thread_line = False
        self._ready: list[Call | Failure] = []
        self._granted: dict[str, Call] = {}
        self._with_thread: set[str] = set()
        self._begun: set[str] = set()

    # The run as a whole

    @property
    def may_call(self) -> bool:
        return self._run_ticket is None or self._run_ticket.purpose != Purpose.UPKEEP

    def take_start(self) -> bool:
        """Return whether a workflow or a turn may begin. Each ticket is good for one."""
        if self._run_ticket is None:
            return True
        self.lacks_start = self._has_used_start or self._run_ticket.purpose != Purpose.START
        self._has_used_start |= not self.lacks_start
        return not self.lacks_start

    def close(self) -> None:
        """Give back all that the run holds. Its lease has ended, and so have its bodies."""
        waiting = {*self.waiting, *self._granted} - self._begun
        self.waiting = {}
        self._asked = {}
        for call_id in self._begun.copy():
            self.end(call_id)
        for call_id in self._with_thread.copy():
            self._free_thread(call_id)
        if self._has_used_start:
            self._report(transitions.finish, WHOLE_RUN)
        if self._has_tickets:
            uid, token = self._held.lease.uid, self._held.lease.token
            self._admitter.report(lambda ledger: transitions.leave(ledger, uid, token, waiting))

    # Calls

    @property
    def is_busy(self) -> bool:
        """Whether a call is soon to learn its fate, so that the run must not be parked yet."""
        if self._ready or any(call.id in self.waiting for call in self._for_thread):
            return True
        return any(not each.is_in_line for asked in self._asked.values() for each in asked.values())

    def holds(self, call_id: str) -> bool:
        """Return whether a call is here: it waits, or `take_ready` has yet to return it."""
        return call_id in self.waiting or call_id in map(_id_of, self._ready)

    def admits(self, call: Call) -> bool:
        """Return whether the call may start. If not, it waits here until `take_ready` has it."""
        rules = call.policy.rules
        if rules and call.id not in self._granted:
            ticket = self._inherited.pop(call.id, None)
            if ticket is None or not self._fits(ticket, call):
                self.waiting[call.id] = call
                self._unasked.setdefault(rules, deque()).append(call)
                self._ask(rules)
                return False
            self._granted[call.id] = call
        if call.policy.uses_thread and call.id not in self._with_thread:
            if not self._threads.take():
                self.waiting[call.id] = call
                self._for_thread.append(call)
                self._join_thread_line()
                return False
            self._with_thread.add(call.id)
        self._begun.add(call.id)
        return True

    def take_ready(self) -> list[Call | Failure]:
        """Return the calls that may try again, and the failures of those that were refused."""
        ready, self._ready = self._ready, []
        return ready

    def drop_unwanted(self) -> None:
        """Give up the tickets of calls that the run has not requested again."""
        while self._inherited:
            self._report(transitions.withdraw, self._inherited.popitem()[0])

    def launched(self, call: Call) -> None:
        """Tell the ledger of the starts that happen as this call's body begins."""
        if any(rule.measure in transitions.COUNTED_AT_THE_START for rule in call.policy.rules):
            self._report(transitions.begin, call.id)
        if self._has_used_start and not self._has_begun_run:
            self._has_begun_run = True
            if any(rule.measure == STARTS for rule in self._rules):
                self._report(transitions.begin, WHOLE_RUN)

    def end(self, call_id: str, outcome: Outcome | None = None) -> None:
        """Give back what a call holds or waits for. Its attempt is over, or is not to be made."""
        self._free_thread(call_id)
        self._ready = [each for each in self._ready if _id_of(each) != call_id]
        granted = self._granted.pop(call_id, None)
        waiting = self.waiting.pop(call_id, None)
        if granted is not None and call_id in self._begun:
            used: Mapping[str, int] = {}
            if granted.used is not None and outcome is not None:
                used = granted.used(outcome)
            self._report(partial(transitions.finish, used=used), call_id)
        elif granted is not None:
            self._report(transitions.withdraw, call_id)
        elif waiting is not None and call_id in self._asked.get(waiting.policy.rules, ()):
            del self._asked[waiting.policy.rules][call_id]
            self._report(transitions.withdraw, call_id)
            self._ask(waiting.policy.rules)
        self._begun.discard(call_id)

    def review(self, ledger: Ledger, stored: int) -> bool:
        """Look for answers, now that the changes up to the number `stored` are in the ledger.

        Return whether any call still waits for one.
        """
        lease = self._held.lease
        for rules, asked in self._asked.items():
            for call_id, each in list(asked.items()):
                if each.report > stored:
                    continue
                ticket = ledger.tickets.get((lease.uid, call_id))
                if ticket is not None and ticket.token > lease.token:
                    self._held.lose()
                elif ticket is None or ticket.token < lease.token:
                    asked[call_id] = self._enter(each.call)
                elif ticket.is_granted:
                    del asked[call_id]
                    self._answer(each.call, ticket)
                elif not each.is_in_line:
                    each.is_in_line = True
                    self._held.wake_up.notify()
            self._ask(rules)
        return any(self._asked.values())

    def _fits(self, ticket: Ticket, call: Call) -> bool:
        """Return whether a ticket was granted for the limits that the call has now."""
        needs = needs_of(call.policy.rules, self._held.run.labels)
        return ticket.is_granted and buckets_of(ticket.needs) == buckets_of(needs)

    def _ask(self, rules: tuple[Rule, ...]) -> None:
        asked = self._asked.setdefault(rules, {})
        unasked = self._unasked[rules]
        while unasked and len(asked) < _MAX_ASKED:
            call = unasked.popleft()
            if self.waiting.get(call.id) is call:
                asked[call.id] = self._enter(call)

    def _enter(self, call: Call) -> _Asked:
        ticket = self._admitter.ticket_for(self._held.run, self._held.lease.token, call)
        rules = (*call.policy.rules, *self._rules)
        self._has_tickets = True
        self._admitter.watch(self)
        return _Asked(call, self._admitter.report(lambda to: transitions.enter(to, ticket, rules)))

    def _answer(self, call: Call, ticket: Ticket) -> None:
        self._granted[call.id] = call
        refusing = [rule for rule in call.policy.rules if rule.id == ticket.refused_by]
        if refusing:
            self._pass(call, _refusal(call, refusing[0], self._held.run))
        else:
            self._pass(call, call)

    def _pass(self, call: Call, ready: Call | Failure) -> None:
        del self.waiting[call.id]
        self._ready.append(ready)
        self._held.wake_up.notify()

    def _report(self, transition: Callable[..., None], call_id: str) -> None:
        key, token = (self._held.lease.uid, call_id), self._held.lease.token
        self._admitter.report(lambda ledger: transition(ledger, key, token))

    # Threads

    def _join_thread_line(self) -> None:
        if self._for_thread and not self._is_in_thread_line:
            self._is_in_thread_line = True
            self._threads.wait(self._take_thread)

    def _take_thread(self) -> bool:
        self._is_in_thread_line = False
        while self._for_thread:
            call = self._for_thread.popleft()
            if self.waiting.get(call.id) is call:
                self._with_thread.add(call.id)
                self._pass(call, call)
                self._join_thread_line()
                return True
        return False

    def leave_thread(self, call_id: str, thread: Future[object]) -> None:
        """Keep a call's slot taken until its thread, which nobody waits for any more, has ended."""
        loop, threads = self._held.loop, self._threads

        def free(_: object) -> None:
            with suppress(RuntimeError):  # The loop may be closed by then.
                loop.call_soon_threadsafe(threads.free)

        if call_id in self._with_thread:
            self._with_thread.remove(call_id)
            thread.add_done_callback(free)

    def _free_thread(self, call_id: str) -> None:
        if call_id in self._with_thread:
            self._with_thread.remove(call_id)
            self._threads.free()


def _id_of(ready: Call | Failure) -> str:
    if isinstance(ready, Call):
        return ready.id
    return ready.call


def _refusal(call: Call, rule: Rule, run: Run) -> Failure:
    whose = ""
    if rule.by is not None and rule.by in run.labels:
        whose = f" for {rule.by}={run.labels[rule.by]}"
    message = f"The budget is spent{whose}: {rule.text}. Try again later, or raise it."
    return Failure(call.id, "BudgetExceeded", message)
