import asyncio

import pytest

from harness import Agent, Runtime, Unencodable, wait_for_signal, workflow
from harness.testing import ScriptedModel
from tests.support.waiting import reaches
from world import Conflict, Invalid, NotFound


@workflow
async def echo(value=None):
    await wait_for_signal("go")
    return value


agent = Agent("helper", model=ScriptedModel(then="Hello"))


async def test_the_same_id_and_input_give_the_same_run(runtime):
    async with runtime(echo, agent) as running:
        runs = await asyncio.gather(
            running.start(echo, 1, id="r"), running.start("echo", value=1, id="r")
        )
        await runs[0].signal("go")
        assert [await run.result(30) for run in runs] == [1, 1]
        for other in (running.start(echo, 2, id="r"), running.start(echo, 1, id="r", context="x")):
            with pytest.raises(Conflict, match="other arguments or another context"):
                await other
        with pytest.raises(Conflict, match="belongs to the workflow 'echo'"):
            await running.session(agent, id="r")
        assert len(await running.list()) == 1


async def test_a_client_starts_by_name_and_runs_nothing(runtime):
    async with runtime(echo, worker=False) as client:
        run = await client.start("echo", (1, b"x"))
        await run.signal("go")
        with pytest.raises(TimeoutError, match="It was pending"):
            await run.result(0.1)
        async with runtime(echo):
            assert await run.result(30) == (1, b"x")


async def test_cancelling_a_caller_leaves_the_run_alone(runtime):
    async with runtime(echo) as running:
        run = await running.start(echo, 1)
        waiter = asyncio.create_task(run.result())
        await asyncio.sleep(0)
        waiter.cancel()
        await run.signal("go")
        assert await run.result(30) == 1


async def test_list_filters(runtime):
    async with runtime(echo) as running:
        await reaches(await running.start(echo, id="a", labels={"team": "x"}), "waiting")
        await running.session("helper", id="idle", labels={"team": "x"})
        await (await running.session("helper", id="sent")).send("Hi")

        async def ids(**filters):
            return [run.id for run in await running.list(**filters)]

        assert await ids() == ["sent", "idle", "a"]
        assert await ids(labels={"team": "x"}) == ["idle", "a"]
        assert await ids(status="pending") == ["sent"]
        assert await ids(status=["idle", "waiting"], limit=1) == ["idle"]
        assert await ids(name="echo") == ["a"]
        with pytest.raises(Invalid, match="The statuses are"):
            await ids(status="done")


async def test_events_page(runtime):
    async with runtime(echo) as running:
        run = await running.start(echo, b"x")
        await reaches(run, "waiting")
        [event] = await run.events(after=1, limit=1)
        assert (event.seq, event.type, event.data["arguments"]) == (2, "started", [[b"x"], {}])
        assert await run.events(after=99) == []


async def test_a_handle_does_not_follow_its_id_to_another_run(runtime, world):
    async with runtime(echo) as running:
        old = await running.start(echo, id="r")
        await world.runs.delete((await world.runs.get("r")).uid)
        await running.start(echo, id="r")
        for request in (old.signal("go"), old.result(30), old.status()):
            with pytest.raises(NotFound, match="'r' was deleted"):
                await request


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda r: r.start(echo, id=""), Invalid, "1 to 200"),
        (lambda r: r.start(echo, id="a\nb"), Invalid, "control character"),
        (lambda r: r.start(echo, id=7), Invalid, "must be a string"),
        (lambda r: r.start(echo, 1, 2), Invalid, "do not fit the workflow echo"),
        (
            lambda r: r.start(echo, object()),
            Unencodable,
            "An argument of the workflow cannot be stored",
        ),
        (lambda r: r.start(echo, labels={"n": 1}), Invalid, "label 'n' must be a string"),
        (lambda r: r.start(agent), Invalid, r"runtime.session\(\)"),
        (lambda r: r.session(agent), Invalid, "does not have the agent 'helper'"),
        (lambda r: r.session("helper", id="nope", create=False), NotFound, "no run 'nope'"),
        (lambda r: r.run("nope"), NotFound, "no run 'nope'"),
    ],
)
async def test_bad_input_stores_nothing(runtime, misuse, error, message):
    async with runtime(echo) as running:
        with pytest.raises(error, match=message):
            await misuse(running)
        assert await running.list() == []


async def test_a_runtime_does_nothing_until_it_is_entered(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKFLOW_TARGET_WORLD", "local")
    monkeypatch.setenv("WORKFLOW_LOCAL_DATA_DIR", str(tmp_path / "data"))
    runtime = Runtime(echo)
    with pytest.raises(RuntimeError, match="not entered"):
        await runtime.start(echo)
    assert not (tmp_path / "data").exists()
    for count in (1, 2):
        async with runtime:
            await runtime.start(echo)
            assert len(await runtime.list()) == count


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Runtime([echo]), "one an argument"),
        (lambda: Runtime(echo, workflow(name="echo")(asyncio.sleep)), "Two workflows"),
        (lambda: Runtime(echo, concurrency=0), "concurrency"),
        (lambda: Runtime(echo, world="postgres"), "open_world"),
        (lambda: Runtime(echo, deps={}), "nullcontext"),
        (lambda: workflow(lambda: None), "async def"),
    ],
)
def test_wrong_set_up(make, message):
    with pytest.raises(Invalid, match=message):
        make()
