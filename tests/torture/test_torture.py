import math

import pytest

from conformance.servers import running
from harness import Limit
from tests.torture.app import RATE, RUNNING
from tests.torture.storage import BACKENDS, CLUSTERS, faults_of
from tests.torture.torture import TURNS, torture
from tests.torture.verdict import judge, judge_limits

OVER_RUNNING, OVER_RATE = "tenants over their running limit", "windows over the rate limit"


def marked(backend):
    if backend in CLUSTERS:
        return pytest.param(backend, marks=[pytest.mark.repeated, pytest.mark.timeout(400)])
    return backend


@pytest.mark.slow
@pytest.mark.parametrize("backend", [marked(backend) for backend in BACKENDS])
async def test_the_guarantees_hold_under_real_faults(backend, tmp_path):
    report = await torture(backend, tmp_path, 60, seed=1, enter_server=running)
    assert report.violations == {}
    assert report.figures["acknowledged messages"] == 60 * TURNS
    assert report.figures["most turns of a tenant at once"] == RUNNING.running
    # On a busy machine the calls of a full window begin too far apart to be seen in one.
    assert RATE.requests / 2 < report.figures["most limited model calls in a window"]
    assert set(+report.faults) == faults_of(backend)
    if backend in CLUSTERS:
        assert report.figures["shards that hold data"] == report.faults["shard killed"] > 1


@pytest.mark.slow
async def test_it_catches_an_engine_that_repeats_never_calls(tmp_path):
    report = await torture("local", tmp_path, 60, seed=1, app="tests.torture.forgetful_app")
    assert list(report.violations) == ["`never` effects twice"]


@pytest.mark.slow
async def test_it_catches_an_engine_that_ignores_limits(tmp_path):
    """This also shows that the work is enough to exceed both limits."""
    report = await torture("local", tmp_path, 60, seed=1, app="tests.torture.greedy_app")
    assert list(report.violations) == [OVER_RUNNING, OVER_RATE]


def model(answer):
    return {"name": "model", "message": "m", "answer": answer}


NEVER = {"name": "never", "message": "m"}
CLEAN = {
    "effects": [
        model("m/plan#2"),
        {"name": "finished", "answer": "m/plan#2"},
        {"name": "safe", "message": "m", "key": "k"},
        {"name": "safe", "message": "m", "key": "k"},
        model("m/plan#1"),
        model("m/reply#1"),
        NEVER,
    ],
    "acknowledged": ["m"],
    "replies": {"m": "m/reply#1 charged"},
    "stranded": [],
}


def also(effect):
    return {"effects": [*CLEAN["effects"], effect]}


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, None),
        ({"acknowledged": ["m", "other"]}, "acknowledged messages lost"),
        ({"replies": {}}, "acknowledged messages lost"),
        (also(NEVER), "`never` effects twice"),
        ({"effects": CLEAN["effects"][:-1]}, "results with no effect"),
        (also({"name": "safe", "message": "m", "key": "other"}), "`safe` calls with two keys"),
        (also(model("m/plan#3")), "finished model calls repeated"),
        (also(model("m/plan#2")), "finished model calls repeated"),
        (also(model("m/reply#2")), "finished model calls repeated"),
        ({"stranded": ["s"]}, "runs stranded"),
    ],
)
def test_the_verdict_names_each_breach_and_nothing_else(change, broken):
    assert [name for name, found in judge(**CLEAN | change).items() if found] == (
        [broken] if broken else []
    )


def body(session, began, ended, *, pid=1, tenant="acme", kind="safe"):
    same = {"pid": pid, "body": f"{session} {began}"}
    begin = {"name": "begin", "session": session, "kind": kind, "tenant": tenant, "at": began}
    return [begin | same] + [{"name": "end", "at": ended} | same] * (ended is not None)


def requests(*times, **options):
    return [each for at in times for each in body("a", at, at + 0.01, kind="model", **options)]


@pytest.mark.parametrize(
    ("effects", "absences", "broken"),
    [
        (body("a", 0, 2) + body("b", 2, 3), [], None),
        (body("a", 0, 2) + body("b", 1, 3, pid=2), [], OVER_RUNNING),
        (body("a", 0, 2) + body("a", 1, 3), [], None),
        (body("a", 0, 2) + body("b", 1, 3, tenant="bolt"), [], None),
        (body("a", 0, 2, tenant=None) + body("b", 1, 3, tenant=None), [], None),
        (body("a", 0, None) + body("b", 2, 3, pid=2), [], OVER_RUNNING),
        (body("a", 0, None) + body("b", 2, 3, pid=2), [(1, 1, math.inf)], None),
        (body("a", 0, None) + body("b", 2, 3, pid=2), [(1, 2.5, math.inf)], OVER_RUNNING),
        (body("a", 0, 5) + body("b", 3, 6, pid=2), [(1, 1, 4)], None),
        (body("a", 0, 5) + body("b", 3, 6, pid=2), [(3, 1, 4)], OVER_RUNNING),
        (body("a", 4.1, 5) + body("b", 3, 6, pid=2), [(1, 1, 4)], None),
        (body("a", 4.5, 5) + body("b", 3, 6, pid=2), [(1, 1, 4)], OVER_RUNNING),
        (requests(0, 0.5, 1, 1.5), [], None),
        (requests(0, 0.75, 1.25, 1.5), [], OVER_RATE),
        (requests(0, 0.5) + requests(0.75, pid=2, tenant="bolt"), [], OVER_RATE),
        (requests(0, 0.5) + requests(0.75, pid=2), [(2, 0, 0.7)], None),
        (requests(0, 0.25, 0.5, tenant=None), [], None),
    ],
)
def test_the_verdict_on_limits_excuses_only_absent_workers(effects, absences, broken):
    offenders, _ = judge_limits(effects, absences, Limit(running=1), Limit(requests=2, per=1))
    assert [name for name, found in offenders.items() if found] == ([broken] if broken else [])
