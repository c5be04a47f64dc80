"""Compressed commits take less space, and are damaged, torn and erased as plain ones are."""

import random
from pydoc_data.topics import topics

import orjson
import pytest

from backends import open_world
from backends.local import disk, frames, packing
from world import Batch, Corrupt, NewMessage, NewRun, Parent, Release

HOUR = 3_600_000
PROSE = " ".join(topics.values()).encode()


@pytest.fixture(autouse=True)
def no_sync(monkeypatch):
    monkeypatch.setattr(disk, "sync", lambda fds, metadata=False: None)


def local(directory):
    return open_world("local", data_dir=directory, namespace="default")


async def held(world, id="run", **settings):
    return (await world.runs.create(NewRun(id, "job", "running", lease_ms=HOUR, **settings))).lease


def log_of(directory, uid):
    (path,) = directory.glob(f"default/runs/*/*/{uid}/log")
    return path


def frames_of(path):
    with disk.opened(path) as fd:
        reader = frames.Reader(fd, path.stat().st_size)
        return list(reader.frames(reader.read(0, frames.MARKER_SIZE), 0, 1))


async def payloads(directory, uid):
    async with local(directory) as world:
        return [event.payload for event in await world.events.read(uid)]


async def test_any_bytes_come_back_and_only_what_shrinks_is_compressed(tmp_path):
    chance = random.Random(0)
    batches = [
        [PROSE[:1000], b"", PROSE[1000:3000]],
        [PROSE[:100_000]],
        [bytes(chance.choices(range(4), k=50_000))],
        [chance.randbytes(5000)],
        [PROSE[:100]],
        [PROSE[:300_000]],
    ]
    expected = []
    async with local(tmp_path) as world:
        lease = await held(world)
        for batch in batches:
            await world.events.append(Batch(lease, len(expected), batch))
            expected += batch
    assert await payloads(tmp_path, lease.uid) == expected
    _, *stored = frames_of(log_of(tmp_path, lease.uid))
    shares = [
        len(frame.body) / len(b"".join(batch)) for frame, batch in zip(stored, batches, strict=True)
    ]
    assert max(shares[:3]) < 0.6
    assert shares[3:] == [1, 1, 1]


async def test_commits_without_payloads_are_compressed_too(tmp_path):
    async with local(tmp_path) as world:
        lease = await held(world)
        await world.queue.release(lease, Release(0))
        lease = (await world.queue.claim_run("run", HOUR)).lease
        await world.streams.append(lease, "out", 0, [b"chunk"])
        await world.streams.close(lease, "out")
        await world.streams.drop(lease, "old")
        expected = await world.runs.get("run")
    _, *stored = frames_of(log_of(tmp_path, lease.uid))
    assert len(stored) == 5
    for frame in stored:
        assert len(frame.meta) < 0.7 * len(orjson.dumps(packing.commit_of(frame)))
    async with local(tmp_path) as world:
        assert await world.runs.get("run") == expected
        assert (await world.streams.read(lease.uid, "out")).chunks[0].payload == b"chunk"


async def test_a_compressed_last_commit_is_torn_if_cut_and_corrupt_if_changed(tmp_path):
    async with local(tmp_path) as world:
        lease = await held(world)
        # This moves the last commit's header off a sector's end, where a zero looks like a hole.
        await world.events.append(Batch(lease, 0, [b"x" * 50]))
        await world.events.append(Batch(lease, 1, [PROSE[:200_000]]))
    log = log_of(tmp_path, lease.uid)
    whole, last = log.read_bytes(), frames_of(log)[-1]
    assert 0 not in last.meta + last.body
    log.with_name("checkpoint").unlink()
    log.write_bytes(whole[:-1000] + b"changed" + whole[-993:])
    with pytest.raises(Corrupt, match="last commit"):
        await payloads(tmp_path, lease.uid)
    log.write_bytes(whole[:-1000])
    assert await payloads(tmp_path, lease.uid) == [b"x" * 50]


@pytest.mark.parametrize("text", [b"secret" * 100, b"secret" + PROSE[:5000]], ids=["tiny", "prose"])
async def test_a_compressed_message_is_erased_from_a_log_that_a_fork_keeps(tmp_path, text):
    async with local(tmp_path) as world:
        lease = await held(world, message=NewMessage("secret", "d", text))
        await world.queue.send(lease.uid, NewMessage("k", "d", text))
        await world.events.append(Batch(lease, 0, [PROSE[:1000]]))
        assert [each.payload for each in await world.queue.inbox(lease.uid)] == [text, text]
        await held(world, "fork", parent=Parent(lease.uid, 1))
        before = frames_of(log_of(tmp_path, lease.uid))
        assert all(frame.meta.startswith(b"z") for frame in before)
        await world.runs.delete(lease.uid)
    after = frames_of(log_of(tmp_path, lease.uid))
    assert [frame.end for frame in after[:3]] == [frame.end for frame in before]
    for frame in after:
        assert "secret" not in str(packing.commit_of(frame))
        assert b"secret" not in packing.payloads_of(frame)
    assert await payloads(tmp_path, lease.uid) == [PROSE[:1000]]
