"""Bugs to plant in the engine, each with the promise that the simulation must find broken."""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

from backends import transitions
from harness.agents import fold
from harness.agents.chunks import ChunkWriter
from harness.agents.tools import Tool
from harness.client import erasing
from harness.engine import journal
from harness.engine.calls import CurrentCall
from harness.engine.gate import Gate
from harness.engine.held_run import HeldRun
from harness.engine.journal import Journal
from harness.engine.writer import LogWriter
from harness.entities import definition as entities
from harness.entities.driver import EntityDriver
from harness.errors import Diverged
from harness.flow import transitions as tickets
from harness.flow.ledger import Ledger
from harness.flow.limits import MONEY, TOKENS
from harness.flow.meter import Meter
from harness.flow.tickets import WHOLE_RUN
from harness.log.events import Finished, Note, Outcome, Result, Signal, Uncertain
from harness.runs import keys, reading, tracking
from harness.runs.storage import Storage
from harness.worker import admission, crashes, execution, intake
from harness.worker.intake import Intake
from harness.worker.quarantine import Quarantine
from harness.worker.reaper import Reaper
from harness.worker.worker import Worker
from harness.workflows import driver as workflows
from harness.workflows.driver import WorkflowDriver
from tests.simulation.trace import Promise
from world import Receipt

BUGS = {}
"""By name: the promise, and a function that gives the patch."""


def bug(promise, owner, attribute, into=BUGS):
    """The function replaces the attribute, and is given the real one first."""

    def register(function):
        def plant():
            real = getattr(owner, attribute)

            def planted(*args, **kwargs):
                return function(real, *args, **kwargs)

            return patch.object(
                owner, attribute, property(planted) if isinstance(real, property) else planted
            )

        into[function.__name__] = promise, plant

    return register


@bug(Promise.STORED, LogWriter, "add")
def message_acknowledged_but_not_logged(real, log, record, **options):
    real(log, Note("") if isinstance(record, Signal) else record, **options)


@bug(Promise.STORED, tracking, "deliver")
async def send_returns_before_it_is_stored(real, storage, run, key, record, digest):
    with suppress(TimeoutError):
        return await asyncio.wait_for(real(storage, run, key, record, digest), storage.poll / 50)
    return Receipt(run.inbox_length + 1, digest)


@bug(Promise.ONCE, workflows, "read_history")
async def last_result_forgotten(real, *args):
    history = await real(*args)
    results = [index for index, record in enumerate(history.records) if isinstance(record, Result)]
    return replace(history, records=history.records[: results[-1]]) if results else history


@bug(Promise.ONCE, entities, "deliver")
async def command_decided_twice(real, storage, run, key, record):
    await real(storage, run, storage.ids(), record)


@bug(Promise.NEVER, Journal, "begin")
def body_before_the_commit_of_its_intent(real, self):
    real(self)
    self.launch()


@bug(Promise.NEVER, journal, "settle")
def never_call_run_again(real, attempts, policy):
    return None


@bug(Promise.SAFE, CurrentCall, "idempotency_key")
def key_changes_with_the_attempt(real, current):
    return f"{real.fget(current)}-{current.attempt}"


@bug(Promise.SAFE, journal, "settle")
def safe_call_not_run_again(real, attempts, policy):
    if attempts.intent.kind == "step" and attempts.failure is None:
        return Uncertain(attempts.intent.call, "its worker stopped")
    return real(attempts, policy)


@bug(Promise.ONE_WRITER, transitions, "fenced")
def storage_takes_an_old_token(real, run, lease):
    return real(run, replace(lease, token=run.token))


@bug(Promise.ONE_WRITER, HeldRun, "is_doubtful")
def lease_not_checked_before_a_body(real, held):
    return False


@bug(Promise.NOT_STRANDED, LogWriter, "_release_for")
def lost_wake_up(real, log, due, seen):
    return real(log, due, seen + 1)


@bug(Promise.NOT_STRANDED, WorkflowDriver, "load")
async def reply_not_repeated_after_a_crash(real, driver):
    await real(driver)
    if isinstance(driver._finished, Finished):
        driver._code.relations.reply_to = None


@bug(Promise.NOT_STRANDED, Worker, "__init__")
def worker_polls_too_seldom(real, worker, storage, *args):
    real(worker, Storage(storage.world, storage.clock, storage.ids, 3 * storage.poll), *args)


@bug(Promise.REPLAY, workflows, "read_history")
async def results_replayed_out_of_log_order(real, *args):
    history = await real(*args)
    groups = itertools.groupby(history.records, lambda record: isinstance(record, Outcome))
    records = [
        record
        for are_outcomes, group in groups
        for record in list(group)[:: -1 if are_outcomes else 1]
    ]
    return replace(history, records=records)


@bug(Promise.REPLAY, WorkflowDriver, "apply")
def changed_code_goes_on(real, program, record):
    with suppress(Diverged):
        real(program, record)


@bug(Promise.FREE_WAITING, Worker, "_execute")
async def parked_run_keeps_its_slot(real, worker, held):
    finished = await real(worker, held)
    worker._slots.taken[held.held.run.definition] += held._log.status == "waiting"
    return finished


BUGS["long_timer_sat_out"] = (
    Promise.FREE_WAITING,
    lambda: patch.object(execution, "LINGER_MS", 10**12),
)


