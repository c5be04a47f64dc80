"""What a worker and an operator do costs the same file operations however many runs are old."""

import asyncio
import itertools
import os
import random
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from backends import open_world
from backends.local import buckets, checking, disk, folder, index
from harness import Runtime, workflow
from tests.backends.test_local import counted
from world import NewMessage, NewRun, RunQuery

HOUR = 3_600_000
DEFINITION = "workflow:job"
BLOCKED = RunQuery([DEFINITION], ["blocked"])


@workflow(name="job")
async def job():
    return "done"


def local(directory):
    return open_world("local", data_dir=directory, namespace="default")


async def fill(directory, periods):
    """Store 20 finished runs in each of many groups of buckets, and one run that is due."""
    numbers = itertools.count()

    def new_uid(_):
        number = next(numbers)
        return f"{number // 20:05x}{number:027x}"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder.Folder, "new_uid", new_uid)
        async with local(directory) as world:
            news = [NewRun(str(number), DEFINITION, "completed") for number in range(periods * 20)]
            await asyncio.gather(*map(world.runs.create, news))
            await world.runs.create(
                NewRun("due", "other", "new", message=NewMessage("k", "d", b""))
            )


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    small, large = (tmp_path_factory.mktemp("store") for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "sync", lambda fds, metadata=False: None)
        asyncio.run(fill(small, 2))
        asyncio.run(fill(large, 30))
    return small, large


OPERATIONS = {
    "open": lambda world: asyncio.sleep(0),
    "first claim": lambda world: world.queue.claim([DEFINITION], 10, HOUR),
    "blocked runs": lambda world: world.runs.list(BLOCKED),
    "newest page": lambda world: world.runs.list(RunQuery(newest_first=True, limit=10)),
    "page by status": lambda world: world.runs.list(
        RunQuery(statuses=["completed"], newest_first=True, limit=10)
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
async def test_an_operation_of_a_new_process_is_flat(stores, name):
    costs = []
    for directory in stores:
        with counted() as counts:
            async with local(directory) as world:
                await OPERATIONS[name](world)
        costs.append(counts)
    small, large = costs
    # A page lists one name for each group, and no other operation does.
    names = large.pop("listdir size", 0) - small.pop("listdir size", 0)
    assert names == (28 if "page" in name else 0)
    del small["pread size"], large["pread size"]
    assert small == large


PAGES = {
    "all": {},
    "status": {"statuses": ["completed", "failed"]},
    "three filters": {"definitions": [DEFINITION], "statuses": ["completed"], "labels": {"a": "b"}},
    "part of an id": {"id_hint": "run"},
}


async def burst(world, numbers):
    news = [NewRun(f"run-{number}", DEFINITION, "completed", {"a": "b"}) for number in numbers]
    return [created.run for created in await asyncio.gather(*map(world.runs.create, news))]


def bucket_sizes(directory):
    return [len(disk.names(each)) for each in sorted(directory.glob("default/runs/*/*"))]


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)
    monkeypatch.setattr(buckets, "RUNS", 20)
    monkeypatch.setattr(buckets, "COUNT_EVERY", 4)


async def test_a_page_reads_few_names_however_many_runs_came_at_once(tmp_path, small_buckets):
    async def names_read(**query):
        with counted() as counts:
            page = await world.runs.list(RunQuery(limit=10, **query))
        assert len(page.runs) == 10
        return counts["listdir size"]

    async with local(tmp_path) as world:
        runs = await burst(world, range(600))
        for name, filters in PAGES.items():
            for start in ({}, {"newest_first": True}, {"cursor": runs[295].uid}):
                # Each filter lists one group of 30 buckets, and at most two buckets of 20 runs.
                most = max(len(filters), 1) * (1 + 30 + 2 * 20)
                assert await names_read(**filters, **start) <= most, name


async def test_a_store_that_fills_slowly_has_one_bucket(tmp_path, small_buckets, monkeypatch):
    days = itertools.count(time.time_ns(), 24 * HOUR * 10**6)
    monkeypatch.setattr(folder, "time", SimpleNamespace(time_ns=lambda: next(days)))
    for number in range(21):
        async with local(tmp_path) as world:
            await burst(world, [number])
    assert bucket_sizes(tmp_path) == [20, 1]
    assert len(list(tmp_path.glob("default/index/ids/*/*"))) == 2


async def test_processes_that_take_turns_share_buckets_and_keep_the_order(tmp_path, small_buckets):
    async with local(tmp_path) as one, local(tmp_path) as two, local(tmp_path) as three:
        runs = []
        for number, world in enumerate(random.Random(0).choices([one, two, three], k=150)):
            runs += await burst(world, [number])
        assert (await one.runs.list(RunQuery(limit=200))).runs == runs
    *full, _ = bucket_sizes(tmp_path)
    assert all(20 <= size <= 20 + 3 * 4 for size in full)


async def test_a_run_sorts_after_deleted_ones_and_without_the_file_of_buckets(
    tmp_path, small_buckets
):
    async with local(tmp_path) as world:
        runs = await burst(world, range(41))
        for run in runs[10:]:
            await world.runs.delete(run.uid)
    async with local(tmp_path) as world:
        runs += await burst(world, [41])
    (tmp_path / "default/bucket").unlink()
    async with local(tmp_path) as world:
        runs += await burst(world, [42])
    assert runs == sorted(runs, key=lambda run: run.uid)


def test_choosing_the_backend_reads_one_id(stores, monkeypatch):
    seen, scandir = [], os.scandir

    @contextmanager
    def counting(path):
        with scandir(path) as entries:
            yield (seen.append(entry) or entry for entry in entries)

    monkeypatch.setattr(os, "scandir", counting)
    local(stores[1])
    assert 0 < len(seen) <= 4


async def test_a_worker_starts_without_opening_an_old_run(stores, monkeypatch):
    monkeypatch.setattr(checking, "PAUSE_SECONDS", 3600)
    opened, real = set(), disk.open_file
    monkeypatch.setattr(disk, "open_file", lambda *given: opened.add(given[0]) or real(*given))
    async with Runtime(job, world=local(stores[1])) as runtime:
        handle = await runtime.start(job)
        assert await handle.result(30) == "done"
        await runtime.drain()
        run = await runtime.world.runs.get(handle.id)
        assert {path.parent.name for path in opened if path.name == "log"} == {run.uid}
        await runtime.world.runs.delete(run.uid)


async def test_a_listing_stays_flat_while_other_runs_change(stores, monkeypatch):
    matching, others = index.Index.matching, itertools.count()

    def while_changing(self, *arguments):
        self.stamp(f"{next(others):032x}")
        return matching(self, *arguments)

    monkeypatch.setattr(index.Index, "matching", while_changing)
    async with local(stores[1]) as world:
        with counted() as counts:
            assert (await world.runs.list(BLOCKED)).runs == []
    assert next(others) == 2
    assert counts["listdir size"] == 0
