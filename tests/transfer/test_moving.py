import asyncio
from contextlib import AsyncExitStack

import pytest

from backends import open_world
from harness import Agent, Runtime, sleep, step, wait_for_signal, workflow
from harness.runs import leasing
from harness.testing import ScriptedModel
from harness.transfer import IntoWorld, Report, import_runs, move_runs, revive, writing
from tests.support.spies import intercept
from tests.support.waiting import reaches
from world import Batch, Corrupt, Invalid, NewMessage, NewRun, NotFound, Parent, Release, RunQuery


@pytest.fixture
async def worlds():
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(open_world("memory", namespace=name)) for name in "abc"
        ]


@pytest.fixture(params=["directly", "by archive"])
def move(request, tmp_path):
    async def move(source, target, *ids):
        report = Report()
        if request.param == "directly":
            await move_runs(source, IntoWorld(target), ids, report)
            return report
        path, out = tmp_path / f"{source.namespace}-{target.namespace}.jsonl", Report()
        async with writing(path, resume=True) as archive:
            await move_runs(source, archive, ids, out)
        await import_runs(path, IntoWorld(target), report)
        report.refused |= out.refused
        return report

    return move


async def seed(world, id, parent=None, delay_ms=None):
    new = NewRun(
        id,
        "job",
        "waiting",
        {"a": "b"},
        NewMessage("k1", "d1", b"read"),
        parent,
        1000,
        created_at=5,
    )
    lease = (await world.runs.create(new)).lease
    await world.streams.append(lease, "open", 0, [b"\0", b""])
    await world.streams.close(lease, "shut")
    await world.events.append(
        Batch(lease, 0, [id.encode(), b"\xff"], 1, release=Release(1, delay_ms))
    )
    return lease.uid


async def live(*worlds):
    pages = [await world.runs.list(RunQuery(definitions=["job"])) for world in worlds]
    return [[run.id for run in page.runs] for page in pages]


async def test_everything_of_a_run_arrives(worlds, move):
    source, target, _ = worlds
    await source.queue.send(await seed(source, "mail"), NewMessage("k2", "d2", b"unread"))
    timer = await source.runs.get_by_uid(await seed(source, "timer", delay_ms=3_600_000))
    await seed(source, "parked")
    assert (await move(source, target)).delivered == 3
    run = await target.runs.get("mail")
    assert (run.status, run.labels, run.created_at) == ("waiting", {"a": "b"}, 5)
    assert [event.payload for event in await target.events.read(run.uid)][:2] == [b"mail", b"\xff"]
    inbox = [
        (message.key, message.digest, message.payload)
        for message in await target.queue.inbox(run.uid)
    ]
    assert inbox == [("k1", "d1", None), ("k2", "d2", b"unread")]
    assert [chunk.payload for chunk in (await target.streams.read(run.uid, "open")).chunks] == [
        b"\0",
        b"",
    ]
    assert [(await target.streams.read(run.uid, name)).ended for name in ("open", "shut")] == [
        False,
        True,
    ]
    assert abs((await target.runs.get("timer")).due_at - timer.due_at) < 60_000
    assert [claim.run.id for claim in await target.queue.claim(["job"], 10, 1000)] == ["mail"]
    assert await live(source) == [[]]


async def test_ancestry_arrives_through_deleted_runs(worlds, move):
    source, target, third = worlds
    root = await seed(source, "root")
    middle = await seed(source, "middle", Parent(root, 1))
    await seed(source, "leaf", Parent(middle, 2))
    await source.runs.delete(middle)
    await seed(source, "middle")
    await move(source, target)
    await move(target, third)
    assert await live(third) == [["root", "leaf", "middle"]]
    leaf = await third.runs.get("leaf")
    kept = await third.runs.get_by_uid(leaf.parent.uid)
    assert (kept.deleted, leaf.parent.seq, kept.parent) == (
        True,
        2,
        Parent((await third.runs.get("root")).uid, 1),
    )
    assert (await third.events.read(kept.uid))[0].payload == b"middle"


