"""The application's pool, PgBouncer, isolation levels, and hints."""

import asyncio
import json
from contextlib import AsyncExitStack

import asyncpg
import pytest

from backends import open_world
from conformance.servers import PgBouncer, running
from tests.backends.postgres_support import (
    admin,
    exercise,
    leased,
    message,
    new_database,
    postgres,
    renews_beside_busy_callers,
    schema,
    until,
)
from world import (
    DUE,
    Batch,
    Invalid,
    NewMessage,
    NewRun,
    Release,
    Unavailable,
    inbox_topic,
    run_topic,
)


@pytest.fixture(scope="module")
def bouncer_url(postgres_url):
    with running(PgBouncer(postgres_url)) as bouncer:
        yield bouncer.url


async def exercise_at_once(world, count=12):
    await asyncio.gather(*(exercise(world, f"run-{n}") for n in range(count)))


async def hears(world, url):
    """Whether a message that another World sends gives this one a hint.

    Never returns if it does not.
    """
    heard = asyncio.Event()
    async with postgres(url, namespace=world.namespace) as other:
        uid = (await leased(other, "listened-to")).uid
        with world.hints.listen(inbox_topic(uid), heard.set):
            await other.queue.send(uid, message())
            return await asyncio.wait_for(heard.wait(), 30)


async def test_a_pool_of_one_with_its_own_codecs_and_search_path(postgres_url):
    async def init(connection):
        for name in ("json", "jsonb", "uuid"):
            await connection.set_type_codec(
                name, schema="pg_catalog", encoder=json.dumps, decoder=json.loads
            )

    settings = {"search_path": "nowhere"}
    async with asyncpg.create_pool(
        postgres_url, min_size=1, max_size=1, init=init, server_settings=settings
    ) as pool:
        async with postgres(pool=pool) as world:
            await exercise_at_once(world)
        assert await pool.fetchval("SHOW search_path") == "nowhere"
        assert await pool.fetchval("SHOW enable_seqscan") == "on"


async def test_a_pool_lends_listeners_only_while_it_has_room_and_gets_them_back(postgres_url):
    async with asyncpg.create_pool(postgres_url, min_size=0, max_size=5) as pool:
        async with postgres(pool=pool) as first, postgres(pool=pool), postgres(pool=pool):
            assert await hears(first, postgres_url)
            assert pool.get_size() - pool.get_idle_size() == 1
        assert pool.get_size() == pool.get_idle_size()


async def test_busy_callers_do_not_starve_a_renewal(postgres_url):
    async with postgres(postgres_url, pool_size=1) as world:
        await renews_beside_busy_callers(world)


async def test_connections_that_the_server_closed_or_that_sat_idle_cost_no_request(
    postgres_url, monkeypatch
):
    _, url = await new_database(postgres_url)
    ours = """
        SELECT pid FROM pg_stat_activity WHERE datname = current_database()
            AND pid <> pg_backend_pid() AND backend_type = 'client backend'
    """
    async with postgres(url, listen_url=postgres_url) as world, admin(url) as sql:
        await exercise_at_once(world)
        await sql.execute(f"SELECT pg_terminate_backend(pid, 30000) FROM ({ours}) ours")
        await leased(world)
        [idle] = await sql.fetch(ours)
        monkeypatch.setattr("backends.postgres.database.IDLE_SECONDS", 0)
        await world.runs.get("run")

        async def was_replaced():
            return idle not in await sql.fetch(ours)

        await until(was_replaced)


async def test_a_pool_that_is_closed_or_exhausted_is_named(postgres_url):
    pool = asyncpg.create_pool(postgres_url, min_size=1, max_size=1)
    async with pool, postgres(pool=pool, timeout=1) as world, pool.acquire():
        with pytest.raises(Unavailable, match="in time"):
            await leased(world)
    with pytest.raises(Invalid, match="pool is not open"):
        await world.open()


async def test_a_world_on_a_pool_recovers_from_a_restart(own_postgres):
    async with (
        asyncpg.create_pool(own_postgres.url, min_size=0) as pool,
        postgres(pool=pool) as world,
    ):
        await asyncio.to_thread(own_postgres.kill)
        with pytest.raises(Unavailable):
            await leased(world)
        gap = asyncio.Event()
        with world.hints.listen(DUE, gap.set):
            await asyncio.to_thread(own_postgres.start)
            await asyncio.wait_for(gap.wait(), 30)
        await exercise(world)
        assert await hears(world, own_postgres.url)


@pytest.mark.parametrize("borrowed", [False, True])
async def test_pgbouncer_needs_no_setting_and_is_left_no_session_state(bouncer_url, borrowed):
    async with AsyncExitStack() as stack:
        pool = (
            await stack.enter_async_context(asyncpg.create_pool(bouncer_url, min_size=0))
            if borrowed
            else None
        )
        async with postgres(None if borrowed else bouncer_url, pool=pool) as world:
            await exercise_at_once(world, 30)
            # Open transactions keep a server each, so together they see every session of the
            # bouncer.
            for _ in range(5):
                sql = await stack.enter_async_context(admin(bouncer_url))
                await sql.execute("BEGIN")
                state = await sql.fetch("""
                    SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()
                    UNION SELECT name FROM pg_settings WHERE source = 'session'
                        AND name NOT IN (
                            'client_encoding', 'application_name', 'transaction_isolation'
                        )
                """)
                assert state == []


