"""The checks that need a finished history: the logs, and what clients read, against the record kept
outside.
"""

from collections import Counter

from harness.agents.fold import is_projected
from harness.agents.model_calls import is_model_call
from harness.log import events
from harness.log.codec import unpack
from tests.simulation import app
from tests.simulation.model import check_transcript
from tests.simulation.storage import POISON, is_final, marks_in
from tests.simulation.trace import Promise


async def audit(clients, outside):
    storage = outside.storage
    check_inputs(clients.acknowledged, outside)
    for run in storage.runs():
        if run.id != POISON:
            check_calls(run.id, outside)
        _check_fork(run.id, outside)
        if run.definition == "workflow:flow":
            _check_views(run.id, outside)
    for run in storage.runs():
        if run.definition.startswith("agent:"):
            await _check_session(await clients.runtime.get(run.id), outside)
        elif run.definition.startswith("entity:"):
            await _check_ledger(
                await clients.runtime.entity(app.ledger, run.id, create=False), outside
            )


def check_inputs(acknowledged, outside):
    for id, kind, text in acknowledged:
        count = sum(
            isinstance(record, kind) and text in repr(record) for record in outside.storage.logs[id]
        )
        outside.trace.require(
            count == 1, Promise.STORED, f"the log of {id} has {kind.type} {text} {count} times"
        )


def check_calls(id, outside, unwatched=()):
    """`unwatched` names the calls whose bodies do not report to the outside."""
    require, log = outside.trace.require, outside.storage.logs[id]
    intents = {record.call: record for record in log if isinstance(record, events.Intent)}
    done = {effects.call: effects for effects in outside.calls.values() if effects.run == id}
    for call, intent in intents.items():
        if intent.name in unwatched:
            continue
        what, values = f"{call} of {id}", done[call].values if call in done else []
        outcomes = [record for record in log if is_final(record) and record.call == call]
        require(len(outcomes) < 2, Promise.ONCE, f"{what} has {len(outcomes)} outcomes")
        require(
            outcomes,
            Promise.SAFE if intent.replay == "safe" else Promise.NEVER,
            f"{what} has no outcome",
        )
        for outcome in outcomes:
            if intent.replay == "safe":
                require(
                    not isinstance(outcome, events.Uncertain),
                    Promise.SAFE,
                    f"{what} was not run again",
                )
            else:
                require(len(values) < 2, Promise.NEVER, f"{what} took effect {len(values)} times")
                is_denied = values and isinstance(outcome, events.Failure)
                require(
                    not is_denied,
                    Promise.NEVER,
                    f"{what} took effect, and its outcome is {outcome}",
                )
            if isinstance(outcome, events.Result) and intent.kind in ("step", "tool", "model"):
                is_real = any(value in repr(outcome.value) for value in values)
                require(is_real, Promise.REPLAY, f"{what} has a result that no attempt gave")


def _check_fork(id, outside):
    storage = outside.storage
    outside.check_sight(id, " ".join(storage.marks[id]), "the log")
    # A sub-task is a fork that does answer its parent.
    for above, _ in () if id.startswith("sub-") else storage.ancestors(id):
        leaked = [mark for mark in storage.marks[above] if outside.origins[mark] == id]
        outside.trace.require(not leaked, Promise.FORKS, f"{above} has {leaked} of its fork {id}")


def _check_views(id, outside):
    """Each effect was handed all that the code had seen.

    The last execution must have seen the same.
    """
    [finished] = [
        record for record in outside.storage.logs[id] if isinstance(record, events.Finished)
    ]
    views = outside.views[id]
    last = (
        unpack(finished.value)
        if finished.status == "completed"
        else max(views, key=len, default=[])
    )
    for view in views:
        outside.trace.require(
            view == last[: len(view)], Promise.REPLAY, f"{id} saw {view}, and later {last}"
        )
    outside.booked.update(
        value for action, value in last if action == "command" and not outside.repeats[value[0]]
    )


async def _check_session(session, outside):
    id, storage, require = session.id, outside.storage, outside.trace.require
    full, log = await session.messages(full=True), storage.logs[id]
    check_transcript(outside, id, full)
    check_transcript(outside, id, await session.messages())
    texts, expected = {}, []
    for record in storage.history(id):
        if isinstance(record, events.Input):
            texts[record.turn] = record.text or ""
        elif isinstance(record, events.TurnStarted | events.Steered):
            expected += marks_in(texts[record.turn])
        elif isinstance(record, events.Result) and is_model_call(record.call):
            expected.append(marks_in(repr(record.value))[0])
        elif isinstance(record, events.TurnEnded):
            expected += marks_in(record.partial or "")
    said = [mark for message in full for mark in marks_in(message.text)]
    promise = Promise.TRANSCRIPT if storage.run(id).parent is None else Promise.FORKS
    require(
        said == expected, promise, f"the transcript of {id} has {said}, and its history {expected}"
    )
    sent = sum(isinstance(record, events.Input) for record in log)
    ended = sum(isinstance(record, events.TurnEnded | events.Steered) for record in log)
    require(sent == ended, Promise.NOT_STRANDED, f"{id} got {sent} messages and dealt with {ended}")
    if storage.run(id).definition == "agent:scribe":
        seqs, fed = (
            [seq for seq, record in enumerate(log, 1) if is_projected(record)],
            list(outside.projected[id]),
        )
        require(fed == seqs, Promise.PROJECTION, f"it got the seqs {fed} of {id}, not {seqs}")


async def _check_ledger(entity, outside):
    id, storage, require = entity.id, outside.storage, outside.trace.require
    added = [each.event for each in await entity.events()]
    for mark, count in Counter(each.mark for each in added if each.part == 0).items():
        require(
            count <= 1 + outside.repeats[mark],
            Promise.ONCE,
            f"{id} decided the command {mark} {count} times",
        )
    decided = sum(
        len(record.events or ())
        for record in storage.history(id)
        if isinstance(record, events.Decided)
    )
    promise = Promise.REPLAY if storage.run(id).parent is None else Promise.FORKS
    require(
        [each.after for each in added] == list(range(decided)),
        promise,
        f"{id} decided on a wrong state: {added}",
    )
    require(
        await entity.state() == [each.mark for each in added],
        promise,
        f"the state of {id} is not its fold",
    )
    for mark, seq in outside.booked.items():
        if id == (
            outside.origins[mark]
            if "ledger" in (outside.origins[mark] or "")
            else app.SHARED_LEDGER
        ):
            is_there = seq <= len(added) and added[seq - 1].mark == mark
            require(is_there, Promise.STORED, f"the command {mark} is not at seq {seq} of {id}")
    fed = list(outside.projected[id].items())
    require(
        fed == list(enumerate(added, 1)), Promise.PROJECTION, f"it got {fed} of {id}, not {added}"
    )
