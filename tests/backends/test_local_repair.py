"""A log that loses its last commit, or any part of it, does not strand its run."""

import os
import shutil
import time
from unittest.mock import Mock

import pytest

from backends import open_world
from backends.local import checking, disk
from backends.local.folder import now
from tests.support.waiting import until
from world import Batch, Corrupt, NewMessage, NewRun, Parent, Release

HOUR = 3_600_000


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)


@pytest.fixture
def no_pause(monkeypatch):
    """Each claim takes a step of the slow pass."""
    monkeypatch.setattr(checking, "PAUSE_SECONDS", 0)


def local(directory):
    return open_world("local", data_dir=directory)


def log_of(directory, uid):
    (path,) = directory.glob(f"default/runs/*/*/{uid}/log")
    return path


def cut_last_byte(directory, uid):
    log = log_of(directory, uid)
    os.truncate(log, log.stat().st_size - 1)


async def abandoned(world, id="run"):
    """The lease on a new run, which expires at once."""
    return (await world.runs.create(NewRun(id, "job", "running", lease_ms=1))).lease


async def claimed_ids(world):
    return [claim.run.id for claim in await world.queue.claim(["job"], 10, HOUR)]


LAST_COMMITS = {
    "park": lambda world, lease: world.events.append(Batch(lease, 0, [b"1"], release=Release(0))),
    "sleep": lambda world, lease: world.queue.release(lease, Release(0, HOUR)),
    "claim": lambda world, lease: world.queue.claim_run("run", HOUR),
    "late renewal": lambda world, lease: world.queue.renew([lease], HOUR),
}


@pytest.mark.parametrize("last_commit", LAST_COMMITS)
async def test_a_run_is_claimed_after_a_cut_at_any_byte_of_its_last_commit(
    tmp_path, no_pause, last_commit
):
    whole, copy = tmp_path / "whole", tmp_path / "copy"
    async with local(whole) as world:
        lease = await abandoned(world)
        due_at = (await world.runs.get("run")).due_at
        await until(lambda: now() > due_at)
        start = log_of(whole, lease.uid).stat().st_size
        await LAST_COMMITS[last_commit](world, lease)
        assert await claimed_ids(world) == []
    end = log_of(whole, lease.uid).stat().st_size
    assert end > start
    for length in range(start, end):
        shutil.copytree(whole, copy)
        os.truncate(log_of(copy, lease.uid), length)
        async with local(copy) as world:
            assert await claimed_ids(world) == ["run"], length
            assert await claimed_ids(world) == []
        shutil.rmtree(copy)


async def test_a_cut_in_the_only_commit_is_corrupt(tmp_path):
    async with local(tmp_path) as world:
        log = log_of(tmp_path, (await abandoned(world)).uid)
    for length in reversed(range(log.stat().st_size)):
        os.truncate(log, length)
        async with local(tmp_path) as world:
            with pytest.raises(Corrupt):
                await world.runs.get("run")


@pytest.mark.parametrize("reminder", ["message", "timer"])
async def test_a_worker_that_has_checked_the_index_is_reminded_of_the_run(
    tmp_path, no_pause, reminder
):
    async with local(tmp_path) as worker, local(tmp_path) as other:
        assert await claimed_ids(worker) == []
        lease = await abandoned(other)
        await other.queue.release(lease, Release(0, {"message": None, "timer": 1}[reminder]))
        cut_last_byte(tmp_path, lease.uid)
        if reminder == "message":
            await other.queue.send(lease.uid, NewMessage("key", "digest", b"go"))
        await until(lambda: claimed_ids(worker))


async def strand_an_old_run(directory):
    async with local(directory) as world:
        lease = await abandoned(world)
        await world.queue.release(lease, Release(0))
        for number in range(5):
            await world.runs.create(NewRun(f"newer {number}", "job", "pending"))
    cut_last_byte(directory, lease.uid)


async def claimed_by_a_new_worker(directory):
    async with local(directory) as world:
        return await claimed_ids(world)


async def test_each_worker_goes_on_where_the_last_one_stopped(tmp_path, no_pause, monkeypatch):
    monkeypatch.setattr(checking, "STEP_RUNS", 2)
    await strand_an_old_run(tmp_path)
    assert [await claimed_by_a_new_worker(tmp_path) for _ in range(3)] == [[], [], ["run"]]


@pytest.mark.parametrize("reason", ["rested", "garbled", "clock set back", "scrub"])
async def test_a_finished_pass_is_repeated_only_for_a_reason(
    tmp_path, no_pause, monkeypatch, reason
):
    assert await claimed_by_a_new_worker(tmp_path) == []
    await strand_an_old_run(tmp_path)
    assert await claimed_by_a_new_worker(tmp_path) == []
    if reason == "rested":
        monkeypatch.setattr(checking, "REST_SECONDS", 0)
    elif reason == "garbled":
        (tmp_path / "default/checked").write_bytes(b"\xff\0")
    elif reason == "clock set back":
        monkeypatch.setattr(checking, "time", Mock(time=lambda: 1.0, monotonic=time.monotonic))
    else:
        async with local(tmp_path) as world:
            await world.scrub()
    assert await claimed_by_a_new_worker(tmp_path) == ["run"]


async def test_a_deleted_run_is_not_woken_by_a_cut(tmp_path, no_pause):
    async with local(tmp_path) as world:
        lease = await abandoned(world)
        await world.runs.create(NewRun("fork", "job", "pending", parent=Parent(lease.uid, 0)))
        await world.runs.delete(lease.uid)
    cut_last_byte(tmp_path, lease.uid)
    async with local(tmp_path) as world:
        assert await claimed_ids(world) == []