async def test_a_listen_url_brings_hints_past_pgbouncer(bouncer_url, postgres_url, monkeypatch):
    monkeypatch.setenv("WORKFLOW_POSTGRES_LISTEN_URL", postgres_url)
    async with postgres(bouncer_url) as world:
        assert await hears(world, bouncer_url)


async def test_a_wrong_listen_url_is_named(postgres_url):
    with pytest.raises(Invalid, match="WORKFLOW_POSTGRES_LISTEN_URL"):
        await postgres(postgres_url, listen_url=postgres_url + "_missing").open()


async def test_a_login_that_pgbouncer_refuses_is_invalid(bouncer_url):
    with pytest.raises(Invalid, match="password"):
        await postgres(bouncer_url.replace("@", "x@")).open()


@pytest.mark.parametrize("route", ["direct", "pool", "bouncer"])
async def test_a_serializable_default_changes_nothing(postgres_url, bouncer_url, route):
    name, url = await new_database(postgres_url)
    async with AsyncExitStack() as stack:
        sql = await stack.enter_async_context(admin(postgres_url))
        await sql.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
        if route == "pool":
            world = postgres(
                pool=await stack.enter_async_context(asyncpg.create_pool(url, min_size=0))
            )
        else:
            world = postgres(
                url if route == "direct" else bouncer_url.removesuffix("postgres") + name
            )
        async with world:
            await exercise_at_once(world, 4)
            uid = (await leased(world)).uid
            receipts = await asyncio.gather(
                *(world.queue.send(uid, message(str(n))) for n in range(40))
            )
    assert sorted(receipt.position for receipt in receipts) == list(range(1, 41))


async def test_only_writes_that_others_wait_for_are_notified(postgres_url):
    heard = []
    async with admin(postgres_url) as sql:
        async with postgres(postgres_url) as world:
            await sql.add_listener(schema(world), lambda *args: heard.extend(args[-1].split()[1:]))
            lease = await leased(world)
            await world.events.append(Batch(lease, 0, [b"event"], hint=False))
            await world.events.append(Batch(lease, 1, [b"event"], status="waiting", hint=False))
            await world.queue.renew([lease], 1000)
            await world.queue.send(lease.uid, message())
            await world.events.append(Batch(lease, 2, [b"event"]))
            await world.events.append(Batch(lease, 2, [b"event"]))
            await world.queue.release(lease, Release(1, 1000))
            await until(lambda: run_topic(lease.uid) in heard)
            # The World closes at once after this write, and its hint must still leave.
            await world.runs.create(NewRun("last", "flow", "pending", message=message()))
        await until(lambda: heard.count(DUE) == 2)
    assert heard == [DUE, inbox_topic(lease.uid), run_topic(lease.uid), DUE]


async def test_a_repeated_send_is_notified_since_the_first_may_have_died_before_its_hint(
    postgres_url,
):
    heard = []
    async with postgres(postgres_url) as world, admin(postgres_url) as sql:
        await sql.add_listener(schema(world), lambda *args: heard.extend(args[-1].split()[1:]))
        lease = await leased(world)
        # This is a sender that dies between its commit and its hint.
        await sql.execute(f"SELECT {schema(world)}.send($1, 'k', 'digest', '', NULL)", lease.uid)
        receipt = await world.queue.send(lease.uid, NewMessage("k", "digest", b""))
        await until(lambda: heard)
    assert (receipt.position, heard) == (1, [DUE, inbox_topic(lease.uid)])


async def test_more_hints_than_fit_one_notification_all_arrive(postgres_url):
    heard = set()
    async with postgres(postgres_url) as world, admin(postgres_url) as sql:
        await sql.add_listener(schema(world), lambda *args: heard.update(args[-1].split()[1:]))
        leases = await asyncio.gather(*(leased(world, str(n)) for n in range(500)))
        await asyncio.gather(*(world.events.append(Batch(each, 0, [b"e"])) for each in leases))
        await until(lambda: heard == {run_topic(lease.uid) for lease in leases})


async def test_a_world_hears_its_own_hint_once(postgres_url):
    heard = []
    async with postgres(postgres_url) as world:
        lease = await leased(world)
        with world.hints.listen(run_topic(lease.uid), lambda: heard.append(1)):
            await world.events.append(Batch(lease, 0, [b"event"]))
            # Notifications come in the order of their commits.
            await hears(world, postgres_url)
    assert heard == [1]


async def test_a_queue_that_outlasts_the_time_limit_costs_no_connection(postgres_url):
    world = open_world("postgres", url=postgres_url, namespace="overload", pool_size=1, timeout=2)
    async with world:
        fetch = world.store._database.fetch
        slow = (fetch("SELECT pg_backend_pid(), pg_sleep(0.3)") for _ in range(20))
        results = await asyncio.gather(*slow, return_exceptions=True)
        [(pid,)] = await fetch("SELECT pg_backend_pid()")
        await world.destroy()
    assert any(isinstance(each, Unavailable) for each in results)
    assert {each[0][0] for each in results if isinstance(each, list)} == {pid}
