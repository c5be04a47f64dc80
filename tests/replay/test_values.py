"""Values keep their classes through steps, signals and deploys, or are refused at once."""

import asyncio
import enum
import itertools
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Iterable
from dataclasses import dataclass, field, make_dataclass
from datetime import datetime
from fractions import Fraction
from typing import Annotated, Any, Literal, TypedDict

import numpy
import pytest
from pydantic import AnyUrl, BaseModel, Field, model_validator

from harness import Agent, Entity, Refused, StepFailed, spawn, step, wait_for_signal, workflow
from harness.log.classes import Classes
from harness.log.codec import digest, pack, pack_call, unpack
from harness.log.validation import validate
from harness.testing import ScriptedModel
from tests.support.agents import failure
from tests.support.waiting import events_of, logged, reaches
from world import Conflict, Invalid


class Priority(enum.Enum):
    HIGH = 2


class Verdict(enum.Enum):
    DENIED = 2


class Invoice(BaseModel):
    kind: Literal["invoice"] = "invoice"
    total: int
    id: uuid.UUID = Field(default_factory=uuid.uuid4)

    @model_validator(mode="after")
    def add_fee(self):
        self.total += 5
        return self


class Credit(BaseModel):
    kind: Literal["credit"] = "credit"


class Folder(TypedDict):
    invoices: list[Invoice]


class Sku(str):
    pass


class Stamp(datetime):
    pass


def parked_after(body):
    """A workflow that notes what `body` gives on each execution, and then waits."""
    seen = []

    @workflow
    async def main():
        seen.append(await body())
        await wait_for_signal("go")

    return main, seen


async def first_and_replay(runtime, main, *args, redeployed=None):
    async with runtime(main) as running:
        await reaches(await running.start(main, *args, id="r"), "waiting")
    async with runtime(redeployed or main) as running:
        run = await running.run("r")
        await run.signal("go")
        return await run.result(30)


@pytest.mark.parametrize(
    "value",
    [
        {"priority": Priority.HIGH, "verdict": Verdict.DENIED},
        Counter("aab"),
        OrderedDict(b=1, a=2),
        defaultdict(list, a=[1]),
        deque([1], 5),
        [Sku("a"), Fraction(1, 3), 1j, range(3)],
        [numpy.float64(1.5), numpy.int8(3), numpy.bool_(True), numpy.datetime64("2026-01-02")],
        numpy.arange(6, dtype="float32").reshape(2, 3),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_a_result_comes_back_as_it_went_in(runtime, value):
    @step
    async def produce() -> dict[str, Any] | Verdict:
        return value

    main, seen = parked_after(produce)
    await first_and_replay(runtime, main)
    assert list(map(repr, seen)) == [repr(value)] * 2
    assert [type(each) for each in seen] == [type(value)] * 2


def local_class():
    @dataclass
    class Hidden:
        x: int

    return Hidden(1)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (local_class, "Name Hidden in the annotations of"),
        (lambda: defaultdict(lambda: 0), "convert it with dict"),
        (lambda: Stamp(2026, 1, 2), "would come back as a datetime"),
        (lambda: numpy.array([object()]), "tolist"),
    ],
)
async def test_what_a_replay_could_not_rebuild_fails_at_once(runtime, make, advice):
    @step
    async def produce():
        return make()

    @workflow
    async def main():
        with pytest.raises(StepFailed, match=advice) as raised:
            await produce()
        return raised.value.type

    async with runtime(main) as running:
        assert await (await running.start(main)).result(30) == "Unencodable"


async def test_a_class_that_a_notebook_defines_again_is_the_new_one(runtime):
    cells = {"__name__": "notebook", "dataclass": dataclass, "step": step}
    exec("@dataclass\nclass Base: pass", cells)
    exec("@step\nasync def make() -> Base: return Kind()", cells)
    stale = []
    for _ in range(2):
        exec("@dataclass\nclass Kind(Base): pass", cells)
        stale.append(cells["Kind"])
    main, seen = parked_after(cells["make"])
    await first_and_replay(runtime, main)
    assert [type(each) for each in seen] == [stale[1]] * 2


@pytest.mark.parametrize("given", [Invoice(total=100), {"total": 100}], ids=["object", "data"])
async def test_an_argument_is_validated_once(runtime, given):
    seen = []

    @workflow
    async def main(invoice: Invoice):
        seen.append(invoice)
        await wait_for_signal("go")

    await first_and_replay(runtime, main, given)
    assert seen[0] == seen[1]
    assert seen[0].total == 105


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [
        (list[Invoice], lambda invoice: [invoice, {"total": 1}]),
        (Folder, lambda invoice: {"invoices": [invoice]}),
        (Annotated[Invoice | Credit, Field(discriminator="kind")], lambda invoice: invoice),
    ],
)
def test_validation_leaves_instances_alone_wherever_they_are(annotation, wrap):
    invoice = Invoice(total=100)
    assert "total=105" in repr(validate(wrap(invoice), Classes(annotation)))
    assert invoice.total == 105


