"""Listing a tenant's runs, what they pass their labels on to, and erasing them."""

import asyncio
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from backends import open_world
from harness import (
    Agent,
    Entity,
    Limit,
    Runtime,
    current_call,
    spawn,
    step,
    subtask,
    tool,
    wait_for_signal,
    workflow,
)
from harness.testing import ScriptedModel, call
from tests.flow.support import ACME, GLOBEX, queued
from tests.support.agents import pending, said
from tests.support.spies import intercept
from tests.support.stored import bytes_under
from tests.support.waiting import forever, reaches, until
from world import Invalid, NotFound, RunQuery


@dataclass
class Noted:
    text: str


def decide(state, command: Noted):
    return command


notes = Entity("notes", initial=0, events=[Noted], evolve=lambda n, _: n + 1, decide=decide)


@tool
async def remember(id: str, text: str) -> str:
    await notes.execute(id, Noted(text))
    return text


@tool(approval=True)
async def refund() -> str:
    return "refunded"


def respond(request):
    match request.messages[-1].text.split():
        case ["remember", id]:
            return call("remember", id=id, text=f"about {id}")
        case ["split", *tasks]:
            return call("subtask", tasks=[each.replace("=", " ") for each in tasks], fork=False)
        case ["refund"]:
            return call("refund")
    return "ok"


agent = Agent("a", model=ScriptedModel(then=respond), tools=[remember, refund, subtask])


@step
async def hang(text: str) -> None:
    await forever()


@workflow(limits=[Limit(running=1, by="tenant")])
async def job(text: str) -> None:
    await hang(text)


@workflow
async def parent(text: str) -> None:
    await notes.execute(f"{text}-by-workflow", Noted(text))
    await spawn(job, text)
    await wait_for_signal("never")


DEFINITIONS = [agent, notes, job, parent]


async def populate(running, name):
    """Makes 3 sessions, 4 workflows and 3 entities, each with the tenant's name in it."""
    labels = {"tenant": name}
    session = await running.session(agent, id=f"{name}-chat", labels=labels, context=name)
    await said(session, f"remember {name}-notes", key=f"{name}-key")
    await said(session, f"split remember={name}-sub")
    await session.fork(id=f"{name}-fork")
    await running.start(parent, name, labels=labels)
    await running.start(job, name, id=f"{name}-job", labels=labels)
    await running.start(job.options(key=name, debounce=0.01), name, labels=labels)


async def stored_bytes(world):
    found = []
    for run in (await world.runs.list(RunQuery(limit=1000))).runs:
        found += [run, await world.events.read(run.uid), await world.queue.inbox(run.uid)]
        found += [await world.streams.read(run.uid, name) for name in run.streams]
    return repr(found).encode()


async def test_erasing_a_tenant_removes_all_that_is_its_own_and_nothing_else(fleet, tmp_path):
    async with fleet(*DEFINITIONS, lease=2) as running:
        for name in ("zebrafish", "quokka"):
            await populate(running, name)
        await queued(running, 4)
        labels = {"tenant": "zebrafish"}
        expected = {"agent": 3, "workflow": 4, "entity": 3}
        assert (await running.erase(labels=labels, dry_run=True)).runs == expected
        assert b"zebrafish" in await stored_bytes(running.world)

        erased = await running.erase(labels=labels)

        assert (erased.runs, erased.kept_for_forks) == (expected, [])
        files = bytes_under(tmp_path)
        assert b"zebrafish" not in await stored_bytes(running.world) + files
        assert len(await running.list(limit=None)) == 10
        assert [queue.labels for queue in await running.queues()] == [{"tenant": "quokka"}]
        assert await said(await running.session(agent, id="quokka-chat"), "hello") == "ok"
        assert (await running.erase(labels=labels)).runs == {}


async def test_no_byte_of_a_sqlite_file_is_left(tmp_path):
    world = open_world("turso", url=f"file:{tmp_path / 'world.db'}")

    def contents():
        return b"".join(map(Path.read_bytes, tmp_path.iterdir()))

    async with Runtime(*DEFINITIONS, world=world, poll=0.05, lease=2, grace=0) as running:
        for name in ("zebrafish", "quokka"):
            await populate(running, name)
        await queued(running, 4)
        assert b"zebrafish" in contents()
        await running.erase(labels={"tenant": "zebrafish"})
        assert b"zebrafish" not in contents() and b"quokka" in contents()


async def test_an_erasure_that_is_cut_off_is_finished_by_the_next(runtime, world):
    async with runtime(*DEFINITIONS) as running:
        await populate(running, "zebrafish")
        await queued(running, 2)
    is_cut = True

    async def cut_off(delete, uid):
        nonlocal is_cut
        if is_cut:
            raise RuntimeError("The process dies.")
        is_cut = True
        await delete(uid)

    intercept(world.runs, "delete", cut_off)
    async with runtime(worker=False) as client:
        for _ in range(9):
            is_cut = False
            with pytest.raises(RuntimeError):
                await client.erase(labels={"tenant": "zebrafish"})
        is_cut = False
        await client.erase(labels={"tenant": "zebrafish"})
    assert b"zebrafish" not in await stored_bytes(world)


