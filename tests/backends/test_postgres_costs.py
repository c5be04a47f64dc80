"""What an operation costs, counted in round trips and rows rather than timed."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack

import asyncpg
import pytest

from backends.notifier import Notifier
from conformance.servers import Postgres, running
from tests.backends.postgres_support import (
    Link,
    admin,
    exercise,
    leased,
    message,
    postgres,
    schema,
    until,
)
from world import Batch, NewRun, Parent, RunQuery


async def test_a_group_takes_one_round_trip(postgres_url, monkeypatch):
    # Hints follow in a request of their own, for which nobody waits.
    monkeypatch.setattr(Notifier, "notify", lambda *_: None)
    async with Link(postgres_url) as link, postgres(link.url, listen_url=postgres_url) as world:

        async def round_trips(*operations):
            before = link.round_trips
            await asyncio.gather(*operations)
            return link.round_trips - before

        leases = [await leased(world, str(n)) for n in range(50)]
        # The first turn also prepares the statements.
        for turn in range(2):
            counts = [
                await round_trips(*(leased(world, f"{turn}-{n}") for n in range(50))),
                await round_trips(
                    world.events.append(Batch(leases[0], turn, [b"event"], hint=False))
                ),
                await round_trips(
                    *(
                        world.events.append(Batch(each, turn, [b"e"], status="s"))
                        for each in leases[1:]
                    )
                ),
                await round_trips(
                    *(world.streams.append(lease, "out", turn, [b"chunk"]) for lease in leases)
                ),
                await round_trips(world.queue.renew(leases, 60_000)),
                await round_trips(world.queue.send(leases[0].uid, message(str(turn)))),
                await round_trips(world.queue.claim(["flow"], 10, 60_000)),
            ]
    assert counts == [1] * 7


@pytest.fixture
async def pool(postgres_url):
    """One session, so that the test shares the World's plans and can flush its statistics."""
    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=1) as pool:
        yield pool


async def statistic(pool, world, expression, view="pg_stat_user_tables"):
    await pool.execute("SELECT pg_stat_force_next_flush()")
    return await pool.fetchval(
        f"SELECT {expression} FROM {view} WHERE schemaname = $1", schema(world)
    )


async def rows_read(pool, world):
    scanned = await statistic(pool, world, "sum(seq_tup_read)")
    return scanned + await statistic(pool, world, "sum(idx_tup_read)", "pg_stat_user_indexes")


async def test_plain_appends_update_no_index_of_runs(pool):
    async with postgres(pool=pool) as world:
        leases = await asyncio.gather(*(leased(world, str(n)) for n in range(3)))
        for seq in range(100):
            await world.events.append(Batch(leases[0], seq, [b"event"], hint=False))
            await asyncio.gather(
                *(world.events.append(Batch(lease, seq, [b"event"])) for lease in leases[1:])
            )
        assert await statistic(pool, world, "ARRAY[sum(n_tup_upd), sum(n_tup_hot_upd)]") == [
            300,
            300,
        ]


@pytest.mark.parametrize("analyzed", [False, True])
async def test_plans_made_on_empty_tables_read_few_rows_of_full_ones(pool, analyzed):
    async def work(world, id):
        await exercise(world, id)
        await world.queue.send(busy.uid, message(id))
        await world.queue.inbox(busy.uid, limit=1)
        await world.queue.renew([busy], 60_000)
        await world.queue.claim(["flow"], 2, 60_000)
        fork = await world.runs.create(NewRun(id, "flow", "idle", parent=Parent(busy.uid, 0)))
        await world.runs.delete(fork.run.uid)

    async with postgres(pool=pool) as world:
        tables = [
            f"{schema(world)}.{name}"
            for name in ("runs", "events", "messages", "streams", "chunks")
        ]
        for table in tables:
            # Fresh statistics would have the plans made again.
            await pool.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
            if analyzed:
                await pool.execute(f"VACUUM ANALYZE {table}")
        busy = await leased(world, "busy")
        await work(world, "first")

        kinds = [{}, {"message": message()}, {"lease_ms": 600_000}]
        news = [NewRun(str(n), "flow", "idle", **kinds[n % 3]) for n in range(3000)]
        leases = [
            created.lease
            for created in await asyncio.gather(*map(world.runs.create, news))
            if created.lease
        ]
        await asyncio.gather(
            *(world.events.append(Batch(lease, 0, [b"event"])) for lease in leases)
        )
        await asyncio.gather(
            *(world.streams.append(lease, "out", 0, [b"chunk"]) for lease in leases)
        )
        await pool.execute(
            f"SELECT count(*) FROM generate_series(1, 500) n, {schema(world)}.send($1, n::text, "
            "'d', '', NULL)",
            busy.uid,
        )
        # The first pass steps over the dead index entries of those sends, once.
        await work(world, "second")

        before = await rows_read(pool, world)
        await work(world, "third")
        assert await rows_read(pool, world) - before < 400


