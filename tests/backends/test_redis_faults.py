"""A full server, lost keys, lost replies, restarts and redirections."""

import asyncio
import itertools

import pytest

from backends.redis import client
from conformance.servers import running
from conformance.servers.redis import Redis
from tests.backends.postgres_support import renews_beside_busy_callers
from tests.backends.redis_support import (
    Link,
    admin,
    configured,
    exercise,
    key,
    leased,
    message,
    until,
    world_at,
)
from world import (
    DUE,
    Batch,
    Corrupt,
    NewMessage,
    NewRun,
    NotFound,
    Parent,
    Release,
    RunQuery,
    Unavailable,
    inbox_topic,
)


@pytest.fixture(scope="module")
def redis_url():
    """In place of the shared server, as these tests change its settings."""
    with running(Redis()) as server:
        yield server.url


async def filled(world, id="run"):
    """The lease on a run that has something of every kind."""
    lease = (
        await world.runs.create(
            NewRun(id, "flow", "running", {"a": "1"}, message(), lease_ms=60_000)
        )
    ).lease
    await world.events.append(Batch(lease, 0, [b"1", b"2", b"3"]))
    await world.streams.append(lease, "out", 0, [b"a", b"b"])
    return lease


async def contents(server, world):
    return {
        name: await (
            server.hgetall(name)
            if await server.type(name) == "hash"
            else server.zrange(name, 0, -1)
        )
        for name in await server.keys(key(world, "*"))
    }


async def test_a_full_server_refuses_writes_whole_and_lets_room_be_made(redis_url):
    async with world_at(redis_url) as world:
        lease, other = await filled(world), await filled(world, "other")
        batch = Batch(lease, 3, [b"4"], acknowledge=1, labels={"b": "2"}, release=Release(1, 0))
        async with configured(redis_url, maxmemory=1) as server:
            before = await contents(server, world)
            for write in (
                lambda: world.events.append(batch),
                lambda: world.streams.append(lease, "new", 0, [b"a"]),
                lambda: world.queue.send(lease.uid, message("new")),
                lambda: world.runs.create(NewRun("new", "flow", "pending", message=message())),
            ):
                with pytest.raises(Unavailable, match="full"):
                    await write()
            assert await contents(server, world) == before

            await server.script_flush()
            async with world_at(redis_url, namespace=world.namespace) as operator:
                assert len(await operator.events.read(lease.uid)) == 3
                await operator.runs.delete(other.uid)
            assert await world.queue.renew([lease, other], 60_000) == [1, None]
        await world.events.append(batch)
        assert (await world.runs.get("run")).last_seq == 4


async def test_the_write_that_fills_the_server_is_whole():
    with running(Redis(maxmemory="6mb")) as server:
        async with world_at(server.url) as world:
            lease = await leased(world)
            with pytest.raises(Unavailable, match="full"):
                for done in itertools.count():
                    await world.events.append(
                        Batch(lease, done * 100, [b"x" * 2000] * 100, labels={"n": str(done)})
                    )
            [run] = (await world.runs.list(RunQuery(labels={"n": str(done - 1)}))).runs
            assert run.last_seq == done * 100 > 0
            assert len(await world.events.read(lease.uid, run.last_seq - 100)) == 100


@pytest.mark.parametrize("overwritten", [False, True])
@pytest.mark.parametrize("name", ["names", "index", "due", "run:{}", "streams:{}", "chunks:{}:out"])
async def test_a_lost_key_is_an_error_and_is_not_written_over(redis_url, name, overwritten):
    async with world_at(redis_url) as world, admin(redis_url) as server:
        lease = await filled(world)
        assert len(await server.keys(key(world, "*"))) == 6, "Each kind of key needs a case here."
        lost = key(world, name.format(lease.uid))
        await server.delete(lost)
        before = await contents(server, world)
        if overwritten:
            await server.set(lost, "another program's")

        operations = [
            lambda: world.streams.read(lease.uid, "out"),
            lambda: world.streams.read(lease.uid, "out", after=2),
            lambda: world.streams.append(lease, "out", 2, [b"c"]),
            lambda: world.streams.close(lease, "out"),
        ]
        if not name.startswith("chunks"):
            operations += [
                lambda: world.runs.get("run"),
                lambda: world.runs.get_by_uid(lease.uid),
                lambda: world.runs.create(NewRun("run", "flow", "pending")),
            ]
        if not name.startswith(("chunks", "streams")):
            operations += [
                lambda: world.events.read(lease.uid),
                lambda: world.events.append(Batch(lease, 3, [b"4"])),
                lambda: world.queue.inbox(lease.uid),
                lambda: world.queue.send(lease.uid, message("new")),
                lambda: world.queue.claim_run("run", 1),
                lambda: world.queue.release(lease, Release(0)),
                lambda: world.runs.create(
                    NewRun("fork", "flow", "pending", parent=Parent(lease.uid, 0))
                ),
            ]
        if ":" not in name:
            operations += [
                lambda: world.runs.list(RunQuery()),
                lambda: world.queue.claim(["flow"], 1, 1),
                world_at(redis_url, namespace=world.namespace).open,
            ]
        for operation in operations:
            with pytest.raises(Corrupt):
                await operation()
        assert await server.delete(lost) == overwritten
        assert await contents(server, world) == before


