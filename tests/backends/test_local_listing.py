"""What a listing reads on the local backend, and that its index never hides a run.

`test_local_processes` compares filtered listings with the whole one after a kill at every step.
"""

import asyncio
import enum
import errno
import os
import random
import shutil

import pytest

from backends import open_world
from backends.local import checking, disk, folder, listing, reading
from backends.transitions import matches
from harness import Runtime
from world import Batch, LeaseLost, NewRun, Release, RunQuery, Unavailable

HOUR = 3_600_000
FAILED = RunQuery(statuses=["failed"])


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)


@pytest.fixture
def local(tmp_path):
    """Each call gives a World that shares only files with the others, as a process does."""
    return lambda: open_world("local", data_dir=tmp_path, namespace="default")


@pytest.fixture
def reads(monkeypatch):
    """The uids of the runs whose logs were opened."""
    uids, real = [], folder.Folder.reading

    def counting(self, uid, **options):
        uids.append(uid)
        return real(self, uid, **options)

    monkeypatch.setattr(folder.Folder, "reading", counting)
    return uids


async def add(world, id, status="done", definition="job", **settings):
    return (await world.runs.create(NewRun(id, definition, status, **settings))).run


async def add_many(world, count=40):
    await asyncio.gather(*(add(world, f"plain-{number}") for number in range(count)))


async def change(world, id, **changes):
    claim = await world.queue.claim_run(id, HOUR)
    await world.events.append(
        Batch(claim.lease, claim.run.last_seq, [b"event"], release=Release(0), **changes)
    )


async def ids(world, query):
    return [run.id for run in (await world.runs.list(query)).runs]


def entries(directory):
    return list(directory.glob("default/index/*/*/*/*"))


async def test_a_new_process_reads_only_the_runs_that_it_returns(local, reads):
    async with local() as world:
        await add(world, "needle", "failed", "rare", labels={"team": "a"})
        await add_many(world)
        await change(world, "plain-0", status="failed", labels={"team": "a"})
        await change(world, "plain-0", status="done", labels={})
    for query, expected in [
        (FAILED, ["needle"]),
        (RunQuery(statuses=["failed", "blocked"], newest_first=True), ["needle"]),
        (RunQuery(["rare"]), ["needle"]),
        (RunQuery(labels={"team": "a"}, statuses=["done", "failed"]), ["needle"]),
        (RunQuery(["job"], ["failed"]), []),
        (RunQuery(labels={"team": "b"}), []),
        (RunQuery(statuses=[]), []),
        (RunQuery(id_hint="eedl"), ["needle"]),
    ]:
        reads.clear()
        async with local() as world:
            assert await ids(world, query) == expected
        assert len(reads) == len(expected)


async def test_a_search_by_part_of_an_id_reads_what_it_finds(local, reads):
    async with local() as world, Runtime(world=world, worker=False) as client:
        long = "\N{SNOWMAN}" * 199 + "x"
        for id in (long, "é/..-x", *map(str, range(30))):
            await client.session("ops", id=id)
        reads.clear()
        assert [run.id for run in await client.list(id_contains="x")] == ["é/..-x", long]
        assert len(reads) == 2
        for nowhere in ("X", "\ud800", "\0", "y" * 500):
            assert await client.list(id_contains=nowhere) == []


async def test_a_status_or_label_that_is_an_enum_is_listed_under_its_value(local):
    word = enum.Enum("Word", {"FAILED": "failed"}, type=str).FAILED
    async with local() as world, local() as other:
        await add(world, "run", word, labels={"outcome": word})
        assert await ids(other, FAILED) == ["run"]
        assert await ids(other, RunQuery(labels={"outcome": "failed"})) == ["run"]


async def test_a_commit_that_keeps_the_lease_leaves_the_index_alone(local, monkeypatch):
    async with local() as world, local() as other:
        await add(world, "run")
        lease = (await world.queue.claim_run("run", HOUR)).lease
        monkeypatch.setattr(world.store._folder, "index", None)
        await world.events.append(Batch(lease, 0, [b"event"], status="failed", labels={"a": "b"}))
        assert await ids(other, RunQuery(statuses=["failed"], labels={"a": "b"})) == ["run"]
        assert await ids(other, RunQuery(statuses=["done"])) == []
        # Nor does a release that leaves the run as it was found.
        await world.events.append(
            Batch(lease, 1, [b"event"], status="done", labels={}, release=Release(0))
        )
        assert await ids(other, RunQuery(statuses=["done"])) == ["run"]