async def test_what_an_erased_run_creates_afterwards_is_removed_too(runtime):
    is_erased, has_tried = asyncio.Event(), asyncio.Event()

    @step
    async def late() -> None:
        while not is_erased.is_set():
            # As a body that is slow to notice its cancellation.
            with pytest.raises((asyncio.CancelledError, TimeoutError)):
                await asyncio.wait_for(forever(), 0.01)
        with pytest.raises(NotFound):
            await notes.execute("late", Noted("secret"))
        has_tried.set()

    @workflow
    async def straggler() -> None:
        await late()

    async with runtime(straggler, notes, lease=0.5) as running:
        run = await running.start(straggler, labels=ACME)
        await until(run.events)
        await running.erase(labels=ACME)
        is_erased.set()
        await asyncio.wait_for(has_tried.wait(), 10)
        assert await running.list() == []


async def test_an_entity_that_two_tenants_use_belongs_to_neither(runtime):
    async with runtime(agent, notes) as running:
        for labels in ({**ACME, "user": "ann"}, {**ACME, "user": "bob"}, {}):
            await said(await running.session(agent, labels=labels), "remember team")
        for labels in (ACME, GLOBEX):
            await said(await running.session(agent, labels=labels), "remember stock")
        assert (await running.inspect("team")).info.labels == ACME
        await running.erase(labels=ACME)
        assert await (await running.entity(notes, "stock", create=False)).state() == 2
        with pytest.raises(NotFound):
            await running.inspect("team")


async def test_a_handle_in_a_step_passes_labels_on_and_takes_them_away_too(runtime):
    clients = []

    @step
    async def write(id: str) -> None:
        entity = await clients[0].entity(notes, id, labels={"kind": "notes"})
        await entity.execute(Noted("text"))

    @workflow
    async def writer(id: str) -> None:
        await write(id)

    async with runtime(writer, notes) as running:
        clients.append(running)
        for id, labels in [("own", ACME), ("shared", ACME), ("shared", GLOBEX)]:
            await (await running.start(writer, id, labels=labels)).result(10)
        await running.erase(labels=ACME)
        assert [run.id for run in await running.list(name="notes")] == ["shared"]


@pytest.mark.parametrize(("labels", "status"), [(GLOBEX, "completed"), ({}, "failed")])
async def test_a_command_that_is_undecided_at_an_erasure_strands_nobody(runtime, labels, status):
    @workflow
    async def writer() -> None:
        await notes.execute("shared", Noted("text"))

    async with runtime(writer) as running:
        await reaches(await running.start(writer, labels=ACME), "waiting")
        other = await running.start(writer, labels=labels)
        await reaches(other, "waiting")
        await running.erase(labels=ACME)
        async with runtime(notes):
            await reaches(other, status)


async def test_a_log_that_another_tenants_fork_needs_is_reported(runtime):
    @workflow
    async def borrow() -> None:
        await spawn(agent, fork_of="original")

    async with runtime(agent, borrow) as running:
        await said(await running.session(agent, id="original", labels=ACME), "hello")
        await (await running.start(borrow, labels=GLOBEX)).result(10)
        assert (await running.erase(labels=ACME)).kept_for_forks == ["original"]


async def test_what_a_step_starts_through_a_runtime_has_its_labels(runtime):
    clients = []

    @step(replay="safe")
    async def start_more() -> None:
        [client] = current_call().deps
        for _ in range(2):
            await client.start("job", "x", id="job", labels={"kind": "extra"})
            await client.session("a", id="chat")
            await client.entity(notes, "entity")

    @workflow
    async def starter() -> None:
        await start_more()

    async with (
        runtime(starter, deps=nullcontext(clients)) as running,
        runtime(worker=False) as client,
    ):
        clients.append(client)
        await (await running.start(starter, id="starter", labels=ACME)).result(10)
        labels = {run.id: run.labels for run in await client.list()}
    assert labels == {
        "starter": ACME,
        "job": {**ACME, "kind": "extra"},
        "chat": ACME,
        "entity": ACME,
    }


@pytest.mark.parametrize("labels", [{}, None, {"tenant": ""}, {"tenant": None}])
async def test_erase_never_means_everything(runtime, labels):
    async with runtime(worker=False) as client:
        with pytest.raises(Invalid):
            await client.erase(labels=labels)


async def pages(fetch, **filters):
    found = [await fetch(**filters)]
    while found[-1].cursor is not None:
        found.append(await fetch(**filters, cursor=found[-1].cursor))
    return found


async def test_runs_and_approvals_come_in_pages_with_or_without_sub_tasks(fleet):
    async with fleet(agent) as running:
        for number in range(7):
            session = await running.session(agent, id=f"s{number}", labels=ACME)
            await session.send("split refund refund" if number % 2 else "refund")
        await (await running.session(agent, labels=GLOBEX)).send("refund")
        await pending(running, 11)

        top = await pages(running.list, labels=ACME, subtasks=False, limit=3)
        ids = [[run.id for run in page] for page in top]
        assert ids[:3] == [["s6", "s5", "s4"], ["s3", "s2", "s1"], ["s0"]]
        everything = [run.id for page in await pages(running.list, limit=4) for run in page]
        assert len(set(everything)) == len(everything) == 14

        requests = await pages(running.approvals, labels=ACME, limit=4)
        assert [len(page) for page in requests] == [4, 4, 2]
        own = await pages(running.approvals, labels=ACME, subtasks=False, limit=3)
        assert [each.session_id for page in own for each in page] == ["s0", "s2", "s4", "s6"]
        with pytest.raises(Invalid):
            await running.list(cursor="nonsense")
