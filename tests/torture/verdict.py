"""What the effects, which are recorded outside the World, say of the guarantees."""

from collections import Counter, defaultdict


def judge(effects, acknowledged, replies, stranded):
    """The offenders against each guarantee.

    `replies` has the text that the client got for each message.
    """
    named = defaultdict(list)
    for effect in effects:
        named[effect["name"]].append(effect)
    charges = Counter(effect["message"] for effect in named["never"])
    keys = defaultdict(set)
    for effect in named["safe"]:
        keys[effect["message"]].add(effect["key"])
    heard = {effect["message"] for effect in named["model"]}
    finished = [effect["answer"] for effect in named["finished"]] + [
        text.split()[0] for text in replies.values()
    ]
    return {
        "acknowledged messages lost": sorted(
            message
            for message in acknowledged
            if message not in heard or not replies.get(message, "").startswith(f"{message}/reply#")
        ),
        "`never` effects twice": sorted(message for message, count in charges.items() if count > 1),
        "results with no effect": sorted(
            message
            for message, text in replies.items()
            if text.endswith(" charged") and not charges[message]
        ),
        "`safe` calls with two keys": sorted(
            message for message, seen in keys.items() if len(seen) > 1
        ),
        "finished model calls repeated": _repeated(
            [effect["answer"] for effect in named["model"]], finished
        ),
        "runs stranded": sorted(stranded),
    }


def _repeated(started, finished):
    """By attempt and not by time: a paused worker's earlier attempt may land late, and is no
    repeat.
    """
    first = {}
    for call, _, attempt in (answer.partition("#") for answer in finished):
        first[call] = min(int(attempt), first.get(call, int(attempt)))
    offenders = set()
    for answer, count in Counter(started).items():
        call, _, attempt = answer.partition("#")
        if count > 1 or int(attempt) > first.get(call, int(attempt)):
            offenders.add(call)
    return sorted(offenders)
