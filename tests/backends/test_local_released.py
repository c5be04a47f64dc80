"""The local backend beside the real 0.1.0, which keeps no index for listing."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from backends import open_world
from backends.local import folder, leases, listing
from tests.support.released import released_environment
from world import Batch, NewMessage, NewRun, Release, RunQuery, Unavailable

pytestmark = pytest.mark.slow

HOUR = 3_600_000
PROSE = b"Words that are worth compressing. " * 100
BLOCKED = RunQuery(["job"], ["blocked"])
ACME = RunQuery(labels={"tenant": "acme"})

OLD_PROCESS = """
import asyncio, json, sys
import backends.local.creation  # Only 0.1.0 has this module.
from backends import open_world
from world import *

world, leases = open_world("local", data_dir=sys.argv[1], namespace="default"), {}

async def start():
    await world.open()

async def create(id):
    await world.runs.create(NewRun(id, "job", "new", labels={"tenant": "acme"}))

async def claim(id):
    leases[id] = (await world.queue.claim_run(id, 3_600_000)).lease

async def block(id):
    changes = {"status": "blocked", "labels": {"tenant": "acme"}, "release": Release(0)}
    await world.events.append(Batch(leases[id], 0, [b"event"], **changes))

async def read(id):
    events = await world.events.read((await world.runs.get(id)).uid)
    return [event.payload.decode() for event in events]

async def main():
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = await globals()[name](*arguments)
        except Exception as error:
            answer = type(error).__name__
        print(json.dumps(answer), flush=True)

asyncio.run(main())
"""


@contextmanager
def old_process(directory):
    """Give a function that has a running 0.1.0 act, and returns its answer or its error's name."""
    with subprocess.Popen(
        [sys.executable, "-c", OLD_PROCESS, directory],
        env=released_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(*words):
            print(json.dumps(words), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def local(directory):
    return open_world("local", data_dir=directory, namespace="default")


def upgrade(path):
    command = [sys.executable, "-m", "backends.local.upgrade", path]
    return subprocess.run(command, capture_output=True, text=True, check=False)


async def ids(world, query):
    return [run.id for run in (await world.runs.list(query)).runs]


async def test_listings_find_what_a_running_release_creates_and_changes(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(listing, "SLOW_SECONDS", 0)
    with old_process(tmp_path) as old:
        assert old("start") is None
        async with local(tmp_path) as world:
            await world.runs.create(NewRun("ours", "job", "new"))
            assert await ids(world, BLOCKED) == await ids(world, ACME) == []
            assert [old("create", "theirs"), old("claim", "ours"), old("block", "ours")] == [
                None
            ] * 3
            assert await ids(world, BLOCKED) == ["ours"]
            assert await ids(world, ACME) == ["ours", "theirs"]
            assert await ids(world, RunQuery(id_hint="heir")) == ["theirs"]
            lease = (await world.queue.claim_run("theirs", HOUR)).lease
            await world.events.append(Batch(lease, 0, [PROSE], release=Release(0)))
        assert old("read", "theirs") == [PROSE.decode()]
    with old_process(tmp_path) as rolled_back:
        assert rolled_back("start") is None
        assert rolled_back("read", "ours") == ["event"]
    assert caplog.text.count("backends.local.upgrade") == 1


async def test_the_release_refuses_a_store_that_has_an_index(tmp_path):
    async with local(tmp_path):
        with old_process(tmp_path) as old:
            assert old("start") == "Corrupt"


async def test_an_upgrade_indexes_every_run_and_shuts_running_processes_out(tmp_path, monkeypatch):
    with old_process(tmp_path) as old:
        assert old("start") is None
        for id in ("before", "during", "after"):
            assert old("create", id) is None
        assert [old("claim", "before"), old("block", "before"), old("claim", "during")] == [
            None
        ] * 3
        async with local(tmp_path) as stale:
            await stale.runs.create(NewRun("due", "job", "new", message=NewMessage("k", "d", b"")))
            assert upgrade(tmp_path / "default").returncode == 0
            with pytest.raises(Unavailable):
                await stale.runs.create(NewRun("late", "job", "blocked"))
        assert old("create", "late") == old("claim", "after") == "Unavailable"
        # It can still end the lease that it had.
        assert old("block", "during") is None
        async with local(tmp_path) as world:
            assert await ids(world, BLOCKED) == ["before", "during"]
            monkeypatch.setattr(leases, "now", lambda: folder.now() + 2 * HOUR)
            (claim,) = await world.queue.claim(["job"], 10, HOUR)
            assert claim.run.id == "due"
            await world.events.append(Batch(claim.lease, 0, [PROSE], release=Release(1)))
            assert not list(tmp_path.glob("default/queue/held/*"))
            opened, reading = [], folder.Folder.reading
            monkeypatch.setattr(
                folder.Folder,
                "reading",
                lambda *arguments, **options: opened.append(1) or reading(*arguments, **options),
            )
            assert await ids(world, BLOCKED) == ["before", "during"]
            assert len(opened) == 2
        # It fails on a compressed commit, and does not return the bytes as they lie.
        assert old("read", "due") == "JSONDecodeError"


async def test_a_scrub_that_an_upgrade_shut_out_spares_a_creation_in_progress(tmp_path):
    with old_process(tmp_path) as old:
        assert old("start") is None
    async with local(tmp_path) as stale:
        assert upgrade(tmp_path / "default").returncode == 0
        async with local(tmp_path) as world:
            uid = (await world.runs.create(NewRun("run", "job", "new"))).run.uid
            named = world.store._folder.id_directory("run")
            staged = named.rename(world.store._folder.creating / uid)
            with pytest.raises(Unavailable, match="Restart"):
                await stale.scrub()
            staged.rename(named)
            assert await ids(world, RunQuery(["job"])) == ["run"]


def test_the_upgrade_refuses_what_is_no_namespace_or_is_newer(tmp_path):
    assert "is not a namespace" in upgrade(tmp_path).stderr
    (tmp_path / "format").write_text("3\n")
    assert "Upgrade" in upgrade(tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["format"]
