import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.planted import BUGS
from tests.simulation.simulation import CORE, simulate
from tests.simulation.stories import STORIES
from tests.simulation.stories.planted import STORY_BUGS
from tests.simulation.trace import Promise

FAULTS = {"crash", "pause", "restart", "outage", "long outage", "dropped hint"}
FAULTS |= {"lost request", "lost reply", "slow request", "slow reply", "late request"}
EVENTS = {
    "possibly_ran",
    "verified",
    "abandoned",
    "steered",
    "cancel_requested",
    "compaction_started",
    "snapshot",
}
EVENTS |= {
    "continued_as_new",
    "delegated",
    "replied",
    "answered",
    "signal",
    "timer",
    "decided",
    "projected",
    "handed_back",
    "blocked",
    "debounced",
}
LIMITS = {"seed with limits", "seed without limits", "scene backlog", "scene dead hog"}
LIMITS |= {"starts reached", "requests reached", "tokens reached", "budget reached"}
LIMITS |= {"budget refusal", "ledger rewrite", "singleton start", "poisoning", "erasure"}
REACHED = {
    "composition": {"spawned", "handed_off", "edited", "fell_back", "edit", "note written"}
    | {"result of errand", "result of helper", "possibly_ran"},
    "webhooks": {"redelivery", "webhook refused"},
    "values": {"value shown"},
    "shared-logs": {"lost race", "writer killed"},
    "damage": {"damaged event", "damaged message", "blocked"},
    "retention": {"pruned", "message during a deletion", "message refused"},
    "deploy": {"blocked"},
    "damaged-streams": {"damaged turn", "damaged files", "stream refused", "file refused"},
    "damaged-ledger": {"damaged ledger", "ledger refused"},
    "related-retention": {"pruned", "branch", "turn of an orphan", "results of sub-tasks"},
    "changed-limits": {"turns reached", "cap raised", "cap lowered", "cap removed"},
    "skew": {"starts reached", "timer"},
    "documents": {"corrected", "invalid output"},
    "encryption": {"key a", "key b"},
    "telemetry": {"span after a takeover"},
    "schedules": {"ticked", "skipped hour", "repeated hour"},
    "moving": {"moved", "mover killed", "late message", "delegated"},
}
"""What the seeds of each story must come to, or its checks would have nothing to judge."""
WITH_MORE_SEEDS = {"composition", "webhooks", "values", "shared-logs"}
WITH_MORE_SEEDS |= {"damage", "retention", "deploy"}
PLANTED = {CORE: BUGS, **STORY_BUGS}


def command(*arguments, hash_seed="0"):
    return subprocess.run(
        [sys.executable, "-m", "tests.simulation", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()


def test_the_quick_seeds_meet_every_fault_and_keep_every_promise():
    counts = Counter()
    for seed in range(100):
        report = simulate(seed)
        assert report.violation is None, f"See: python -m tests.simulation --seed {seed}"
        counts += report.counts
    assert not (FAULTS | EVENTS | LIMITS) - set(counts)


@pytest.mark.parametrize("story", STORIES)
@pytest.mark.parametrize("part", ["first", pytest.param("further", marks=pytest.mark.slow)])
def test_a_story_reaches_its_features_and_keeps_every_promise(story, part):
    seeds = range(12)
    if part == "further" and story in WITH_MORE_SEEDS:
        seeds = range(12, 100)
    elif part == "further":
        seeds = range(12, 30)
    counts = Counter()
    for seed in seeds:
        report = simulate(seed, story)
        assert report.violation is None, (
            f"See: python -m tests.simulation --story {story} --seed {seed}"
        )
        counts += report.counts
    assert not (REACHED[story] | {"crash", "pause", "lost reply"}) - set(counts)


def test_a_seed_of_any_story_gives_the_same_trace_in_another_process():
    stories = [CORE, *STORIES]
    here = [f"seed 1, digest {simulate(1, story).trace.digest()}" for story in stories]
    there = command("--seeds", "1", "--from", "1", "--digests", hash_seed="1")
    assert [line for line in there if "digest" in line] == here


def test_a_seed_gives_the_same_trace_in_any_process_and_after_any_other():
    here = [f"seed {seed}, digest {simulate(seed).trace.digest()}" for seed in reversed(range(10))][
        ::-1
    ]
    core = "--story", CORE, "--digests", "--seeds"
    assert len({line.split()[-1] for line in here}) == 10
    assert command(*core, "10", hash_seed="1")[:10] == here
    assert command(*core, "5", "--from", "5", hash_seed="2")[:5] == here[5:]
    *trace, verdict = command("--seed", "3", hash_seed="3")
    assert verdict == f"{here[3]}: passed"
    assert any("The faults stop." in line for line in trace)


@pytest.mark.parametrize(
    ("story", "name"), [(story, name) for story, bugs in PLANTED.items() for name in bugs]
)
def test_a_planted_bug_is_caught(story, name):
    """Seeds are searched, since any change to the engine changes what each one does."""
    promise, plant = PLANTED[story][name]
    with plant():
        violations = ((seed, simulate(seed, story).violation) for seed in range(1000))
        seed = next(
            (seed for seed, found in violations if found and found.promise is promise), None
        )
    assert seed is not None, f"No seed broke {promise.value}."
    assert simulate(seed, story).violation is None


def test_each_promise_has_a_planted_bug():
    assert {promise for bugs in PLANTED.values() for promise, _ in bugs.values()} == set(Promise)
    assert set(STORY_BUGS) == set(STORIES)
