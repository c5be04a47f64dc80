"""What the effects, which are recorded outside the World, say of each job's outcome."""

from collections import defaultdict

from tests.torture.features.app import DEBITS, MIDDLE
from tests.torture.features.graphs import NODES


def kind_of(job):
    return job.rsplit("-", 2)[0]


def judge(effects, outcomes):
    """Return the jobs that offend against each check, which is named with their kind."""
    by_job = defaultdict(list)
    for effect in effects:
        by_job[effect.get("job")].append(effect)
    offenders = defaultdict(list)
    for job, outcome in sorted(outcomes.items()):
        kind = kind_of(job)
        breaches = {"failed or stranded": outcome is None}
        if outcome is not None:
            breaches |= _JUDGES[kind](job, by_job[job], outcome)
        for check, is_broken in breaches.items():
            offenders[f"{kind}: {check}"] += [job] * is_broken
    return dict(offenders)


def _named(effects, name, field):
    return [effect[field] for effect in effects if effect["name"] == name]


def _judge_charge(job, effects, outcome):
    receipts, result = _named(effects, "never", "receipt"), outcome["result"]
    is_true = "possibly ran" in result or any(receipt in result for receipt in receipts)
    has_changed = any(seen not in result for seen in _named(effects, "seen", "outcome"))
    return {"`never` effect twice": len(receipts) > 1, "wrong result": has_changed or not is_true}


def _judge_call(job, effects, outcome):
    is_same = outcome["resumed"] == outcome["result"]
    return _judge_charge(job, effects, outcome) | {"another result when asked again": not is_same}


def _judge_chat(job, effects, outcome):
    answers = _named(effects, "answer", "text")
    is_whole = outcome["result"] in answers and outcome["resumed"] in answers
    return _judge_call(job, effects, outcome) | {"text that no attempt gave": not is_whole}


def _judge_transaction(job, effects, outcome):
    due = list(range(DEBITS))
    return {"rows lost or repeated": sorted(outcome["rows"]) != due or outcome["result"] != due}


def _judge_workspace(job, effects, outcome):
    due = {"shared.txt": f"TOP\n{MIDDLE}BOTTOM\n", "top.txt": f"{job}\n", "bottom.txt": f"{job}\n"}
    files = {path: content.decode() for path, content in outcome["result"].items()}
    return {"edits lost or repeated": files != due}


def _judge_saver(job, effects, outcome):
    """A paused worker's graph can run beside the next one's. Each then stores its own branch."""
    attempts = [effect["attempt"] for effect in effects if "attempt" in effect]
    has_branches = attempts != sorted(attempts)
    saved, is_repeated = set(), False
    for effect in effects:
        if effect["name"] == "saved":
            saved.add(effect["node"])
        elif effect["name"] == "node":
            is_repeated |= effect["node"] in saved
    return {
        "saved node run again": is_repeated and not has_branches,
        "wrong state": outcome["result"] != list(NODES) and not has_branches,
        "acknowledged item lost": not set(_named(effects, "put", "node")) <= set(outcome["items"]),
    }


_JUDGES = {
    "codemode": _judge_charge,
    "graph": _judge_charge,
    "mcp": _judge_call,
    "ai-sdk": _judge_chat,
    "ag-ui": _judge_chat,
    "transaction": _judge_transaction,
    "workspace": _judge_workspace,
    "saver": _judge_saver,
}
