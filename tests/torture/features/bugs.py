"""Bugs to plant in the library. The variable PLANTED names those that a process has."""

import asyncio
import os
import pkgutil
import uuid
from dataclasses import replace

from harness.engine.calls import Policy
from tests.torture.features.effects import pass_point

_BUGS = {}
_late_writes = []


def bug(place, process="worker"):
    """The function replaces what `place` names, and is given the real thing first."""

    def register(function):
        _BUGS[function.__name__] = function, place, process
        return function

    return register


def plant(process):
    for name in os.environ.get("PLANTED", "").split():
        function, place, where = _BUGS[name]
        if where == process:
            _replace(place, function)


def _replace(place, function):
    path, _, attribute = place.rpartition(".")
    owner = pkgutil.resolve_name(path)
    real = getattr(owner, attribute)
    setattr(owner, attribute, lambda *args, **kwargs: function(real, *args, **kwargs))


# Codemode and transactions


@bug("harness.agents.programs.Programs._run")
async def program_may_catch_a_call_that_possibly_ran(real, programs, program, call, ended):
    for inner in call.inner:
        inner.possibly_ran = False
    await real(programs, program, call, ended)


@bug("harness.workflows.transactions.Receipts.__init__")
def receipts_of_the_last_worker_not_read(real, receipts, journal):
    real(receipts, journal)
    receipts._streams.clear()


@bug("harness.client.client.create_run")
async def start_commits_by_itself(real, *args, connection=None, **options):
    return await real(*args, **options)


# Workspaces


@bug("harness.agents.merges._merge_one")
async def second_sub_task_not_merged(real, merger, child, task):
    if task.text.endswith("bottom"):
        return {}
    return await real(merger, child, task)


@bug("harness.workspace.merging.Merger.add")
async def conflict_settled_unasked(real, merger, id, seq):
    return await real(merger, id, seq, "ours")


@bug("harness.workspace.git_trees.patch")
def patch_lacks_new_files(real, old, new):
    return real(old, {path: file for path, file in new.items() if path in old})


@bug("harness.agents.agent.tool")
def commands_of_a_sandbox_safe(real, *args, **options):
    if options.get("name") == "bash":
        options["replay"] = "safe"
    return real(*args, **options)


@bug("harness.workspace.working_copy.WorkingCopy._build")
async def set_up_runs_only_on_the_first_worker(real, copy, *args):
    if copy._entries:
        return True
    return await real(copy, *args)


@bug("harness.workspace.working_copy.WorkingCopy._may_differ")
def second_change_to_a_file_not_noticed(real, copy, path, stat):
    if path == "log.txt" and path in copy._entries:
        return False
    return real(copy, path, stat)


# LangGraph


@bug("harness.adapters.langgraph.sessions.calls.tool_policy")
def tools_of_a_graph_all_safe(real, name, safe):
    return Policy("safe")


@bug("harness.adapters.langgraph.sessions.interrupts.answer_to")
def denied_interrupt_resumed_as_approved(real, ask, memory):
    answer = real(ask, memory)
    return answer and replace(answer, approved=True)


@bug("harness.adapters.langgraph.sessions.interrupts.key_of")
def interrupt_answered_only_for_the_worker_that_asked(real, interrupt):
    return f"{real(interrupt)}{os.getpid()}"


@bug("harness.adapters.langgraph.WorldSaver.aput_writes")
async def writes_of_a_node_not_stored(real, *args, **kwargs):
    pass


@bug("harness.adapters.langgraph.WorldStore.aput")
async def put_acknowledged_before_it_is_stored(real, store, namespace, *args):
    async def put_late():
        await pass_point(namespace[0], 0)
        await real(store, namespace, *args)

    _late_writes.append(asyncio.create_task(put_late()))


# Web apps


@bug("harness.web.threads._send")
async def message_sent_again_is_a_new_turn(real, session, message):
    return await real(session, replace(message, id=uuid.uuid4().hex))


@bug("harness.web.threads.Thread.to_resume")
async def turn_that_has_ended_not_resumed(real, thread, turns):
    return await real(thread, [turn for turn in turns if turn.is_open])


@bug("harness.web.ag_ui_events._messages")
def snapshot_lacks_the_last_message(real, view, grant):
    return list(real(view, grant))[:-1]


@bug("harness.web.mcp_calls.Calls._checked")
def idempotency_key_ignored(real, self, key):
    return uuid.uuid4().hex


@bug("harness.web.webhooks.StandardWebhook.verify")
def signature_not_checked(real, *args, **options):
    pass


@bug("harness.client.client.deliver_webhook")
async def redelivery_is_a_new_delivery(real, storage, sender, token, value, delivery_id):
    await real(storage, sender, token, value, uuid.uuid4().hex)


# Blocking clients


@bug("harness.sync.client.SyncClient.start")
def blocking_start_drops_its_id(real, *args, id):
    return real(*args)


@bug("harness.sync.handles.SyncSession.send")
def blocking_send_drops_its_key(real, *args, key):
    return real(*args)


@bug("harness.Runtime.start", "command")
async def command_drops_its_id(real, *args, id, **options):
    return await real(*args, **options)


@bug("harness.Session.send", "command")
async def command_drops_its_key(real, *args, key, **options):
    return await real(*args, **options)


# Other people's tools and harnesses


@bug("harness.agents.mcp.Policy")
def tools_of_an_mcp_server_all_safe(real, replay, **options):
    return real("safe", **options)


@bug("harness.adapters.pydantic_ai._Backend.execute")
async def tools_of_pydantic_ai_all_safe(real, backend, *, config, **options):
    return await real(backend, config=Policy("safe"), **options)


@bug("harness.adapters.openai_agents._policies")
def tools_of_openai_agents_all_safe(real):
    return replace(real(), safe=frozenset({"charge", "confirm"}))


@bug("harness.adapters.process.running.RunningProgram.run_tool")
async def files_that_a_program_changed_not_stored(real, *args, **options):
    result = await real(*args, **options)
    result.pop("files", None)
    return result


# Telemetry


@bug("harness.telemetry._Spans.begin")
def each_worker_begins_a_new_trace(real, spans, stored_ids):
    return real(spans, None)


@bug("harness.telemetry._Spans.attempt")
def model_call_that_is_made_again_not_measured(real, spans, call, intent, *, is_past=False):
    return real(spans, call, intent, is_past=is_past or intent.attempt > 1)


# Code that hangs


@bug("harness.engine.held_run.HeldRun.mark_stuck")
def interruption_taken_for_an_error_of_the_code(real, held, reason):
    pass
