import pytest

from conformance.servers import running
from tests.torture.features import jobs
from tests.torture.features.effects import kind_of
from tests.torture.features.verdict import judge
from tests.torture.features.waves import torture_features
from tests.torture.storage import BACKENDS, CLUSTERS, faults_of

TWICE = "`never` effect twice"
OTHER_FILES = "files that do not fit the results"

BUGS = {
    "program_may_catch_a_call_that_possibly_ran": [("codemode-0-1", TWICE)],
    "receipts_of_the_last_worker_not_read": [("transaction-0-0", "rows lost or repeated")],
    "start_commits_by_itself": [("joined-start-0-0", "run with no row")],
    "second_sub_task_not_merged": [("workspace-0-0", "edits lost or repeated")],
    "conflict_settled_unasked": [
        ("conflict-0-0", "conflict not held whole"),
        ("conflict-0-0", "edits lost or repeated"),
    ],
    "patch_lacks_new_files": [("conflict-0-0", "patch gives other files")],
    "commands_of_a_sandbox_safe": [("sandbox-0-1", TWICE)],
    "set_up_runs_only_on_the_first_worker": [("sandbox-0-0", "a command saw other files")],
    "second_change_to_a_file_not_noticed": [("sandbox-0-0", OTHER_FILES)],
    "tools_of_a_graph_all_safe": [("graph-0-1", TWICE), ("interrupt-0-1", TWICE)],
    "denied_interrupt_resumed_as_approved": [
        ("interrupt-0-0", "resumed with an answer that nobody gave")
    ],
    "interrupt_answered_only_for_the_worker_that_asked": [("interrupt-0-0", "not asked once each")],
    "writes_of_a_node_not_stored": [("saver-0-0", "saved node run again")],
    "put_acknowledged_before_it_is_stored": [("saver-0-0", "acknowledged item lost")],
    "message_sent_again_is_a_new_turn": [("ai-sdk-0-0", TWICE), ("ag-ui-0-0", TWICE)],
    "turn_that_has_ended_not_resumed": [("ai-sdk-0-0", "another result when asked again")],
    "snapshot_lacks_the_last_message": [("ag-ui-0-0", "text that no attempt gave")],
    "idempotency_key_ignored": [("mcp-0-0", TWICE)],
    "signature_not_checked": [("webhook-0-0", "bad signature not refused")],
    "redelivery_is_a_new_delivery": [("webhook-0-1", "deliveries lost or repeated")],
    "blocking_start_drops_its_id": [("sync-start-0-0", TWICE)],
    "blocking_send_drops_its_key": [("sync-send-0-0", TWICE)],
    "command_drops_its_id": [("cli-start-0-0", TWICE)],
    "command_drops_its_key": [("cli-send-0-0", TWICE)],
    "tools_of_an_mcp_server_all_safe": [("mcp-tool-0-1", TWICE)],
    "tools_of_pydantic_ai_all_safe": [("pydantic-ai-0-1", TWICE)],
    "tools_of_openai_agents_all_safe": [("openai-agents-0-1", TWICE)],
    "files_that_a_program_changed_not_stored": [("pi-0-0", OTHER_FILES)],
    "each_worker_begins_a_new_trace": [("telemetry-0-0", "not one trace")],
    "model_call_that_is_made_again_not_measured": [("telemetry-0-0", "model calls miscounted")],
}
"""For each bug of `bugs`, the jobs that stop in its way, and the check that each breaks."""


def kinds_for(names):
    return sorted({kind_of(job) for name in names for job, _ in BUGS[name]})


def test_every_kind_of_job_has_a_planted_bug():
    assert kinds_for(BUGS) == sorted(jobs.KINDS)


WAVES = {"local": 3, "sqlite": 3, "mongodb-cluster": 6, "redis-cluster": 6}
"""Enough for each fault to strike once. Five are enough for a single server."""


def in_full(backend):
    waves = WAVES.get(backend, 5)
    return pytest.param(backend, jobs.KINDS, waves, id=backend, marks=pytest.mark.repeated)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("backend", "kinds", "waves"),
    [
        pytest.param("postgres", jobs.LIGHT, 5, id="postgres-light"),
        pytest.param("local", jobs.KINDS, 1, id="local-one-wave"),
        *map(in_full, BACKENDS),
    ],
)
async def test_the_features_hold_under_real_faults(backend, kinds, waves, tmp_path):
    report = await torture_features(backend, tmp_path, waves, 1, kinds=kinds, enter_server=running)
    assert report.violations == {}
    faults = {"SIGKILL"}
    if waves > 1:
        faults = faults_of(backend)
    assert set(+report.faults) == faults
    each_point = waves * len(jobs.load(kinds, backend))
    assert report.figures["jobs"] == 3 * each_point
    # On a busy machine, a lost lease can take a job past its point.
    assert report.figures["jobs that stopped at their points"] > each_point
    assert report.figures["`never` calls possibly ran"] >= 3
    if backend in CLUSTERS:
        assert report.figures["shards that hold data"] == report.faults["shard killed"] > 1
    if "mcp" in kinds:
        assert report.figures["requests sent again"] >= 6


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(list(BUGS), id="all"),
        *(pytest.param([name], id=name, marks=pytest.mark.repeated) for name in BUGS),
    ],
)
async def test_it_catches_the_bugs_that_are_planted_in_the_features(names, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", " ".join(names))
    kinds = kinds_for(names)
    report = await torture_features("postgres", tmp_path, 1, 1, kinds=kinds, enter_server=running)
    for name in names:
        for job, check in BUGS[name]:
            assert job in report.offenders[f"{kind_of(job)}: {check}"], (name, report.violations)


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_code_that_hangs_is_blocked_alone_although_it_outlasts_its_lease(tmp_path):
    report = await torture_features("local", tmp_path, 2, 1, kinds=["hang"])
    assert report.violations == {}
    assert report.figures["jobs"] == 6


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_it_catches_the_bug_that_is_planted_in_the_watchdog(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "interruption_taken_for_an_error_of_the_code")
    report = await torture_features("local", tmp_path, 1, 1, kinds=["hang"])
    assert report.violations == {"hang: failed or stranded": ["hang-0-0"]}


def node(name, attempt, what="node"):
    return {"name": what, "job": "saver-0-0", "node": name, "attempt": attempt}


@pytest.mark.parametrize(
    ("effects", "is_broken"),
    [
        ([node("first", 1), node("first", 2)], False),
        ([node("first", 1, "saved"), node("first", 2)], True),
        ([node("first", 2), node("quick", 1, "saved"), node("quick", 2)], False),
    ],
)
def test_a_node_may_run_again_only_if_unsaved_or_beside_a_paused_worker(effects, is_broken):
    outcome = {"result": ["first", "quick", "slow", "last"], "items": []}
    offenders = judge(jobs.load(["saver"]), effects, {"saver-0-0": outcome})
    broken = [check for check, found in offenders.items() if found]
    assert broken == ["saver: saved node run again"] * is_broken
