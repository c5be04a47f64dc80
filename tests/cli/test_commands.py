import json
import shlex
import signal
import subprocess
import sys
import tomllib

import pytest

from harness import Runtime
from tests.support.processes import ROOT, clean_environment
from tests.support.waiting import until, written

EXAMPLE = ROOT / "examples" / "on_call.py"

STALLING = """
import asyncio, pathlib
from harness import Agent, Runtime, tool
from harness.testing import ScriptedModel, call

@tool
async def pay() -> str:
    with open("paid", "a") as file:
        file.write("x")
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return "paid"

model = ScriptedModel(call("pay"), lambda request: request.messages[-1].tool_results[0].content)
runtime = Runtime(Agent("payer", model=model, tools=[pay]), lease=0.5, poll=0.05)
"""


def test_version(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == (f"durable-world {version}\n", "")


def test_demo(cli, variables):
    out, err = cli("demo", **variables)
    assert err == ""
    for expected in (
        "scripted",
        "exit status -9",
        "TAKEOVER",
        "POSSIBLY RAN",
        "calls: 4 (0 repeated)",
        "rollbacks:   1",
    ):
        assert expected in out
    *_, verb, id = shlex.split(out.partition("See it again:")[2])
    assert "TAKEOVER" in cli(verb, id, **variables)[0]


def test_run_list_and_show(cli):
    out, err = cli("run", EXAMPLE, "Is d-42 healthy?", "--session", "incident-7")
    assert out == "d-42 was failing a third of its requests, so I rolled it back.\n"
    assert '→ roll_back {"deployment_id":"d-42"}' in err
    assert "nothing to resume" in cli("run", f"{EXAMPLE}:ops", "--session", "incident-7")[1]
    assert cli("list")[0].splitlines()[1].split()[:4] == ["incident-7", "agent", "ops", "idle"]
    assert json.loads(cli("list", "--json", "--status", "failed")[0]) == []
    assert 'roll_back {"deployment_id":"d-42"} [never]' in cli("show", "incident-7")[0]
    events = json.loads(cli("show", "incident-7", "--json")[0])["events"]
    assert [event["kind"] for event in events if event["type"] == "intent"] == [
        "model",
        "tool",
    ] * 2 + ["model"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
async def test_run_without_a_prompt_resumes(cli, tmp_path, number):
    (tmp_path / "app.py").write_text(STALLING)
    process = cli.start("run", "app", "Pay", "--session", "s")
    await until(written(tmp_path / "paid"))
    process.send_signal(number)
    if number != signal.SIGKILL:
        assert any(
            "Resume with: durable-world run app --session s" in line for line in process.stderr
        )
    (tmp_path / "go").touch()
    assert process.wait(60) in (-number, 128 + number)
    out, _ = cli("run", "app.py", "--session", "s")
    assert out.startswith("This call possibly ran" if number == signal.SIGKILL else "paid")
    assert (tmp_path / "paid").read_text() == "x"


async def test_worker_serves_until_sigterm(cli, variables):
    worker = cli.start("worker", EXAMPLE, **variables)
    async with Runtime(worker=False) as client:
        assert (
            "rolled it back"
            in (await (await (await client.session("ops")).send("Go")).result(60)).text
        )
    worker.terminate()
    assert worker.wait(60) == 0


def test_sigterm_ends_a_command_that_is_no_worker_with_143(cli):
    viewer = cli.start("ui", "--port", 0)
    assert viewer.stdout.readline().startswith("http://")
    viewer.terminate()
    assert viewer.wait(60) == 143


def test_text_cannot_steer_the_terminal(cli, tmp_path):
    (tmp_path / "app.py").write_text(
        "from harness import Agent\nfrom harness.testing import ScriptedModel\n"
        "echo = Agent('echo', model=ScriptedModel(then=lambda request: request.messages[-1].text))"
    )
    text = "\x1b[2J\x9b[/bold]\r"
    assert cli("run", "app.py", text, "--session", "[red]s")[0] == r"\x1b[2J\x9b[/bold]\r" + "\n"
    shown, as_json = cli("show", "[red]s")[0], cli("show", "[red]s", "--json")[0]
    assert shown.startswith("[red]s") and "[/bold]" in shown
    assert not set("\x1b\x9b") & set(shown + as_json)
    assert text in [event.get("text") for event in json.loads(as_json)["events"]]


def test_the_environment_beats_the_env_file_which_beats_dot_env(cli, tmp_path):
    (tmp_path / ".env").write_bytes(
        b'\xef\xbb\xbfWORKFLOW_NAMESPACE=dot\r\nexport WORKFLOW_LOCAL_DATA_DIR = "my data"\r\n'
    )
    (tmp_path / "other").write_text("WORKFLOW_NAMESPACE=file # a comment")
    assert "my data (namespace dot)" in cli("list")[1]
    assert "my data (namespace file)" in cli("list", "--env-file", "other")[1]
    assert "my data (namespace file)" in cli("--env-file", "other", "list")[1]
    assert "(namespace own)" in cli("list", "--env-file", "other", WORKFLOW_NAMESPACE="own")[1]


def test_a_script_and_the_command_use_the_store_that_dot_env_names(cli, tmp_path):
    (tmp_path / ".env").write_text("source other.sh\nWORKFLOW_TURSO_DATABASE_URL=file:runs.db\n")
    script = (
        "import asyncio\nfrom harness import Runtime\n"
        "async def main():\n"
        "    async with Runtime(worker=False) as runtime:\n"
        "        await runtime.session('ops', id='from-script')\n"
        "asyncio.run(main())"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=clean_environment(), check=True
    )
    assert "from-script" in cli("list")[0]
    assert not (tmp_path / ".workflow-data").exists()


def test_dot_env_does_not_leak_into_the_target_of_a_copy(cli, tmp_path):
    (tmp_path / ".env").write_text("WORKFLOW_LOCAL_DATA_DIR=source")
    (tmp_path / "target.env").write_text("WORKFLOW_TARGET_WORLD=local")
    out, _ = cli("copy", "--to-env-file", "target.env")
    assert f"to {tmp_path / '.workflow-data'} (namespace default)" in out


@pytest.mark.parametrize("arguments", [["worker"], ["serve", "--port", "0"]])
def test_a_worker_says_at_start_which_store_it_uses(cli, tmp_path, arguments):
    worker = cli.start(*arguments, EXAMPLE, WORKFLOW_NAMESPACE="billing")
    expected = f"The worker uses {tmp_path / '.workflow-data'} (namespace billing)."
    assert expected in worker.stderr.readline()
