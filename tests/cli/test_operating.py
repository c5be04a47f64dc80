"""The examples, and the operator's verbs on what they leave."""

import json
import shlex
import subprocess
import sys

from tests.support.processes import ROOT, clean_environment


def example(cli, name):
    command = [sys.executable, "-W", "error", ROOT / "examples" / name]
    done = subprocess.run(
        command, cwd=cli.folder, env=clean_environment(MODEL=""), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_research_agent_fans_out_and_its_tree_is_shown_forked_and_pruned(cli):
    keys = {"WORKFLOW_ENCRYPTION_KEYS": cli("keygen")[0].strip(), "MODEL": ""}
    out, _ = cli("run", ROOT / "examples/research.py", "Compare.", "--session", "study", **keys)
    assert "Study west: durable and fast, but costly" in out
    assert "key 'key1'" in cli("show", "study", status=1)[1]
    assert "sub-tasks" in cli("show", "study", **keys)[0]
    assert cli("fork", "study", "--at", 3, "--id", "early", **keys)[0] == "early\n"
    assert len(cli("prune", "--older-than", "0s", "--dry-run")[0].splitlines()) == 5
    assert cli("tree", "early")[0].count("sub-task, forked at") == 3
    cli("delete", "study", **keys)
    assert cli("tree", "early")[0].splitlines()[0] == "study  (researcher, deleted)"
    assert len(cli("tree", "early")[0].splitlines()) == 2
    turn = cli("send", "early", "Later", "--delay", "1d", **keys)[0].strip()
    cli("withdraw", "early", turn, **keys)
    cli("compact", "early", **keys)
    cli("cancel", "early", "--queued", **keys)
    cli("fork", "early", "--id", "spare", **keys)
    assert "Deleted 1 run" in cli("prune", "--older-than", "0s", **keys)[1]


def test_the_on_call_agent_waits_with_no_worker(cli):
    first = example(cli, "approval.py")
    [request] = json.loads(cli("approvals", "--json")[0])
    assert (
        first
        == f"Paging: durable-world approve incident-8 {request['call_id']}\nWaiting for a person.\n"
    )
    assert "{'deployment_id': 'd-42'}" in cli("approvals", "incident-8")[0]
    cli("approve", "incident-8", request["call_id"], "--by", "ada")
    assert "approved by ada first" in cli("deny", "incident-8", request["call_id"], status=1)[1]
    assert example(cli, "approval.py") == "Rolling back d-42.\nrolled back\n"


def test_the_migration_plans_tries_and_fans_out(cli):
    out = example(cli, "migration.py")
    assert (out.count("clean"), "'m5': 'fixed'" in out) == (7, True)


APP = """
import asyncio, os
from harness import Runtime, step, wait_for_signal, workflow

@workflow
async def main():
    await step(name=os.environ.get("STEP", "old"))(lambda: None)()
    divisor = await wait_for_signal("go")
    return await step(name="divide")(lambda: 1 / divisor)()

async def work():
    async with Runtime(main) as runtime:
        await runtime.start(main, id="r")
        await runtime.drain()

if __name__ == "__main__":
    asyncio.run(work())
"""


def test_check_signal_and_retry(cli):
    (app := cli.folder / "app.py").write_text(APP)
    example(cli, app)
    assert "Checked 1 open run: none would block" in cli("check", "app.py")[0]
    assert "calls new()" in cli("check", "app.py", STEP="new", status=1)[0]
    assert (
        "APP has no workflow:main, which leaves 1 open run to"
        in cli("check", ROOT / "examples/on_call.py")[0]
    )
    assert "must be JSON" in cli("signal", "r", "go", "zero", status=1)[1]
    cli("signal", "r", "go", "0")
    example(cli, app)
    assert "at most once" in cli("retry", "r", status=1)[1]
    cli("retry", "r", "--force")
    assert "pending" in cli("list")[0]


def test_the_ledger_is_shown_listed_and_rebuilt(cli):
    for _ in range(2):
        out = example(cli, "ledger.py").splitlines()
        assert out == [
            "rent True",
            "holiday False",
            "I have refunded 5.00.",
            "[('ada', 3500), ('bob', 7000)]",
        ]
    shown = cli("show", "ada")[0]
    assert ("#2 posted {'cents': -7000}" in shown, "Overdrawn: The balance is 3000" in shown) == (
        True,
        True,
    )
    assert cli("list", "--name", "account")[0].count("entity") == 2
    (cli.folder / "balances.db").unlink()
    assert "runs: 2 of 2" in cli("rebuild", ROOT / "examples/ledger.py", "balances", MODEL="")[1]
    assert example(cli, "ledger.py").splitlines() == out


OWN_WORLD = """
from backends import open_world
from harness import Agent, Runtime, tool
from harness.testing import ScriptedModel, call

@tool(approval=True)
def wipe() -> str:
    return "wiped"

model = ScriptedModel(call("wipe"), then="Done.", summary="In short.")
agent = Agent("a", model=model, tools=[wipe])
runtime = Runtime(agent, world=open_world("local", data_dir="elsewhere"), poll=0.05)
"""


def test_the_printed_command_reaches_an_apps_own_world_and_show_gives_its_words(cli):
    (cli.folder / "app.py").write_text(OWN_WORLD)
    running = cli.start("run", "app.py", "Wipe it", "--session", "s")
    hint = next(line for line in running.stderr if "It waits for:" in line)
    _, *arguments = shlex.split(hint.partition("durable-world")[2])
    cli("deny", *arguments, "not today", "--by", "ada")
    assert running.wait(60) == 0
    cli("compact", "s", "--app", "app.py")
    cli("run", "app.py", "Again", "--session", "s")
    shown, _ = cli("show", "s", "--app", "app.py")
    assert ("by ada: not today" in shown, "summary: In short." in shown) == (True, True)