async def test_a_signal_of_the_wrong_type_is_passed_over_and_kept(runtime):
    seen = []

    @workflow
    async def main():
        seen.append(await wait_for_signal("pay", type=Invoice))
        await wait_for_signal("go")
        return await wait_for_signal("pay")

    async with runtime(main) as running:
        run = await running.start(main, id="r")
        await run.signal("pay", "not an invoice")
        [checked] = await logged(run, "checked")
        assert "ValidationError" in checked.data["error"]
        await reaches(run, "waiting")
        await run.signal("pay", {"total": 100})
        await logged(run, "checked", 2)
        await reaches(run, "waiting")
    assert await first_and_replay(runtime, main) == "not an invoice"
    assert [each.total for each in seen[:2]] == [105, 105]
    assert seen[0] == seen[-1]


async def test_a_signal_that_validates_to_what_cannot_be_stored_still_replays(runtime):
    main, seen = parked_after(lambda: wait_for_signal("link", type=AnyUrl))
    async with runtime(main) as running:
        run = await running.start(main, id="r")
        await run.signal("link", "https://example.com/")
        await logged(run, "signal")
    await first_and_replay(runtime, main)
    assert set(seen) == {AnyUrl("https://example.com/")}


def deployed(cls, effects, *given):
    """One version of a program that hands an object to steps, and spawns a child."""

    async def load():
        return cls("o-1")

    load.__annotations__["return"] = list[cls] | cls

    @step
    async def reserve(order):
        effects.append(order)

    @workflow
    async def child(order):
        effects.append(order)

    @workflow
    async def main():
        order = await step(load)()
        await reserve(order)
        await reserve([cls("o-1", *given)])
        await (await spawn("child", {"id": order.id})).result()
        await wait_for_signal("go")
        await reserve(order)
        return repr(order)

    return main, child


def order_class(name, *fields):
    return make_dataclass(name, [("id", str), *fields])


def triple():
    return namedtuple("Triple", "id note", defaults=[""])


CHANGES = {
    "renamed": (order_class("Order"), order_class("Purchase"), "Purchase(id='o-1')"),
    "gains a field": (
        order_class("Order"),
        order_class("Order", ("note", str, "")),
        "Order(id='o-1', note='')",
    ),
    "loses a field": (
        order_class("Order", ("note", str, "")),
        order_class("Order"),
        "Order(id='o-1')",
    ),
    "both": (namedtuple("Pair", "id"), triple(), "Triple(id='o-1', note='')"),
}


@pytest.mark.parametrize(("old", "new", "result"), CHANGES.values(), ids=CHANGES)
async def test_a_changed_class_blocks_no_run_and_repeats_no_call(runtime, old, new, result):
    effects = []
    async with runtime(*deployed(old, effects)) as running:
        run = await running.start("main", id="r")
        await logged(run, "replied")
        await reaches(run, "waiting")
    async with runtime(*deployed(new, effects)) as running:
        run = await running.run("r")
        await run.signal("go")
        assert await run.result(30) == result
        calls = [event.data["call"] for event in await events_of(run, "intent")]
    assert len(effects) == 4
    assert len(calls) == len(set(calls)) == 5


async def test_a_new_field_with_another_value_than_its_default_is_another_call(runtime):
    old, new, _ = CHANGES["gains a field"]
    async with runtime(*deployed(old, [])) as running:
        await logged(await running.start("main", id="r"), "replied")
    async with runtime(*deployed(new, [], "urgent")) as running:
        run = await running.run("r")
        await run.signal("go")
        await reaches(run, "blocked")


async def test_a_new_fields_factory_is_drawn_from_once(runtime):
    numbers = itertools.count()
    seen = []

    def version(cls):
        async def load():
            return cls("o-1")

        load.__annotations__["return"] = cls

        @workflow
        async def main():
            seen.append(await step(load)())
            for _ in range(2):
                await wait_for_signal("go")

        return main

    new = order_class("Order", ("number", int, field(default_factory=lambda: next(numbers))))
    async with runtime(main := version(order_class("Order"))) as running:
        await reaches(await running.start(main, id="r"), "waiting")
    async with runtime(version(new)) as running:
        run = await running.run("r")
        await run.signal("go")
        await logged(run, "parked", 2)
    await first_and_replay(runtime, version(new))
    assert len(seen) == 3
    assert seen[1] == seen[2]


async def test_a_retry_repeats_no_call_whose_class_was_renamed(runtime):
    effects = []

    def version(cls, error):
        @step(replay="safe")
        async def flaky():
            if error:
                raise ValueError

        @step
        async def charge(order):
            await logged(holder[0], "failure")
            effects.append(order)

        @workflow
        async def main():
            first, _ = await asyncio.gather(flaky(), charge(cls("o-1")), return_exceptions=True)
            if first:
                raise first
            await wait_for_signal("go")

        return main

    async with runtime(main := version(order_class("Order"), True)) as running:
        holder = [await running.start(main, id="r")]
        await failure(holder[0])
    async with runtime(main := version(order_class("Purchase"), False)) as running:
        run = await running.run("r")
        await run.retry()
        await reaches(run, "waiting")
        await run.signal("go")
        await run.result(30)
    assert len(effects) == 1