async def test_the_directories_above_an_entry_are_synced_when_they_may_be_new(local, monkeypatch):
    synced = []
    monkeypatch.setattr(disk, "sync_paths", synced.extend)
    monkeypatch.setattr(folder.Folder, "new_uid", lambda _: "0000000" + os.urandom(14).hex()[:25])
    async with local() as world, local() as other:
        tree = world.store._folder.index.directory / "ids"
        runs = [await add(world, "first")]
        assert {tree.parent, tree, tree / "00000"} <= set(synced)
        synced.clear()
        runs.append(await add(world, "second"))
        assert {tree.parent, tree, tree / "00000"} & set(synced) == set()
        assert tree / "00000/0000000" in synced
        for run in runs:
            await other.runs.delete(run.uid)
        synced.clear()
        await add(world, "third")
        assert {tree.parent, tree, tree / "00000"} <= set(synced)


async def test_random_changes_list_as_a_scan_does_across_periods_and_pages(local, monkeypatch):
    chance = random.Random(0)
    monkeypatch.setattr(
        folder.Folder,
        "new_uid",
        lambda _: f"{chance.randrange(2):05x}{chance.randrange(2):02x}{chance.randbytes(14).hex()}"[
            :32
        ],
    )
    async with local() as world, local() as other:
        for _ in range(50):
            id, status, team = (chance.choice(each) for each in ("abcdefgh", "xyz", "12"))
            run = await add(world, id, status, labels={"team": team})
            claim = await world.queue.claim_run(id, HOUR)
            if claim is None:
                await world.runs.delete(run.uid)
            else:
                release = chance.choice([Release(0)] * 3 + [None])
                changes = {"status": status, "labels": {"team": team}, "definition": team}
                await world.events.append(
                    Batch(claim.lease, run.last_seq, [b"event"], release=release, **changes)
                )
            filters = chance.choice(
                [{"statuses": ["x", "y"]}, {"definitions": ["1"], "labels": {"team": "1"}}]
            ) | {"newest_first": chance.random() < 0.5}
            everyone = await other.runs.list(RunQuery(newest_first=filters["newest_first"]))
            found, cursor = [], ""
            while cursor is not None:
                page = await other.runs.list(RunQuery(**filters, limit=2, cursor=cursor or None))
                found, cursor = [*found, *page.runs], page.cursor
            assert found == [run for run in everyone.runs if matches(run, RunQuery(**filters))]


def meanwhile(monkeypatch, owner, name, work):
    """Run `work()` on the loop after the next call of a function, which a store's thread makes."""
    real, loop = getattr(owner, name), asyncio.get_running_loop()

    def call(*arguments):
        monkeypatch.setattr(owner, name, real)
        result = real(*arguments)
        asyncio.run_coroutine_threadsafe(work(), loop).result(60)
        return result

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("moves", [1, 100], ids=["once", "at every look"])
@pytest.mark.parametrize("level", range(3))
async def test_a_run_that_moves_to_a_status_already_read_is_not_missed(
    local, monkeypatch, level, moves
):
    async with local() as world, local() as other:
        await add(world, "run")
        reader, loop = world.store._folder.index, asyncio.get_running_loop()
        matching, statuses, left = reader.matching, ["failed", "done"], [moves]

        def slowly(query, above):
            if len(above) != level or not left[0]:
                return matching(query, above)
            left[0] -= 1
            first = matching(RunQuery(statuses=statuses[:1]), above)
            moving = change(other, "run", status=statuses[0])
            asyncio.run_coroutine_threadsafe(moving, loop).result(60)
            statuses.reverse()
            second = matching(RunQuery(statuses=statuses[:1]), above)
            assert not first | second
            return set()

        monkeypatch.setattr(reader, "matching", slowly)
        assert await ids(world, RunQuery(statuses=["failed", "done"])) == ["run"]
        assert left[0] < moves


