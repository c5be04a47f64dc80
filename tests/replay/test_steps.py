import asyncio
import contextlib
import functools
import threading
from dataclasses import dataclass

import pytest

from harness import (
    PossiblyRan,
    RunFailed,
    StepFailed,
    Unencodable,
    current_call,
    step,
    wait_for_signal,
    workflow,
)
from tests.support.spies import intercept, record_calls
from tests.support.waiting import events_of, forever, logged, reaches, until
from world import Invalid, Unavailable


def calling(one_step, *args):
    @workflow
    async def main():
        try:
            return await one_step(*args)
        except StepFailed as error:
            return f"{error.type}: {error.message}"
        except PossiblyRan as error:
            return str(error)

    return main


async def result_of(runtime, main, **options):
    async with runtime(main, **options) as running:
        return await (await running.start(main)).result(30)


@dataclass
class Receipt:
    lines: tuple[int, ...]


async def test_the_first_execution_gets_the_decoded_value(runtime):
    original = Receipt((1, 2))

    @step
    async def make() -> Receipt:
        return original

    @workflow
    async def main() -> Receipt:
        receipt = await make()
        assert receipt is not original
        return receipt

    assert await result_of(runtime, main) == original


async def test_a_body_cannot_change_the_workflows_objects(runtime):
    @step
    async def spoil(items):
        items.append("live only")

    @workflow
    async def main():
        await spoil(items := [])
        return items

    assert await result_of(runtime, main) == []


async def test_a_step_costs_one_commit(runtime, world):
    appends = record_calls(world.events, "append")

    @step
    async def double(number):
        return number * 2

    @workflow
    async def main():
        return [await double(number) for number in range(50)]

    assert await result_of(runtime, main) == list(range(0, 100, 2))
    assert len(appends) == 51


async def test_no_body_starts_before_its_intent_is_stored(runtime, world):
    order = []

    async def slowly(append, batch):
        await asyncio.sleep(0.01)
        await append(batch)
        order.append("stored")

    intercept(world.events, "append", slowly)
    await result_of(runtime, calling(step(lambda: order.append("ran"))))
    assert order == ["stored", "ran", "stored"]


@pytest.mark.parametrize("lands", [False, True], ids=["request lost", "reply lost"])
async def test_a_failed_write_is_repeated_and_the_call_is_not(runtime, world, lands):
    ran, failed = [], set()

    async def fail_once(append, batch):
        if batch.after in failed:
            return await append(batch)
        failed.add(batch.after)
        if lands:
            await append(batch)
        raise Unavailable("The connection dropped.")

    intercept(world.events, "append", fail_once)
    main = calling(step(lambda: ran.append(1) or "done"))
    async with runtime(main) as running:
        run = await running.start(main)
        assert await run.result(30) == "done"
        assert [event.type for event in await run.events()] == [
            "claimed",
            "started",
            "intent",
            "result",
            "finished",
        ]
    assert (ran, len(failed)) == ([1], 2)


async def test_retries_back_off_durably_with_one_key(runtime, clock):
    seen = []

    @step(replay="safe", retries=2, backoff=100)
    async def flaky():
        seen.append((current_call().attempt, current_call().idempotency_key))
        raise OSError("down")

    main = calling(flaky)
    for failures, delay in ((1, 100), (2, 200)):
        async with runtime(main) as running:
            run = await running.start(main, id="r")
            last = (await logged(run, "failure", failures))[-1]
            await reaches(run, "waiting")
        assert len(seen) == failures
        assert last.data["retry_at"] / 1000 - last.at.timestamp() == pytest.approx(delay, abs=5)
        clock.skip(delay + 1)
    async with runtime(main) as running:
        assert await (await running.run("r")).result(30) == "OSError: down"
    assert seen == [(attempt, seen[0][1]) for attempt in (1, 2, 3)]


async def test_keys_differ_between_calls_and_runs(runtime):
    key = step(lambda: current_call().idempotency_key)
    custom = step(name="custom", idempotency_key=lambda order: f"refund-{order}")(
        lambda order: current_call().idempotency_key
    )

    @workflow
    async def main():
        return [await key(), await key(), await custom("o-1")]

    first, second = await result_of(runtime, main), await result_of(runtime, main)
    assert len({*first[:2], *second[:2]}) == 4
    assert first[2] == second[2] == "refund-o-1"


async def test_timeouts(runtime):
    starts = []

    async def hang():
        starts.append(1)
        await forever()

    assert "possibly ran" in await result_of(runtime, calling(step(timeout=0.01)(hang)))
    assert len(starts) == 1
    safe = step(replay="safe", timeout=0.01, retries=1, backoff=0.001)(hang)
    assert (await result_of(runtime, calling(safe))).startswith("TimeoutError")
    assert len(starts) == 3


async def failing_task_group():
    async def child():
        await asyncio.sleep(0)
        raise ValueError("inner")

    async with asyncio.TaskGroup() as group:
        group.create_task(child())