async def test_a_held_run_and_its_forks_stay_and_the_others_go(worlds, move):
    source, target, _ = worlds
    await seed(source, "fork", Parent(await seed(source, "held"), 1))
    await seed(source, "free")
    claim = await source.queue.claim_run("held", 3_600_000)
    refused = (await move(source, target)).refused
    assert (list(refused), refused["held"]) == (["held", "fork"], "a worker holds it")
    assert await live(source, target) == [["held", "fork"], ["free"]]
    await source.queue.release(claim.lease, Release(1))
    report = await move(source, target)
    assert (report.delivered, report.earlier, report.refused) == (2, 1, {})


async def test_an_id_that_is_taken_loses_nothing(worlds):
    source, target, _ = worlds
    await seed(source, "same", delay_ms=3_600_000)
    theirs, report = await target.runs.get_by_uid(await seed(target, "same")), Report()
    await move_runs(source, IntoWorld(target), [], report)
    assert "another run with this id" in report.refused["same"]
    assert await target.runs.get("same") == theirs
    ours = await source.runs.get("same")
    assert (ours.definition, ours.held, ours.due_at > ours.updated_at + 3_000_000) == (
        "job",
        False,
        True,
    )


async def test_a_copy_that_reads_back_wrong_retires_nothing(worlds):
    source, target, _ = worlds
    await seed(source, "r")
    intercept(
        target.streams, "append", lambda append, *args: append(*args[:3], [b"?"] * len(args[3]))
    )
    await move_runs(source, IntoWorld(target), [], report := Report())
    assert "reads back differently" in report.refused["r"]
    assert await live(source, target) == [["r"], []]


async def test_a_move_that_is_cut_off_at_any_write_resumes_and_is_never_live_twice(
    move, monkeypatch, tmp_path
):
    monkeypatch.setattr(leasing, "LEASE_MS", 40)
    writes = {
        "runs": ["create", "delete"],
        "events": ["append"],
        "streams": ["append", "close"],
        "queue": ["send"],
    }
    for cut in range(1, 100):
        async with (
            open_world("memory", namespace=f"a{cut}") as source,
            open_world("memory") as target,
        ):
            parent = await seed(source, "gone")
            await source.queue.send(
                await seed(source, "r", Parent(parent, 1)), NewMessage("k2", "d", b"unread")
            )
            await source.runs.delete(parent)
            count = 0

            async def dying(write, *args, cut=cut, source=source, target=target):
                nonlocal count
                reply = await write(*args)
                assert await live(source, target) != [["r"], ["r"]]
                if (count := count + 1) == cut:
                    raise SystemError
                return reply

            for world in (source, target):
                for facet, names in writes.items():
                    for name in names:
                        intercept(getattr(world, facet), name, dying)
            try:
                await move(source, target)
            except SystemError:
                assert (await move(source, target)).refused == {}
            else:
                break
            run = await target.runs.get("r")
            assert await live(source, target) == [[], ["r"]]
            assert (run.last_seq, run.inbox_length, run.streams) == (3, 2, {"open": 2, "shut": 0})
            assert [
                each.id for each in (await target.runs.list(RunQuery(statuses=["waiting"]))).runs
            ] == ["r"]
    assert 12 < cut < 99


async def test_a_stale_staged_copy_never_comes_alive(worlds):
    source, first, second = worlds
    await seed(source, "r")

    async def cut_off(append, batch):
        raise SystemError

    append = source.events.append
    intercept(source.events, "append", cut_off)
    with pytest.raises(SystemError):
        await move_runs(source, IntoWorld(first), [], Report())
    source.events.append = append
    await move_runs(source, IntoWorld(second), [], Report())
    await move_runs(source, IntoWorld(first), [], Report())
    assert await live(*worlds) == [[], [], ["r"]]


async def test_a_late_message_is_forwarded_and_a_run_can_come_back(worlds, move):
    source, target, _ = worlds
    uid = await seed(source, "r")
    await move(source, target)
    await source.queue.send(uid, NewMessage("late", "d", b"late"))
    await move(source, target)
    assert (await move(target, source)).refused == {}
    assert await live(source, target) == [["r"], []]
    assert (await source.queue.inbox((await source.runs.get("r")).uid))[-1].payload == b"late"


