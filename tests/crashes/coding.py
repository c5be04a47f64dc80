"""A worker with two coding agents that fix a failing test, and one that runs any command."""

import asyncio
import os
import sys

from harness import Agent, Runtime, sandbox, virtual
from harness.testing import ScriptedModel, call
from tests.crashes.app import crash_point

TEST = f"{os.path.realpath(sys.executable)} -m unittest -q 2>&1 | tail -n 1"
COMMIT = (
    "git add -A; git diff --cached --quiet || git -c user.name=a -c user.email=a@b commit -qm "
    "fix; git status -s"
)


def following(*steps):
    """Takes the steps in order, and takes one again if it is told that it possibly ran."""

    def line(request):
        told = [each.content for message in request.messages for each in message.tool_results]
        done = [content for content in told if "possibly ran" not in content]
        return steps[len(done)] if len(done) < len(steps) else "|".join(done)

    return ScriptedModel(then=line)


def fixing(test, finish):
    edit, note = (
        call("edit", path="calc.py", old="a - b", new="a + b"),
        call("write", path="doc/fix.md", content="+"),
    )
    return following(
        call("bash", command=test),
        call("read", path="calc.py"),
        edit,
        note,
        call("bash", command=f"{test}; {finish}"),
    )


real = Agent(
    "real",
    model=fixing(TEST, f"echo run >> runs; {COMMIT}"),
    workspace=sandbox(seed=str, expose=[sys.base_prefix]),
)
fake = Agent(
    "fake", model=fixing("grep -c 'a + b' calc.py", "echo run >> runs"), workspace=virtual(seed=str)
)
shell = Agent(
    "shell",
    model=ScriptedModel(lambda request: call("bash", command=request.messages[0].text), "ok"),
    workspace=sandbox(),
)

if __name__ == "__main__":
    agents = [{"real": real, "fake": fake, "shell": shell}[os.environ["AGENT"]]]
    asyncio.run(
        Runtime(
            *agents, lease=float(os.environ.get("LEASE", 2)), poll=0.05, crash_point=crash_point
        ).serve()
    )
