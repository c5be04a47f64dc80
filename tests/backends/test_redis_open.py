"""Settings, logging in, the server's own settings, and the format."""

import asyncio
import logging
import ssl
import subprocess
import sys
import tempfile
import traceback
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import pytest

from backends import open_world
from backends.redis import durability, opening, scripts
from conformance.servers import running
from conformance.servers.redis import Redis
from tests.backends.redis_support import (
    Link,
    admin,
    configured,
    exercise,
    key,
    leased,
    unique,
    until,
    world_at,
)
from world import Batch, Corrupt, Invalid, RunQuery, Unavailable


@pytest.fixture(scope="module")
def redis_url():
    """In place of the shared server, as these tests change its settings."""
    with running(Redis()) as server:
        yield server.url


@asynccontextmanager
async def user(url, *rules):
    """The URL of a new user with these rules."""
    name = unique()
    async with admin(url) as server:
        await server.execute_command("ACL", "SETUSER", name, "on", ">secret", *rules)
        yield f"redis://{name}:secret@{url.partition('@')[2]}"


async def test_the_environment_names_the_server(redis_url, monkeypatch):
    monkeypatch.setenv("WORKFLOW_REDIS_URI", f"{redis_url}/3")
    async with open_world("redis", namespace=unique()) as world, admin(f"{redis_url}/3") as server:
        await exercise(world)
        assert await server.exists(key(world, "names"))
    assert world.location == f"redis://{redis_url.partition('@')[2]}/3"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "WORKFLOW_REDIS_URI"),
        ({"url": "http://:secret@127.0.0.1"}, "WORKFLOW_REDIS_URI"),
        ({"url": "redis://"}, "must look like"),
        ({"url": "unix://secret"}, "must look like"),
        ({"url": "redis://:secret@127.0.0.1/first"}, "must look like"),
        ({"url": "redis://:secret@127.0.0.1:port"}, "must look like"),
        ({"url": "redis://me:1/secret@127.0.0.1"}, "Percent-encode"),
        ({"url": "redis://me:1?secret@127.0.0.1"}, "Percent-encode"),
        ({"url": "redis://me:1#secret@127.0.0.1"}, "Percent-encode"),
        ({"url": "redis://me:[secret@127.0.0.1"}, "Percent-encode"),
        ({"url": "redis://:secret@127.0.0.1?retry_on_timeout=1"}, "option"),
        ({"url": "redis://127.0.0.1?ssl_ca_certs=secret"}, "option"),
        ({"url": "rediss://127.0.0.1?ssl_cert_reqs=secret"}, "option ssl_cert_reqs"),
        ({"url": "redis://127.0.0.1", "timeout": 0}, "timeout"),
        ({"url": "redis://127.0.0.1", "pool_size": 0}, "pool_size"),
        ({"url": "redis://127.0.0.1", "partitions": 0}, "partitions"),
        ({"url": "redis://127.0.0.1", "partitions": 257}, "partitions"),
        ({"url": "redis://127.0.0.1", "upgrade": "no"}, "upgrade"),
        ({"url": "redis://127.0.0.1", "allow_eviction": "no"}, "allow_eviction"),
        ({"url": "redis://127.0.0.1", "allow_data_loss": "no"}, "allow_data_loss"),
    ],
)
def test_a_wrong_setting_is_refused_before_connecting(settings, named, monkeypatch):
    monkeypatch.delenv("WORKFLOW_REDIS_URI", raising=False)
    with pytest.raises(Invalid, match=named) as refusal:
        world_at(**settings)
    assert "secret" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    ("template", "named"),
    [
        ("redis://:{password}x@{address}", "password"),
        ("redis://{address}", "password"),
        ("redis://nobody:{password}@{address}", "user"),
        ("redis://{address}?password={password}x", "password"),
        ("redis://:{password}@{address}/99", "database"),
    ],
)
async def test_a_wrong_url_is_invalid_and_shows_no_password(redis_url, template, named):
    password = urlsplit(redis_url).password
    world = world_at(template.format(password=password, address=redis_url.partition("@")[2]))
    with pytest.raises(Invalid, match=named) as refusal:
        await world.open()
    assert password not in "".join(traceback.format_exception(refusal.value)) + repr(world)


