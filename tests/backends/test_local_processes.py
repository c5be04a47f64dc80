"""The local backend with real processes that are killed, stopped, limited or racing.

Run as a script, this file forks a child for each line of its input, which is far quicker than
starting Python anew.
"""

import asyncio
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import pytest

from backends import open_world
from backends.local import buckets, disk, lifecycle, scrubbing
from backends.local.upgrade import upgrade
from backends.transitions import matches
from world import (
    Batch,
    Invalid,
    Lease,
    LeaseLost,
    NewMessage,
    NewRun,
    NotFound,
    Parent,
    Release,
    RunQuery,
    Unavailable,
)

HOUR = 3_600_000
MESSAGE = NewMessage("key", "digest", b"hello")


def local(directory):
    return open_world("local", data_dir=directory, namespace="default")


async def held(world, id="run", lease_ms=HOUR, **settings):
    return (
        await world.runs.create(NewRun(id, "job", "running", lease_ms=lease_ms, **settings))
    ).lease


async def runs(world):
    """Return every run, after checking that listings through the index agree."""
    found = (await world.runs.list(RunQuery())).runs
    statuses = sorted({run.status for run in found})
    for query in (RunQuery(statuses=statuses), RunQuery(["job"]), RunQuery(labels={"team": "a"})):
        expected = [run.uid for run in found if matches(run, query)]
        assert [run.uid for run in (await world.runs.list(query)).runs] == expected
    return {run.id: run for run in found}


async def claimed(world):
    return sorted(claim.run.id for claim in await world.queue.claim(["job"], 10, HOUR))


async def expire(world, lease):
    await world.queue.renew([lease], 1)
    while not (claim := await world.queue.claim_run("run", HOUR)):
        pass
    return claim


# Each scenario has a run "run" under `lease`. `act` is interrupted, and `check` is what another
# process does then.


class Create:
    async def act(self, world, lease):
        await world.runs.create(NewRun("new", "job", "theirs", message=MESSAGE))

    async def check(self, world, lease):
        listed = "new" in await runs(world)
        assert await claimed(world) == (["new"] if listed else [])
        created = await world.runs.create(NewRun("new", "job", "ours", message=MESSAGE))
        assert created.new != listed
        assert [each.payload for each in await world.queue.inbox(created.run.uid)] == [b"hello"]
        self.uid = created.run.uid

    async def resumed(self, world, lease):
        assert [run.uid for run in (await world.runs.list(RunQuery())).runs] == [
            lease.uid,
            self.uid,
        ]


class Fork:
    async def act(self, world, lease):
        with suppress(NotFound):
            await world.runs.create(NewRun("fork", "job", "new", parent=Parent(lease.uid, 0)))

    async def check(self, world, lease):
        await world.runs.delete(lease.uid)
        await self.resumed(world, lease)

    async def resumed(self, world, lease):
        if "fork" in await runs(world):
            assert (await world.runs.get_by_uid(lease.uid)).deleted
        else:
            with pytest.raises(NotFound):
                await world.runs.get_by_uid(lease.uid)


class Append:
    async def act(self, world, lease):
        with suppress(LeaseLost):
            await world.events.append(
                Batch(lease, 0, [b"one", os.urandom(40_000)], release=Release(0, 0))
            )

    async def check(self, world, lease):
        run = await world.runs.get("run")
        assert (run.last_seq, run.held) in [(0, True), (2, False)]
        (claim,) = (
            [await expire(world, lease)] if run.held else await world.queue.claim(["job"], 10, HOUR)
        )
        await world.events.append(Batch(claim.lease, run.last_seq, [b"taken over"]))
        self.tokens = [1] * run.last_seq + [2]

    async def resumed(self, world, lease):
        assert [event.token for event in await world.events.read(lease.uid)] == self.tokens
        assert await claimed(world) == []


