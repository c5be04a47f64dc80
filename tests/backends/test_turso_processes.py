"""Several processes on one SQLite file."""

import asyncio
import signal
import sqlite3
import sys
from contextlib import AsyncExitStack, closing

import pytest

from backends import open_world
from conformance.context import HOUR, message, new_run
from tests.support.processes import clean_environment
from world import Batch, RunQuery, Unavailable

OPENER = """
import asyncio, os, signal, sqlite3, sys
from backends import open_world
from world import NewRun

def connect_and_die_midway(*arguments, connect=sqlite3.connect, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(
        lambda sql: "_chunks (" in sql and os.kill(os.getpid(), signal.SIGKILL)
    )
    return connection

async def main(path, name):
    if name == "victim":
        sqlite3.connect = connect_and_die_midway
    world = open_world("turso", url=path)
    print("ready", flush=True)
    input()
    async with world:
        await world.runs.create(NewRun(name, "job", "pending"))

asyncio.run(main(*sys.argv[1:]))
"""

# It writes until its input ends. Its event loop answers each line with how many appends were
# acknowledged.
WRITER = """
import asyncio, sys
from backends import open_world
from world import Batch, NewMessage, NewRun

async def main(path, name):
    async def write():
        nonlocal count
        while not done:
            await world.events.append(Batch(lease, count, [b"%d" % count]))
            await world.queue.send(shared.uid, NewMessage(f"{name} {count}", "digest", b""))
            count += 1

    count, done = 0, False
    async with open_world("turso", url=path) as world:
        lease = (await world.runs.create(NewRun(name, "job", "pending", lease_ms=10**7))).lease
        shared = await world.runs.get("shared")
        writing = asyncio.create_task(write())
        while await asyncio.to_thread(sys.stdin.readline):
            await world.runs.get(name)
            print(count, flush=True)
        done = True
        await writing
        print(count, flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "world.db"


@pytest.fixture
async def start(path):
    async def end(process):
        if process.returncode is None:
            process.kill()
        await process.communicate()

    async def start(code, name):
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", code, path, name, stdin=pipe, stdout=pipe, env=clean_environment()
        )
        stack.push_async_callback(end, process)
        return process

    async with AsyncExitStack() as stack:
        yield start


async def test_sixteen_open_a_new_file_and_one_is_killed_while_it_migrates(path, start):
    names = [f"p{number:02}" for number in range(15)]
    victim, *others = [await start(OPENER, name) for name in ("victim", *names)]
    for process in (victim, *others):
        await process.stdout.readline()
    # It goes first, as only the process that migrates can die midway.
    victim.stdin.write(b"\n")
    assert await victim.wait() == -signal.SIGKILL
    for process in others:
        process.stdin.write(b"\n")
    assert [await process.wait() for process in others] == [0] * 15
    async with open_world("turso", url=path) as world:
        assert sorted(run.id for run in (await world.runs.list(RunQuery())).runs) == names


async def test_many_connections_race_to_make_a_new_file(tmp_path):
    async def open_and_create(path, name):
        async with open_world("turso", url=path) as world:
            return (await world.runs.create(new_run(name))).new

    for lap in range(5):
        made = await asyncio.gather(
            *(open_and_create(tmp_path / f"{lap}.db", "same") for _ in range(16))
        )
        assert made.count(True) == 1


async def test_four_writers_outlast_a_fifth_that_holds_the_lock_for_six_seconds(path, start):
    async def counts():
        for writer in writers:
            writer.stdin.write(b"\n")
        return [int(await writer.stdout.readline()) for writer in writers]

    async def each_writes_more():
        goal = max(await counts()) + 10
        while min(await counts()) < goal:
            await asyncio.sleep(0.02)

    async with open_world("turso", url=path) as world:
        shared = (await world.runs.create(new_run("shared"))).run
        writers = [await start(WRITER, name) for name in "abcd"]
        await each_writes_more()
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            # Longer than sqlite3 waits by default. A writer whose loop or reads were blocked would
            # never answer.
            first = await counts()
            for _ in range(12):
                await asyncio.sleep(0.5)
                assert all(now <= then + 1 for now, then in zip(await counts(), first, strict=True))
        await each_writes_more()
        for writer in writers:
            writer.stdin.close()
        totals = [int(await writer.stdout.readline()) for writer in writers]
        assert [await writer.wait() for writer in writers] == [0] * 4

        for name, total in zip("abcd", totals, strict=True):
            uid = (await world.runs.get(name)).uid
            log = [
                event
                for after in range(0, total + 1, 1000)
                for event in await world.events.read(uid, after)
            ]
            assert [event.payload for event in log] == [b"%d" % count for count in range(total)]
        assert (await world.runs.get_by_uid(shared.uid)).inbox_length == sum(totals)


async def test_under_anothers_lock_opening_and_idle_polls_work_and_a_write_gives_up(path):
    async with open_world("turso", url=path) as world:
        lease = (await world.runs.create(new_run(lease_ms=HOUR, message=message("first")))).lease
    with closing(sqlite3.connect(path, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        async with open_world("turso", url=path, timeout=1) as world:
            assert await world.queue.claim(["job"], 10, HOUR) == []
            with pytest.raises(Unavailable, match="locked"):
                await world.events.append(Batch(lease, 0, [b"1"]))
