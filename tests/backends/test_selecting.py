import logging
import os

import pytest

from backends import open_world, read_settings
from backends.settings import redact
from harness import Runtime, workflow
from harness.runs.encryption import new_key
from world import Invalid, NewRun

URL = "postgresql://user:hunter2@db.example/app"


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("WORKFLOW_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("name", ["postgres", " PostgreSQL ", "@workflow/world-postgres"])
@pytest.mark.parametrize("variable", ["WORKFLOW_POSTGRES_URL", "WORKFLOW_POSTGRES_URI"])
def test_names_and_variables(monkeypatch, name, variable):
    monkeypatch.setenv("WORKFLOW_TARGET_WORLD", name)
    monkeypatch.setenv("WORKFLOW_NAMESPACE", "billing")
    monkeypatch.setenv(variable, URL)
    assert repr(open_world()) == "<World postgresql://db.example/app, namespace billing>"


async def store_a_local_run(**settings):
    async with open_world("local", **settings) as world:
        return (await world.runs.create(NewRun("precious", "job", "pending"))).run


@pytest.mark.parametrize(
    ("variable", "url", "location"),
    [
        ("WORKFLOW_POSTGRES_URL", URL, "postgresql://db.example/app"),
        ("WORKFLOW_POSTGRES_URI", URL, "postgresql://db.example/app"),
        ("WORKFLOW_MONGODB_URL", "mongodb://db.example", "mongodb://db.example"),
        ("WORKFLOW_REDIS_URI", "redis://db.example", "redis://db.example"),
        ("WORKFLOW_TURSO_DATABASE_URL", "libsql://db.example", "https://db.example"),
    ],
)
def test_a_url_without_a_target_selects_its_backend(monkeypatch, variable, url, location):
    monkeypatch.setenv(variable, url)
    assert open_world().location == location


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"WORKFLOW_POSTGRES_URL": URL, "WORKFLOW_REDIS_URL": "redis://h"},
            "one of postgres, redis",
        ),
        ({"WORKFLOW_POSTGRES_URL": URL, "WORKFLOW_POSTGRES_URI": f"{URL}2"}, "different values"),
        ({"WORKFLOW_POSTGRES_LISTEN_URL": URL}, "Set WORKFLOW_POSTGRES_URL"),
        ({"WORKFLOW_DATABASE_URL": URL}, "Set WORKFLOW_POSTGRES_URL"),
        ({"WORKFLOW_MONGO_URL": "mongodb://h"}, "Set WORKFLOW_MONGODB_URI"),
        ({"WORKFLOW_TURSO_URL": "file:a.db"}, "Set WORKFLOW_TURSO_DATABASE_URL"),
    ],
)
def test_urls_that_name_no_one_database_are_an_error(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Invalid, match=message) as caught:
        open_world()
    assert "hunter2" not in str(caught.value)


def test_blank_urls_and_those_of_other_programs_select_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", " ")
    monkeypatch.setenv("WORKFLOW_LOCAL_BASE_URL", "http://localhost:3000")
    monkeypatch.setenv("WORKFLOW_WEBHOOK_URL", "https://hooks.example")
    assert open_world().location == str(tmp_path / ".workflow-data")


async def test_a_url_never_hides_local_runs_unless_the_target_says_so(monkeypatch, tmp_path):
    await store_a_local_run()
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", URL)
    advice = "hide the runs.*WORKFLOW_TARGET_WORLD=local.*WORKFLOW_TARGET_WORLD=postgres"
    with pytest.raises(Invalid, match=advice):
        open_world()
    assert open_world("postgres").location == "postgresql://db.example/app"
    monkeypatch.setenv("WORKFLOW_TARGET_WORLD", "postgres")
    assert open_world().location == "postgresql://db.example/app"
    monkeypatch.setenv("WORKFLOW_TARGET_WORLD", "local")
    assert open_world().location == str(tmp_path / ".workflow-data")


async def test_a_local_store_without_runs_hides_nothing(monkeypatch):
    run = await store_a_local_run()
    async with open_world() as world:
        await world.runs.delete(run.uid)
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", URL)
    assert open_world().location == "postgresql://db.example/app"


async def test_a_url_does_not_hide_the_directory_that_dot_env_names(monkeypatch, tmp_path):
    await store_a_local_run(data_dir="elsewhere")
    (tmp_path / ".env").write_text("WORKFLOW_LOCAL_DATA_DIR=elsewhere")
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", URL)
    with pytest.raises(Invalid, match=r"hide the runs in .*elsewhere"):
        open_world()


@pytest.mark.parametrize(
    "variables",
    [
        {"WORKFLOW_TARGET_WORLD": "postgres", "WORKFLOW_POSTGRES_URL": URL},
        {"WORKFLOW_LOCAL_DATA_DIR": "elsewhere"},
        {"WORKFLOW_NAMESPACE": "billing"},
    ],
)
async def test_dot_env_does_not_lead_a_script_away_from_its_runs(monkeypatch, tmp_path, variables):
    await store_a_local_run()
    before = repr(open_world())
    (tmp_path / ".env").write_text(
        "".join(f"{name}={value}\n" for name, value in variables.items())
    )
    with pytest.raises(Invalid, match=r"\.env selects .* hide the runs in .*workflow-data/default"):
        open_world()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert repr(open_world()) != before


