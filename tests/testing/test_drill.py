import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import pytest

from backends import open_world
from harness import (
    Agent,
    NotRun,
    PossiblyRan,
    Ran,
    Runtime,
    ask_user,
    current_call,
    sleep,
    spawn,
    step,
    subtask,
    tool,
    uuid,
    wait_for_signal,
    workflow,
)
from harness.testing import ScriptedModel, call, crash_drill
from tests.support.agents import echo, last_results
from tests.support.waiting import forever
from world import Invalid

BOUNDARIES = ["before_intent", "after_intent", "after_effect", "after_result"]


def eventful(report):
    rows = (each for each in report.crashes if each.ran_twice or each.possibly_ran or each.changed)
    assert all(each.was_reached for each in report.crashes)
    return [
        (each.call, each.boundary, each.ran_twice, each.possibly_ran, each.changed) for each in rows
    ]


def calling(*tools, **options):
    model = ScriptedModel([call(each.name) for each in tools], last_results)
    return Agent("clerk", model=model, tools=tools, **options)


def flow(body):
    @workflow
    async def job():
        return await body()

    return job


@tool(replay="safe")
async def look_up() -> str:
    return "paid"


@tool
def refund() -> str:
    return "refunded"


async def test_each_boundary_of_each_call_of_an_agent_and_the_model_is_paid_once(caplog):
    model = ScriptedModel(call("look_up"), call("refund"), last_results)
    report = await crash_drill(Agent("support", model=model, tools=[look_up, refund]), "Refund it.")
    calls = ["scripted", "look_up", "scripted #2", "refund", "scripted #3"]
    assert [(each.call, each.boundary) for each in report.crashes] == list(
        itertools.product(calls, BOUNDARIES)
    )
    assert eventful(report) == [
        ("scripted", "after_effect", ("scripted",), (), False),
        ("look_up", "after_effect", ("look_up",), (), False),
        ("scripted #2", "after_effect", ("scripted",), (), False),
        ("refund", "after_intent", (), ("refund",), True),
        ("refund", "after_effect", (), ("refund",), True),
        ("scripted #3", "after_effect", ("scripted",), (), False),
    ]
    assert (report.outcome, report.problems) == ("'refunded'", [])
    assert "These ran twice: look_up." in report.notes[0]
    assert report.model_calls == len(model.requests) == 4
    assert [record.args[1] for record in caplog.records if "really runs" in record.msg] == [
        "look_up",
        "refund",
    ]


async def test_of_parallel_tools_only_the_one_wrongly_marked_safe_is_blamed():
    outbox, charges, log = [], {}, []

    @tool(replay="safe")
    def mail() -> None:
        outbox.append("mail")

    @tool(replay="safe")
    async def charge() -> None:
        await asyncio.sleep(0.002)
        charges[current_call().idempotency_key] = 5

    @tool
    def audit() -> None:
        time.sleep(0.005)
        log.append("line")

    report = await crash_drill(
        calling(mail, charge, audit), "Go.", observe=lambda: (outbox, charges, log)
    )
    assert report.problems == [
        'mail is marked "safe", but when it ran again it changed what observe() sees.'
    ]
    assert any("charge" in each.ran_twice for each in report.crashes)
    assert len(charges) == len(report.crashes) + 2


async def test_with_no_observer_another_result_gives_a_wrong_safe_away():
    receipts = []

    @step(replay="safe")
    async def pay() -> int:
        receipts.append(1)
        return len(receipts)

    report = await crash_drill(flow(pay), reset=receipts.clear)
    assert eventful(report) == [("pay", "after_effect", ("pay",), (), True)]
    assert report.problems == [
        'pay is marked "safe", but when it ran again it gave another result than the first time.'
    ]
    assert "different outcomes" in (await crash_drill(flow(pay))).notes[0]


@pytest.mark.parametrize("is_honest", [True, False])
async def test_a_verify_is_drilled_too(is_honest):
    sent = []

    @step(verify=lambda: Ran() if sent and is_honest else NotRun())
    async def send() -> None:
        sent.append(1)

    report = await crash_drill(flow(send), observe=lambda: sent, reset=sent.clear)
    assert ["verify=" in problem for problem in report.problems] == ([] if is_honest else [True])
    assert not any(each.possibly_ran for each in report.crashes)


@dataclass
class Order:
    id: str


@step(verify=lambda order: pytest.fail("The real verify ran."))
async def ship(order: Order) -> str:
    pytest.fail("The real step ran.")


@workflow
async def fulfil(order: Order, *, note: str = "") -> list:
    await sleep(timedelta(days=3))
    words = [await wait_for_signal("go", timeout=60), await wait_for_signal("go")]
    try:
        return [note, *words, await ship(order), str(uuid())]
    except PossiblyRan:
        return ["check"]


