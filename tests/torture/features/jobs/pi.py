"""The real Pi, in a sandbox. It runs a command with its own tool, and then charges and confirms.

Its model is a server in the test's process, which sees each request as a provider would.
"""

import os
import re
from contextlib import contextmanager

from conformance.servers import npm
from harness import tool
from harness.adapters.pi import pi
from tests.adapters import installing
from tests.support.model_server import KEY, Call, ModelServer, Reply
from tests.torture.features.effects import charge, confirm
from tests.torture.features.jobs.sandbox import path_with_bubblewrap
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge

COMMAND = "echo $RANDOM$RANDOM | tee -a log.txt"
"""Each run of it shows, as its output is new."""


def job_of(request):
    return re.search(r"pi-\d+-\d", str(request.transcript))[0]


def results_in(request):
    return [each["content"] for each in request.transcript if each["role"] == "tool"]


def respond(request):
    job = job_of(request)
    match results_in(request):
        case []:
            return Reply(Call("bash", {"command": COMMAND}))
        case [_]:
            return Reply(Call("charge", {"job": job}))
        case [_, outcome]:
            return Reply(Call("confirm", {"job": job, "outcome": outcome}))
        case [*_, outcome]:
            return outcome


class Pi(Kind):
    def definitions(self):
        agent = pi(
            "pi",
            model="openai-chat/m",
            program=os.environ["PI_PROGRAM"],
            node=os.environ["PI_NODE"],
            tools=[tool(charge), tool(replay="safe")(confirm)],
            # Asking for the version would start the program once more in each new worker.
            any_version=True,
        )
        return [agent]

    @contextmanager
    def surroundings(self, folder):
        (folder / "home").mkdir()
        with ModelServer(then=respond) as self._server:
            yield {
                "PI_PROGRAM": installing.pi(),
                "PI_NODE": npm.node(),
                "PATH": path_with_bubblewrap(),
                "HOME": folder / "home",
                "NO_PROXY": "*",
                "no_proxy": "*",
                "OPENAI_BASE_URL": f"{self._server.url}/v1",
                "OPENAI_API_KEY": KEY,
            }

    async def do(self, client, job):
        outcome = await client.ask("pi", job)
        return outcome | {"log": (await client.files(job)).get("log.txt", "").split()}

    async def read_back(self, client, job):
        requests = [each for each in self._server.requests if job_of(each) == job]
        return {"told": {results_in(each)[0] for each in requests if results_in(each)}}

    def judge(self, job, effects, outcome):
        """The model must always be told the same of the command, and the file must agree."""
        due = [each.strip() for each in outcome["told"] if "possibly ran" not in each]
        is_true = len(outcome["told"]) == 1 and outcome["log"] == due
        return judge_charge(effects, outcome) | {"files that do not fit the results": not is_true}
