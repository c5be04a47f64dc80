import socket

import pytest

from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples" / "on_call.py"
FILES = {
    "raises.py": "x = 1\nraise KeyError('boom')",
    "syntax.py": "def (",
    "lacks.py": "import not_installed",
    "empty.py": "",
    "two.py": "from harness import Agent\na, b = (Agent(n, model='openai-chat/m') for n in 'ab')",
    "wrong.env": "A=1\n\nWORKFLOW_TARGET_WORLD: postgres\n",
    "wide.env": "A=1".encode("utf-16").decode("latin-1"),
}


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (
            ["list"],
            {"WORKFLOW_TARGET_WORLD": "oracle"},
            "Set WORKFLOW_TARGET_WORLD to one of local, postgres",
        ),
        (["list"], {"WORKFLOW_TARGET_WORLD": "postgres"}, "Set WORKFLOW_POSTGRES_URL"),
        (["list"], {"WORKFLOW_NAMESPACE": "My App"}, "lower-case letters"),
        (["list", "--status", "done"], {}, "The statuses are"),
        (["list", "--label", "team"], {}, "NAME=VALUE"),
        (["list", "--env-file", "absent"], {}, "Cannot read absent"),
        (["list", "--env-file", "wrong.env"], {}, "Line 3 of wrong.env"),
        (["list", "--env-file", "wide.env"], {}, "Save it as UTF-8"),
        (["show", "nope"], {}, "`durable-world list` shows the ids"),
        (["show", "x" * 201], {}, "1 to 200"),
        (["run", EXAMPLE, "Hi", "--session", "a\tb"], {}, "control character"),
        (["run", EXAMPLE, "--session", "nope"], {}, "no run 'nope'"),
        (["run", EXAMPLE], {}, "Give a prompt"),
        (["run", EXAMPLE, " "], {}, "prompt is empty"),
        (["run", EXAMPLE, "Hi"], {"MODEL": "anthropic/m"}, "ANTHROPIC_API_KEY"),
        (["run", "two.py", "Hi"], {}, "Pick one of a, b with --agent"),
        (["worker", "absent.py"], {}, "no file absent.py"),
        (["worker", "absent.module"], {}, "no module 'absent.module'"),
        (["worker", "raises.py"], {}, "line 2 of"),
        (["worker", "syntax.py"], {}, "SyntaxError"),
        (["worker", "lacks"], {}, "No module named 'not_installed'"),
        (["worker", "empty.py"], {}, "holds no Runtime"),
        (["worker", "empty.py:app"], {}, "nothing named 'app'"),
        (["demo", "--model", "openai/m"], {}, "OPENAI_API_KEY"),
        (["demo", "--model", "gpt"], {}, "anthropic/NAME"),
        (["demo"], {"WORKFLOW_TARGET_WORLD": "memory"}, "cannot share the memory backend"),
    ],
)
def test_a_short_message_says_what_to_do(cli, tmp_path, arguments, variables, message):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="latin-1")
    out, err = cli(*arguments, status=1, **variables)
    assert (out, err.count("\n"), err.startswith("error: ")) == ("", 1, True)
    assert message in err


def test_a_dead_server(cli):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unanswered.getsockname()[1]}"
        variables = {
            "WORKFLOW_TARGET_WORLD": "postgres",
            "WORKFLOW_POSTGRES_URL": f"postgresql://u:hunter2@{address}/d",
        }
        _, err = cli("run", EXAMPLE, "Hi", status=1, **variables)
    assert (address in err, "hunter2" in err, err.count("\n")) == (True, False, 1)
