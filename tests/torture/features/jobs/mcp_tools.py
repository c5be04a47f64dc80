"""An agent whose tools are those of an MCP server. The job stops in that server's process."""

import os
import sys

from harness import Agent, MCPServer
from harness.testing import ScriptedModel, call
from tests.support.agents import last_results
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge


def charge(request):
    return call("charge", job=request.messages[0].text)


def confirm(request):
    return call("confirm", job=request.messages[0].text, outcome=last_results(request))


class McpTools(Kind):
    def definitions(self):
        command = [sys.executable, "-m", "tests.torture.features.mcp_server"]
        env = {name: os.environ[name] for name in ("PYTHONPATH", "EFFECTS", "GATES", "WORKER")}
        server = MCPServer(command, safe=["confirm"], env=env)
        return [Agent("buyer", model=ScriptedModel(charge, confirm, last_results), tools=[server])]

    async def do(self, client, job):
        return await client.ask("buyer", job)

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)