class Relabel:
    """A run that is in the index moves to another status and label, and is then moved back."""

    async def prepare(self, world, lease):
        await world.queue.release(lease, Release(0))
        await world.queue.claim_run("run", HOUR)

    async def act(self, world, lease):
        with suppress(LeaseLost):
            await self.move(world, Lease(lease.uid, 2), 0, "done", {"team": "a"})

    async def check(self, world, lease):
        run = (await runs(world))["run"]
        assert (run.status, run.held) in [("running", True), ("done", False)]
        claim = await expire(world, Lease(lease.uid, 2))
        await self.move(world, claim.lease, run.last_seq, "running", {})
        await self.resumed(world, lease)

    async def resumed(self, world, lease):
        assert (await runs(world))["run"].status == "running"

    async def move(self, world, lease, after, status, labels):
        await world.events.append(
            Batch(lease, after, [b"event"], status=status, labels=labels, release=Release(0))
        )


class Send:
    async def prepare(self, world, lease):
        await world.queue.release(lease, Release(0, HOUR))

    async def act(self, world, lease):
        await world.queue.send(lease.uid, MESSAGE)

    async def check(self, world, lease):
        sent = (await world.runs.get("run")).inbox_length
        assert await claimed(world) == ["run"] * sent
        self.claims = 1 - sent

    async def resumed(self, world, lease):
        assert len(await world.queue.inbox(lease.uid)) == 1
        assert await claimed(world) == ["run"] * self.claims


class Claim:
    async def prepare(self, world, lease):
        await world.queue.release(lease, Release(0, 0))

    async def act(self, world, lease):
        await world.queue.claim(["job"], 1, 1)

    async def check(self, world, lease):
        while not (claims := await world.queue.claim(["job"], 1, HOUR)):
            pass
        self.lease = claims[0].lease

    async def resumed(self, world, lease):
        assert await world.queue.renew([self.lease], HOUR) == [0]


class Stream:
    async def act(self, world, lease):
        with suppress(LeaseLost):
            await world.streams.append(lease, "out", 0, [b"one", b"two"])
            await world.streams.drop(lease, "out")

    async def check(self, world, lease):
        claim = await expire(world, lease)
        length = claim.run.streams.get("out", 0)
        self.chunks = None
        with suppress(NotFound):
            await world.streams.append(claim.lease, "out", length, [b"three"])
            self.chunks = [b"one", b"two", b"three"] if length else [b"three"]
        await self.resumed(world, lease)

    async def resumed(self, world, lease):
        if self.chunks is None:
            assert not list(Path(world.location).rglob("stream-*"))
        else:
            assert [
                chunk.payload for chunk in (await world.streams.read(lease.uid, "out")).chunks
            ] == self.chunks


class Delete:
    """The run is the last fork of a deleted parent, so both are purged."""

    parent = True

    async def act(self, world, lease):
        await world.runs.delete(lease.uid)

    async def check(self, world, lease):
        if "run" in await runs(world):
            assert (await world.runs.get_by_uid(self.parent)).deleted
            await world.runs.delete(lease.uid)
        for uid in (lease.uid, self.parent):
            with pytest.raises(NotFound):
                await world.events.read(uid)
        self.uid = (await held(world)).uid

    async def resumed(self, world, lease):
        assert (await world.runs.get("run")).uid == self.uid


SCENARIOS = {
    each.__name__: each for each in (Create, Fork, Append, Relabel, Send, Claim, Stream, Delete)
}


def interrupt_at(step, number):
    """Signal this process just before its `step`th change to the file system."""
    steps = itertools.count(1)

    def interrupting(name, real):
        def call(*arguments, **options):
            if (name != "open" or arguments[1] & os.O_CREAT) and next(steps) == step:
                os.kill(os.getpid(), number)
            return real(*arguments, **options)

        return call

    for name in (
        "open",
        "write",
        "writev",
        "mkdir",
        "rmdir",
        "rename",
        "replace",
        "link",
        "unlink",
        "utime",
    ):
        setattr(os, name, interrupting(name, getattr(os, name)))
    disk.sync = interrupting("sync", lambda fds, metadata=False: None)


async def interrupted(directory, name, uid, step, number):
    async with local(directory) as world:
        interrupt_at(step, number)
        await SCENARIOS[name]().act(world, Lease(uid, 1))


