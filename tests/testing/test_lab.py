import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta

import pytest

from harness import (
    Entity,
    PossiblyRan,
    Schedule,
    event,
    now,
    sleep,
    step,
    wait_for_signal,
    workflow,
)
from harness.testing import Lab
from tests.support.processes import clean_environment
from tests.support.waiting import forever, logged
from world import Invalid

DAY = timedelta(days=1)


@workflow
async def daily(days: int) -> list[int]:
    start, seen = now(), []
    for _ in range(days):
        await sleep(DAY)
        seen.append(round((now() - start) / DAY))
    return seen


@workflow
async def invoice() -> str:
    return await wait_for_signal("paid", timeout=3 * DAY)


@step
async def hang() -> None:
    await forever()


@workflow
async def hanging() -> str:
    try:
        await hang()
    except PossiblyRan:
        return "possibly ran"
    return "ran"


async def test_a_skip_stops_at_each_timer():
    async with (lab := Lab()).runtime(daily) as runtime:
        run = await runtime.start(daily, 3)
        await lab.skip(3.5 * DAY)
        assert await run.status() == "completed"
        assert await run.result() == [1, 2, 3]


async def test_a_signal_can_be_sent_just_before_a_timeout():
    async with (lab := Lab()).runtime(invoice) as runtime:
        paid, unpaid = await runtime.start(invoice), await runtime.start(invoice)
        await lab.skip(3 * DAY - timedelta(minutes=1))
        await paid.signal("paid", "thanks")
        await lab.skip(60)
        assert (await paid.status(), await unpaid.status()) == ("completed", "failed")


@event("added")
@dataclass
class Add:
    amount: int


def decide(total: int, command: Add) -> list[Add]:
    return [command]


counter = Entity(
    "counter", initial=0, events=[Add], evolve=lambda total, add: total + add.amount, decide=decide
)


@workflow
async def count() -> None:
    await counter.execute("nights", Add(1))


async def test_a_schedule_ticks_on_each_day_that_is_skipped():
    async with (lab := Lab()).runtime(
        counter, count, Schedule("nightly", "0 3 * * *", count)
    ) as runtime:
        await lab.skip(3 * DAY)
        assert await (await runtime.entity(counter, "nights")).state() == 3


async def test_time_passes_while_no_worker_runs():
    async with (lab := Lab()).runtime(daily) as runtime:
        await runtime.start(daily, 1, id="d")
        await lab.settle()
    await lab.skip(5 * DAY)
    async with lab.runtime(daily) as runtime:
        assert await (await runtime.run("d")).result(30) == [5]
    with pytest.raises(Invalid):
        await lab.skip(-1)


async def test_a_call_that_never_ends_is_named_and_leaving_cuts_it_off():
    async with (lab := Lab()).runtime(hanging) as runtime:
        await logged(await runtime.start(hanging, id="h"), "intent")
        with pytest.raises(TimeoutError, match="'h' is still at work"):
            await lab.skip(DAY, timeout=0.05)
    async with lab.runtime(hanging) as runtime:
        assert await (await runtime.run("h")).result(30) == "possibly ran"


def test_the_fixture_in_a_users_project(tmp_path):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["harness.testing.plugin"]')
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "from tests.testing.test_lab import DAY, daily\n"
        "@pytest.mark.asyncio\n"
        "@pytest.mark.parametrize('days', [2, 3])\n"
        "async def test_it(durable_lab, days):\n"
        "    async with durable_lab.runtime(daily) as runtime:\n"
        "        run = await runtime.start(daily, days, id='same')\n"
        "        await durable_lab.skip(4 * DAY)\n"
        "        assert len(await run.result(5)) == days\n"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(
        command, cwd=tmp_path, env=clean_environment(), capture_output=True, text=True, timeout=90
    )
    assert "2 passed" in done.stdout, done.stdout


def test_the_package_imports_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; import harness.testing"
    subprocess.run([sys.executable, "-c", code], env=clean_environment(), check=True, timeout=90)