async def test_a_lost_event_or_message_is_an_error(redis_url):
    async with world_at(redis_url) as world, admin(redis_url) as server:
        lease = await filled(world)
        await server.hdel(key(world, f"run:{lease.uid}"), "3", "payload:1")
        for read in (world.events.read, world.queue.inbox):
            with pytest.raises(Corrupt, match=lease.uid):
                await read(lease.uid)


@pytest.mark.parametrize("name", ["run", "streams"])
async def test_a_damaged_run_stops_no_other_and_can_be_deleted(redis_url, name, caplog):
    async with world_at(redis_url) as world, admin(redis_url) as server:
        damaged, sound = await filled(world), await filled(world, "sound")
        await world.queue.release(damaged, Release(0))
        await server.delete(key(world, f"{name}:{damaged.uid}"))
        refused, stored = await asyncio.gather(
            world.runs.create(NewRun("run", "flow", "pending")),
            leased(world, "new"),
            return_exceptions=True,
        )
        assert isinstance(refused, Corrupt)
        assert await world.queue.renew([damaged, stored], 60_000) == [None, 0]
        await world.queue.release(sound, Release(0))
        claims = [await world.queue.claim(["flow"], 1, 60_000) for _ in range(2)]
        assert [[claim.run.id for claim in some] for some in claims] == [["sound"], []]
        assert [damaged.uid in line for line in caplog.messages] == [True]
        page = await world.runs.list(RunQuery(limit=1))
        assert ([run.id for run in page.runs], list(page.unreadable)) == (["sound"], [damaged.uid])
        assert [run.id for run in (await world.runs.list(RunQuery(cursor=page.cursor))).runs] == [
            "new"
        ]

        await world.runs.delete(damaged.uid)
        with pytest.raises(NotFound):
            await world.runs.get("run")
        assert [run.id for run in (await world.runs.list(RunQuery(labels={"a": "1"}))).runs] == [
            "sound"
        ]


async def test_a_write_whose_reply_is_lost_is_sent_once_and_stored_once(redis_url):
    async with Link(redis_url) as link, world_at(link.url) as world:
        lease = await filled(world)
        await world.queue.send(lease.uid, message("loads the script"))
        for mark, write in {
            b"an event": lambda: world.events.append(Batch(lease, 3, [b"an event"])),
            b"a chunk": lambda: world.streams.append(lease, "out", 2, [b"a chunk"]),
            b"a message": lambda: world.queue.send(
                lease.uid, NewMessage("new", "digest", b"a message")
            ),
        }.items():
            before = await world.runs.get("run")
            link.cut_after = mark
            with pytest.raises(Unavailable):
                await write()
            assert link.sent.count(mark) == 1
            landed = await world.runs.get("run")
            await write()
            assert before != landed == await world.runs.get("run")
        assert (landed.last_seq, landed.streams, landed.inbox_length) == (4, {"out": 3}, 3)


async def test_a_request_that_timed_out_or_was_cancelled_leaves_no_reply_for_the_next(redis_url):
    async with Link(redis_url) as link, world_at(link.url, timeout=1, pool_size=1) as world:
        await leased(world, "a")
        await leased(world, "b")
        link.silent = True
        cancelled = asyncio.create_task(world.runs.get("a"))
        await until(lambda: link.swallowed)
        cancelled.cancel()
        with pytest.raises(Unavailable, match="did not answer"):
            await world.runs.get("a")
        link.silent = False
        assert (await world.runs.get("b")).id == "b"


async def test_busy_callers_do_not_starve_a_renewal(redis_url):
    async with world_at(redis_url, pool_size=1) as world:
        await renews_beside_busy_callers(world)