async def erasing(directory, uid, kept_uid, step, number):
    async with local(directory) as world:
        interrupt_at(step, number)
        await world.streams.drop(Lease(kept_uid, 1), "state")
        await world.runs.delete(uid)
        await world.runs.delete((await held(world, "secret too")).uid)


async def scrubbing_until(directory, step):
    scrubbing.CREATION_SECONDS = 0
    async with local(directory) as world:
        interrupt_at(step, signal.SIGKILL)
        await world.scrub()


async def opening(directory, step):
    interrupt_at(step, signal.SIGKILL)
    async with local(directory):
        pass


async def upgrading(directory, step):
    interrupt_at(step, signal.SIGKILL)
    upgrade(Path(directory, "default"))


async def racing(directory, name):
    async with local(directory) as world:
        uid = (await world.runs.create(NewRun("run", "job", "new"))).run.uid
        for number in range(40):
            await world.queue.send(uid, NewMessage(f"{name} {number}", "digest", b"own"))
            await world.queue.send(uid, NewMessage(f"shared {number}", "digest", b"shared"))
            for claim in await world.queue.claim(["job"], 1, HOUR):
                seen = claim.run.inbox_length
                await world.events.append(
                    Batch(claim.lease, claim.run.last_seq, [b"turn"], seen, release=Release(seen))
                )


async def creating(directory, name):
    buckets.RUNS, buckets.COUNT_EVERY = 10, 2
    disk.sync = lambda fds, metadata=False: None
    async with local(directory) as world:
        for number in range(40):
            newest = await world.runs.list(RunQuery(newest_first=True, limit=1))
            lease = await held(world, f"{name} {number}")
            assert all(run.uid < lease.uid for run in newest.runs)


async def size_limited(directory):
    async with local(directory) as world:
        lease = await held(world)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        large = os.urandom(30_000)
        for operation in (
            world.events.append(Batch(lease, 0, [large], release=Release(0, 0))),
            world.streams.append(lease, "out", 0, [large]),
            world.queue.send(lease.uid, NewMessage("key", "digest", large)),
            held(world, "other", message=NewMessage("key", "digest", large)),
        ):
            with pytest.raises(Unavailable, match="too large"):
                await operation
        await world.events.append(Batch(lease, 0, [b"small"]))


async def descriptor_limited(directory):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    async with local(directory) as world:
        await asyncio.gather(
            *(world.runs.create(NewRun(str(n), "job", "new", message=MESSAGE)) for n in range(1000))
        )
        leases = [claim.lease for claim in await world.queue.claim(["job"], 1000, HOUR)]
        await asyncio.gather(
            *(world.events.append(Batch(lease, 0, [b"event"])) for lease in leases),
            *(world.streams.append(lease, "out", 0, [b"chunk"]) for lease in leases),
        )
        assert await world.queue.renew(leases, HOUR) == [1] * 1000


async def unprivileged(directory):
    world = local(directory)
    if os.geteuid() == 0:
        # Root can write anywhere.
        os.setuid(65534)
    with pytest.raises(Invalid, match="a directory that you can write to"):
        await world.open()


def serve():
    import concurrent.futures.thread  # noqa: F401

    import backends.local.store  # noqa: F401

    def report(value):
        print(json.dumps(value), flush=True)

    for line in sys.stdin:
        command, *arguments = json.loads(line)
        if command == "wait":
            status = os.waitpid(arguments[0], os.WUNTRACED)[1]
            report("stopped" if os.WIFSTOPPED(status) else os.waitstatus_to_exitcode(status))
        elif pid := os.fork():
            report(pid)
        else:
            try:
                asyncio.run(globals()[command](*arguments))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)


