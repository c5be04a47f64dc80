"""The crash comparison counts what its record holds, and notices a broken guarantee."""

import pytest

from benchmarks.crashes import report
from benchmarks.crashes.cases import CASES
from benchmarks.crashes.counting import Counts, count
from benchmarks.crashes.record import Record
from benchmarks.crashes.setups import SETUPS

NEVER, SAFE, PEER = SETUPS[:3]
NO_CRASH, CRASH = CASES[:2]


@pytest.fixture
def record(tmp_path):
    """A refund that happened three times under two keys, and no mail or restocking."""
    record = Record(tmp_path / "record")
    record.add("effect", name="reserve", key="a")
    for key in "bbc":
        record.add("effect", name="refund", key=key)
    return record


def test_a_missing_effect_is_lost_unless_it_was_reported(record):
    record.add("end", state="finished", in_doubt=["reserve", "mail"])
    assert count(record) == Counts(
        repeated=2, repeated_despite_key=1, lost=1, in_doubt=2, in_doubt_undone=1, finished=1
    )


def test_a_run_that_says_it_stopped_loses_nothing(record):
    record.add("end", state="stopped", in_doubt=[])
    assert count(record) == Counts(repeated=2, repeated_despite_key=1, stopped=1)


def test_a_run_that_never_ends_loses_its_missing_effects(record):
    assert count(record) == Counts(repeated=2, repeated_despite_key=1, lost=2, stuck=1)


@pytest.mark.parametrize(
    ("setup", "case", "counts", "wrong"),
    [
        (NEVER, CRASH, Counts(in_doubt=1, finished=1), False),
        (NEVER, CRASH, Counts(repeated=1, finished=1), True),
        (NEVER, CRASH, Counts(lost=1, finished=1), True),
        (NEVER, CRASH, Counts(stopped=1), True),
        (SAFE, CRASH, Counts(repeated=1, finished=1), False),
        (SAFE, CRASH, Counts(repeated=1, repeated_despite_key=1, finished=1), True),
        (SAFE, CRASH, Counts(in_doubt=1, finished=1), True),
        (PEER, CRASH, Counts(repeated=1, finished=1), False),
        (PEER, NO_CRASH, Counts(repeated=1, finished=1), True),
    ],
)
def test_which_outcomes_fail_the_comparison(setup, case, counts, wrong):
    assert report.is_wrong(report.Result(setup, case, counts)) is wrong


def test_the_tables_show_rounds_that_differ():
    rounds = [Counts(finished=1), Counts(repeated=2, finished=1), Counts(finished=1)]
    results = [report.Result(PEER, CRASH, counts) for counts in rounds]
    assert "| ok in 2 of 3; 2 repeated in 1 of 3 |" in report.by_case(results, [PEER], [CRASH])
    assert "| DBOS | 2 | 0 | 0 | 0 | 0 | 3 of 3 |" in report.totals(results, [PEER])
