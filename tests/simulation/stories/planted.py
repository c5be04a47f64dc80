"""Bugs to plant in the features, each with the story and the promise that must show it."""

import asyncio
import json
import math
from collections import Counter, defaultdict
from dataclasses import replace

from harness import memory, schedules, telemetry
from harness.agents import chunks, content, fold, subtasks, tools
from harness.agents.fold import SessionFold
from harness.agents.held_session import HeldSession
from harness.agents.model_loop import ModelLoop
from harness.agents.tool_calls import ToolCalls
from harness.client import branching, damage, retention, session, webhooks
from harness.cron import Cron
from harness.engine import folding
from harness.engine.gate import Gate
from harness.engine.writer import LogWriter
from harness.flow import store as ledger_store
from harness.flow.ledger import Ledger
from harness.flow.store import LedgerStore
from harness.log import envelope
from harness.log.codec import pack, unpack
from harness.log.events import Input
from harness.runs import encryption, erasure
from harness.runs.labels import BRANCH_OF
from harness.runs.ledger_run import LEDGER_ID
from harness.runs.lifecycle import COPYING
from harness.runs.shared_log import SharedLog
from harness.runs.tracking import TrackedRun
from harness.transfer import into_world, out_of_world
from harness.worker.admission import Admission
from harness.worker.unblocking import Unblocker
from harness.workflows.inputs import Inputs
from harness.workspace.content import ContentReader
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


@bug("damaged-streams", Promise.DAMAGE, chunks, "unseal")
def chunk_read_without_its_checksum(real, payload):
    return json.loads(payload[2:])


@bug("damaged-streams", Promise.DAMAGE, ContentReader, "_load")
async def file_not_checked_against_its_hash(real, reader, shas):
    found = {}
    for sha in shas:
        generation, position = reader._places[sha]
        uid = await reader._uid_of(generation)
        page = await reader._storage.streams.read(uid, "files", position - 1, 1)
        found[sha] = envelope.unseal_content(page.chunks[0].payload)
    return found


@bug("damaged-streams", Promise.DAMAGE_FOUND, damage, "_check_stream")
async def search_for_damage_skips_the_chunks(real, *args):
    pass


@bug("damaged-streams", Promise.DAMAGE_FOUND, damage, "_check_files")
async def search_for_damage_skips_the_files(real, *args):
    pass


@bug("damaged-ledger", Promise.DAMAGE, ledger_store, "unseal")
def ledger_read_without_its_checksum(real, payload):
    return json.loads(payload[2:])


@bug("damaged-ledger", Promise.DAMAGE_FOUND, damage, "_check_run")
async def search_for_damage_skips_the_ledger(real, storage, run):
    if run.id != LEDGER_ID:
        await real(storage, run)


@bug("damaged-ledger", Promise.NOT_STRANDED, retention, "wake")
async def deleted_ledger_wakes_nobody(real, storage, id, outwait):
    pass


@bug("related-retention", Promise.KEPT, retention, "_has_expired")
def branch_pruned_by_its_own_age(real, run, before):
    return real(run, before) or (BRANCH_OF in run.labels and run.created_at < before)


@bug("related-retention", Promise.KEPT, retention, "_prune_together")
async def use_of_a_branch_does_not_keep_its_session(real, storage, runs, before):
    await real(storage, runs, storage.now() + 1)


@bug("related-retention", Promise.KEPT, retention, "is_under")
def subtask_pruned_while_its_owner_waits(real, run, owner):
    return False


@bug("related-retention", Promise.PRUNED, erasure, "erase_subtasks")
async def branch_outlives_its_session(real, storage, labels):
    pass


@bug("related-retention", Promise.FORKS, folding, "lineage")
async def fork_forgets_a_deleted_parent(real, storage, run, until):
    async for log, last_seq in real(storage, run, until):
        if log is run or not log.deleted:
            yield log, last_seq


# Limits and clocks


@bug("changed-limits", Promise.RATE, Gate, "take_start")
def one_ticket_starts_any_number_of_turns(real, gate):
    gate._has_used_start = False
    return real(gate)


@bug("changed-limits", Promise.NEW_CAP, Admission, "_other_caps")
def ledger_keeps_the_old_cap(real, admission):
    return [rule for rule in real(admission) if rule.per_ms < 86_400_000]