class Children:
    def __init__(self, server):
        self._server = server
        self.alive = set()

    def _ask(self, *words):
        print(json.dumps(words, default=str), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def start(self, function, *arguments):
        pid = self._ask(function.__name__, *arguments)
        self.alive.add(pid)
        return pid

    def wait(self, pid):
        status = self._ask("wait", pid)
        if status != "stopped":
            self.alive.remove(pid)
        return status

    def run(self, function, *arguments):
        return self.wait(self.start(function, *arguments))


@pytest.fixture(scope="module")
def children():
    with subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        children = Children(server)
        yield children
        for pid in children.alive:
            os.kill(pid, signal.SIGKILL)


async def assert_all_is_cleared_away(directory):
    """Once the runs are deleted and the leftovers are old, a worker's claim leaves no file but the
    namespace's own.
    """
    async with local(directory) as world:
        for run in (await runs(world)).values():
            await world.runs.delete(run.uid)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lifecycle, "ABANDONED_SECONDS", -1)
            patch.setattr("backends.local.leases.now", lambda: 10**13)
            assert await claimed(world) == []
    files = sorted(path.name for path in directory.rglob("*") if path.is_file())
    assert [name for name in files if name not in ("stamps", "checked")] == [
        ".gitignore",
        "complete",
        "format",
    ]


async def before_erasing(world):
    """Make a run that stays, with a secret stream, and the last fork of a secret, deleted run."""
    kept = await held(world, "kept", message=MESSAGE)
    await world.streams.append(kept, "out", 0, [b"stays"])
    await world.streams.append(kept, "state", 0, [b"secret"])
    parent = await held(world, "secret parent")
    fork = await held(world, "secret fork", parent=Parent(parent.uid, 0))
    await world.runs.delete(parent.uid)
    return kept, fork


async def assert_only_the_readable_is_left(world, directory, kept):
    live = await runs(world)
    stored = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    assert (b"secret fork" in stored) == (b"secret parent" in stored) == ("secret fork" in live)
    assert (b"secret too" in stored) == ("secret too" in live)
    assert len(list(directory.rglob("stream-*"))) == len(live["kept"].streams)
    assert [chunk.payload for chunk in (await world.streams.read(kept.uid, "out")).chunks] == [
        b"stays"
    ]
    assert await world.queue.renew([kept], HOUR) == [1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
async def test_a_scrub_finishes_what_was_interrupted_at_any_step(
    children, tmp_path, monkeypatch, number
):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)
    monkeypatch.setattr(scrubbing, "CREATION_SECONDS", 0)
    for step in itertools.count(1):
        directory = tmp_path / str(step)
        async with local(directory) as world:
            kept, fork = await before_erasing(world)
            pid = children.start(erasing, directory, fork.uid, kept.uid, step, number)
            status = children.wait(pid)
            assert status in (0, "stopped", -signal.SIGKILL)
            await world.scrub()
            await assert_only_the_readable_is_left(world, directory, kept)
            if status == "stopped":
                os.kill(pid, signal.SIGCONT)
                assert children.wait(pid) == 0
                assert list(await runs(world)) == ["kept"]
                await assert_only_the_readable_is_left(world, directory, kept)
        if status == 0:
            break
    assert step > 20


async def test_a_scrub_that_is_killed_at_any_step_can_be_repeated(children, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)
    monkeypatch.setattr(scrubbing, "CREATION_SECONDS", 0)
    for step in itertools.count(1):
        directory = tmp_path / str(step)
        async with local(directory) as world:
            kept, fork = await before_erasing(world)
            with monkeypatch.context() as patch:
                # The delete stops at its commit, and the creation within its first write.
                patch.setattr(lifecycle, "_purge", lambda *arguments: None)
                await world.runs.delete(fork.uid)
                uid = (await held(world, "secret too")).uid
            folder = world.store._folder
            folder.id_directory("secret too").rename(folder.creating / uid)
            log = folder.directory(uid) / "log"
            log.write_bytes(log.read_bytes()[:-10])
        status = children.run(scrubbing_until, directory, step)
        assert status in (0, -signal.SIGKILL)
        async with local(directory) as world:
            await world.scrub()
            assert list(await runs(world)) == ["kept"]
            await assert_only_the_readable_is_left(world, directory, kept)
        if status == 0:
            break
    assert step > 10


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
async def test_a_process_interrupted_at_every_step_holds_nobody_up(
    children, tmp_path, monkeypatch, name, number
):
    # Signals lose nothing that was written, so syncing would only take time.
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)
    for step in itertools.count(1):
        scenario, directory = SCENARIOS[name](), tmp_path / str(step)
        async with local(directory) as world:
            if hasattr(scenario, "parent"):
                scenario.parent = (await held(world, "parent")).uid
                lease = await held(world, parent=Parent(scenario.parent, 0))
                await world.runs.delete(scenario.parent)
            else:
                lease = await held(world)
            if hasattr(scenario, "prepare"):
                await scenario.prepare(world, lease)
            pid = children.start(interrupted, directory, name, lease.uid, step, number)
            status = children.wait(pid)
            assert status in (0, "stopped", -signal.SIGKILL)
            # On odd steps the leftovers count as abandoned, as they do after a long stop.
            monkeypatch.setattr(lifecycle, "ABANDONED_SECONDS", -1 if step % 2 else 60)
            await scenario.check(world, lease)
            if status == "stopped":
                os.kill(pid, signal.SIGCONT)
                assert children.wait(pid) == 0
                await scenario.resumed(world, lease)
        await assert_all_is_cleared_away(directory)
        if status == 0:
            break
    assert step > 4


