"""What operations cost, counted in statements, steps of SQLite's machine, query plans and pages,
never in seconds.
"""

import asyncio
import re
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from backends import open_world
from backends.turso.transport import Statement
from conformance.context import HOUR, message, namespace_name, new_run
from world import Batch, NewMessage, Parent, Release, RunQuery, Unavailable


@pytest.fixture
def meter(monkeypatch):
    meter = SimpleNamespace(statements=[], steps=0, connections=[])

    def step():
        meter.steps += 1

    def connect(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **{**options, "check_same_thread": False})
        connection.set_trace_callback(meter.statements.append)
        connection.set_progress_handler(step, 1)
        meter.connections.append(connection)
        return connection

    async def steps_of(operation):
        meter.steps = 0
        await operation
        return meter.steps

    meter.steps_of = steps_of
    monkeypatch.setattr(sqlite3, "connect", connect)
    return meter


@pytest.fixture
async def world(meter, tmp_path):
    async with open_world("turso", url=tmp_path / "world.db") as world:
        yield world


async def leased(world, **options):
    return (await world.runs.create(new_run(lease_ms=HOUR, **options))).lease


@pytest.mark.parametrize("size", [1, 100])
async def test_a_group_of_appends_is_one_transaction_of_three_statements(world, meter, size):
    leases = await asyncio.gather(*(leased(world) for _ in range(size)))
    meter.statements.clear()
    await asyncio.gather(
        *(world.events.append(Batch(lease, 0, [b"result", b"intent"])) for lease in leases)
    )
    assert (meter.statements[0], len(meter.statements), meter.statements[-1]) == (
        "BEGIN IMMEDIATE",
        5,
        "COMMIT",
    )


async def test_commits_are_synced(world, meter):
    assert [
        connection.execute("PRAGMA synchronous").fetchall() for connection in meter.connections
    ] == [[(2,)]] * 2


async def test_a_claim_costs_the_same_however_many_runs_wait(world, meter):
    async def cost():
        await world.runs.create(new_run(message=message("first")))
        return [
            await meter.steps_of(world.queue.claim(["job", "rare"], 10, HOUR))
            for _ in ("due", "idle")
        ]

    await leased(world)
    await cost()
    few = await cost()
    others = [{}, {"lease_ms": HOUR}, {"definition": "other", "message": message("first")}]
    await asyncio.gather(*(world.runs.create(new_run(**options)) for options in others * 200))
    assert all(now < then + 50 for now, then in zip(await cost(), few, strict=True))


async def test_a_listing_costs_the_same_however_many_runs_it_leaves_out(world, meter):
    queries = [
        RunQuery(["job", "other"], ["blocked"]),
        RunQuery(statuses=["blocked", "waiting"], newest_first=True),
        RunQuery(["rare"], ["completed", "blocked", "waiting"]),
        RunQuery(statuses=["completed", "blocked"], newest_first=True, limit=5),
    ]

    async def costs(more):
        await asyncio.gather(*(world.runs.create(new_run(status="completed")) for _ in range(more)))
        return [await meter.steps_of(world.runs.list(query)) for query in queries]

    await world.runs.create(new_run(status="blocked"))
    await costs(0)
    few = await costs(10)
    assert all(now < then + 50 for now, then in zip(await costs(1000), few, strict=True))


async def test_a_claim_does_not_read_the_whole_backlog(world, meter):
    async def cost(more):
        news = [new_run(definition=name, message=message("first")) for name in "ab" * more]
        await asyncio.gather(*map(world.runs.create, news))
        return await meter.steps_of(world.queue.claim(["a", "b"], 2, HOUR))

    few = await cost(5)
    assert await cost(300) < few + 100


async def test_reading_a_run_costs_the_same_however_many_streams_it_dropped(world, meter):
    lease = await leased(world)
    await world.runs.get_by_uid(lease.uid)
    before = await meter.steps_of(world.runs.get_by_uid(lease.uid))
    for turn in range(50):
        await world.streams.append(lease, f"turn {turn}", 0, [b"text"])
        await world.streams.drop(lease, f"turn {turn}")
    assert await meter.steps_of(world.runs.get_by_uid(lease.uid)) == before