async def test_a_workflow_with_timers_signals_and_a_stand_in(caplog):
    def fake(order: Order):
        return order.id

    options = {
        "kwargs": {"note": "n"},
        "signals": [("go", 1), ("go", 2)],
        "stand_ins": {"ship": fake},
    }
    report = await crash_drill(fulfil, Order("o-1"), **options)
    assert report.outcome.startswith("['n', 1, 2, 'o-1', ")
    assert eventful(report) == [
        ("ship", boundary, (), ("ship",), True) for boundary in BOUNDARIES[1:3]
    ]
    assert (report.problems, report.notes, caplog.records) == ([], [], [])


async def test_approvals_questions_and_stand_ins_for_tools_and_the_hook():
    @tool(approval=True)
    async def wire() -> str:
        """Send money."""
        pytest.fail("The real tool ran.")

    pages = []
    model = ScriptedModel(call("ask_user", question="Who?"), call("wire"), last_results)
    agent = Agent(
        "bank",
        model=model,
        tools=[wire, ask_user],
        on_approval=lambda request: pytest.fail("Paged."),
    )
    options = {
        "stand_ins": {"wire": lambda: "wired", "on_approval": pages.append},
        "answer": lambda asked: "Ada",
    }
    assert (await crash_drill(agent, "Pay.", approve=True, **options)).outcome == "'wired'"
    assert model.requests[-1].tools[0] == wire.spec
    assert {page.tool for page in pages} == {"ask_user", "wire"}
    assert "denied" in (await crash_drill(agent, "Pay.", approve=False, **options)).outcome
    with pytest.raises(Invalid, match="wire needs approval"):
        await crash_drill(agent, "Pay.", **options)


async def test_children_sub_tasks_and_deps_come_from_the_app_and_its_world_is_left_alone():
    def line(request):
        return (
            call("subtask", tasks=["a", "b"])
            if request.messages[-1].text == "Split."
            else echo(request)
        )

    @asynccontextmanager
    async def deps():
        yield "pool"

    @step(replay="safe")
    async def use() -> str:
        return current_call().deps + current_call().context

    boss = Agent("boss", model=ScriptedModel(then=line), tools=[subtask])

    @workflow
    async def parent() -> list[str]:
        return [await use(), (await (await spawn(boss, "Split.")).result()).text]

    app = Runtime(parent, boss, deps=deps(), world=open_world("memory"))
    report = await crash_drill(parent, app=app, context="!")
    assert ("pool!" in report.outcome, "re: b" in report.outcome, report.problems) == (
        True,
        True,
        [],
    )
    assert {"spawn", "send", "scripted #4"} <= {
        each.call for each in report.crashes if each.was_reached
    }
    async with app.as_client() as client:
        assert await client.list() == []
    with pytest.raises(Invalid, match="not in app="):
        await crash_drill(parent, stand_ins={"use": lambda: ""})


async def test_code_that_is_not_deterministic_is_a_problem():
    numbers = itertools.count()

    @step(replay="safe")
    async def use(number: int) -> None: ...

    report = await crash_drill(flow(lambda: use(next(numbers))))
    assert [each.outcome.split(":")[0] for each in report.crashes] == [
        "None",
        "blocked",
        "blocked",
        "blocked",
    ]
    assert len(report.problems) == 3


async def test_a_retry_is_not_taken_for_a_repeat():
    @step(replay="safe", retries=1, backoff=3600)
    async def flaky() -> str:
        if current_call().attempt == 1:
            raise OSError
        return "ok"

    report = await crash_drill(flow(flaky))
    assert eventful(report) == [("flaky #2", "after_effect", ("flaky",), (), False)]


async def test_a_run_that_hangs_only_after_a_crash_is_a_problem():
    @step
    async def send() -> None: ...

    async def body():
        try:
            await send()
        except PossiblyRan:
            await wait_for_signal("checked")

    report = await crash_drill(flow(body))
    assert [
        "stuck: it waits for the signal 'checked'" in problem for problem in report.problems
    ] == [True, True]


async def sleepless():
    while True:
        await sleep(3600)


@pytest.mark.parametrize("body", [step(forever), sleepless], ids=["a call", "timers"])
async def test_a_drill_never_hangs_and_leaves_no_task(body):
    before = asyncio.all_tasks()
    with pytest.raises(Invalid, match="within the timeout"):
        await crash_drill(flow(body), timeout=0.2)
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((ship,), {}, "takes an Agent or"),
        ((calling(refund),), {}, "one prompt or more"),
        (
            (calling(refund), "Go."),
            {"stand_ins": {"refnud": print}},
            "no step or tool has that name",
        ),
        ((calling(refund), "Go."), {"stand_ins": {"refund": "text"}}, "takes a function"),
        ((calling(refund), "Go."), {"approve": "no"}, "approve= takes"),
        ((Agent("mute", model=ScriptedModel()), "Go."), {}, "even with no crash, 'mute' is failed"),
        ((fulfil,), {}, "do not fit"),
    ],
)
async def test_bad_input(args, options, message):
    with pytest.raises(Invalid, match=message):
        await crash_drill(*args, **options)
