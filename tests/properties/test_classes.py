"""Over generated classes and annotations, a replay sees what the first execution saw.

Each seed writes the source of a small program. It runs in one process until it waits, and is then
replayed in another, which has never run a step's body.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = 40
STEPS = 12

HEADER = """
import itertools, uuid
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from typing import Any, Generic, NamedTuple, TypeVar
import numpy
from pydantic import BaseModel, Field, PrivateAttr, model_validator
from pydantic.dataclasses import dataclass as checked_dataclass
T = TypeVar("T")
class Page(BaseModel, Generic[T]):
    first: T
@dataclass
class Box(Generic[T]):
    item: T
"""

LEAVES = [
    ("int", "7"),
    ("str", "'$5.00'"),
    ("Decimal", "Decimal('1.50')"),
    ("bytes", "b'\\xff'"),
    ("Any", "numpy.float32(1.5)"),
    ("Any", "numpy.arange(4).reshape(2, 2)"),
    ("Any", "Counter('aab')"),
]
CONTAINERS = [
    ("list[{0}]", "[{1}]"),
    ("tuple[{0}, ...]", "({1},)"),
    ("dict[str, {0}]", "{{'k': {1}}}"),
    ("{0} | None", "{1}"),
    ("dict[str, Any]", "{{'k': {1}}}"),
    ("Any", "{1}"),
    ("Any", "defaultdict(list, k=[{1}])"),
    ("Any", "OrderedDict(k={1})"),
    ("Any", "deque([{1}], 3)"),
    ("Box[{0}]", "Box({1})"),
    ("Page", "Page[{0}](first={1})"),
]
KINDS = [
    "class {name}(Enum):\n    A = 1\n    B = 2",
    "class {name}(IntEnum):\n    A = 2",
    "class {name}(StrEnum):\n    A = 'a'",
    "@dataclass\nclass {name}:\n    x: {hint}",
    "@dataclass(frozen=True, slots=True)\nclass {name}:\n    x: {hint}",
    "@dataclass\nclass {name}:\n    x: {hint}\n    seen: list = field(default_factory=list)\n"
    "    def __post_init__(self):\n        self.seen.append(1)\n        self.made = uuid.uuid4()",
    "@checked_dataclass\nclass {name}:\n    x: {hint}\n    id: uuid.UUID = "
    "Field(default_factory=uuid.uuid4)",
    "class {name}(NamedTuple):\n    x: {hint}",
    "class {name}(BaseModel):\n    x: {hint}\n    id: uuid.UUID = "
    "Field(default_factory=uuid.uuid4)\n    _drawn: uuid.UUID = "
    "PrivateAttr(default_factory=uuid.uuid4)",
    "class {name}(BaseModel):\n    x: {hint}\n    total: int = 100\n    "
    "@model_validator(mode='after')\n    def add_fee(self):\n        self.total += 5\n        "
    "return self",
    "class {name}(dict):\n    pass",
]

DRIVER = """
import asyncio, dataclasses, importlib, json, sys
from harness import Runtime, StepFailed, step, wait_for_signal, workflow

def picture(value):
    cls = type(value)
    name = f"{cls.__module__}.{cls.__qualname__}"
    if hasattr(cls, "model_fields"):
        private = picture(value.__pydantic_private__)
        return [name, picture(vars(value)), private, sorted(value.model_fields_set)]
    if dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        return [name, picture(dict(sorted({**getattr(value, "__dict__", {}), **fields}.items())))]
    if isinstance(value, dict):
        factory = repr(getattr(value, "default_factory", None))
        return [name, factory, [picture(pair) for pair in value.items()]]
    if isinstance(value, (list, tuple)) or cls.__name__ == "deque":
        return [name, [picture(item) for item in value]]
    return [name, repr(value)]

made, seen = {}, {}

def program(name):
    module = importlib.import_module(name)
    module.note = lambda key, value: made.setdefault(key, picture(value)) and value

    @workflow(name=name)
    async def flow():
        for function in module.STEPS:
            key = f"{name}.{function.__name__}"
            try:
                seen[key] = picture(await step(function)())
            except StepFailed as error:
                seen[key] = error.message
        await wait_for_signal("go")
    return flow

