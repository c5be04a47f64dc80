"""An agent of Pydantic AI in a workflow, whose model charges and then confirms."""

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from harness import workflow
from harness.adapters.pydantic_ai import Durability
from tests.torture.features.effects import charge, confirm
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge


async def respond(messages, info):
    job, last = messages[0].parts[0].content, messages[-1].parts[0]
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("charge", {"job": job})])
    if last.tool_name == "charge":
        return ModelResponse([ToolCallPart("confirm", {"job": job, "outcome": last.content})])
    return ModelResponse([TextPart(last.content)])


agent = Agent(
    FunctionModel(respond),
    name="shop",
    tools=[charge, confirm],
    capabilities=[Durability(safe=["confirm"])],
)


@workflow
async def with_pydantic_ai(job: str) -> str:
    return (await agent.run(job)).output


class PydanticAI(Kind):
    def definitions(self):
        return [with_pydantic_ai]

    async def do(self, client, job):
        return await client.start("with_pydantic_ai", job)

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)