@bug(Promise.FORKS, reading, "ancestors")
async def fork_sees_later_events(real, *args):
    async for run, _ in real(*args):
        yield run, run.last_seq


@bug(Promise.TRANSCRIPT, fold, "_leave_parent")
def fork_leaves_tool_calls_open(real, state):
    state.turn = None
    real(state)


@bug(Promise.STREAM, ChunkWriter, "rewind")
def partial_text_not_rewound(real, chunks, call_id):
    pass


@bug(Promise.APPROVAL, Tool, "needs_approval")
async def approval_not_asked_for(real, tool, arguments):
    return tool.name != "refund" and await real(tool, arguments)


@bug(Promise.PROJECTION, EntityDriver, "unprojected")
def projection_skips_an_event(real, program, progress, until):
    is_skipped = 0 < progress.count < program.state.seq - 1
    return real(program, replace(progress, count=progress.count + is_skipped), until)


@bug(Promise.NO_ERRORS, HeldRun, "request")
async def write_not_repeated_in_an_outage(real, held, send):
    return await send()


# Limits


@bug(Promise.RUNNING, Reaper, "_has_ended")
async def live_grant_reaped(real, reaper, lease):
    return True


@bug(Promise.RUNNING, Intake, "rules_for")
def woken_run_skips_its_limit(real, self, run, purpose):
    return real(self, run, purpose) if purpose == "start" else []


@bug(Promise.RUNNING, Gate, "launched")
def call_gives_its_share_back_as_it_starts(real, gate, call):
    real(gate, call)
    if call.policy.rules:
        gate._report(tickets.finish, call.id)


@bug(Promise.RATE, Ledger, "snapshot")
def rewrite_forgets_what_was_used(real, ledger):
    return [change for change in real(ledger) if change[0] != "uses"]


@bug(Promise.RATE, Gate, "take_start")
def start_of_a_run_not_counted(real, gate):
    return real(gate) if gate._held.run.definition.startswith("agent:") else True


@bug(Promise.RATE, Meter, "fits")
def tokens_not_limited(real, meter, rule, amount):
    return rule.measure == TOKENS or real(meter, rule, amount)


@bug(Promise.BUDGET, Meter, "spend")
def half_the_cost_counted(real, meter, rule, at, amount):
    real(meter, rule, at, amount // 2 if rule.measure == MONEY else amount)


@bug(Promise.NO_ERRORS, Ledger, "refusing_rule")
def work_over_a_limit_fails(real, ledger, ticket):
    needs = tuple(replace(need, stops=True) for need in ticket.needs)
    return real(ledger, replace(ticket, needs=needs) if ticket.call != WHOLE_RUN else ticket)


@bug(Promise.NOT_STRANDED, Ledger, "advance")
def line_not_reopened_as_its_window_slides(real, ledger, now):
    ledger._timers.clear()
    real(ledger, now)


@bug(Promise.SHARE_FREED, Ledger, "holds_others_up")
def dead_grant_reaped_late(real, ledger, ticket):
    return False


@bug(Promise.EMPTY_LEDGER, tickets, "leave")
def parked_run_keeps_a_ticket_that_needs_nothing(real, ledger, uid, token, waiting):
    ticket = ledger.granted.get((uid, WHOLE_RUN))
    real(ledger, uid, token, waiting)
    if ticket is not None and not ticket.needs:
        ledger.put(ticket)


BUGS["waiting_run_claimed_over_and_over"] = (
    Promise.CHEAP_QUEUE,
    lambda: patch.object(admission, "RECHECK_MS", 500),
)


@bug(Promise.CHEAP_QUEUE, Gate, "is_busy")
def waiting_call_keeps_its_slot(real, gate):
    return bool(gate.waiting) or real.fget(gate)


@bug(Promise.CHEAP_QUEUE, Intake, "_may_be_cancelled")
def cancellation_waits_its_turn(real, self, arrival):
    return False


@bug(Promise.FAIRNESS, Ledger, "_rank")
def tenants_take_no_turns(real, ledger, line):
    return real(ledger, line)[1:]


@bug(Promise.PRIORITY, intake, "priority_of")
def priority_ignored(real, labels):
    return 0


BUGS["waiting_singleton_taken_to_be_over"] = (
    Promise.SINGLETON,
    lambda: patch.object(keys, "FINISHED", (*keys.FINISHED, "waiting")),
)


@bug(Promise.DEBOUNCE, keys, "_join")
async def trigger_joins_a_run_that_has_begun(real, storage, run, *args):
    return await real(storage, run, *args) or run.status != "completed"


@bug(Promise.DEBOUNCE, keys, "_join")
async def later_trigger_not_stored(real, storage, run, *args):
    return not run.acknowledged


# Bad runs, and erasure


@bug(Promise.POISON, crashes, "_last_written_token")
async def crash_before_any_write_not_counted(real, held):
    return held.lease.token


@bug(Promise.POISON, Quarantine, "add")
def suspects_not_tried_apart(real, quarantine, suspect):
    pass


@bug(Promise.ERASURE, erasing, "RunQuery")
def erasure_skips_runs_that_wait(real, **options):
    return real(statuses=["running", "completed"], **options)