@pytest.mark.parametrize("analyzed", [False, True])
async def test_a_listing_reads_few_rows_among_many_finished_runs(pool, analyzed):
    every_status = ["completed", "blocked", "waiting", "pending"]
    expected = [
        (RunQuery(["flow", "other"], ["blocked"]), ["blocked"]),
        (RunQuery(statuses=["blocked", "waiting"], newest_first=True), ["waiting", "blocked"]),
        (RunQuery(["rare"], every_status), ["waiting"]),
        (RunQuery(["rare"], newest_first=True), ["waiting"]),
        (RunQuery(statuses=every_status, newest_first=True, limit=2), ["waiting", "blocked"]),
    ]
    async with postgres(pool=pool) as world:
        await asyncio.gather(
            *(world.runs.create(NewRun(str(n), "flow", "completed")) for n in range(5000))
        )
        if analyzed:
            # The statistics then say that every run is alike.
            await pool.execute(f"ANALYZE {schema(world)}.runs")
        await world.runs.create(NewRun("blocked", "flow", "blocked"))
        await world.runs.create(NewRun("waiting", "rare", "waiting"))
        for query, ids in expected:
            before = await rows_read(pool, world)
            assert [run.id for run in (await world.runs.list(query)).runs] == ids
            assert await rows_read(pool, world) - before < 50


async def test_runs_that_start_together_write_to_different_pages_of_the_index(pool):
    async with postgres(pool=pool) as world:
        for _ in range(2):
            leases = await asyncio.gather(*(leased(world, uuid.uuid4().hex) for _ in range(64)))
            batches = [Batch(lease, 0, [b"old"] * 400) for lease in leases]
            await asyncio.gather(*map(world.events.append, batches))
        index = f"{schema(world)}.events_pkey"
        await pool.execute("CREATE EXTENSION IF NOT EXISTS pageinspect")
        changes = (
            "SELECT page, (page_header(get_raw_page($1::text, page))).lsn::text "
            "FROM generate_series(1, pg_relation_size($1::text::regclass) / 8192 - 1) page"
        )
        before = set(map(tuple, await pool.fetch(changes, index)))
        leases = await asyncio.gather(*(leased(world, f"new {n}") for n in range(32)))
        await asyncio.gather(*(world.events.append(Batch(each, 0, [b"new"])) for each in leases))
        assert len(set(map(tuple, await pool.fetch(changes, index))) - before) >= 32


async def test_the_commits_of_different_workers_do_not_wait_for_each_other():
    """A commit that waits for a standby which never comes stands for one that waits for the disk.

    If it held the server's lock for notifications, no other would get as far as that wait.
    """
    with running(Postgres()) as server:
        async with admin(server.url) as sql, AsyncExitStack() as stack:
            worlds = [postgres(server.url, namespace="shared") for _ in range(4)]
            for world in worlds:
                await stack.enter_async_context(world)
            leases = [await leased(world, str(n)) for n, world in enumerate(worlds)]

            async def require_standby(names):
                await sql.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
                await sql.execute("SELECT pg_reload_conf()")

            async def waiting_commits():
                return await sql.fetchval(
                    "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
                )

            async def keep_sending(world, lease):
                while True:
                    await world.queue.send(lease.uid, message(uuid.uuid4().hex))

            async def all_wait_at_once():
                return await waiting_commits() == len(worlds)

            await require_standby("absent")
            senders = list(map(asyncio.create_task, map(keep_sending, worlds, leases)))
            try:
                await until(all_wait_at_once)
            finally:
                await require_standby("")
                for sender in senders:
                    sender.cancel()
                await asyncio.wait(senders)


async def test_autovacuum_clears_the_way_for_claims_however_many_runs_rest():
    """By default it waits for a fifth of the table to be dead, and skips indexes unless a fiftieth
    of its pages are.
    """
    with running(Postgres(autovacuum_naptime="1")) as server:
        async with postgres(server.url) as world, admin(server.url) as sql:
            runs = f"{schema(world)}.runs"

            async def add(first, last, due_at):
                await sql.execute(
                    f"INSERT INTO {runs} (number, created_at, updated_at, inbox_length, token, "
                    "due_at, held, uid, id, definition, status, labels) SELECT n, 0, 0, 0, 0, "
                    f"$3, false, '', n::text, 'flow', 'idle', '{{}}' FROM "
                    "generate_series($1::int, $2::int) n",
                    *(first, last, due_at),
                )

            async def claims_read_few_pages():
                due = (
                    f"SELECT number FROM {runs} WHERE definition = 'flow' AND due_at <= 1 ORDER "
                    "BY due_at LIMIT 10"
                )
                [report] = json.loads(
                    await sql.fetchval(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {due}")
                )
                return (
                    report["Plan"]["Shared Hit Blocks"] + report["Plan"]["Shared Read Blocks"] < 10
                )

            await add(1, 400_000, None)
            await add(400_001, 406_000, 1)
            await sql.execute("SELECT pg_stat_force_next_flush()")
            await sql.execute(f"VACUUM ANALYZE {runs}")
            # No vacuum can pass this lock, so the dead entries are seen before they go.
            async with sql.transaction():
                await sql.execute(f"LOCK {runs} IN SHARE UPDATE EXCLUSIVE MODE")
                await sql.execute(f"UPDATE {runs} SET due_at = NULL WHERE due_at = 1")
                assert not await claims_read_few_pages()
            await until(claims_read_few_pages)