async def test_a_run_whose_lease_is_replaced_as_leases_are_read_is_not_missed(local, monkeypatch):
    async with local() as world, local() as other:
        lease = (await world.runs.create(NewRun("run", "job", "failed", lease_ms=HOUR))).lease
        wakes, loop = world.store._folder.wakes, asyncio.get_running_loop()
        held_uids = wakes.held_uids

        def miss_both_leases():
            monkeypatch.setattr(wakes, "held_uids", held_uids)
            renewal = other.queue.renew([lease], HOUR // 2)
            asyncio.run_coroutine_threadsafe(renewal, loop).result(60)
            return set()

        monkeypatch.setattr(wakes, "held_uids", miss_both_leases)
        assert await ids(world, FAILED) == ["run"]


async def test_a_delete_leaves_nothing_of_a_run_that_is_damaged_or_being_released(
    local, tmp_path, monkeypatch
):
    async with local() as world, local() as other:
        damaged = await add(world, "damaged", labels={"team": "a"})
        (world.store._folder.directory(damaged.uid) / "log").write_bytes(b"damage")
        await other.runs.delete(damaged.uid)
        assert entries(tmp_path) == []

        run = await add(world, "run")
        meanwhile(monkeypatch, world.store._folder.index, "add", lambda: other.runs.delete(run.uid))
        with pytest.raises(LeaseLost):
            await change(world, "run", status="failed")
        assert entries(tmp_path) == []


async def test_a_scrub_removes_the_entries_of_a_run_that_an_older_release_deleted(local, tmp_path):
    async with local() as world:
        run = await add(world, "run")
        shutil.rmtree(world.store._folder.directory(run.uid))
        assert await ids(world, RunQuery(["job"])) == []
        await world.scrub()
        assert entries(tmp_path) == []


async def test_a_store_with_no_index_lists_rightly_while_listings_fill_one(
    local, tmp_path, reads, monkeypatch
):
    monkeypatch.setattr(listing, "FILL_STEP_RUNS", 7)
    async with local() as world:
        await add(world, "old", "failed")
        await add_many(world, 20)
    shutil.rmtree(tmp_path / "default/index")
    reads.clear()
    async with local() as world, local() as other:
        assert reads == []
        filler = world.store._filler
        filler.step()
        await change(other, "plain-19", status="failed")
        await change(other, "plain-0", status="failed")
        expected = ["old", "plain-0", "plain-19"]
        for _ in range(3):
            assert await ids(world, FAILED) == expected
        reads.clear()
        assert await ids(other, FAILED) == expected
        assert len(reads) == 3
        assert len(entries(tmp_path)) == 3 * 21


async def test_a_run_that_is_deleted_as_the_index_is_filled_leaves_no_entry(
    local, tmp_path, monkeypatch
):
    async with local() as world:
        await add(world, "run")
        shutil.rmtree(tmp_path / "default/index")
        monkeypatch.setattr(reading, "is_gone", lambda folder, uid: True)
        world.store._filler.step()
        assert entries(tmp_path) == []


async def test_a_full_disk_leaves_the_index_incomplete_and_refuses_a_release(
    local, tmp_path, monkeypatch
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with local() as world:
        await add(world, "run", "failed")
        shutil.rmtree(tmp_path / "default/index")
        with monkeypatch.context() as patch:
            patch.setattr(os, "link", full)
            assert await ids(world, FAILED) == ["run"]
            assert not world.store._folder.index.is_complete()
            with pytest.raises(Unavailable):
                await change(world, "run", status="done")
        assert await ids(world, FAILED) == ["run"]
        assert world.store._folder.index.is_complete()


async def test_a_worker_restores_lost_entries(local, tmp_path, monkeypatch):
    monkeypatch.setattr(checking, "PAUSE_SECONDS", 0)
    async with local() as world:
        await add(world, "run", "failed")
        for entry in entries(tmp_path):
            entry.unlink()
        await world.queue.claim(["job"], 1, HOUR)
        assert await ids(world, FAILED) == ["run"]
