import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest

from conformance.servers import CannotStart, PgBouncer, Server, cache, running
from conformance.servers.server import Process


async def query(url, sql):
    connection = await asyncpg.connect(url, statement_cache_size=0)
    try:
        return await connection.fetchval(sql)
    finally:
        await connection.close()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def test_a_killed_server_comes_back_with_its_port_and_data(own_postgres):
    url = own_postgres.url
    assert await query(url, "SHOW fsync") == "on"
    await query(url, "CREATE TABLE kept AS SELECT 7 AS n")
    session = await asyncpg.connect(url)

    own_postgres.kill()

    assert not listens(own_postgres.port)
    with pytest.raises((asyncpg.ConnectionDoesNotExistError, OSError)):
        await session.fetchval("SELECT 1")
    session.terminate()
    own_postgres.start()
    assert await query(url, "SELECT n FROM kept") == 7


def test_a_server_does_not_outlive_a_killed_test_process(postgres_url):
    script = (
        "from conformance.servers import Postgres\n"
        "with Postgres() as server:\n"
        "    print(server.port, server.directory, flush=True)\n"
        "    input()"
    )
    environment = {**os.environ, "DURABLE_WORLD_NO_DOCKER": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as tests:
        port, directory = tests.stdout.readline().split()
        assert listens(int(port))
        tests.kill()
    deadline = time.monotonic() + 30
    while Path(directory).exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert not listens(int(port))


async def test_pgbouncer_serves_and_leaves_nothing(postgres_url):
    with running(PgBouncer(postgres_url)) as bouncer:
        assert await query(bouncer.url, "SELECT 1") == 1
    assert not listens(bouncer.port)
    assert not bouncer.directory.exists()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_racing_installs_run_once(empty_cache):
    def install(_):
        prefix = cache.installed(
            "thing", lambda _: ["sh", "-c", "echo ran >> ../runs; sleep 0.1; touch whole"]
        )
        return (prefix / "whole").exists()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(install, range(4)))
    assert (empty_cache / "runs").read_text() == "ran\n"


def test_a_killed_install_is_done_again_from_nothing(empty_cache):
    with pytest.raises(CannotStart, match="Cannot install thing"):
        cache.installed("thing", lambda _: ["sh", "-c", "touch half; kill -9 $$"])
    prefix = cache.installed("thing", lambda _: ["touch", "whole"])
    assert (prefix / "whole").exists()
    assert not (prefix / "half").exists()


def test_a_cache_that_others_can_write_to_is_refused(empty_cache):
    empty_cache.mkdir()
    empty_cache.chmod(0o777)
    with pytest.raises(CannotStart, match=cache.VARIABLE):
        cache.installed("thing", lambda _: ["true"])


class Broken(Server):
    url = ""

    def prepare(self):
        return Process(["sh", "-c", "echo out of order; exit 1"], self.directory)

    def is_ready(self):
        return False


@pytest.mark.parametrize(("ci", "outcome"), [("true", CannotStart), ("", pytest.skip.Exception)])
def test_a_server_that_cannot_start_fails_in_ci_and_skips_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    server = Broken()
    with pytest.raises(outcome, match="out of order"), running(server):
        pass
    assert not server.directory.exists()
