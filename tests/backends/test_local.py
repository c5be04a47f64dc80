"""The local backend's settings, files and costs. The contract itself is the conformance suite's."""

import asyncio
import errno
import gc
import os
import shutil
import stat
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from backends import open_world
from backends.local import disk, folder, log, packing, parallel, reading, state, trees
from tests.support.waiting import until
from world import (
    Batch,
    Corrupt,
    Invalid,
    NewMessage,
    NewRun,
    NotFound,
    Parent,
    Release,
    RunQuery,
    Unavailable,
)

HOUR = 3_600_000


@pytest.fixture
def local(tmp_path):
    """Each call gives a World that has seen nothing yet, as a new process would have."""
    return lambda namespace="default": open_world("local", data_dir=tmp_path, namespace=namespace)


def message(key="first", payload=b"hello"):
    return NewMessage(key, f"digest of {key}", payload)


async def held(world, id="run", **settings):
    return (await world.runs.create(NewRun(id, "job", "running", lease_ms=HOUR, **settings))).lease


async def payloads(world, uid, after=0):
    return [event.payload for event in await world.events.read(uid, after)]


def file_of(directory, uid, name="log"):
    (path,) = directory.glob(f"default/runs/*/*/{uid}/{name}")
    return path


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def size(directory):
    return sum(map(len, contents(directory).values()))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


@contextmanager
def counted():
    """Counts calls to the file system, and the bytes and names that they return."""
    counts = Counter()

    def counting(name, real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            counts[name] += 1
            if name in ("pread", "listdir"):
                counts[f"{name} size"] += len(result)
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "stat", "listdir", "pread", "writev", "fsync", "fdatasync"):
            if hasattr(os, name):
                patch.setattr(os, name, counting(name, getattr(os, name)))
        yield counts


@pytest.fixture
def no_sync(monkeypatch):
    """For tests that need many commits and no durability."""
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)


@pytest.fixture
def unpacked(monkeypatch):
    """For tests whose filler must take its full size in the log."""
    monkeypatch.setattr(packing, "_SIZES", ())


async def test_the_directory_is_resolved_when_the_world_is_built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WORKFLOW_LOCAL_DATA_DIR", raising=False)
    default = open_world("local", namespace="app")
    monkeypatch.setenv("WORKFLOW_LOCAL_DATA_DIR", "from/environment")
    chosen = open_world("local", namespace="app")
    assert not list(tmp_path.iterdir())
    monkeypatch.chdir("/")
    async with default, chosen:
        assert (tmp_path / ".workflow-data/app/format").read_text() == "2\n"
        assert (tmp_path / "from/environment/app/format").exists()


@pytest.mark.parametrize("path", ["file", "file/below", "nul\0"])
async def test_an_impossible_directory_is_invalid(tmp_path, path):
    (tmp_path / "file").touch()
    with pytest.raises(Invalid, match="Set WORKFLOW_LOCAL_DATA_DIR"):
        await open_world("local", data_dir=tmp_path / path).open()


@pytest.mark.parametrize(("version", "advice"), [("3\n", "Upgrade"), ("", "Restore")])
async def test_an_unknown_format_is_refused_untouched(local, tmp_path, version, advice):
    (tmp_path / "default").mkdir()
    (tmp_path / "default/format").write_text(version)
    with pytest.raises(Corrupt, match=advice):
        await local().open()
    assert [path.name for path in (tmp_path / "default").iterdir()] == ["format"]


async def test_files_are_private_and_never_named_by_the_user(tmp_path):
    name = "../../Escape"
    async with open_world("local", data_dir=tmp_path / "data") as world:
        await world.runs.create(NewRun(name, name, name, message=message(name)))
        lease = await held(world)
        await held(world, "fork", parent=Parent(lease.uid, 0))
        await world.streams.append(lease, name, 0, [b"chunk"])
        await world.events.append(Batch(lease, 0, [os.urandom(100_000)]))
    paths = list(tmp_path.rglob("*"))
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    assert not [path for path in paths if "Escape" in path.name]