@bug("changed-limits", Promise.NEW_CAP, Ledger, "declare")
def new_cap_starts_a_new_count(real, ledger, rule):
    real(ledger, rule)
    for (id, _), meter in ledger._meters.items():
        if id == rule.id and rule.per_ms == 86_400_000:
            meter.expire(math.inf)


@bug("changed-limits", Promise.NEW_CAP, Admission, "_drop_removed_limits")
def runs_wait_for_a_limit_that_is_gone(real, admission, ledger):
    pass


@bug("skew", Promise.RATE, LedgerStore, "lock")
async def limits_counted_by_the_workers_clock(real, store, lease_ms):
    claim = await real(store, lease_ms)
    if claim is not None:
        store.ledger.advance(store._storage.now())
    return claim


@bug("skew", Promise.CLOCKS, LogWriter, "add")
def log_stamped_with_a_clock_that_is_behind(real, log, record, **options):
    log.time = 0
    real(log, record, **options)


@bug("skew", Promise.FREE_WAITING, LogWriter, "_release_for")
def wake_up_set_by_the_clock_of_storage(real, log, due, seen):
    release = real(log, due, seen)
    if due is None:
        return release
    true_now = int(asyncio.get_running_loop().clock() * 1000)
    return replace(release, delay_ms=max(0, due - true_now))


# Documents, encryption and telemetry


@bug("documents", Promise.ATTACHMENT, content, "_files")
def file_decoded_as_text(real, stored):
    files = real(stored)
    return tuple(replace(file, data=file.data.decode(errors="ignore").encode()) for file in files)


@bug("documents", Promise.OUTPUT, ModelLoop, "_judge_answer")
async def corrections_counted_anew_by_each_worker(real, loop, turn):
    counted = vars(loop).setdefault("corrections", Counter())
    turn.corrections = counted[turn.id]
    counted[turn.id] += 1
    await real(loop, turn)


@bug("encryption", Promise.SECRET, encryption._Streams, "append")
async def chunks_not_encrypted(real, streams, *args):
    await streams._world.streams.append(*args)


@bug("encryption", Promise.NO_ERRORS, encryption._Keys, "lock")
def repeated_write_has_another_nonce(real, keys, payload, *place):
    return real(keys, payload, *place, asyncio.get_running_loop().time())


@bug("telemetry", Promise.SPANS, telemetry._Spans, "begin")
def next_worker_starts_a_new_trace(real, spans, stored_ids):
    return real(spans, None)


@bug("telemetry", Promise.METRICS, telemetry._Spans, "_describe_usage")
def tokens_of_a_repeated_call_not_counted(real, spans, span, call, usage):
    if span.attributes["durable_world.attempt"] == 1:
        real(spans, span, call, usage)


# Schedules and moves


@bug("schedules", Promise.TICKS, schedules, "deliver")
async def tick_sent_again_after_a_crash(real, storage, run, key, record):
    if isinstance(record, Input):
        key = record.turn = storage.ids()
    return await real(storage, run, key, record)


@bug("schedules", Promise.TICKS, Cron, "_instants")
def fixed_time_fires_in_both_hours(real, cron, wall):
    first, second = cron._readings(wall)
    if first < second:
        return [first, second]
    return real(cron, wall)


@bug("schedules", Promise.TICKS, Cron, "latest_tick")
def missed_ticks_all_fire(real, cron, tick, now):
    return tick


@bug("moving", Promise.ONE_WORLD, into_world, "NewRun")
def copy_is_live_from_the_start(real, id, definition, *args, **options):
    return real(id, definition.removeprefix(COPYING), *args, **options)


@bug("moving", Promise.MOVED, out_of_world, "read_unacknowledged")
async def late_messages_not_forwarded(real, storage, run):
    return []


@bug("moving", Promise.MOVED, out_of_world._Stager, "_stage_live")
async def run_waits_in_a_queue_that_did_not_move(real, stager, run):
    stager.wakes_open_runs = False
    await real(stager, run)


@bug("moving", Promise.MOVED, erasure, "subtasks_of")
async def subtasks_stay_behind(real, storage, run):
    return []
