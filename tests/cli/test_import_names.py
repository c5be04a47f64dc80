"""A user's modules beside ours, in real processes: names that clash, and a backend of their own."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT, clean_environment

APP = """
from harness import Agent
from harness.testing import ScriptedModel

agent = Agent("a", model=ScriptedModel("Hello."))
"""
BACKEND = """
from backends import open_world

def create(namespace):
    return open_world("local", namespace=namespace, data_dir="shelf")
"""
WAY_OUT = "Rename yours, or move it into a package of your own."
# Like the installed command, and unlike `python -m`, this keeps the current folder off the path.
INSTALLED = {"PYTHONSAFEPATH": "1"}


def write(path, text=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


def python(folder, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=90
    )


@pytest.mark.parametrize("first_line", ["", "import world"])
@pytest.mark.parametrize("name", ["world.py", "backends/__init__.py"])
def test_a_script_is_told_which_file_hides_our_package(tmp_path, name, first_line):
    write(tmp_path / name)
    write(tmp_path / "app.py", first_line + APP)
    error = python(tmp_path, "app.py").stderr.splitlines()[-1]
    assert error.startswith(f"ImportError: {tmp_path / name.partition('/')[0]} hides the package")
    assert error.endswith(WAY_OUT)


def test_python_itself_names_a_file_that_hides_harness(tmp_path):
    write(tmp_path / "harness.py")
    write(tmp_path / "app.py", APP)
    assert str(tmp_path / "harness.py") in python(tmp_path, "app.py").stderr


@pytest.mark.parametrize(
    ("name", "first_line"),
    [
        ("world.py", "import world"),
        ("harness.py", ""),
        ("backends/__init__.py", "import backends"),
        ("backends/mine.py", "from backends.mine import thing"),
        ("backends/mine.py", "from backends import mine"),
    ],
)
def test_the_command_says_which_file_our_package_hides(cli, name, first_line):
    write(cli.folder / name)
    write(cli.folder / "app.py", first_line + APP)
    _, err = cli("run", "app.py", "Hi", status=1, **INSTALLED)
    assert err.startswith(f"error: {cli.folder / name.partition('/')[0]} cannot be imported")
    assert err.endswith(f"{WAY_OUT}\n")


def test_a_module_named_like_ours_is_refused_but_its_file_can_be_the_app(cli):
    write(cli.folder / "world.py", APP)
    assert WAY_OUT in cli("run", "world", "Hi", status=1, **INSTALLED)[1]
    assert cli("run", "world.py", "Hi", **INSTALLED)[0] == "Hello.\n"


def test_names_that_do_no_harm_are_left_alone(cli):
    write(cli.folder / "world" / "map.txt")
    write(cli.folder / "conformance.py", "mine = True")
    write(cli.folder / "app.py", "from conformance import mine" + APP)
    assert python(cli.folder, "app.py").stderr == ""
    assert cli("run", "app.py", "Hi", **INSTALLED)[0] == "Hello.\n"


def test_an_app_may_run_an_event_loop_while_it_is_imported(cli):
    write(cli.folder / "app.py", "import asyncio; asyncio.run(asyncio.sleep(0))" + APP)
    assert cli("run", "app.py", "Hi")[0] == "Hello.\n"


def test_a_backend_is_found_in_the_current_folder(cli):
    write(cli.folder / "shelving.py", BACKEND)
    variables = {**INSTALLED, "WORKFLOW_TARGET_WORLD": "shelving:create"}
    assert str(cli.folder / "shelf") in cli("doctor", **variables)[0]
    assert "TAKEOVER" in cli("demo", **variables)[0]
    assert str(cli.folder / "shelf") in cli("copy", "--to", "shelving:create", **INSTALLED)[0]
    write(cli.folder / "to.env", "WORKFLOW_TARGET_WORLD=shelving:create")
    assert str(cli.folder / "shelf") in cli("copy", "--to-env-file", "to.env", **INSTALLED)[0]


def test_code_runs_no_backend_that_only_the_folder_names(cli):
    write(cli.folder / "shelving.py", "raise SystemExit('imported')")
    write(cli.folder / ".env", "WORKFLOW_TARGET_WORLD=shelving:create")
    command = "code", "--model", "openai-chat/m", "hello"
    assert "pass --env-file .env" in cli(*command, status=1, **INSTALLED)[1]
    assert "imported" in cli(*command, "--env-file", ".env", status=1, **INSTALLED)[1]


def test_a_backend_in_a_folder_named_like_ours_is_refused(cli):
    write(cli.folder / "backends" / "mine.py", BACKEND)
    _, err = cli("list", status=1, WORKFLOW_TARGET_WORLD="backends.mine:create", **INSTALLED)
    assert WAY_OUT in err


def test_the_current_folder_is_not_searched_for_anything_else(cli):
    write(cli.folder / "asyncpg.py", "raise SystemExit('imported')")
    _, err = cli("list", status=1, WORKFLOW_TARGET_WORLD="postgres", **INSTALLED)
    assert "Set WORKFLOW_POSTGRES_URL" in err


def test_the_source_of_this_project_is_no_clash(cli):
    cli.folder, data = ROOT, cli.folder
    cli("check", "tests.web.app", WORKFLOW_LOCAL_DATA_DIR=str(data), **INSTALLED)