async def test_destroy_removes_only_its_namespace(local, tmp_path):
    (tmp_path / "notes.txt").touch()
    async with local("app") as one, local("app") as twin, local("app_2") as other:
        await held(one)
        await held(other)
        await one.destroy()
        with pytest.raises(Unavailable):
            await held(twin, "late")
        assert (await other.runs.get("run")).held
    assert sorted(path.name for path in tmp_path.iterdir()) == ["app_2", "notes.txt"]


@pytest.mark.parametrize("filler", [b"", b"\0"], ids=["cut", "zero-filled"])
async def test_a_log_torn_at_every_byte_of_its_last_commit(local, tmp_path, no_sync, filler):
    async with local() as world:
        lease = await held(world)
        await world.events.append(Batch(lease, 0, [b"earlier"]))
        log = file_of(tmp_path, lease.uid)
        start = log.stat().st_size
        await world.events.append(Batch(lease, 1, [b"torn", b"too"], status="lost"))
    whole = log.read_bytes()
    for cut in range(start, len(whole)):
        torn = whole[:cut] + filler * (len(whole) - cut)
        log.write_bytes(torn)
        async with local() as world:
            assert await payloads(world, lease.uid) == [b"earlier"]
            assert (await world.runs.get("run")).status == "running"
            assert log.read_bytes() == torn
            await world.events.append(Batch(lease, 1, [b"later"]))
        async with local() as world:
            assert await payloads(world, lease.uid) == [b"earlier", b"later"]


