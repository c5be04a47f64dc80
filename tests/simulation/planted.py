"""Bugs to plant in the engine, each with the promise that the simulation must find broken."""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

from backends import transitions
from harness.agent import fold
from harness.agent.chunks import ChunkWriter
from harness.agent.tools import Tool
from harness.client import handle
from harness.entity.program import EntityProgram
from harness.errors import Diverged
from harness.kin import effects
from harness.log import lineage
from harness.log.events import Command, Finished, Note, Outcome, Result, Signal, Uncertain
from harness.log.tenure import Tenure
from harness.log.writer import LogWriter
from harness.replay import journal, workflow_program
from harness.replay.calls import CurrentCall
from harness.replay.journal import Journal
from harness.replay.workflow_program import WorkflowProgram
from harness.worker import execution
from harness.worker.worker import Worker
from tests.simulation.trace import Promise

BUGS = {}
"""By name: the promise, and a function that gives the patch."""


def bug(promise, owner, attribute):
    """The function replaces the attribute, and is given the real one first."""

    def register(function):
        def plant():
            real = getattr(owner, attribute)

            def planted(*args, **kwargs):
                return function(real, *args, **kwargs)

            return patch.object(
                owner, attribute, property(planted) if isinstance(real, property) else planted
            )

        BUGS[function.__name__] = promise, plant

    return register


@bug(Promise.STORED, LogWriter, "add")
def mail_acknowledged_but_not_logged(real, log, record, **options):
    real(log, Note("") if isinstance(record, Signal) else record, **options)


@bug(Promise.STORED, handle, "send")
async def send_returns_before_it_is_stored(real, host, run, *args):
    with suppress(TimeoutError):
        return await asyncio.wait_for(real(host, run, *args), host.poll / 50)
    return run.inbox_length + 1


@bug(Promise.ONCE, workflow_program, "read_history")
async def last_result_forgotten(real, *args):
    history = await real(*args)
    results = [index for index, record in enumerate(history.records) if isinstance(record, Result)]
    return replace(history, records=history.records[: results[-1]]) if results else history


@bug(Promise.ONCE, effects, "post")
async def command_decided_twice(real, host, run, key, record):
    await real(host, run, host.ids() if isinstance(record, Command) else key, record)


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


@bug(Promise.ONE_WRITER, Tenure, "is_doubtful")
def lease_not_checked_before_a_body(real, tenure):
    return False


@bug(Promise.NOT_STRANDED, LogWriter, "_leaving")
def lost_wake_up(real, log, due, seen):
    return real(log, due, seen + 1)


@bug(Promise.NOT_STRANDED, WorkflowProgram, "before_rest")
async def reply_not_repeated_after_a_crash(real, program):
    if not any(isinstance(record, Finished) for record in program._history):
        await real(program)


@bug(Promise.NOT_STRANDED, Worker, "__init__")
def worker_polls_too_seldom(real, worker, host, *args):
    real(worker, replace(host, poll=3 * host.poll), *args)


@bug(Promise.REPLAY, workflow_program, "read_history")
async def results_replayed_out_of_log_order(real, *args):
    history = await real(*args)
    groups = itertools.groupby(history.records, lambda record: isinstance(record, Outcome))
    records = [
        record
        for are_outcomes, group in groups
        for record in list(group)[:: -1 if are_outcomes else 1]
    ]
    return replace(history, records=records)


@bug(Promise.REPLAY, WorkflowProgram, "apply")
def changed_code_goes_on(real, program, record):
    with suppress(Diverged):
        real(program, record)


@bug(Promise.FREE_WAITING, Worker, "_execute")
async def parked_run_keeps_its_slot(real, worker, held):
    finished = await real(worker, held)
    worker._load[held.tenure.run.definition] += held._log.status == "waiting"
    return finished


BUGS["long_timer_sat_out"] = (
    Promise.FREE_WAITING,
    lambda: patch.object(execution, "LINGER_MS", 10**12),
)


@bug(Promise.FORKS, lineage, "ancestors")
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
def approval_not_asked_for(real, tool, arguments):
    return tool.name != "refund" and real(tool, arguments)


@bug(Promise.PROJECTION, EntityProgram, "unprojected")
def projection_skips_an_event(real, program, progress, until):
    is_skipped = 0 < progress.count < program.state.seq - 1
    return real(program, replace(progress, count=progress.count + is_skipped), until)


@bug(Promise.NO_ERRORS, Tenure, "request")
async def write_not_repeated_in_an_outage(real, tenure, send):
    return await send()
