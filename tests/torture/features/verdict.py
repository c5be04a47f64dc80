"""What the effects, which are recorded outside the World, say of each job's outcome."""

from collections import defaultdict

from tests.torture.features.effects import kind_of


def judge(kinds, effects, outcomes):
    """Return the jobs that offend against each check, which is named with their kind."""
    by_job = defaultdict(list)
    for effect in effects:
        by_job[effect.get("job")].append(effect)
    offenders = defaultdict(list)
    for job, outcome in sorted(outcomes.items()):
        kind = kind_of(job)
        breaches = {"failed or stranded": outcome is None}
        if outcome is not None:
            breaches |= kinds[kind].judge(job, by_job[job], outcome)
        for check, is_broken in breaches.items():
            offenders[f"{kind}: {check}"] += [job] * is_broken
    return dict(offenders)


def noted(effects, name, field):
    return [effect[field] for effect in effects if effect["name"] == name]


def judge_charge(effects, outcome):
    """Judge a job that calls `charge`, and then `confirm` with what came of it."""
    receipts, result = noted(effects, "never", "receipt"), outcome["result"]
    is_true = "possibly ran" in result or any(receipt in result for receipt in receipts)
    has_changed = any(seen not in result for seen in noted(effects, "seen", "outcome"))
    return {"`never` effect twice": len(receipts) > 1, "wrong result": has_changed or not is_true}


def judge_call(effects, outcome):
    """Judge a job that charges, and whose client then asks for the result again."""
    is_same = outcome["resumed"] == outcome["result"]
    return judge_charge(effects, outcome) | {"another result when asked again": not is_same}


def judge_chat(effects, outcome):
    """Judge such a job whose result is the text that `cashier` streamed."""
    answers = noted(effects, "answer", "text")
    is_whole = outcome["result"] in answers and outcome["resumed"] in answers
    return judge_call(effects, outcome) | {"text that no attempt gave": not is_whole}
