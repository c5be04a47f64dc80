"""Workflows gather objects of many classes, and show them to the outside after any replays."""

from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import NamedTuple

from pydantic import BaseModel, Field, field_validator

from harness import current_call, sleep, step, wait_for_signal, workflow
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: str


@dataclass
class Parcel:
    mark: str
    content: object


@dataclass
class Letter(Parcel):
    """It has the fields of a parcel, so only a recorded name tells the two apart."""


class Invoice(BaseModel):
    """Its validator changes a value each time that it runs, so a second run shows."""

    mark: str
    stamps: list[str] = Field(default_factory=list)

    @field_validator("mark")
    @classmethod
    def stamped(cls, mark):
        return f"{mark}!"


CONTENTS = [
    Colour.RED,
    Point(1, "y"),
    (1, [2.0, b"3"]),
    frozenset([1]),
    {1: Decimal("1.10"), (2, 3): Fraction(1, 3)},
    Counter(a=2),
    OrderedDict(b=1, a=True),
    deque([1], maxlen=3),
    datetime(2030, 1, 2, tzinfo=UTC),
    range(1, 9, 2),
]


def any_value(rng, mark):
    if rng.random() < 0.25:
        return Invoice(mark=mark)
    return rng.choice([Parcel, Letter])(mark, rng.choice(CONTENTS))


@step(replay="safe")
async def produce(number: int):
    value = any_value(story().rng, await outside().act(f"produce {number}", "safe"))
    story().made[current_call().run_id].add(repr(value))
    return value


@step(replay="safe")
async def show(texts: list[str]) -> str:
    run = current_call().run_id
    for text in texts:
        story().count("value shown")
        story().require(text in story().made[run], Promise.CLASSES, f"{run} has {text}")
    return await outside().act("show", "safe")


@workflow
async def collect(first: Parcel, count: int) -> None:
    values = [first]
    for number in range(count):
        values.append(await produce(number))
        await sleep(0.4)
    values.append(await wait_for_signal("last", type=Parcel))
    await show([repr(value) for value in values])


class Values(Story):
    served = (collect,)

    def begin(self):
        self.made = {}
        """How each value that was made for a run prints, which shows its classes."""
        for number in range(2):
            self.clients.spawn(f"collect-{number}", self._collect)

    async def _collect(self, id):
        first = Letter(self.outside.mark(id), self.rng.choice(CONTENTS))
        last = Letter(self.outside.mark(id), self.rng.choice(CONTENTS))
        self.made[id] = {repr(first), repr(last)}
        run = await insist(self.runtime.start, collect, first, self.rng.randint(2, 4), id=id)
        await self.clients.think()
        await insist(run.signal, "last", last, key="last")
        await insist(run.result)