async def test_closing_fails_the_requests_in_flight(redis_url):
    async with Link(redis_url) as link:
        async with world_at(link.url, pool_size=1) as world:
            link.silent = True
            reads = asyncio.gather(*map(world.runs.get, "ab"), return_exceptions=True)
            await until(lambda: link.swallowed)
            link.silent = False
        assert [type(outcome) for outcome in await reads] == [Unavailable, Unavailable]


async def test_a_connection_that_sat_idle_is_replaced(redis_url, monkeypatch):
    async with Link(redis_url) as link, world_at(link.url) as world:
        logins = link.sent.count(b"AUTH")
        await leased(world)
        monkeypatch.setattr(client, "IDLE_SECONDS", -1)
        await world.runs.get("run")
        assert link.sent.count(b"AUTH") == logins
        await world.runs.get("run")
        assert link.sent.count(b"AUTH") == logins + 1


async def test_flushed_scripts_and_closed_connections_cost_no_request(redis_url):
    async with world_at(redis_url) as world, admin(redis_url) as server:
        await exercise(world)
        await server.script_flush()
        await server.client_kill_filter(_type="normal", skipme=True)
        await server.ping()
        await exercise(world)


async def test_a_killed_server_loses_nothing_acknowledged_and_hints_resume():
    with running(Redis()) as server:
        async with (
            world_at(server.url) as world,
            world_at(server.url, namespace=world.namespace) as other,
        ):
            leases = [await leased(world, str(number)) for number in range(8)]
            acknowledged = dict.fromkeys(leases, 0)

            async def write(lease):
                with pytest.raises(Unavailable):
                    while True:
                        after = acknowledged[lease]
                        await world.events.append(
                            Batch(lease, after, [b"a", b"b"], labels={"seq": str(after + 2)})
                        )
                        acknowledged[lease] += 2

            writers = asyncio.gather(*map(write, leases))
            await until(lambda: min(acknowledged.values()) >= 40)
            await asyncio.to_thread(server.kill)
            await writers
            with pytest.raises(Unavailable, match="Connection refused") as refusal:
                await world_at(server.url).open()
            assert server.password not in str(refusal.value)

            heard = []
            with other.hints.listen(inbox_topic(leases[0].uid), lambda: heard.append(True)):
                await asyncio.to_thread(server.start)
                for lease, seq in acknowledged.items():
                    run = await world.runs.get_by_uid(lease.uid)
                    assert run.last_seq in (seq, seq + 2)
                    assert (
                        run
                        in (await world.runs.list(RunQuery(labels={"seq": str(run.last_seq)}))).runs
                    )
                    await world.events.append(Batch(lease, seq, [b"a", b"b"]))
                    assert len(await world.events.read(lease.uid, seq - 40)) == 42
                # Listening again wakes every waiter, as hints were lost meanwhile.
                await until(lambda: heard)
                heard.clear()
                await world.queue.send(leases[0].uid, message())
                await until(lambda: heard)


async def test_a_listener_whose_link_fell_silent_connects_again(redis_url, monkeypatch):
    monkeypatch.setattr(client, "PING_SECONDS", 0.02)
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.2)
    async with Link(redis_url) as link, world_at(link.url) as world:
        await until(lambda: link.sent.count(b"PING") >= 2)
        heard = []
        with world.hints.listen(DUE, lambda: heard.append(True)):
            link.silent = True
            await until(lambda: b"PING" in link.swallowed)
            link.silent = False
            await until(lambda: heard)


async def test_any_node_of_a_cluster_leads_to_the_one_that_holds_the_namespace():
    with (
        running(Redis(cluster=True)) as primary,
        running(
            Redis(cluster=True, masterauth=primary.password, requirepass=primary.password)
        ) as replica,
    ):
        async with admin(primary.url) as first, admin(replica.url) as second:

            async def says(subcommand, text):
                return text in await second.execute_command("CLUSTER", subcommand)

            node = await first.execute_command("CLUSTER", "MYID")
            [bus] = (await first.config_get("cluster-port")).values()
            await second.execute_command("CLUSTER", "FLUSHSLOTS")
            await second.execute_command("CLUSTER", "MEET", "127.0.0.1", primary.port, bus)
            await until(lambda: says("NODES", node))
            await second.execute_command("CLUSTER", "REPLICATE", node)
            await until(lambda: says("INFO", "cluster_state:ok"))
            # Only the settings of the node that holds the data count.
            await second.config_set("maxmemory-policy", "allkeys-lru")

            for partitions, keys in ((1, 3), (2, 9)):
                async with world_at(replica.url, partitions=partitions) as world:
                    await exercise(world)
                    assert await first.dbsize() == keys
                    await world.destroy()
                    assert await first.dbsize() == 0