async def test_dot_env_may_name_the_store_that_has_the_runs(tmp_path):
    await store_a_local_run()
    lines = "WORKFLOW_TARGET_WORLD=local\nWORKFLOW_LOCAL_DATA_DIR=./.workflow-data/\n"
    (tmp_path / ".env").write_text(f"{lines}WORKFLOW_POSTGRES_URL={URL}")
    async with open_world() as world:
        assert await world.runs.get("precious")


def test_the_environment_beats_dot_env_and_is_left_unchanged(monkeypatch, tmp_path):
    (tmp_path / ".env").write_text(f"WORKFLOW_POSTGRES_URL={URL}\nWORKFLOW_NAMESPACE=billing\nA=1")
    monkeypatch.setenv("WORKFLOW_POSTGRES_URI", "postgresql://own.example/app")
    before = dict(os.environ)
    assert repr(open_world()) == "<World postgresql://own.example/app, namespace billing>"
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfWORKFLOW_NAMESPACE=billing\r\n",
        b"A=1\rWORKFLOW_NAMESPACE=billing\r",
        b"  export WORKFLOW_NAMESPACE = 'billing'  # ours",
        b'TEAM=bill\nWORKFLOW_NAMESPACE="${TEAM}ing"',
        b"source other.sh\nBARE\nkey: value\nWORKFLOW_NAMESPACE=billing\n# WORKFLOW_NAMESPACE old",
        b'KEY="two\nlines"\nGITHUB_WORKFLOW_REF\nWORKFLOW_NAMESPACE=billing',
    ],
)
def test_dot_env_is_read_as_people_save_it(tmp_path, caplog, content):
    (tmp_path / ".env").write_bytes(content)
    assert read_settings() == {"WORKFLOW_NAMESPACE": "billing"}
    assert caplog.records == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A=1\n\nWORKFLOW_NAMESPACE: billing", "Line 3 of .env is not NAME=value"),
        (b"WORKFLOW_NAMESPACE", "Line 1"),
        (b"set WORKFLOW_NAMESPACE=billing", "Line 1"),
        (b'$env:WORKFLOW_NAMESPACE="billing"', "Line 1"),
        (b'WORKFLOW_NAMESPACE="billing', "Line 1"),
        (b'A="open\nWORKFLOW_NAMESPACE=billing\nB=6"', "Line 1 of .env opens a quote"),
        ("WORKFLOW_NAMESPACE=billing".encode("utf-16"), "Save it as UTF-8"),
        ("WORKFLOW_NAMESPACE=billing".encode("utf-16-le"), "Save it as UTF-8"),
    ],
)
def test_a_setting_that_cannot_be_read_is_never_skipped(tmp_path, content, message):
    (tmp_path / ".env").write_bytes(content)
    with pytest.raises(Invalid, match=message):
        open_world()


def test_a_virtual_environment_named_dot_env_is_no_settings_file(tmp_path):
    (tmp_path / ".env").mkdir()
    assert read_settings() == {}


@workflow
async def echo(text: str) -> str:
    return text


async def test_a_script_encrypts_with_the_keys_in_dot_env(tmp_path):
    (tmp_path / ".env").write_text(f"WORKFLOW_ENCRYPTION_KEYS={new_key('k1')}")
    async with Runtime(echo) as runtime:
        assert await (await runtime.start(echo, "canary")).result(60) == "canary"
    [log] = tmp_path.rglob("log")
    assert b"canary" not in log.read_bytes()


async def test_a_worker_says_which_store_it_uses_without_the_password(
    monkeypatch, postgres_url, caplog
):
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", postgres_url)
    monkeypatch.setenv("WORKFLOW_NAMESPACE", "announced")
    with caplog.at_level(logging.INFO, "durable_world"):
        async with Runtime(echo):
            pass
    address = postgres_url.partition("@")[2]
    assert caplog.messages == [f"The worker uses postgresql://{address} (namespace announced)."]


def test_a_factory_by_path():
    assert open_world("backends.memory:create_world").location == "memory"


@pytest.mark.parametrize(
    ("target", "settings", "message"),
    [
        ("vercel", {}, "serverless host"),
        (URL, {}, "is a URL"),
        ("absent:factory", {}, "No module named 'absent'"),
        ("types:SimpleNamespace", {}, "must return a World"),
        ("os:sep", {}, "must be a function"),
        ("memory", {"url": URL}, "unexpected keyword argument 'url'"),
    ],
)
def test_wrong_choices(target, settings, message):
    with pytest.raises(Invalid, match=message) as caught:
        open_world(target, **settings)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "x://u:hunter2@h",
        "x://u:a@b/hunter2@h",
        "x://u:hunter2?@h",
        "x://h?password=a@hunter2",
        "password=hunter2",
    ],
)
def test_a_secret_is_hidden_wherever_it_is(url):
    assert "hunter2" not in redact(url)


def test_two_databases_of_one_redis_have_different_locations():
    assert (
        open_world("redis", url="redis://:secret@host?db=1&client_name=x").location
        == "redis://host?db=1"
    )


def test_only_our_own_lines_of_an_env_file_must_be_utf_8(tmp_path):
    path = tmp_path / "shared.env"
    path.write_bytes("# café\nWORKFLOW_NAMESPACE=billing".encode("latin-1"))
    assert read_settings(path)["WORKFLOW_NAMESPACE"] == "billing"
    path.write_bytes("WORKFLOW_LOCAL_DATA_DIR=café".encode("latin-1"))
    with pytest.raises(Invalid, match="Save it as UTF-8"):
        read_settings(path)