async def test_deleting_leaves_no_row_and_its_space_is_used_again(world, tmp_path):
    async def fill_and_delete():
        payload = bytes(200_000)
        lease = await leased(world, labels={"a": "b"}, message=NewMessage("key", "digest", payload))
        fork = await leased(world, parent=Parent(lease.uid, 0))
        await world.events.append(Batch(lease, 0, [payload]))
        await world.streams.append(lease, "out", 0, [payload])
        await world.streams.drop(lease, "dropped")
        for run in (lease, fork):
            await world.runs.delete(run.uid)
        return connection.execute("PRAGMA page_count").fetchall()

    with closing(sqlite3.connect(tmp_path / "world.db")) as connection:
        assert await fill_and_delete() == await fill_and_delete()
        tables = connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name LIKE 'durable%'"
        )
        filled = [
            name
            for (name,) in tables.fetchall()
            if connection.execute(f"SELECT 1 FROM {name}").fetchall()
        ]
    assert filled == ["durable_world_default_format"]


async def test_a_full_file_stores_nothing_of_the_write_and_recovers(world, meter):
    lease = await leased(world)
    for connection in meter.connections:
        connection.execute("PRAGMA max_page_count = 1").fetchall()
    with pytest.raises(Unavailable, match="Free some disk space"):
        await world.events.append(Batch(lease, 0, [bytes(100_000)]))
    await world.events.append(Batch(lease, 0, [b"small"]))
    assert [event.payload for event in await world.events.read(lease.uid)] == [b"small"]


@pytest.mark.parametrize("engine", ["sqlite", "tursodb"])
async def test_no_plan_scans_a_table(engine, request, tmp_path, monkeypatch):
    url = request.getfixturevalue("turso_url") if engine == "tursodb" else tmp_path / "world.db"
    async with open_world("turso", url=url, namespace=namespace_name()) as world:
        transport, sent = world.store._transport, {}

        def run(statements, *, write, run=transport.run):
            sent.update((statement.sql, statement.arguments) for statement in statements)
            return run(statements, write=write)

        with monkeypatch.context() as patch:
            patch.setattr(transport, "run", run)
            await use_everything(world)
        scans = []
        for sql, arguments in sent.items():
            explain = Statement(f"EXPLAIN QUERY PLAN {sql}", arguments, (int, int, int, str))
            [plan] = await transport.run([explain], write=False)
            scans += [
                (step, sql)
                for *_, step in plan
                if re.match(r"SCAN (durable_world|[a-z]\b|lead)", step)
            ]
        await world.destroy()
    assert len(sent) > 40
    assert scans == []


async def use_everything(world):
    large = bytes(10_000)
    leases = await asyncio.gather(
        *(leased(world, labels={"a": "b"}, message=message("first")) for _ in range(2))
    )
    first, second = leases
    fork = await leased(world, id="fork", parent=Parent(first.uid, 0))
    await asyncio.gather(*(world.events.append(Batch(lease, 0, [large])) for lease in leases))
    await world.events.append(Batch(first, 1, [b"2"]))
    await world.events.append(
        Batch(second, 1, [b"2"], acknowledge=1, labels={"c": "d"}, release=Release(1, 0))
    )
    await world.streams.append(first, "out", 0, [large])
    await world.queue.send(first.uid, NewMessage("second", "digest", large))
    await world.events.read(first.uid)
    await world.streams.read(first.uid, "out")
    await world.queue.inbox(first.uid)
    await world.streams.close(first, "out")
    await world.streams.drop(first, "out")
    await world.runs.create(new_run(definition="other", message=message("first")))
    await world.queue.claim(["job", "other"], 10, HOUR)
    await world.queue.renew(leases, HOUR)
    await world.queue.release(fork, Release(0))
    await world.queue.claim_run("fork", HOUR)
    await world.runs.get("fork")
    await world.runs.get_by_uid(first.uid)
    await world.runs.list(RunQuery(labels={"a": "b", "c": "d"}))
    await world.runs.list(RunQuery(parent_uid=first.uid))
    await world.runs.list(RunQuery(["job", "other"], ["blocked"]))
    await world.runs.list(RunQuery(["job"], newest_first=True))
    for lease in (first, fork):
        await world.runs.delete(lease.uid)
