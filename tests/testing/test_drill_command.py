import subprocess
import sys

import pytest

from tests.support.processes import clean_environment

APP = """
from pathlib import Path
from harness import Agent, step, tool, wait_for_signal, workflow
from harness.testing import ScriptedModel, call

@tool(replay="safe", approval=True)
def mail(to: str) -> str:
    Path("mailed").touch()

@step
def double(number: int) -> int:
    return 2 * number

@workflow
async def job(number: int) -> list:
    return [await wait_for_signal("go"), await double(number)]

clerk = Agent("clerk", model=ScriptedModel(call("mail", to="ada"), "Done."), tools=[mail])
"""
FAKES = """
outbox = []
stand_ins = {"mail": lambda to: outbox.append(to)}
observe = outbox.copy
"""


@pytest.fixture
def drill(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "fakes.py").write_text(FAKES)

    def drill(words, status):
        command = [sys.executable, "-B", "-m", "harness.cli", "drill", "app.py", *words.split()]
        pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=tmp_path, env=clean_environment(), timeout=90, **pipes)
        assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
        assert "really run" in done.stderr
        assert sorted(path.name for path in tmp_path.iterdir()) == ["app.py", "fakes.py"]
        return " ".join((done.stdout or done.stderr).split())

    return drill


def test_a_tool_wrongly_marked_safe_fails_the_command(drill):
    out = drill("Go. --name clerk --approve --setup fakes.py", 1)
    assert "mail after effect mail - same" in out
    assert 'Problem: mail is marked "safe"' in out


def test_a_stand_in_from_the_command_line(drill):
    assert "These ran twice: mail." in drill("Go. --name clerk --approve --stand-in mail=sent", 0)


def test_a_workflow_with_arguments_and_a_signal(drill):
    out = drill("21 --name job --signal go=true", 0)
    assert "With no crash: [True, 42]" in out
    assert "double after effect - double changed: failed: PossiblyRan" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Go.", "app.py has: job, clerk"),
        ("21 --name job", "waits for the signal 'go'"),
        ("Go. --name clerk --approve --stand-in mail", "takes NAME=VALUE"),
        ("Go. --name clerk --approve --setup app.py", "must define"),
    ],
)
def test_bad_input(drill, words, message):
    assert message in drill(words, 1)
