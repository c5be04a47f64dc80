"""Commands under bubblewrap that append to a file, and one that reads it and what `setup=` built.

The job stops in a command that has changed the file, or once that change is stored.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
from contextlib import contextmanager

from conformance.servers import conda
from harness import Agent, sandbox
from harness.testing import ScriptedModel, call
from harness.workspace.bubblewrap import Bubblewrap
from tests.support.processes import note
from tests.torture.features.effects import gate_of, gates_in, must_stop, pass_point
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import noted

WORDS = ("first", "second")
SETUP = "mkdir -p .venv; echo built > .venv/state"
LOOK = 'echo "<$(cat .venv/state log.txt 2>/dev/null)>"'
_APPEND = re.compile(r"echo (\w+) >> log\.txt; .*# (\S+)")


def path_with_bubblewrap():
    if shutil.which("bwrap") is not None:
        return os.environ["PATH"]
    return f"{os.environ['PATH']}:{conda.install('bubblewrap', '0.11')}"


async def build(request):
    job = request.messages[0].text
    results = [result.content for each in request.messages for result in each.tool_results]
    if len(results) < len(WORDS):
        word, wait = WORDS[len(results)], ""
        if word == WORDS[-1] and must_stop(job, 1):
            gate = shlex.quote(str(gate_of(os.environ["GATES"], job)))
            wait = f"until [ -e {gate} ]; do sleep 0.1; done "
        return call("bash", command=f"echo {word} >> log.txt; {wait}# {job}")
    await pass_point(job, 0)
    if len(results) == len(WORDS) or "possibly ran" in results[-1]:
        return call("bash", command=LOOK)
    return json.dumps(results)


def note_commands():
    """A command cannot write outside its workspace, so each is noted as it is handed over."""
    run = Bubblewrap.run

    async def note_and_run(box, command, **options):
        match = _APPEND.fullmatch(command)
        if match is None:
            return await run(box, command, **options)
        word, job = match.groups()
        note("command", job=job, word=word)
        watching = asyncio.create_task(_note_stop(box, job, word))
        try:
            return await run(box, command, **options)
        finally:
            watching.cancel()

    Bubblewrap.run = note_and_run


async def _note_stop(box, job, word):
    log = box.home / "workspace/log.txt"
    if word == WORDS[-1]:
        while not (log.exists() and word in log.read_text()):
            await asyncio.sleep(0.05)
        await pass_point(job, 1)


class Sandbox(Kind):
    def definitions(self):
        note_commands()
        workspace = sandbox(setup=SETUP, expose=[gates_in(os.environ["GATES"])])
        return [Agent("builder", model=ScriptedModel(then=build), workspace=workspace)]

    @contextmanager
    def surroundings(self, folder):
        yield {"PATH": path_with_bubblewrap()}

    async def do(self, client, job):
        results = json.loads((await client.ask("builder", job))["result"])
        return {"result": results, "log": (await client.files(job)).get("log.txt", "").split()}

    def judge(self, job, effects, outcome):
        started, results = noted(effects, "command", "word"), outcome["result"]
        ended = zip(WORDS, results, strict=False)
        due = [word for word, result in ended if "possibly ran" not in result]
        seen = results[-1].removeprefix("<").partition(">")[0].split()
        return {
            "`never` effect twice": len(started) > len(set(started)),
            "files that do not fit the results": outcome["log"] != due or not {*due} <= {*started},
            "a command saw other files": seen != ["built", *outcome["log"]],
        }