async def test_an_export_can_be_imported_where_it_came_from(worlds, tmp_path):
    source = worlds[0]
    await seed(source, "r")
    async with writing(tmp_path / "a", resume=True) as archive:
        await move_runs(source, archive, [], Report())
    await import_runs(tmp_path / "a", IntoWorld(source), Report())
    assert await live(source) == [["r"]]


async def test_a_damaged_or_cut_archive_imports_nothing(worlds, tmp_path):
    source, target, _ = worlds
    await seed(source, "r")
    path = tmp_path / "backup.jsonl"
    async with writing(path, resume=False) as archive:
        await move_runs(source, archive, [], Report(), keep=True)
    whole = path.read_bytes()
    lines = whole.splitlines(keepends=True)
    damaged = [
        whole[:-9],
        whole.replace(b"waiting", b"running"),
        whole.replace(b'"version":1', b'"version":2'),
        b"",
    ]
    for data in damaged + [
        b"".join(lines[:index] + lines[index + 1 :]) for index in range(len(lines) - 1)
    ]:
        path.write_bytes(data)
        with pytest.raises(Corrupt):
            await import_runs(path, IntoWorld(target), Report())
    assert (await target.runs.list(RunQuery())).runs == []
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n\r\n").strip())
    await import_runs(path, IntoWorld(target), Report())
    assert await live(source, target) == [["r"], ["r"]]


async def test_sessions_and_timers_go_on_and_old_handles_say_where(worlds, move):
    source, target, _ = worlds
    agent, ran = Agent("a", model=ScriptedModel("one", "two")), []

    @workflow
    async def main():
        await step(name="once")(lambda: ran.append(1))()
        await asyncio.gather(wait_for_signal("go"), sleep(0.5))

    async with Runtime(agent, main, world=source) as old:
        session, run = await old.session(agent, id="s"), await old.start(main, id="w")
        await (await session.send("hi", key="first")).result(30)
        await reaches(run, "waiting")
    await move(source, target)
    with pytest.raises(NotFound, match="was moved"):
        await run.signal("go", key="k")
    async with Runtime(agent, main, world=target, poll=0.02) as new:
        session, run = await new.session(agent, id="s"), await new.run("w")
        assert (await (await session.send("hi", key="first")).result(30)).text == "one"
        assert (await (await session.send("more")).result(30)).text == "two"
        await run.signal("go", key="k")
        await run.result(30)
    assert ran == [1]


async def test_a_run_that_an_export_left_unfinished_holds_up_no_other(worlds, tmp_path):
    source, target, _ = worlds
    for id in "ab":
        await seed(source, id)
    async with writing(path := tmp_path / "a", resume=True) as archive:
        await move_runs(source, archive, [], Report())
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    await import_runs(path, IntoWorld(target), report := Report())
    assert (list(report.refused), await live(target)) == (["b"], [["a"]])


async def test_a_run_that_was_deleted_after_its_move_stays_deleted(worlds, move):
    source, target, _ = worlds
    await seed(source, "r")
    await move(source, target)
    await target.runs.delete((await target.runs.get("r")).uid)
    await move(source, target)
    assert await live(source, target) == [[], []]


async def test_runs_are_not_moved_into_a_backup(tmp_path):
    async with writing(tmp_path / "a", resume=False):
        pass
    with pytest.raises(Invalid, match="is a backup"):
        await writing(tmp_path / "a", resume=True).__aenter__()


async def test_runs_that_went_elsewhere_are_reported_and_can_be_revived(worlds):
    source, lost, other = worlds
    await seed(source, "r")
    await move_runs(source, IntoWorld(lost), [], Report())
    await move_runs(source, IntoWorld(other), [], report := Report())
    assert (report.earlier, report.elsewhere) == (0, {"memory (namespace b)": 1})
    await revive(source, "r")
    assert await live(source) == [["r"]]
