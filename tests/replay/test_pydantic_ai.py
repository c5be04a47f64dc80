"""A third party's agent loop, with its own task groups and context variables, replays on the
private loop.
"""

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from harness import step, wait_for_signal, workflow
from tests.support.waiting import reaches


async def test_a_pydantic_ai_agent_replays(runtime):
    effects = []

    @step(replay="safe")
    async def ask(messages: int) -> ModelResponse:
        effects.append("model")
        if messages > 1:
            return ModelResponse([TextPart("Warm in both.")])
        return ModelResponse(
            [ToolCallPart("weather", {"city": city}, city) for city in ("Oslo", "Rome")]
        )

    @step
    async def measure(city: str) -> int:
        effects.append(city)
        return 20

    async def model(messages, info):
        return await ask(len(messages))

    async def weather(city: str) -> int:
        return await measure(city)

    agent = Agent(FunctionModel(model), tools=[weather])

    @workflow
    async def main():
        answer = await agent.run("How warm is it?")
        await wait_for_signal("go")
        return answer.output

    async with runtime(main) as running:
        run = await running.start(main)
        await reaches(run, "waiting")
        await run.signal("go")
        assert await run.result(30) == "Warm in both."
    assert effects == ["model", "Oslo", "Rome", "model"]