async def test_a_unix_socket(redis_url):
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as directory:
        async with Link(redis_url, path=f"{directory}/redis") as link, world_at(link.url) as world:
            await exercise(world)
    assert world.location == f"unix://{directory}/redis"


async def test_tls_verifies_the_server(redis_url, tmp_path):
    request = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext "
        "subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    async with Link(redis_url, tls=tls) as link:
        with pytest.raises(Invalid, match="certificate"):
            await world_at(link.url).open()
        async with world_at(f"{link.url}?ssl_ca_certs={tmp_path / 'cert'}") as world:
            await exercise(world)


async def test_a_silent_server_is_unavailable_long_before_the_timeout_of_a_request(
    redis_url, monkeypatch
):
    monkeypatch.setattr(opening, "CONNECT_SECONDS", 0.1)
    async with Link(redis_url) as link:
        link.silent = True
        with pytest.raises(Unavailable, match="did not answer"):
            await world_at(link.url, timeout=3600).open()


async def test_an_evicting_policy_is_refused_unless_overridden(redis_url, monkeypatch):
    async with configured(redis_url, maxmemory_policy="allkeys-lru") as server:
        refused = world_at(redis_url)
        with pytest.raises(
            Invalid, match=r"allkeys-lru.*noeviction.*WORKFLOW_REDIS_ALLOW_EVICTION"
        ):
            await refused.open()
        assert await server.keys(key(refused, "*")) == []
        async with world_at(redis_url, allow_eviction=True) as world:
            [warning] = await world.warnings()
            assert "allkeys-lru" in warning
        monkeypatch.setenv("WORKFLOW_REDIS_ALLOW_EVICTION", "1")
        async with world_at(redis_url) as world:
            await leased(world)
        with pytest.raises(Invalid, match="allkeys-lru"):
            await world_at(redis_url, allow_eviction=False).open()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendfsync": "everysec"}, "appendfsync everysec"),
        ({"no_appendfsync_on_rewrite": "yes"}, "no-appendfsync-on-rewrite no"),
    ],
)
async def test_a_server_that_does_not_sync_is_refused_unless_accepted(
    redis_url, settings, named, caplog, monkeypatch
):
    async with configured(redis_url, **settings) as server:
        for refused in (world_at(redis_url), world_at(redis_url, allow_eviction=True)):
            with pytest.raises(Invalid, match=f"{named}.*WORKFLOW_ALLOW_DATA_LOSS=1"):
                await refused.open()
            assert await server.keys(key(refused, "*")) == []
        monkeypatch.setenv("WORKFLOW_ALLOW_DATA_LOSS", "1")
        with pytest.raises(Invalid, match=named):
            await world_at(redis_url, allow_data_loss=False).open()
        async with world_at(redis_url) as world:
            [warning] = await world.warnings()
    assert named in warning
    [(logger, level, logged)] = caplog.record_tuples
    assert (logger, level) == ("durable_world", logging.WARNING)
    assert warning in logged


async def test_a_durable_server_gets_no_warning(redis_url, caplog):
    async with world_at(redis_url) as world:
        assert await world.warnings() == []
    assert caplog.records == []


async def test_a_server_that_hides_its_settings_is_refused_unless_accepted(redis_url):
    async with user(redis_url, "~*", "&*", "+@all", "-config") as url:
        with pytest.raises(Invalid, match=r"does not show.*WORKFLOW_ALLOW_DATA_LOSS=1"):
            await world_at(url).open()
        async with world_at(url, allow_data_loss=True) as world:
            [warning] = await world.warnings()
            assert "does not show whether it syncs" in warning
        async with configured(redis_url, maxmemory_policy="allkeys-lfu"):
            with pytest.raises(Invalid, match="allkeys-lfu"):
                await world_at(url).open()


