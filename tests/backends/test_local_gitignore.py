"""`git add -A` stages none of a local store, and all of the user's own files."""

import os
import subprocess

import pytest

from backends import open_world
from world import NewMessage, NewRun


async def store_a_run(data_dir, namespace="default"):
    async with open_world("local", data_dir=data_dir, namespace=namespace) as world:
        await world.runs.create(
            NewRun("run", "job", "new", message=NewMessage("k", "d", b"secret"))
        )


def staged(project):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in ("init -q", "add -A", "ls-files"):
        listed = subprocess.check_output(["git", *command.split()], cwd=project, env=environment)
    return listed.decode().split()


@pytest.mark.parametrize("data_dir", [".workflow-data", "var/runs", "."])
async def test_a_new_store_is_ignored_and_a_later_file_of_the_users_is_not(tmp_path, data_dir):
    await store_a_run(tmp_path / data_dir)
    (tmp_path / "app.py").touch()
    assert staged(tmp_path) == ["app.py"]


async def test_opening_one_namespace_of_an_older_store_ignores_all_of_it(tmp_path):
    data_dir = tmp_path / ".workflow-data"
    await store_a_run(data_dir)
    await store_a_run(data_dir, "other")
    for path in list(data_dir.rglob(".gitignore")):
        path.unlink()
    async with open_world("local", data_dir=data_dir, namespace="default"):
        assert staged(tmp_path) == []


@pytest.mark.parametrize(
    "own", ["data/notes.txt", "data/default/notes.txt", ".workflow-data/notes.txt"]
)
async def test_the_users_files_in_the_data_directory_stay_visible(tmp_path, own):
    (tmp_path / own).parent.mkdir(parents=True)
    (tmp_path / own).touch()
    await store_a_run(tmp_path / own.partition("/")[0])
    assert staged(tmp_path) == [own]


async def test_the_users_own_gitignore_is_left_alone(tmp_path):
    own = tmp_path / ".workflow-data/.gitignore"
    own.parent.mkdir()
    own.write_text("*.tmp\n")
    await store_a_run(own.parent)
    assert own.read_text() == "*.tmp\n"
    assert staged(tmp_path) == [".workflow-data/.gitignore"]
