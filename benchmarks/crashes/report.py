"""The counts as Markdown tables, and the check of our own guarantees against them."""

from collections import Counter
from dataclasses import dataclass

from benchmarks.crashes.cases import Case
from benchmarks.crashes.counting import Counts, total
from benchmarks.crashes.setups import Setup


@dataclass(frozen=True)
class Result:
    """What one trial counted."""

    setup: Setup
    case: Case
    counts: Counts


def by_case(results: list[Result], setups: list[Setup], cases: list[Case]) -> str:
    rows = [["Case", *(setup.title for setup in setups)]]
    for case in cases:
        row = [case.title]
        for setup in setups:
            rounds = [r.counts for r in results if r.setup == setup and r.case == case]
            row.append(_cell(rounds))
        rows.append(row)
    return _table(rows)


def totals(results: list[Result], setups: list[Setup]) -> str:
    effects = ["Repeated", "Repeated despite a key", "Lost", "In doubt", "Of those, not done"]
    rows = [["Set-up", *effects, "Runs that finished unaided"]]
    for setup in setups:
        trials = [result.counts for result in results if result.setup == setup]
        sums = total(trials)
        numbers = [sums.repeated, sums.repeated_despite_key, sums.lost]
        numbers += [sums.in_doubt, sums.in_doubt_undone]
        rows.append([setup.title, *map(str, numbers), f"{sums.finished} of {len(trials)}"])
    return _table(rows)


def is_wrong(result: Result) -> bool:
    """Return whether a trial broke one of our guarantees, or went wrong without any crash."""
    counts = result.counts
    if result.case.point is None:
        return counts != Counts(finished=1)
    if result.setup.system != "ours":
        return False
    if counts.lost or not counts.finished:
        return True
    if result.setup.options.get("replay") == "safe":
        return bool(counts.repeated_despite_key or counts.in_doubt)
    return bool(counts.repeated)


def describe(counts: Counts) -> str:
    amounts = {
        "repeated": counts.repeated,
        "lost": counts.lost,
        "in doubt (done)": counts.in_doubt - counts.in_doubt_undone,
        "in doubt (not done)": counts.in_doubt_undone,
    }
    parts = [f"{amount} {words}" for words, amount in amounts.items() if amount]
    if counts.stopped:
        parts.append("stopped")
    if counts.stuck:
        parts.append("stuck")
    return ", ".join(parts) or "ok"


def _cell(rounds: list[Counts]) -> str:
    """Describe the rounds of one case. Where they differ, say how often each outcome came."""
    outcomes = Counter(map(describe, rounds))
    if len(outcomes) == 1:
        return describe(rounds[0])
    parts = [f"{words} in {times} of {len(rounds)}" for words, times in outcomes.most_common()]
    return "; ".join(parts)


def _table(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * len(rows[0]))
    return "\n".join(lines)
