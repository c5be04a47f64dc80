"""The codec, events and the envelope: what goes in comes out, and what is damaged is `Corrupt`."""

import base64
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, HttpUrl, TypeAdapter

from harness.errors import Diverged
from harness.log import encoding, events
from harness.log.classes import NO_CLASSES, Classes
from harness.log.codec import digest, pack, unpack
from harness.log.envelope import seal, unseal
from harness.runs.encryption import _Keys, check_readable
from harness.runs.reading import Entry
from harness.runs.views import Event
from tests.properties.damage import all_changes, damaged_bytes, seeded
from world import Corrupt, NewMessage

zones = st.sampled_from(
    [None, UTC, ZoneInfo("Europe/Oslo"), timezone(timedelta(seconds=-1), "odd\ud800")]
)
texts = st.text(st.characters(), max_size=6) | st.sampled_from(
    ["$list", "$dict", "$tuple", "$", "\udc80", "\0"]
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers() | st.sampled_from([2**63, -(2**63), -(2**63) - 1, 2**64]),
    st.floats(allow_nan=False),
    texts,
    st.binary(max_size=6),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
)
keys = st.recursive(
    leaves, lambda inner: st.lists(inner).map(tuple) | st.frozensets(inner), max_leaves=3
)
values = st.recursive(
    leaves | st.just(float("nan")),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.sets(keys)
        | st.dictionaries(keys | texts, inner)
    ),
    max_leaves=8,
)


def exact(value):
    """Equal only for values of the same types, signs, zones and folds; blind to the order of sets
    and dicts.
    """
    if isinstance(value, dict):
        return "dict", sorted((exact(key), exact(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(exact, value))
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(map(exact, value))
    return type(value).__name__, [ascii(value)]


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(item) for key, item in reversed(value.items())}
    return type(value)(map(reordered, value)) if isinstance(value, list | tuple) else value


@seeded(200)
@given(values, values)
def test_values_come_back_exactly_and_digests_tell_them_apart(value, other):
    stored = unseal(seal(pack(value)))
    assert exact(unpack(stored)) == exact(value)
    assert digest(stored) == digest(pack(reordered(value))) == digest(pack(unpack(stored)))
    assert (digest(stored) == digest(pack(other))) == (exact(value) == exact(other))


class Colour(Enum):
    RED = 1


@dataclass
class Point:
    x: int
    colour: Colour


class Page(BaseModel):
    url: HttpUrl
    title: str = ""


SAMPLES = [
    *(
        "\ud800",
        2**70,
        float("inf"),
        b"\xff",
        bytearray(b"a"),
        Decimal("1.5"),
        UUID(int=1),
        Path("a"),
        ["$"],
    ),
    *(
        date.min,
        datetime(2020, 1, 1, tzinfo=ZoneInfo("Europe/Oslo")),
        time(1, tzinfo=UTC),
        timedelta(1),
    ),
    *((1,), {1}, frozenset({1}), {1: 2}, Point(1, Colour.RED), Page(url="https://example.com")),
]


@pytest.mark.parametrize("classes", [NO_CLASSES, Classes(Point | Page)], ids=["plain", "exact"])
@pytest.mark.parametrize("value", SAMPLES, ids=lambda value: type(value).__name__)
def test_a_damaged_value_is_a_storable_value_or_corrupt(value, classes):
    refused = 0
    for tree in all_changes(pack(value, classes)):
        try:
            pack(unpack(tree, Classes(Point | Page)))
        except (Corrupt, Diverged):
            refused += 1
    assert refused


@pytest.mark.parametrize("tag", ["$bytes", "$bytearray", "$str"])
def test_damaged_base64_is_not_read_as_other_bytes(tag):
    with pytest.raises(Corrupt):
        unpack([tag, "YWJj!!!!ZGVm"])


def test_a_value_nested_past_the_interpreters_limit_is_corrupt():
    with pytest.raises(Corrupt):
        unpack(orjson.loads("[" * 1000 + "]" * 1000))


EXAMPLES = {str: "a", int: 1, bool: True, list: [], dict: {}}


def sample(kind):
    def fitting(annotation):
        return next(each for each in EXAMPLES.values() if is_of(each, annotation))

    return kind(**{each.name: fitting(each.type) for each in fields(kind)})


def is_of(value, annotation, adapters={}):  # noqa: B006
    if annotation not in adapters:
        adapters[annotation] = TypeAdapter(annotation)
    try:
        adapters[annotation].validate_python(value, strict=True)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("kind", encoding.KINDS.values(), ids=encoding.KINDS)
def test_a_damaged_event_has_its_declared_types_or_is_corrupt(kind):
    payload = encoding.encode(sample(kind))
    assert encoding.decode(payload) == sample(kind)
    for body in all_changes(unseal(payload)):
        with suppress(Corrupt):
            record = encoding.decode(seal(body))
            assert [
                each.name
                for each in fields(record)
                if not is_of(getattr(record, each.name), each.type)
            ] == []
            Event.of(Entry(1, 1, record))


PAYLOAD = encoding.encode(
    events.Signal("go", pack({"when": date.max, "é": b"\0"}), at=1_700_000_000_000)
)
KEYS = _Keys({"new": b"n" * 32, "old": b"o" * 32})
DIGEST = KEYS.lock_message(NewMessage("key", "the digest", PAYLOAD), "run").digest


@seeded(300)
@given(damaged_bytes(PAYLOAD) | st.binary(max_size=20))
def test_damaged_bytes_are_an_event_or_corrupt(payload):
    with suppress(Corrupt):
        assert Event.of(Entry(1, 1, encoding.decode(payload))).type == "signal"


@seeded(300)
@given(damaged_bytes(KEYS.lock(PAYLOAD, "run", 1)))
def test_a_damaged_encrypted_event_is_never_another_event(payload):
    with suppress(Corrupt):
        assert encoding.decode(KEYS.unlock(payload)) == encoding.decode(PAYLOAD)


@seeded(200)
@given(
    damaged_bytes(DIGEST[1:].encode())
    | damaged_bytes(base64.b64decode(DIGEST[1:])).map(base64.b64encode)
)
def test_a_damaged_encrypted_digest_is_never_another_digest(damaged):
    text = "$" + damaged.decode("latin-1")
    with suppress(Corrupt):
        assert KEYS.unlock_digest(text) == "the digest"
    with pytest.raises(Corrupt):
        check_readable(text)