def raising(error):
    async def body():
        raise error

    return body


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (raising(TimeoutError("its own")), "TimeoutError: its own"),
        (raising(SystemExit(2)), "SystemExit: 2"),
        (raising(ValueError("\ud800")), r"ValueError: \ud800"),
        (
            raising(PossiblyRan("the POST timed out")),
            "The step 'body' possibly ran: the POST timed out.",
        ),
        (raising(asyncio.CancelledError()), "CancelledError: "),
        (raising(KeyboardInterrupt("stray")), "KeyboardInterrupt: stray"),
        (raising(GeneratorExit("stray")), "GeneratorExit: stray"),
        (failing_task_group, "ExceptionGroup: ValueError: inner"),
    ],
)
async def test_whatever_a_body_raises_is_its_outcome(runtime, body, outcome):
    assert await result_of(runtime, calling(step(timeout=60)(body))) == outcome


@pytest.mark.parametrize("make", [object, lambda: "x" * 2**26], ids=["unencodable", "too large"])
async def test_a_result_that_cannot_be_stored_is_one_final_error(runtime, make):
    ran = []

    @step(replay="safe", retries=5, backoff=0.001)
    async def fetch():
        ran.append(1)
        return make()

    assert (await result_of(runtime, calling(fetch))).startswith(
        "Unencodable: The step 'fetch' ran, but its result"
    )
    assert ran == [1]


async def test_arguments_that_cannot_be_stored_name_the_step(runtime):
    with pytest.raises(RunFailed, match="arguments of the step 'send'") as caught:
        await result_of(runtime, calling(step(name="send")(lambda client: None), object()))
    assert caught.value.type == Unencodable.__name__


async def test_plain_functions_run_side_by_side_in_threads(runtime):
    barrier = threading.Barrier(60)

    @step
    def meet(number):
        barrier.wait(30)
        return current_call().run_id

    @workflow
    async def main():
        return set(await asyncio.gather(*map(meet, range(60))))

    assert len(await result_of(runtime, main)) == 1


async def test_more_parallel_steps_than_fit_in_one_append(runtime):
    @step
    async def same(number):
        return number

    @workflow
    async def main():
        numbers = await asyncio.gather(*map(same, range(2500)))
        await wait_for_signal("go")
        return numbers

    async with runtime(main) as running:
        run = await running.start(main)
        await reaches(run, "waiting")
        await run.signal("go")
        assert await run.result(30) == list(range(2500))


async def test_deps_and_context_reach_the_body(runtime):
    life = []

    @contextlib.asynccontextmanager
    async def deps():
        life.append("open")
        yield "pool"
        life.append("closed")

    main = calling(
        step(lambda: (current_call().deps, current_call().context, current_call().run_id))
    )
    async with runtime(main, deps=deps()) as running:
        run = await running.start(main, id="r", context={"tenant": "acme"})
        assert await run.result(30) == ("pool", {"tenant": "acme"}, "r")
    assert life == ["open", "closed"]


async def test_a_call_in_flight_ends_before_the_run_fails(runtime):
    proceed, after = asyncio.Event(), []

    @step
    async def refund():
        await proceed.wait()

    async def branch():
        await refund()
        await step(lambda: after.append(1))()

    @workflow
    async def main():
        await asyncio.gather(branch(), step(raising(ValueError("no")))())

    async with runtime(main) as running:
        run = await running.start(main)
        await logged(run, "failure")
        proceed.set()
        with pytest.raises(RunFailed, match="ValueError: no"):
            await run.result(30)
        assert (len(await events_of(run, "result")), after) == (1, [])


@pytest.mark.parametrize(("before", "after"), [("never", "safe"), ("safe", "never")])
async def test_the_stricter_of_the_old_and_new_policy_holds(runtime, before, after):
    starts = []

    async def pay():
        starts.append(1)
        await forever()

    async with runtime(old := calling(step(replay=before)(pay))) as running:
        await running.start(old, id="r")
        await until(lambda: starts)
    async with runtime(calling(step(replay=after)(pay))) as running:
        assert "possibly ran" in await (await running.run("r")).result(30)
    assert starts == [1]


async def test_outside_a_workflow_a_step_is_an_ordinary_call():
    assert await step(lambda number: number + 1)(1) == 2
    with pytest.raises(RuntimeError, match="inside a step or a tool"):
        current_call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retries": 1}, "at most once"),
        ({"replay": "always"}, '"safe" or "never"'),
        ({"timeout": 0}, "more than 0"),
        ({"timeout": "5s"}, "number of seconds"),
        ({"replay": "safe", "retries": -1}, "from 0 up"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(Invalid, match=message):
        step(**options)


async def test_a_wrapper_that_takes_other_arguments_than_it_says_fails_the_run(runtime):
    async def main(database, order): ...

    @workflow
    @functools.wraps(main)
    async def injected(order):
        return await main("database", order)

    async with runtime(injected) as running:
        with pytest.raises(RunFailed, match="TypeError"):
            await (await running.start(injected, "database", "order")).result(30)
