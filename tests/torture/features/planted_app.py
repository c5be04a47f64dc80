"""The tortured worker with the bugs that the variable PLANTED names."""

import asyncio
import os
import uuid
from dataclasses import replace

from harness.adapters.langgraph import WorldSaver, WorldStore
from harness.adapters.langgraph.sessions import calls
from harness.agents import merges
from harness.agents.programs import Programs
from harness.engine.calls import Policy
from harness.web import ag_ui_events, mcp_calls, threads
from harness.workflows.transactions import Receipts
from tests.torture.features import app
from tests.torture.features.effects import pass_point

_late_puts = []


def plant(owner, attribute):
    """The function replaces the attribute, and is given the real one first."""

    def replace_it(function):
        real = getattr(owner, attribute)
        if function.__name__ in os.environ["PLANTED"].split():
            setattr(owner, attribute, lambda *args, **kwargs: function(real, *args, **kwargs))

    return replace_it


@plant(Programs, "_run")
async def program_may_catch_a_call_that_possibly_ran(real, programs, program, call, ended):
    for inner in call.inner:
        inner.possibly_ran = False
    await real(programs, program, call, ended)


@plant(Receipts, "__init__")
def receipts_of_the_last_worker_not_read(real, receipts, journal):
    real(receipts, journal)
    receipts._streams.clear()


@plant(merges, "_merge_one")
async def second_sub_task_not_merged(real, merger, child, task):
    if task.text.endswith("bottom"):
        return {}
    return await real(merger, child, task)


@plant(calls, "tool_policy")
def tools_of_a_graph_all_safe(real, name, safe):
    return Policy("safe")


@plant(WorldSaver, "aput_writes")
async def writes_of_a_node_not_stored(real, *args, **kwargs):
    pass


@plant(WorldStore, "aput")
async def put_acknowledged_before_it_is_stored(real, store, namespace, *args):
    async def put_late():
        await pass_point(namespace[0], 0)
        await real(store, namespace, *args)

    _late_puts.append(asyncio.create_task(put_late()))


@plant(threads, "_send")
async def message_sent_again_is_a_new_turn(real, session, message):
    return await real(session, replace(message, id=uuid.uuid4().hex))


@plant(threads.Thread, "to_resume")
async def turn_that_has_ended_not_resumed(real, thread, turns):
    return await real(thread, [turn for turn in turns if turn.is_open])


@plant(ag_ui_events, "_messages")
def snapshot_lacks_the_last_message(real, view, grant):
    return list(real(view, grant))[:-1]


@plant(mcp_calls.Calls, "_checked")
def idempotency_key_ignored(real, self, key):
    return uuid.uuid4().hex


if __name__ == "__main__":
    app.main()