async def test_a_process_killed_at_every_step_of_the_first_opening(children, tmp_path):
    for step in itertools.count(1):
        status = children.run(opening, tmp_path / str(step), step)
        async with local(tmp_path / str(step)) as world:
            assert await held(world)
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert step > 4


async def test_an_upgrade_that_is_killed_at_any_step_loses_nothing(children, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)
    for step in itertools.count(1):
        directory = tmp_path / str(step)
        for name in ("runs", "ids", "creating", "trash", "due"):
            (directory / "default" / name).mkdir(parents=True)
        (directory / "default/format").write_text("1\n")
        async with local(directory) as world:
            await world.runs.create(NewRun("run", "job", "new", message=MESSAGE))
        status = children.run(upgrading, directory, step)
        assert status in (0, -signal.SIGKILL)
        async with local(directory) as world:
            assert list(await runs(world)) == ["run"]
            await held(world, "later")
        upgrade(directory / "default")
        async with local(directory) as world:
            assert list(await runs(world)) == ["run", "later"]
            assert await claimed(world) == ["run"]
        if status == 0:
            break
    assert step > 20


async def test_processes_race_to_open_create_send_and_claim(children, tmp_path):
    pids = [children.start(racing, tmp_path / "new", name) for name in range(6)]
    assert [children.wait(pid) for pid in pids] == [0] * 6
    async with local(tmp_path / "new") as world:
        (run,) = (await world.runs.list(RunQuery())).runs
        keys = [each.key for each in await world.queue.inbox(run.uid)]
        assert sorted(keys) == sorted(
            f"{name} {number}" for name in (*range(6), "shared") for number in range(40)
        )
        assert [event.token for event in await world.events.read(run.uid)] == list(
            range(1, run.token + 1)
        )
        assert await claimed(world) == (["run"] if run.acknowledged < len(keys) else [])


async def test_processes_that_race_to_create_keep_buckets_small_and_in_order(children, tmp_path):
    pids = [children.start(creating, tmp_path, name) for name in range(4)]
    assert [children.wait(pid) for pid in pids] == [0] * 4
    *full, last = (len(disk.names(each)) for each in sorted(tmp_path.glob("default/runs/*/*")))
    assert sum(full) + last == 4 * 40
    assert all(10 <= size <= 10 + 4 * 2 for size in full)


async def test_a_file_size_limit_is_unavailable_and_later_commits_work(children, tmp_path):
    assert children.run(size_limited, tmp_path) == 0
    async with local(tmp_path) as world:
        (run,) = (await runs(world)).values()
        assert (run.held, run.inbox_length, run.streams) == (True, 0, {})
        assert [event.payload for event in await world.events.read(run.uid)] == [b"small"]


def test_a_thousand_held_runs_need_few_descriptors(children, tmp_path):
    assert children.run(descriptor_limited, tmp_path) == 0


def test_an_unwritable_directory_is_invalid(children, tmp_path):
    tmp_path.chmod(0o500)
    assert children.run(unprivileged, tmp_path) == 0


if __name__ == "__main__":
    serve()