def test_a_calls_identity_is_what_the_first_release_made_of_it():
    order = order_class("Order", ("note", str, ""))("o-1")
    assert digest(pack_call([{order.id: order}, triple()("a")])) == digest(
        [{"o-1": ["$object", "Order", "id", "o-1", "note", ""]}, ["$namedtuple", "Triple", "a", ""]]
    )
    assert pack(Counter(a=1)) == {"a": 1}


def test_a_reader_of_the_first_releases_data_guesses_no_class():
    classes = Classes(dict[str, Any] | Verdict)
    assert unpack({"priority": ["$enum", "Priority", 2]}, classes) == {"priority": 2}


@pytest.mark.parametrize("text", ["$5.00", "$tuple", "$dict"])
async def test_an_argument_that_looks_like_a_tag_stays_text(runtime, text):
    @workflow
    async def pay(amount, other):
        return amount

    @workflow
    async def main(amount, other):
        return await (await spawn(pay, amount, other)).result()

    async with runtime(main, pay) as running:
        run = await running.start(main, text, 1)
        assert await run.result(30) == text
        [started], [intent] = await events_of(run, "started"), await events_of(run, "intent")
    assert started.data["arguments"] == intent.data["arguments"]["input"] == [[text, 1], {}]


class Billing:
    class Closed(Refused):
        pass


class Shipping:
    class Closed(Refused):
        pass


async def test_refusals_of_one_name_keep_their_classes(runtime):
    def decide(state, command):
        raise {"billing": Billing.Closed, "shipping": Shipping.Closed}[command](Priority.HIGH)

    gate = Entity("gate", initial=0, events=[], evolve=lambda state, event: state, decide=decide)
    async with runtime(gate) as running:
        one = await running.entity(gate, "g")
        for command, cls in (("billing", Billing.Closed), ("shipping", Shipping.Closed)):
            with pytest.raises(cls) as raised:
                await one.execute(command)
            assert raised.value.args == (Priority.HIGH,)


async def takes_context(context): ...
async def takes_labels(labels=None): ...
async def takes_optional_id(id=None): ...


@pytest.mark.parametrize("function", [takes_context, takes_labels, takes_optional_id])
def test_a_parameter_that_start_would_swallow_is_refused(function):
    with pytest.raises(Invalid, match="Rename the parameter"):
        workflow(function)


async def test_an_id_is_not_handed_to_a_caller_with_other_labels(runtime):
    @workflow
    async def main(id, context=None, /):
        return id

    agent = Agent("agent", model=ScriptedModel())
    gate = Entity(
        "gate",
        initial=0,
        events=[],
        evolve=lambda state, event: state,
        decide=lambda state, command: [],
    )
    async with runtime(main, agent, gate) as running:
        for open_with in (
            lambda labels: running.start(main, 1, id="run", labels=labels),
            lambda labels: running.session(agent, id="session", labels=labels),
            lambda labels: running.session(agent, id="session", labels=labels, create=False),
            lambda labels: running.entity(gate, "entity", labels=labels),
        ):
            await open_with({"tenant": "a"})
            await open_with({"tenant": "a"})
            await open_with(None)
            with pytest.raises(Conflict, match="other labels"):
                await open_with({"tenant": "b"})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (dict[str, list[Credit]], defaultdict(list, a=[Credit()])),
        (dict[str, Credit], OrderedDict(a=Credit())),
        (tuple[Credit, str], (Credit(), Sku("a"))),
        (Iterable[Credit], [Credit()]),
    ],
)
async def test_an_argument_that_fits_its_annotation_arrives_unchanged(runtime, annotation, value):
    @workflow
    async def main(given: annotation):
        return repr(given), [type(item).__name__ for item in given]

    async with runtime(main) as running:
        seen = await (await running.start(main, value)).result(30)
    assert seen == (repr(value), [type(item).__name__ for item in value])


async def test_a_wait_with_no_type_gets_the_data_of_a_class_that_only_the_sender_has(runtime):
    @workflow
    async def main():
        return await wait_for_signal("go")

    async with runtime(main) as running:
        run = await running.start(main)
        await run.signal("go", make_dataclass("OnlyTheSenders", ["ok"])(True))
        assert await run.result(30) == {"ok": True}


async def test_a_call_that_was_logged_with_plain_data_matches_one_with_objects(runtime):
    calls = []

    @step
    async def charge(credit, priority):
        calls.append(credit)

    def deploy(*arguments):
        @workflow
        async def main():
            await charge(*arguments)
            return await wait_for_signal("go")

        return main

    async with runtime(deploy({"kind": "credit"}, 2)) as running:
        await reaches(await running.start("main", id="r"), "waiting")
    async with runtime(deploy(Credit(), Priority.HIGH)) as running:
        run = await running.run("r")
        await run.signal("go", 1)
        assert (await run.result(30), len(calls)) == (1, 1)


@dataclass
class Row:
    count: int
    note: str = "new"


Line = Row


def test_a_class_that_was_stored_by_name_alone_is_found_under_its_alias():
    assert unpack(["$object", "Line", "count", 1], Classes(Row, Row)) == Row(1)
