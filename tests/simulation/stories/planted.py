"""Bugs to plant in the features, each with the story and the promise that must show it."""

from collections import defaultdict
from dataclasses import replace

from harness import memory
from harness.agents import fold, subtasks, tools
from harness.agents.fold import SessionFold
from harness.agents.held_session import HeldSession
from harness.agents.tool_calls import ToolCalls
from harness.client import branching, damage, retention, session, webhooks
from harness.log import envelope
from harness.log.codec import pack, unpack
from harness.runs.shared_log import SharedLog
from harness.runs.tracking import TrackedRun
from harness.worker.unblocking import Unblocker
from harness.workflows.inputs import Inputs
from tests.simulation import planted
from tests.simulation.trace import Promise

STORY_BUGS = defaultdict(dict)
"""By story and name: the promise, and a function that gives the patch."""


def bug(story, promise, owner, attribute):
    return planted.bug(promise, owner, attribute, STORY_BUGS[story])


# Composition


@bug("composition", Promise.CHILD, subtasks, "_start")
async def workflow_started_again_by_the_next_worker(real, journal, id, definition, *args):
    if definition.startswith("workflow:"):
        id = f"{id}-{journal.held.lease.token}"
    return await real(journal, id, definition, *args)


@bug("composition", Promise.CHILD, subtasks, "_start")
async def agent_started_again_by_the_next_worker(real, journal, id, definition, *args):
    if definition.startswith("agent:"):
        id = f"{id}-{journal.held.lease.token}"
    return await real(journal, id, definition, *args)


@bug("composition", Promise.CHILD, fold, "_result_of_workflow")
def result_of_a_child_dropped(real, call, value):
    return real(call, pack(""))


@bug("composition", Promise.HANDOFF, fold, "_leave_parent")
def branch_forgets_the_handoff(real, state):
    real(state)
    state.handed_to = state.handed_from = None


@bug("composition", Promise.HANDOFF, SessionFold, "dump")
def snapshot_forgets_the_handoff(real, self, state):
    return real(self, replace(state, handed_to=None, handed_from=None))


@bug("composition", Promise.APPROVAL, ToolCalls, "_take_edits")
def edits_of_the_approver_ignored(real, self, id, call, tool, edits):
    return True


@bug("composition", Promise.PREDICATE, tools, "_has_raised")
def predicate_that_raises_lets_the_call_through(real, tool):
    return False


@bug("composition", Promise.PREDICATE, tools, "asks_for_approval")
def predicate_with_no_answer_lets_the_call_through(real, tool, answer):
    return bool(answer())


@bug("composition", Promise.CONTEXT, subtasks, "deliver")
async def child_gets_no_message_context(real, storage, child, key, task):
    return await real(storage, child, key, replace(task, context=None))


@bug("composition", Promise.CARRIED, HeldSession, "inheritance")
def child_gets_no_variables(real, self):
    return None


@bug("composition", Promise.MEMORY, memory.Notes, "_execute")
async def note_written_again_after_a_crash(real, notes, command):
    notes._caller = None
    await real(notes, command)


@bug("composition", Promise.MEMORY, memory.Notes, "__init__")
def tenants_share_their_notes(real, notes, owner, storage, labels, caller):
    real(notes, owner, storage, {"tenant": "all"}, caller)


@bug("composition", Promise.FALLBACK, fold, "_model_ended")
def turn_goes_back_to_the_failed_model(real, state, turn, outcome):
    real(state, turn, outcome)
    if turn.failure is None:
        turn.fallbacks = 0


@bug("composition", Promise.BRANCH, session, "find_turn")
async def branch_keeps_the_replaced_message(real, *args):
    message, point = await real(*args)
    return message, replace(point, seq=point.seq + 1)


@bug("composition", Promise.BRANCH, session, "create_branch")
async def repeated_edit_makes_another_branch(real, storage, root, replaced, turn_id, point):
    latest = [root, *await branching.branches_of(storage, root)][-1]
    return await real(storage, root, latest, turn_id, point)


# Webhooks, values and shared logs


@bug("webhooks", Promise.WEBHOOK, TrackedRun, "send")
async def redelivery_taken_as_new(real, tracked, key, *args):
    return await real(tracked, tracked.storage.ids(), *args)


@bug("webhooks", Promise.WEBHOOK, webhooks, "_run_that_signed")
async def signature_not_checked(real, storage, claimed, token):
    return await storage.runs.get(claimed.run_id)


@bug("values", Promise.CLASSES, Inputs, "decode")
def replay_gives_plain_data(real, inputs, key, tree, classes):
    if inputs._is_past():
        return unpack(tree)
    return real(inputs, key, tree, classes)


@bug("values", Promise.CLASSES, Inputs, "decode")
def replay_runs_validators_again(real, inputs, key, tree, classes):
    value = real(inputs, key, tree, classes)
    if inputs._is_past() and hasattr(value, "model_dump"):
        return value.model_validate(value.model_dump())
    return value


@bug("shared-logs", Promise.SHARED_LOG, SharedLog, "append")
async def loser_of_a_race_told_that_it_won(real, log, position, payload):
    await real(log, position, payload)
    return True


@bug("shared-logs", Promise.SHARED_LOG, SharedLog, "discard")
async def one_entry_too_many_discarded(real, log, until, wait):
    return await real(log, min(until + 1, log.length), wait=wait)


# Damage, retention and deploys


@bug("damage", Promise.DAMAGE, envelope, "crc32")
def checksum_covers_only_the_length(real, data):
    return len(data)


@bug("damage", Promise.DAMAGE_FOUND, damage, "_check_inbox")
async def search_for_damage_skips_the_inbox(real, storage, run):
    pass


@bug("retention", Promise.KEPT, retention, "_has_expired")
def age_counted_from_the_creation(real, run, before):
    return real(replace(run, updated_at=run.created_at), before)


@bug("retention", Promise.KEPT, retention, "is_open")
def waiting_run_taken_to_be_over(real, run):
    return run.status != "waiting" and real(run)


@bug("retention", Promise.MESSAGE_KEPT, retention, "_fence_senders")
async def senders_not_fenced(real, *args):
    return None


@bug("retention", Promise.MESSAGE_KEPT, TrackedRun, "_check_kept")
async def sender_does_not_look_for_the_fence(real, tracked):
    pass


@bug("retention", Promise.PRUNED, retention, "_has_expired")
def half_deleted_run_left(real, run, before):
    return not run.definition.startswith(retention.DELETING) and real(run, before)


@bug("deploy", Promise.UNBLOCKED, Unblocker, "wake_untried")
async def blocked_runs_sought_only_at_the_start(real, unblocker):
    if unblocker._is_first:
        await real(unblocker)
