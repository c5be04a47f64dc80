"""Two sub-tasks that change the same line. The held merge is settled, and comes out as a patch.

The job stops in the merge that finds the conflict, or while that merge is held.
"""

import asyncio
import json
import os
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from starlette.responses import JSONResponse
from starlette.routing import Route

from harness import Agent, current_call, subtask, virtual
from harness.testing import ScriptedModel, call
from harness.workspace.merging import Merger
from tests.support.processes import note
from tests.torture.features.client import as_json
from tests.torture.features.effects import kind_of, pass_point
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import noted

LINES = "".join(f"Line {number}\n" for number in range(12))
SEED = {"colour.txt": "grey\n", "old.txt": LINES}
EDITS = {
    "left": "echo red > colour.txt; mv old.txt new.txt",
    "right": "echo blue > colour.txt; echo more >> old.txt; echo added >> added.txt",
}
WHILE_HELD = f"red\n{LINES}"
SETTLED = {"colour.txt": "blue\n", "new.txt": f"{LINES}more\n", "added.txt": "added\n"}


async def paint(request):
    asked = max(
        index
        for index, each in enumerate(request.messages)
        if each.role == "user" and not each.tool_results
    )
    job, _, side = request.messages[asked].text.partition(" ")
    results = [result.content for each in request.messages[asked:] for result in each.tool_results]
    if side and not results:
        return call("bash", command=EDITS[side])
    if side:
        return "Done."
    match results:
        case []:
            return call("subtask", tasks=[f"{job} {each}" for each in EDITS])
        case [_]:
            return call("bash", command="cat *.txt")
        case [reports, seen]:
            held = [each for each in json.loads(reports) if "conflicts" in each]
            conflicts = [path for each in held for path in each["conflicts"]]
            note("merged", job=job, view=[conflicts, seen])
            await pass_point(job, 0)
            if held:
                return call("settle_merge", id=held[0]["id"], on_conflict="theirs")
    return "Done."


def stop_between_content_and_result():
    delta = Merger.delta

    async def store_and_stop(merger):
        stored, job = await delta(merger), current_call().run_id
        if kind_of(job) == "conflict":
            await pass_point(job, 1)
        return stored

    Merger.delta = store_and_stop


async def take_out(runtime, request):
    files = await (await runtime.get(request.path_params["job"])).files()
    return JSONResponse({"patch": await files.diff(), "unmerged": files.unmerged})


class Conflict(Kind):
    def definitions(self):
        stop_between_content_and_result()
        workspace = virtual(seed=os.environ["SEED"])
        model = ScriptedModel(then=paint)
        return [Agent("painter", model=model, tools=[subtask], workspace=workspace)]

    def routes(self, runtime):
        return [Route("/patch/{job}", partial(take_out, runtime))]

    @contextmanager
    def surroundings(self, folder):
        yield {"SEED": _with_seed(folder / "seed")}

    async def do(self, client, job):
        await client.ask("painter", job)
        taken = await client.get(as_json, f"/patch/{job}")
        patched = await asyncio.to_thread(_patched, client.folder / job, taken["patch"])
        files = await client.files(job)
        return {"result": files, "unmerged": taken["unmerged"], "patched": patched}

    def judge(self, job, effects, outcome):
        views = noted(effects, "merged", "view")
        return {
            "conflict not held whole": any(each != [["colour.txt"], WHILE_HELD] for each in views),
            "edits lost or repeated": outcome["result"] != SETTLED or bool(outcome["unmerged"]),
            "patch gives other files": outcome["patched"] != outcome["result"],
        }


def _with_seed(folder):
    folder.mkdir()
    for path, text in SEED.items():
        (folder / path).write_text(text)
    return folder


def _patched(folder, patch):
    """Return the files that git makes of the seed with this patch."""
    variables = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=_with_seed(folder), env=variables)
    return {path.name: path.read_text() for path in Path(folder).iterdir()}
