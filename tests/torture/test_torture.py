import pytest

from conformance.servers import running
from tests.torture.storage import BACKENDS, SERVERS
from tests.torture.torture import TURNS, torture
from tests.torture.verdict import judge


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
async def test_the_guarantees_hold_under_real_faults(backend, tmp_path):
    report = await torture(backend, tmp_path, 60, seed=1, enter_server=running)
    assert report.violations == {}
    assert report.figures["acknowledged messages"] == 60 * TURNS
    expected = {"SIGKILL", "SIGSTOP past the lease"}
    if backend in SERVERS:
        expected |= {"database killed", "connections cut", "replies swallowed"}
    assert set(+report.faults) == expected


@pytest.mark.slow
async def test_it_catches_an_engine_that_repeats_never_calls(tmp_path):
    report = await torture("local", tmp_path, 60, seed=1, app="tests.torture.forgetful_app")
    assert list(report.violations) == ["`never` effects twice"]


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
