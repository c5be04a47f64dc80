"""A Codemode program that charges, and that tries again if the charge raises an error."""

from harness import Agent, code_mode, tool
from harness.testing import ScriptedModel, call
from tests.support.agents import last_results
from tests.torture.features.effects import charge, confirm
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge

PROGRAM = """
for attempt in range(2):
    try:
        receipt = await charge({job!r})
        break
    except RuntimeError:
        pass
await confirm({job!r}, receipt)
"""


def write_program(request):
    return call("run_code", code=PROGRAM.format(job=request.messages[0].text))


programmer = Agent(
    "programmer",
    model=ScriptedModel(write_program, last_results),
    tools=[code_mode([tool(charge), tool(replay="safe")(confirm)])],
)


class Codemode(Kind):
    def definitions(self):
        return [programmer]

    async def do(self, client, job):
        return await client.ask("programmer", job)

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)