async def main():
    flows = [program(name) for name in sys.argv[2:]]
    async with Runtime(*flows, poll=0.05) as runtime:
        for flow in flows:
            run = await runtime.start(flow, id=flow.name)
            if sys.argv[1] == "replay":
                await run.signal("go")
            awaited = ("completed", "failed", "blocked", sys.argv[1])
            while (status := await run.status()) not in awaited:
                await asyncio.sleep(0.01)
            assert status in ("waiting", "completed"), (await run.events())[-1]
    print(json.dumps([made, seen]))

asyncio.run(main())
"""


class Program:
    """Three modules. Two are imported at the top, and reuse each other's class names and shapes."""

    def __init__(self, seed):
        self.name = f"program_{seed}"
        self._random = random.Random(seed)
        self._classes = []
        other = self._module("other.")
        self._classes, others = [], self._classes
        lazy = self._module("lazy.")
        self._classes, lazies = [], self._classes
        own = self._module("", imports=f"import {self.name}_other as other")
        self._classes += others
        steps = [self._step(number, lazies) for number in range(STEPS)]
        names = ", ".join(f"step_{number}" for number in range(STEPS))
        self.files = {
            f"{self.name}_other": other,
            f"{self.name}_lazy": lazy,
            self.name: "\n".join([own, *steps, f"STEPS = [{names}]"]),
        }

    def _module(self, prefix, imports=""):
        sources = [HEADER, imports]
        for name in ("Status", "Deposit", "Withdrawal", "Order", "Item"):
            hint, value = self._pair(1)
            kind = self._random.choice(KINDS)
            sources.append(kind.format(name=name, hint=hint.replace("@", "")))
            made = f"@{name}.A" if "Enum" in kind else f"@{name}(x={value})"
            if "(dict)" in kind:
                self._classes.append(("Any", made))
                continue
            self._classes.append((f"@{name}", made))
            if "BaseModel" in kind:
                hint, more = self._pair(1)
                sources.append(f"class Sub{name}({name}):\n    y: {hint.replace('@', '')}")
                self._classes.append((f"@{name}", f"@Sub{name}(x={value}, y={more})"))
        self._classes = [
            (hint.replace("@", prefix), made.replace("@", prefix)) for hint, made in self._classes
        ]
        return "\n".join(sources)

    def _pair(self, depth):
        """An annotation, and an expression that makes a value for it."""
        hint, value = self._random.choice(self._classes * 3 + LEAVES)
        for _ in range(self._random.randint(0, depth)):
            # Pydantic would copy the inner object into the parameter's class.
            choices = [each for each in CONTAINERS if "Box" not in each[0] or depth > 1]
            outer, wrapped = self._random.choice(
                choices[: -1 if depth == 1 or "Box" in hint else None]
            )
            hint, value = outer.format(hint), wrapped.format(hint, value)
        return hint, value

    def _step(self, number, lazies):
        hint, value = self._pair(2)
        body = ""
        chance = self._random.random()
        if chance < 0.15:
            body, value = f"import {self.name}_lazy as lazy; ", self._random.choice(lazies)[1]
        elif chance < 0.3:
            hint = self._random.choice(self._classes)[0]
        returns = "" if chance > 0.85 else f" -> {hint}"
        key = f"{self.name}.step_{number}"
        return f"async def step_{number}(){returns}:\n    {body}return note({key!r}, {value})"


def execute(folder, phase, names):
    command = [sys.executable, "driver.py", phase, *names]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_a_replay_in_a_fresh_process_sees_what_went_in(tmp_path, first_seed):
    programs = [Program(first_seed + number) for number in range(PROGRAMS)]
    for program in programs:
        for name, source in program.files.items():
            Path(tmp_path, f"{name}.py").write_text(source)
    Path(tmp_path, "driver.py").write_text(DRIVER)
    names = [program.name for program in programs]

    made, first = execute(tmp_path, "waiting", names)
    made_again, replayed = execute(tmp_path, "replay", names)

    assert made_again == {}
    assert replayed == first
    assert len(made) == len(first) == PROGRAMS * STEPS
    refused = {key for key, seen in first.items() if isinstance(seen, str)}
    for key in refused:
        assert "could not find the class" in first[key]
        assert "in the annotations of step_" in first[key]
    for key in first.keys() - refused:
        assert first[key] == made[key], key
    # Only what a body imports by itself is out of a replay's reach.
    assert refused == {key for key in made if "_lazy." in json.dumps(made[key])} != set()