async def test_a_last_commit_with_an_unwritten_sector_is_torn_despite_its_checkpoint(
    local, tmp_path, unpacked
):
    async with local() as world:
        lease = await held(world)
        await world.events.append(Batch(lease, 0, [b"x" * 100_000]))
    assert file_of(tmp_path, lease.uid, "checkpoint").exists()
    with file_of(tmp_path, lease.uid).open("r+b") as log:
        log.seek((log.seek(0, os.SEEK_END) // 512 - 1) * 512)
        log.write(bytes(512))
    async with local() as world:
        await world.events.append(Batch(lease, 0, [b"later"]))
        assert await payloads(world, lease.uid) == [b"later"]


async def test_damage_at_any_byte_before_the_last_commit_is_corrupt(local, tmp_path, no_sync):
    async with local() as world:
        lease = await held(world)
        await world.events.append(Batch(lease, 0, [b"one"]))
        log = file_of(tmp_path, lease.uid)
        end = log.stat().st_size
        await world.events.append(Batch(lease, 1, [b"two"]))
    async with local() as world:
        for offset in range(end):
            flip(log, offset)
            with pytest.raises(Corrupt, match=lease.uid):
                await world.events.read(lease.uid)
            flip(log, offset)
        assert await payloads(world, lease.uid) == [b"one", b"two"]


async def test_a_damaged_payload_in_the_last_commit_is_corrupt(local, tmp_path, unpacked):
    async with local() as world:
        lease = await held(world)
        # The first payload moves the second commit off the first sector's end, where a zero would
        # look like a hole.
        await world.events.append(Batch(lease, 0, [b"x" * 500]))
        await world.events.append(Batch(lease, 1, [b"y" * 2000]))
    log = file_of(tmp_path, lease.uid)
    flip(log, -100)
    async with local() as world:
        with pytest.raises(Corrupt, match="last commit"):
            await world.runs.get("run")


@pytest.mark.parametrize("is_torn", [False, True])
async def test_a_frame_that_lost_its_race_hides_no_damage_in_the_winner(
    local, tmp_path, unpacked, is_torn
):
    async with local() as world:
        lease = await held(world)
        await world.events.append(Batch(lease, 0, [b"x" * 500]))
        log = file_of(tmp_path, lease.uid)
        start = log.stat().st_size
        await world.events.append(Batch(lease, 1, [b"y" * 2000]))
    # A copy of a frame names the offset of the original, as one that lost to it would.
    before, winner = log.read_bytes()[:start], log.read_bytes()[start:]
    log.write_bytes(before + winner + winner)
    async with local() as world:
        assert (await world.runs.get("run")).last_seq == 2
    if is_torn:
        log.write_bytes(before + winner[:-100] + winner)
        async with local() as world:
            assert (await world.runs.get("run")).last_seq == 1
    else:
        flip(log, start + 1000)
        async with local() as world:
            with pytest.raises(Corrupt, match="last commit"):
                await world.runs.get("run")


async def test_a_payload_that_holds_a_log_is_not_taken_for_one(local, tmp_path):
    async with local() as world:
        lease = await held(world)
        log = file_of(tmp_path, lease.uid)
        await world.events.append(Batch(lease, 0, [log.read_bytes()]))
    log.write_bytes(log.read_bytes()[:-1])
    async with local() as world:
        await world.events.append(Batch(lease, 0, [b"later"]))
        assert await payloads(world, lease.uid) == [b"later"]


async def test_a_damaged_run_stops_no_other_and_can_be_deleted(local, tmp_path, caplog):
    async with local() as world:
        parent = await held(world, "parent")
        bad = (
            await world.runs.create(
                NewRun("bad", "job", "new", message=message(), parent=Parent(parent.uid, 0))
            )
        ).run
        await world.queue.send(bad.uid, message("second"))
        await world.runs.create(NewRun("good", "job", "new", message=message()))
        await world.runs.delete(parent.uid)
    flip(file_of(tmp_path, bad.uid), 60)
    async with local() as world:
        before = contents(tmp_path)
        assert [run.id for run in (await world.runs.list(RunQuery())).runs] == ["good"]
        for refused in (world.runs.get("bad"), world.queue.send(bad.uid, message("third"))):
            with pytest.raises(Corrupt):
                await refused
        assert contents(tmp_path) == before
        caplog.clear()
        assert [claim.run.id for claim in await world.queue.claim(["job"], 1, HOUR)] == ["good"]
        assert await world.queue.claim(["job"], 1, HOUR) == []
        assert caplog.text.count("Not claimed") == 1
        await world.runs.delete(bad.uid)
        assert len(list(tmp_path.rglob("log"))) == 1
        assert (await world.runs.create(NewRun("bad", "job", "new"))).new


async def test_a_damaged_or_missing_stream_file_is_corrupt(local, tmp_path):
    async with local() as world:
        lease = await held(world)
        await world.streams.append(lease, "out", 0, [b"chunk"])
        path = file_of(tmp_path, lease.uid, "stream-*")
        for damage in (lambda: flip(path, 0), lambda: path.write_bytes(b""), path.unlink):
            damage()
            with pytest.raises(Corrupt, match="'out'"):
                await world.streams.read(lease.uid, "out")


async def test_a_failed_sync_is_unavailable_and_never_read_unsynced(local, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "Input/output error")

    async with local() as world, local() as reader:
        lease = await held(world)
        batch = Batch(lease, 0, [b"one", b"two"])
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail)
            patch.setattr(os, "fdatasync", fail, raising=False)
            for operation in (
                world.events.append(batch),
                world.events.append(batch),
                payloads(reader, lease.uid),
            ):
                with pytest.raises(Unavailable, match="Input/output error"):
                    await operation
            with pytest.raises(Unavailable):
                await held(world, "other")
        await world.events.append(batch)
        await world.events.append(Batch(lease, 2, [b"three"]))
        assert await payloads(reader, lease.uid) == [b"one", b"two", b"three"]
        assert await held(world, "other")


async def test_a_short_write_is_unavailable_and_leaves_no_half_commit(local, monkeypatch):
    async with local() as world:
        lease = await held(world)
        with monkeypatch.context() as patch:
            patch.setattr(os, "writev", lambda fd, pieces: os.write(fd, b"".join(pieces)[:-10]))
            with pytest.raises(Unavailable, match="No space"):
                await world.events.append(Batch(lease, 0, [b"half" * 1000]))
            with pytest.raises(Unavailable, match="No space"):
                await world.streams.append(lease, "out", 0, [b"half" * 1000])
        await world.events.append(Batch(lease, 0, [b"whole"]))
        await world.streams.append(lease, "out", 0, [b"whole"])
    async with local() as world:
        assert await payloads(world, lease.uid) == [b"whole"]
        assert [chunk.payload for chunk in (await world.streams.read(lease.uid, "out")).chunks] == [
            b"whole"
        ]


async def test_all_that_a_commit_points_at_is_synced_before_it(local, tmp_path, monkeypatch):
    """The order that a power cut depends on: every new name and byte is synced, and before the
    commit point.
    """
    synced = {}
    real_sync, real_append, real_rename = disk.sync, disk.append, os.rename

    def view(path):
        status = os.stat(path)  # noqa: PTH116 (it may be a descriptor)
        if stat.S_ISDIR(status.st_mode):
            return set(os.listdir(path))  # noqa: PTH208
        return status.st_size

    def sync(fds, **options):
        synced.update({os.fstat(fd).st_ino: view(fd) for fd in fds})
        real_sync(fds, **options)

    def unsynced():
        paths = [
            path
            for part in ("runs", "queue", "ids", "index")
            for path in (tmp_path / "default" / part).rglob("*")
            # Nothing depends on these.
            if not path.name.startswith(("index.", "stamps", "complete"))
        ]
        names = [
            path for path in paths if path.name not in synced.get(path.parent.stat().st_ino, ())
        ]
        # An empty file has only its name to sync, and may have the inode of a directory that was
        # synced and pruned.
        files = [path for path in paths if path.is_file() and view(path)]
        return names + [path for path in files if synced.get(path.stat().st_ino) != view(path)]

    def append(fd, pieces, size):
        if size and os.fstat(fd).st_ino in {path.stat().st_ino for path in tmp_path.rglob("log")}:
            assert not unsynced()
        return real_append(fd, pieces, size)

    def rename(*paths):
        assert not unsynced()
        real_rename(*paths)

    monkeypatch.setattr(disk, "sync", sync)
    monkeypatch.setattr(disk, "append", append)
    monkeypatch.setattr(os, "rename", rename)
    async with local() as world:
        lease = await held(world)
        for operation in (
            lambda: held(world, "fork", parent=Parent(lease.uid, 0)),
            lambda: world.streams.append(lease, "out", 0, [b"chunk"]),
            lambda: world.events.append(Batch(lease, 0, [b"event"], release=Release(0, HOUR))),
            lambda: world.queue.send(lease.uid, message()),
            lambda: world.queue.claim(["job"], 1, HOUR),
        ):
            await operation()
            assert not unsynced()


async def test_dropping_and_deleting_free_the_space(local, tmp_path):
    async with local() as world:
        empty = set(tmp_path.rglob("*"))
        lease = await held(world)
        await world.streams.append(lease, "out", 0, [bytes(2**20)])
        await world.streams.drop(lease, "out")
        assert size(tmp_path / "default/runs") < 2000
        await world.events.append(Batch(lease, 0, [bytes(2**20)], release=Release(0, HOUR)))
        fork = await held(world, "fork", parent=Parent(lease.uid, 1))
        await world.runs.delete(lease.uid)
        assert size(tmp_path) > 2**20
        await world.runs.delete(fork.uid)
        assert set(tmp_path.rglob("*")) - empty <= {tmp_path / "default/queue/held"}


async def test_an_idle_claim_does_not_look_at_runs_that_are_not_due(local, no_sync, monkeypatch):
    monkeypatch.setattr(folder, "CACHED_RUNS", 16)
    async with local() as world:
        leases = await asyncio.gather(*(held(world, str(number)) for number in range(200)))
        for number, lease in enumerate(leases):
            await world.queue.release(
                lease, Release(0, (number + 1) * HOUR if number % 2 else None)
            )
        assert len(world.store._folder._logs) == 16
        await world.queue.claim(["job"], 10, HOUR)
        with counted() as counts:
            assert await world.queue.claim(["job"], 10, HOUR) == []
        assert counts["open"] == counts["stat"] == 0
        assert counts["listdir"] <= 5


async def test_renewals_add_nothing_to_the_log(local, tmp_path):
    async with local() as world, local() as other:
        lease = await held(world)
        before = contents(tmp_path)
        for hours in range(2, 50):
            assert await world.queue.renew([lease], hours * HOUR) == [0]
        assert contents(tmp_path) == before
        run = await other.runs.get("run")
        assert run.due_at >= run.created_at + 49 * HOUR


async def test_a_renewal_that_is_overtaken_by_a_claim_is_lost(local, monkeypatch):
    """The renewal finds its lease standing; then the lease expires, and a claim decides before the
    renewal lands.
    """
    clock = [folder.now()]
    monkeypatch.setattr("backends.local.leases.now", lambda: clock[0])
    async with local() as world, local() as other:
        lease = await held(world)
        rival = other.store._leases
        real_extend = world.store._folder.wakes.extend
        claims = []

        def extend(name, due_at):
            clock[0] += 2 * HOUR
            with monkeypatch.context() as patch:
                patch.setattr(other.store._folder.wakes, "remove", lambda name: None)
                claims.append(rival.claim_run("run", HOUR))
            return real_extend(name, due_at)

        monkeypatch.setattr(world.store._folder.wakes, "extend", extend)
        assert await world.queue.renew([lease], 5 * HOUR) == [None]
        assert claims[0].lease.token == 2


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs with other calls")
async def test_an_append_is_one_write_and_one_sync_off_the_loop(local, monkeypatch):
    async with local() as world:
        lease = await held(world)
        with counted() as counts:
            await world.events.append(Batch(lease, 0, [b"result", b"intent"]))
        assert counts == {"open": 1, "writev": 1, "fdatasync": 1}
        threads = []
        monkeypatch.setattr(os, "fdatasync", lambda fd: threads.append(threading.current_thread()))
        await world.events.append(Batch(lease, 2, [b"result"]))
        assert threads != [threading.current_thread()]
        assert len(threads) == 1


async def test_a_long_log_is_read_from_its_checkpoint_which_can_be_lost(
    local, tmp_path, no_sync, unpacked
):
    async with local() as world:
        lease = await held(world, message=message())
        await world.streams.append(lease, "out", 0, [b"chunk"])
        await world.streams.close(lease, "out")
        await world.streams.drop(lease, "old")
        for after in range(0, 100_000, 200):
            await world.events.append(
                Batch(lease, after, [b"%20d" % (after + n + 1) for n in range(200)])
            )
        expected = await world.runs.get("run")

    async def read_cold():
        async with local() as world:
            with counted() as counts:
                assert await world.runs.get("run") == expected
                assert await payloads(world, lease.uid, 99_999) == [b"%20d" % 100_000]
                assert (await world.queue.send(lease.uid, message())).position == 1
            assert await payloads(world, lease.uid, 54_321) == [
                b"%20d" % seq for seq in range(54_322, 55_322)
            ]
            assert (await world.streams.read(lease.uid, "out")).ended
            with pytest.raises(NotFound):
                await world.streams.read(lease.uid, "old")
            return counts["pread size"]

    log_size = file_of(tmp_path, lease.uid).stat().st_size
    assert await read_cold() < log_size / 10
    checkpoint = file_of(tmp_path, lease.uid, "checkpoint")
    flip(checkpoint, 100)
    assert await read_cold() >= log_size
    checkpoint.unlink()
    assert await read_cold() >= log_size
    assert not checkpoint.exists()


async def test_interleaved_series_read_from_every_position(local, no_sync, unpacked):
    async with local() as world:
        lease = await held(world)
        for number in range(60):
            await world.events.append(Batch(lease, number, [b"%d" % number * 1000]))
            if number % 7 == 0:
                await world.queue.send(lease.uid, message(str(number // 7)))
        for after in (*range(60), *reversed(range(60))):
            assert await payloads(world, lease.uid, after) == [
                b"%d" % number * 1000 for number in range(after, 60)
            ]
        for after in range(10):
            assert [each.key for each in await world.queue.inbox(lease.uid, after)] == [
                *map(str, range(after, 9))
            ]


async def test_keys_with_one_hash_stay_apart(local, monkeypatch):
    monkeypatch.setattr(state, "_key_hash", lambda key: b"same")
    async with local() as world:
        lease = await held(world)
        assert [(await world.queue.send(lease.uid, message(key))).position for key in "abcba"] == [
            1,
            2,
            3,
            2,
            1,
        ]


async def test_a_copy_of_the_directory_is_a_backup(local, tmp_path, tmp_path_factory):
    async with local() as world:
        await world.runs.create(NewRun("run", "job", "new", message=message()))
    copy = shutil.copytree(
        tmp_path, tmp_path_factory.mktemp("copy") / "data", copy_function=shutil.copy
    )
    async with open_world("local", data_dir=copy, namespace="default") as world:
        assert [claim.run.id for claim in await world.queue.claim(["job"], 5, HOUR)] == ["run"]


async def test_a_checkpoint_takes_16_bytes_for_a_dropped_stream_and_forgets_none(
    local, tmp_path, no_sync
):
    names = [f"{'long name ' * 10}{number}" for number in range(1000)]
    async with local() as world:
        lease = await held(world)
        for name in names:
            await world.streams.drop(lease, name)
    assert 16 * 800 < file_of(tmp_path, lease.uid, "checkpoint").stat().st_size < 16 * 1000 + 1000
    async with local() as world:
        for name in names:
            with pytest.raises(NotFound):
                await world.streams.append(lease, name, 0, [b"late"])
        await world.streams.append(lease, "another", 0, [b"chunk"])


async def test_a_checkpoint_of_another_layout_is_passed_over(
    local, tmp_path, no_sync, unpacked, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(log, "_CHECKPOINT_LAYOUT", 99)
        patch.setattr(state.State, "dump", lambda self: b"what another release keeps")
        async with local() as world:
            lease = await held(world)
            await world.events.append(Batch(lease, 0, [b"x" * 2**16]))
    assert b"another release" in file_of(tmp_path, lease.uid, "checkpoint").read_bytes()
    async with local() as world:
        assert await payloads(world, lease.uid) == [b"x" * 2**16]


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs with other calls")
@pytest.mark.parametrize("failing", [None, 0, 1, 31])
async def test_a_large_group_is_acknowledged_only_when_every_file_is_synced(
    local, tmp_path, monkeypatch, failing
):
    async with local() as world:
        leases = [await held(world, str(number)) for number in range(disk.OPEN_FILES)]
        files, synced = [file_of(tmp_path, lease.uid).stat().st_ino for lease in leases], []

        def sync(fd):
            if files.index(os.fstat(fd).st_ino) == failing:
                raise OSError(errno.EIO, "Input/output error")
            synced.append(os.fstat(fd).st_ino)

        monkeypatch.setattr(os, "fdatasync", sync)
        appends = (world.events.append(Batch(lease, 0, [b"event"])) for lease in leases)
        outcomes = await asyncio.gather(*appends, return_exceptions=True)
    if failing is None:
        assert (set(outcomes), sorted(synced)) == ({None}, sorted(files))
    else:
        assert {type(outcome) for outcome in outcomes} == {Unavailable}


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs with other calls")
async def test_with_no_thread_to_spare_a_group_is_synced_and_other_work_can_be_tried_again(
    local, monkeypatch
):
    async with local() as world:
        leases, synced, sync = (
            [await held(world, str(number)) for number in range(disk.OPEN_FILES)],
            [],
            os.fdatasync,
        )

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(
            os, "fdatasync", lambda fd: (sync(fd), synced.append(os.fstat(fd).st_ino))
        )
        monkeypatch.setattr(threading.Thread, "start", refuse)
        monkeypatch.setattr(parallel, "_helpers", parallel._Helpers())
        await asyncio.gather(
            *(world.events.append(Batch(lease, 0, [b"event"])) for lease in leases)
        )
        assert len(synced) == len(set(synced)) == len(leases)
        released = threading.Event()
        monkeypatch.setattr(reading, "get", lambda *_: released.wait())
        reads = [
            asyncio.ensure_future(world.runs.get(str(number))) for number in range(disk.OPEN_FILES)
        ]
        done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
        released.set()
        await asyncio.gather(*reads, return_exceptions=True)
        assert {type(read.exception()) for read in done} == {Unavailable}


@pytest.fixture
def helpers(monkeypatch):
    """Give the threads that help to sync, after enough groups to have started them all."""
    monkeypatch.setattr(parallel, "_helpers", parallel._Helpers())
    monkeypatch.setattr(parallel, "IDLE_SECONDS", 60)
    before = set(threading.enumerate())
    for _ in range(20):
        parallel.sync_all(lambda fd: None, range(32))
    started = set(threading.enumerate()) - before
    assert len(started) == parallel.HELPERS
    yield started
    all_at_once = threading.Barrier(len(started) + 1, timeout=60)

    def sync_for_the_last_time(fd):
        all_at_once.wait()
        parallel.IDLE_SECONDS = 0

    parallel.sync_all(sync_for_the_last_time, range(32))
    for helper in started:
        helper.join(60)
        assert not helper.is_alive()


def test_groups_share_their_helpers_which_end_when_idle(helpers):
    all_at_once, threads = threading.Barrier(parallel.HELPERS + 1, timeout=60), set()

    def sync(fd):
        threads.add(threading.current_thread())
        all_at_once.wait()

    parallel.sync_all(sync, range(32))
    assert threads == {*helpers, threading.current_thread()}


def test_a_group_waits_for_its_own_last_sync_and_for_no_other(helpers):
    stuck, go_on = threading.Semaphore(0), threading.Event()

    def stall(fd):
        if threading.current_thread() is not caller:
            stuck.release()
            go_on.wait(60)
        else:
            all_are_stuck.wait(60)

    all_are_stuck = threading.Event()
    caller = threading.Thread(target=parallel.sync_all, args=[stall, range(32)])
    caller.start()
    assert all(stuck.acquire(timeout=60) for _ in range(parallel.HELPERS))
    all_are_stuck.set()
    synced = []
    parallel.sync_all(synced.append, range(32))
    assert synced == list(range(32))
    caller.join(0.05)
    assert caller.is_alive()
    go_on.set()
    caller.join()


async def test_directories_are_synced_only_while_they_may_be_new(local, tmp_path, monkeypatch):
    async def synced_by_creating(id):
        synced = []
        with monkeypatch.context() as patch:
            patch.setattr(disk, "sync_paths", synced.extend)
            leases.append(await held(world, id))
        return {path.name for path in synced}

    above, leases = {"runs", "10000", "queue"}, []
    async with local() as world, local() as other:
        assert await synced_by_creating("first") >= above
        second = await synced_by_creating("second")
        uid = leases[-1].uid
        assert second == {"log", uid, "1000000", "held", "ids", "staging"}
        for lease in leases:
            await other.runs.delete(lease.uid)
        assert await synced_by_creating("third") >= above


def test_a_name_that_is_made_again_does_not_vouch_for_itself(tmp_path):
    tree = trees.Tree(tmp_path)
    tree.add("part/name", disk.touch)
    tree.synced(["part/name"])
    shutil.rmtree(tmp_path / "part")
    assert tree.add("part/name", disk.touch) == [tmp_path, tmp_path / "part"]


async def test_a_world_that_is_dropped_unclosed_ends_its_threads(local):
    before, world = set(threading.enumerate()), local()
    await world.open()
    await world.events.append(Batch(await held(world), 0, [b"event"]))
    started = set(threading.enumerate()) - before
    assert started
    del world

    def have_ended():
        gc.collect()
        return not any(thread.is_alive() for thread in started)

    await until(have_ended)


async def test_closing_does_not_wait_for_the_rest_of_a_cancelled_listing(local, monkeypatch):
    read, go_on, undeleted = [], threading.Event(), reading.undeleted

    def held_up(folder, uid, **options):
        read.append(uid)
        go_on.wait(60)
        return undeleted(folder, uid, **options)

    async with local() as world:
        await asyncio.gather(*(held(world, str(n)) for n in range(5)))
        monkeypatch.setattr(reading, "undeleted", held_up)
        listing = asyncio.create_task(world.runs.list(RunQuery(statuses=["blocked"])))
        await until(lambda: read)
        listing.cancel()
        await asyncio.wait([listing])
        go_on.set()
    assert len(read) == 1
