import pytest

from conformance.servers import running
from tests.torture.features.verdict import judge, kind_of
from tests.torture.features.waves import torture_features
from tests.torture.storage import BACKENDS, SERVERS

WITH_TRANSACTIONS = ("postgres", "sqlite")
IN_CI = ("postgres", "local")
TWICE = "`never` effect twice"

BUGS = {
    "program_may_catch_a_call_that_possibly_ran": [("codemode-0-1", TWICE)],
    "receipts_of_the_last_worker_not_read": [("transaction-0-0", "rows lost or repeated")],
    "second_sub_task_not_merged": [("workspace-0-0", "edits lost or repeated")],
    "tools_of_a_graph_all_safe": [("graph-0-1", TWICE)],
    "writes_of_a_node_not_stored": [("saver-0-0", "saved node run again")],
    "put_acknowledged_before_it_is_stored": [("saver-0-0", "acknowledged item lost")],
    "message_sent_again_is_a_new_turn": [("ai-sdk-0-0", TWICE), ("ag-ui-0-0", TWICE)],
    "turn_that_has_ended_not_resumed": [("ai-sdk-0-0", "another result when asked again")],
    "snapshot_lacks_the_last_message": [("ag-ui-0-0", "text that no attempt gave")],
    "idempotency_key_ignored": [("mcp-0-0", TWICE)],
}
"""For each bug of `planted_app`, the jobs that stop in its way, and the check that each breaks."""


def marked(backend):
    if backend in IN_CI:
        return backend
    return pytest.param(backend, marks=pytest.mark.repeated)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [marked(backend) for backend in BACKENDS])
async def test_the_features_hold_under_real_faults(backend, tmp_path):
    faults = {"SIGKILL", "SIGSTOP past the lease"}
    waves = 3
    if backend in SERVERS:
        faults |= {"database killed", "connections cut", "replies swallowed"}
        waves = 5
    report = await torture_features(backend, tmp_path, waves, seed=1, enter_server=running)
    assert report.violations == {}
    assert set(+report.faults) == faults
    assert report.figures["jobs"] == waves * 3 * (7 + (backend in WITH_TRANSACTIONS))
    assert report.figures["`never` calls possibly ran"] >= 5
    assert report.figures["requests sent again"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(list(BUGS), id="all"),
        *(pytest.param([name], id=name, marks=pytest.mark.repeated) for name in BUGS),
    ],
)
async def test_it_catches_the_bugs_that_are_planted_in_the_features(names, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", " ".join(names))
    app = "tests.torture.features.planted_app"
    report = await torture_features("sqlite", tmp_path, 1, seed=1, app=app)
    for name in names:
        for job, check in BUGS[name]:
            assert job in report.offenders[f"{kind_of(job)}: {check}"], name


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
    offenders = judge(effects, {"saver-0-0": outcome})
    broken = [check for check, jobs in offenders.items() if jobs]
    assert broken == ["saver: saved node run again"] * is_broken
