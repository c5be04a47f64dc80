"""What `serve_storage` stores is encrypted, pruned and moved like anything else."""

import asyncio
import socket

import pytest

from backends import open_world
from harness.adapters.pi_durable import serve_storage
from harness.log.envelope import seal_bytes, unseal_bytes
from harness.runs.encryption import new_key, with_keys
from harness.transfer import IntoWorld, Report, move_runs
from world import Corrupt, NewRun, Release

DAY = 86400


async def connect(world, *commits, **options):
    """Act as one `connectStorage` that makes these commits, and return the history it was sent."""
    await world.runs.create(NewRun("pi", "pi-durable", "running"))
    lease = (await world.queue.claim_run("pi", 60_000)).lease
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours)
    writer.writelines(commit + b"\n" for commit in commits)
    writer.write_eof()
    try:
        await serve_storage(world, lease, *await asyncio.open_connection(sock=theirs), **options)
        return (await reader.read()).split()
    finally:
        writer.close()
        await world.queue.release(lease, Release(0))


async def stored(world):
    page = await world.streams.read((await world.runs.get("pi")).uid, "pi-durable")
    return b"".join(chunk.payload for chunk in page.chunks)


async def test_commits_are_encrypted_and_plain_ones_from_before_still_open(world, monkeypatch):
    await connect(world, b'{"old":1}')
    assert unseal_bytes(await stored(world)) == b'{"old":1}'
    keys = new_key("k")
    await connect(world, b'{"secret":1}', encryption_keys=keys)
    with pytest.raises(Corrupt, match="key 'k'"):
        await connect(world, b'{"secret":0}')
    monkeypatch.setenv("WORKFLOW_ENCRYPTION_KEYS", keys)
    await connect(world, b'{"secret":2}')
    await connect(with_keys(world, keys), b'{"secret":3}')

    async with open_world("memory") as target:
        await move_runs(world, IntoWorld(target), [], Report())
        assert b"secret" not in await stored(world) + await stored(target)
        history = await connect(target)
    assert history == [b'{"old":1}', b'{"secret":1}', b'{"secret":2}', b'{"secret":3}']


async def test_a_bare_commit_of_release_0_1_0_opens_and_a_changed_one_does_not(world):
    async def store(after, payload):
        lease = (await world.queue.claim_run("pi", 60_000)).lease
        await world.streams.append(lease, "pi-durable", after, [payload])
        await world.queue.release(lease, Release(0))

    await connect(world)
    await store(0, b'{"seq":1}')
    await connect(world, b'{"seq":2}')
    assert await connect(world) == [b'{"seq":1}', b'{"seq":2}']
    await store(2, seal_bytes(b'{"seq":3}').replace(b":3", b":4"))
    with pytest.raises(Corrupt, match="checksum"):
        await connect(world)


async def test_prune_goes_by_the_latest_commit(runtime, world, clock):
    await connect(world, b"{}")
    clock.skip(2 * DAY)
    await connect(world, b"{}")
    async with runtime(worker=False) as client:
        assert await client.prune(older_than=DAY) == []
        clock.skip(2 * DAY)
        assert [run.id for run in await client.prune(older_than=DAY)] == ["pi"]