@pytest.mark.parametrize("partitions", [1, 4])
async def test_the_documented_rights_suffice_even_without_hints(redis_url, partitions):
    rights = (
        "~durable_world:* +@connection +@scripting +@hash +@sortedset +exists +unlink +scan +time"
    )
    rights += " +info +config|get"
    async with (
        user(redis_url, *rights.split()) as url,
        world_at(url, partitions=partitions) as world,
    ):
        lease = await leased(world)
        await world.events.append(Batch(lease, 0, [b"1"]))
        assert (await world.runs.get("run")).last_seq == 1
        assert await world.warnings() == []
        await world.destroy()


@pytest.mark.parametrize(
    ("rule", "named"), [("-zadd", "ZADD"), ("-@scripting", "evalsha"), ("resetkeys", "key")]
)
async def test_a_user_who_could_not_finish_a_write_is_refused(redis_url, rule, named):
    async with user(redis_url, "~*", "&*", "+@all", rule) as url, admin(redis_url) as server:
        world = world_at(url)
        with pytest.raises(Invalid, match=named):
            await world.open()
        assert await server.keys(key(world, "*")) == []


def test_an_old_server_is_refused():
    with pytest.raises(Invalid, match=r"Redis 6.*Upgrade"):
        durability.check({"version": "6.2.14"}, "here", allow_eviction=False)


async def test_a_newer_format_is_refused_even_by_a_world_that_is_open(redis_url):
    world = world_at(redis_url)
    async with world, admin(redis_url) as server:
        lease = await leased(world)
        await server.hset(key(world, "names"), "format", 99)
        with pytest.raises(Corrupt, match="format 99"):
            await world.events.append(Batch(lease, 0, [b"1"]))
    with pytest.raises(Corrupt, match=r"format 99.*Upgrade"):
        await world.open()


async def test_opening_finishes_a_destruction_that_was_cut_short(redis_url):
    async with Link(redis_url) as link, world_at(link.url) as world, admin(redis_url) as server:
        await server.script_load(scripts.BEGIN_DESTROY.source)
        lease = await leased(world)
        link.cut_after = scripts.BEGIN_DESTROY.digest
        with pytest.raises(Unavailable):
            await world.destroy()
        assert await server.exists(key(world, f"run:{lease.uid}"))
        with pytest.raises(Corrupt, match="destroyed"):
            await world.events.append(Batch(lease, 0, [b"1"]))
        async with world_at(redis_url, namespace=world.namespace) as again:
            assert not await server.exists(key(world, f"run:{lease.uid}"))
            await exercise(again)


OPENER = """
import asyncio, os, sys
from backends import open_world
from world import NewRun

async def main():
    async with open_world("redis", url=sys.argv[1], namespace=sys.argv[2], timeout=120) as world:
        await world.runs.create(NewRun(str(os.getpid()), "flow", "pending"))

asyncio.run(main())
"""


async def test_sixteen_processes_open_an_empty_database_and_one_is_killed_midway(redis_url):
    world = world_at(redis_url)
    async with admin(redis_url) as server:

        async def all_wait():
            return (await server.info("clients"))["blocked_clients"] == 16

        # The pause holds each process at the script that makes the namespace.
        await server.client_pause(120_000, all=False)
        try:
            command = (sys.executable, "-c", OPENER, redis_url, world.namespace)
            victim, *others = [await asyncio.create_subprocess_exec(*command) for _ in range(16)]
            await until(all_wait)
            victim.kill()
        finally:
            await server.client_unpause()
    await victim.wait()
    assert [await other.wait() for other in others] == [0] * 15
    async with world:
        assert {run.id for run in (await world.runs.list(RunQuery())).runs} == {
            str(other.pid) for other in others
        }
