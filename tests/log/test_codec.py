import enum
import math
from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, SecretStr, field_validator

from harness import Unencodable
from harness.errors import Diverged
from harness.log import encoding, events
from harness.log.classes import Classes
from harness.log.codec import MAX_VALUE, digest, pack, unpack
from harness.log.envelope import seal, unseal
from world import Corrupt

zones = st.none() | st.timezones() | st.just(timezone(timedelta(hours=5, seconds=1), "odd"))
texts = st.text(st.characters(codec=None, exclude_categories=())) | st.sampled_from(
    ["$tuple", "$list", "\ud800", "\0"]
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**80), 2**80),
    st.floats(),
    texts,
    st.binary(),
    st.uuids(),
    st.decimals(allow_nan=False),
    st.dates(),
    st.times(timezones=zones),
    st.datetimes(timezones=zones),
    st.timedeltas(),
    zones,
)
keys = st.recursive(
    leaves, lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3), max_leaves=4
)
values = st.recursive(
    keys,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.sets(keys)
        | st.dictionaries(keys | texts, inner)
    ),
    max_leaves=12,
)


def stored(value, annotation=Any):
    classes = Classes(annotation, stored)
    return unpack(unseal(seal(pack(value, classes))), classes)


def exact(value):
    """A form that differs wherever type, order or a bit of a float does."""
    if isinstance(value, dict):
        return "dict", [(exact(key), exact(item)) for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(repr(exact(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value).__name__, [exact(item) for item in value]
    return repr(value)


@given(values)
@settings(derandomize=True, max_examples=200, deadline=None, database=None)
def test_values_come_back_exactly(value):
    assert exact(stored(value)) == exact(value)


@pytest.mark.parametrize(
    "value",
    [
        [-0.0, 1.0, 1e22, math.inf, math.nan, 2**63, -(2**63) - 1, True, 1],
        ["$dict", 1, 2],
        {1: "a", "1": "b", "\udfff": "c"},
        "\ud83d\ude00 is not 😀",
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        datetime(2026, 1, 1, tzinfo=UTC),
        [Path("a/b"), bytearray(b"x")],
    ],
)
def test_awkward_values(value):
    assert exact(stored(value)) == exact(value)


def test_an_int_past_pythons_limit_on_digits():
    assert stored(10**5000) == 10**5000


class Colour(enum.StrEnum):
    RED = "red"


class Point(NamedTuple):
    x: int
    colour: Colour


@dataclass(frozen=True, slots=True)
class Cat:
    name: str


@dataclass(frozen=True)
class Dog:
    name: str


@dataclass(frozen=True)
class Puppy(Dog):
    age: int = 0


@dataclass
class Tree:
    children: "list[Tree]"
    at: Point | None = None


@dataclass
class Doubled:
    number: int
    factor: InitVar[int] = 2
    seen: list = field(default_factory=list, init=False)

    def __post_init__(self, factor):
        self.number *= factor
        self.label = "made by the constructor"


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    cents: int = Field(alias="amount")
    pet: Cat | Dog
    url: AnyUrl | None = None
    note: str = "none"

    @field_validator("cents")
    @classmethod
    def to_cents(cls, amount):
        return amount * 100


class Shelter(TypedDict):
    pets: list[Cat]


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    item: T


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        ([Cat("a"), Dog("a"), Puppy("b", 1)], list[Cat | Dog]),
        ({Colour.RED: {Cat("a")}}, dict[Colour, set[Cat]]),
        (Tree([Tree([], Point(1, Colour.RED))]), Tree),
        ({"pets": [Cat("a")]}, Shelter),
        (Box(Cat("a")), Box[Cat]),
        (Order(amount=3, pet=Dog("a"), url="https://example.com/", extra=(1, 2)), Order | None),
    ],
)
def test_objects_are_rebuilt_from_the_annotation(value, annotation):
    rebuilt = stored(value, annotation)
    assert (rebuilt, repr(rebuilt)) == (value, repr(value))


def test_a_model_keeps_which_fields_were_set():
    assert stored(Order(amount=1, pet=Cat("a")), Order).model_fields_set == {"cents", "pet"}


def test_a_constructor_does_not_change_the_fields_twice():
    value = Doubled(2)
    value.seen.append(1)
    rebuilt = stored(value, Doubled)
    assert (rebuilt.number, rebuilt.seen, rebuilt.label) == (4, [1], "made by the constructor")


def test_a_reader_without_the_classes_gets_plain_data():
    tree = pack([Cat("a"), Point(1, Colour.RED)], Classes(Any, stored))
    assert exact(unpack(tree)) == exact([{"name": "a"}, (1, "red")])


def test_a_class_is_never_taken_for_another_of_its_shape():
    assert type(stored(Cat("a"), Dog)) is Cat


def test_a_new_field_needs_a_default():
    tree = ["$object", "Puppy", "name", "a"]
    assert unpack(tree, Classes(Puppy)) == Puppy("a", 0)
    with pytest.raises(Diverged, match="Puppy without name"):
        unpack(["$object", "Puppy", "age", 1], Classes(Puppy))


def test_a_secret_is_refused_rather_than_stored_as_stars():
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(Unencodable, match="SecretStr"):
        pack(Login(password="hunter2"))


@pytest.mark.parametrize(
    "wrap", [lambda v: [v], lambda v: (v,), lambda v: {1: v}, lambda v: {"k": v}]
)
def test_the_limit_on_depth(wrap):
    value = datetime.now(UTC)
    for _ in range(200):
        value = wrap(value)
    assert unpack(encoding.decode(encoding.encode(events.Result("c", pack(value)))).value) == value
    with pytest.raises(Unencodable, match="200 deep"):
        pack(wrap(value))


def test_the_limit_on_size():
    assert len(pack("x" * (MAX_VALUE - 2))) == MAX_VALUE - 2
    with pytest.raises(Unencodable, match="64 MiB"):
        pack("x" * MAX_VALUE)


def test_digests_ignore_order_and_nothing_else():
    assert digest(pack({"a": {1: 2, 3: {8, 0}}, "b": 1})) == digest(
        pack({"b": 1, "a": {3: {0, 8}, 1: 2}})
    )
    assert (
        len({digest(pack(value)) for value in (1, 1.0, True, "1", [1], (1,), {1}, [1, 2], [2, 1])})
        == 9
    )


def test_the_stored_form_is_fixed():
    record = events.Result("c", pack({"at": (1, b"x")}), at=5)
    text = b'["result",{"at":5,"call":"c","value":{"at":["$tuple",1,["$bytes","eA=="]]}}]'
    # This spells 0xa938cd73, the CRC-32 of the text.
    checksum = b"\n\n\n\t \r\n \r \r\t\t\r \r"
    assert encoding.encode(record) == b"\1\0" + checksum + text
    # Release 0.1.0 wrote no checksum.
    assert encoding.decode(b"\1\0" + text) == record


@pytest.mark.parametrize(
    "payload", [b"", b"\2\0{}", b"\1\1{}", b"\1\0{", b'\1\0["new",{}]', b'\1\0["result",{}]']
)
def test_a_payload_of_another_format_is_refused(payload):
    with pytest.raises(Corrupt):
        encoding.decode(payload)
