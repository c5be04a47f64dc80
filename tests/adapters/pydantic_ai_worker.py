import os

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel

from harness import workflow
from harness.adapters.pydantic_ai import Durability
from tests.adapters.framework_worker import look_up, refund, serve


class Model(OpenAIResponsesModel):
    """The model server only streams, so a whole response is gathered from a stream."""

    async def request(self, *args):
        async with self.request_stream(*args) as stream:
            async for _ in stream:
                pass
        return stream.get()


def differs_in_each_process() -> str:
    return f"You are worker {os.getpid()}."


if __name__ == "__main__":
    agent = Agent(
        Model("test-model"),
        name="support",
        instructions=differs_in_each_process,
        tools=[look_up, refund],
        capabilities=[Durability(safe=["look_up"])],
    )

    @workflow
    async def support(text: str) -> str:
        return (await agent.run(text)).output

    serve(support)
