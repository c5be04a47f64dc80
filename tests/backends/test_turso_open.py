"""Settings, first opening, and the stored format."""

import sqlite3
import subprocess
import sys
import threading
import traceback
from contextlib import closing

import pytest

from backends import open_world
from backends.turso import schema
from conformance.context import namespace_name, new_run
from conformance.servers import npm
from tests.support.processes import clean_environment
from tests.support.waiting import until
from world import Corrupt, Invalid

SECRET = "s3cret"


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("a.db", "a.db"),
        ("a%20b#.db", "a%20b#.db"),
        ("file:a%20b.db", "a b.db"),
        ("file:./a.db", "a.db"),
        ("file://{}/a.db", "a.db"),
        ("file://localhost{}/a.db", "a.db"),
    ],
)
async def test_a_file_is_named_by_a_path_or_a_url(url, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKFLOW_TURSO_DATABASE_URL", url.format(tmp_path))
    world = open_world("sqlite")
    monkeypatch.chdir(tmp_path.parent)
    async with world:
        assert world.location == str(tmp_path / name)
        assert await world.warnings() == []
    assert sql(tmp_path / name, "PRAGMA journal_mode") == [("wal",)]


def test_libsql_means_https():
    world = open_world("turso", url=f"libsql://db.invalid/?authToken={SECRET}")
    assert world.location == "https://db.invalid"


@pytest.mark.parametrize(
    "settings",
    [
        {"url": f"postgresql://user:{SECRET}@db.invalid/db"},
        {"url": f"libsql://user:{SECRET}@db.invalid"},
        {"url": f"libsql://db.invalid:{SECRET}"},
        {"url": f"libsql://db.invalid&authToken={SECRET}"},
        {"url": f"libsql://db.invalid?token={SECRET}"},
        {"url": f"libsql:/db.invalid?authToken={SECRET}"},
        {"url": f"db.invalid?authToken={SECRET}"},
        {"url": f"eyJhbGci.{SECRET}.c2ln"},
        {"url": f"file:a.db?authToken={SECRET}"},
        {"url": "name.turso.io"},
        {"url": "127.0.0.1:8080"},
        {"url": "http://[::1"},
        {"url": "http://db.invalid?tls=1"},
        {"url": "file://host/a.db"},
        {"url": ":memory:"},
        {"url": "file:"},
        {"url": 7},
        {"url": "libsql://db.invalid", "auth_token": f"{SECRET}\r\nHost: x"},
        {"url": "a.db", "timeout": 0},
        {"url": "a.db", "client": object()},
        {"client": object()},
        {},
    ],
)
def test_a_bad_setting_is_invalid_and_shows_no_secret(settings, monkeypatch):
    monkeypatch.delenv("WORKFLOW_TURSO_DATABASE_URL", raising=False)
    with pytest.raises(Invalid) as caught:
        open_world("turso", **settings)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_file_needs_no_extra_and_a_server_names_it(tmp_path):
    code = """
import asyncio, sys
sys.modules["aiohttp"] = sys.modules["libsql_client"] = None
from backends import open_world
from world import Invalid
asyncio.run(open_world("turso", url="a.db").open())
for url in ("libsql://db.invalid", "wss://db.invalid"):
    try:
        open_world("turso", url=url)
    except Invalid as error:
        print(error)
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=clean_environment(), text=True
    )
    assert printed.count("durable-world[turso]") == 2
    assert (tmp_path / "a.db").exists()


async def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Not a database. " * 100)
    threads = set(threading.enumerate())
    with pytest.raises(Corrupt, match="not a SQLite database"):
        await open_world("turso", url=path).open()
    assert path.read_text() == "Not a database. " * 100
    await until(lambda: set(threading.enumerate()) <= threads)


@pytest.mark.parametrize("name", ["missing/a.db", "."])
async def test_a_path_that_cannot_be_a_file_is_invalid(tmp_path, name):
    with pytest.raises(Invalid, match="directory exists"):
        await open_world("turso", url=tmp_path / name).open()


async def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "a.db"
    async with open_world("turso", url=path, namespace="app"):
        assert sql(path, "SELECT version FROM durable_world_app_format") == [(1,)]
    sql(path, "INSERT INTO durable_world_app_format VALUES (2)")
    sql(path, "DROP TABLE durable_world_app_chunks")
    before = path.read_bytes()
    with pytest.raises(Corrupt, match="format 2, and this release reads 1"):
        await open_world("turso", url=path, namespace="app").open()
    assert path.read_bytes() == before


async def test_the_applications_tables_are_neither_used_nor_destroyed(tmp_path):
    path = tmp_path / "a.db"
    for table in ("runs", "workflow_runs", "durable_world_taken_events"):
        sql(path, f"CREATE TABLE {table} (id)")
    names = "SELECT name FROM sqlite_master WHERE name <> 'sqlite_sequence'"
    before = sql(path, names)
    with pytest.raises(Corrupt, match="already exists"):
        await open_world("turso", url=path, namespace="taken").open()
    async with open_world("turso", url=path, namespace="workflow") as world:
        await world.runs.create(new_run())
        await world.destroy()
    assert sql(path, names) == before


async def test_a_namespace_destroyed_by_another_is_corrupt(turso_url):
    world, other = (
        open_world("turso", url=turso_url, namespace=name) for name in [namespace_name()] * 2
    )
    async with world, other:
        await other.destroy()
        with pytest.raises(Corrupt, match="destroyed"):
            await world.runs.create(new_run())


async def test_an_opener_that_loses_the_race_to_migrate_goes_on(turso_url, monkeypatch):
    namespace, look = namespace_name(), schema._stored_format

    async def overtaken(database):
        found = await look(database)
        monkeypatch.undo()
        async with open_world("turso", url=turso_url, namespace=namespace) as winner:
            await winner.runs.create(new_run("first"))
        return found

    monkeypatch.setattr(schema, "_stored_format", overtaken)
    async with open_world("turso", url=turso_url, namespace=namespace) as world:
        assert (await world.runs.get("first")).id == "first"
        await world.destroy()


def test_tursodb_is_fetched_on_a_machine_with_no_npm(monkeypatch, tmp_path):
    """The Node that stands in for conda-forge's only records how it is called."""
    programs = tmp_path / "node"
    programs.mkdir()
    (programs / "npm").write_text(
        '#!/bin/sh\nmkdir package && echo "$npm_config_registry $*" > package/call '
        "&& tar czf p.tgz package\n"
    )
    (programs / "npm").chmod(0o755)
    monkeypatch.setenv("DURABLE_WORLD_SERVER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("npm_config_registry", "mine")
    monkeypatch.setattr(npm.shutil, "which", lambda name: None)
    monkeypatch.setattr(npm.conda, "install", lambda package, version: programs)
    call = (npm.unpack("@maker/tool", "1.2.3") / "call").read_text().split()
    assert (call[0], call[-1]) == ("mine", "@maker/tool@1.2.3")
    assert "--ignore-scripts" in call
