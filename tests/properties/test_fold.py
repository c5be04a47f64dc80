"""The session fold, at every prefix of logs that random users and crashes produced."""

import asyncio
from contextlib import suppress

from hypothesis import example, given

from harness.agents.fold import SESSION
from harness.log.codec import pack
from harness.log.encoding import decode, encode
from harness.log.envelope import seal, unseal
from harness.log.events import ForkPoint, Snapshot
from harness.models import Usage
from tests.properties.damage import all_changes, seeded
from tests.properties.histories import EVERYTHING, History, actions
from world import Corrupt


def fold(records, state=None):
    state = state or SESSION.initial()
    for record in records:
        SESSION.apply(state, record)
    return state


def snapshot_of(state):
    return encode(Snapshot(SESSION.version, "", None, pack(state)))


def check_transcript(messages):
    asked = []
    for message in messages:
        assert [result.call_id for result in message.tool_results] == asked
        asked = [each.id for each in message.tool_calls]
    assert asked == []
    assert not messages or messages[0].role == "user"


@seeded(40)
@given(actions)
@example(EVERYTHING)
def test_at_every_prefix_a_snapshot_is_exact_and_the_transcript_valid(actions):
    records = asyncio.run(History().play(actions))
    stored = list(map(encode, records))
    whole, state = fold(records), SESSION.initial()
    for count, record in enumerate(records, 1):
        before = list(state.messages)
        SESSION.apply(state, record)
        check_transcript(state.transcript())
        if isinstance(record, ForkPoint):
            assert (state.turn, state.queue.messages, state.outbox) == (None, {}, {})
            assert state.usage == Usage()
            assert state.messages[: len(before)] == before
        if count % 5 == len(records) % 5:
            restored = SESSION.restore(decode(snapshot_of(state)))
            assert restored == state
            assert fold(records[count:], restored) == whole
    assert list(map(encode, records)) == stored, "The fold changed a record."
    assert list(map(decode, stored)) == records


async def test_a_log_with_any_one_event_missing_or_odd_folds_or_is_corrupt():
    records, refused = await History().play(EVERYTHING), 0
    firsts = {
        (record.type, getattr(record, "call", "")[:4]): index
        for index, record in enumerate(records)
    }
    variants = [(index, []) for index in range(len(records))]
    for index in firsts.values():
        for body in all_changes(unseal(encode(records[index]))):
            with suppress(Corrupt):
                variants.append((index, [decode(seal(body))]))
    prefixes = {index: snapshot_of(fold(records[:index])) for index in range(len(records))}
    for index, replacement in variants:
        try:
            state = SESSION.restore(decode(prefixes[index]))
            fold([*replacement, *records[index + 1 : index + 12]], state).transcript()
        except Corrupt:
            refused += 1
    assert 0 < refused < len(variants)


def test_a_snapshot_that_cannot_be_read_is_passed_over():
    for state in (
        None,
        5,
        {},
        ["$int", "z"],
        ["$object", "SessionState", "messages"],
        ["$object", "Other"],
    ):
        assert SESSION.restore(Snapshot(SESSION.version, "", None, state)) is None
