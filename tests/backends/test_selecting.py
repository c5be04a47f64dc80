import os

import pytest

from backends import open_world
from backends.settings import redact
from world import Invalid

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


def test_a_url_without_a_target_gets_a_warning(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("WORKFLOW_POSTGRES_URL", URL)
    assert open_world().location == str(tmp_path / ".workflow-data")
    assert "Set WORKFLOW_TARGET_WORLD=postgres" in caplog.text
    assert "hunter2" not in caplog.text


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
    ["x://u:hunter2@h", "x://u:a@b/hunter2@h", "x://u:hunter2?@h", "x://h?password=a@hunter2", "password=hunter2"],
)
def test_a_secret_is_hidden_wherever_it_is(url):
    assert "hunter2" not in redact(url)


def test_two_databases_of_one_redis_have_different_locations():
    assert open_world("redis", url="redis://:secret@host?db=1&client_name=x").location == "redis://host?db=1"
