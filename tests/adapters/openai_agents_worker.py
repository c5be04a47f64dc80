import os

from agents import (
    Agent,
    ModelResponse,
    OpenAIResponsesModel,
    Runner,
    Usage,
    function_tool,
    set_trace_processors,
)

from harness import workflow
from harness.adapters.openai_agents import durable
from tests.adapters.framework_worker import look_up, refund, serve


class Model(OpenAIResponsesModel):
    """The model server only streams, so a whole response is gathered from a stream."""

    async def get_response(self, *args, **kwargs):
        response = [event async for event in self.stream_response(*args, **kwargs)][-1].response
        return ModelResponse(response.output, Usage(requests=1), response.id)


agent = Agent(
    "support",
    instructions=f"You are worker {os.getpid()}.",
    model="test-model",
    tools=[function_tool(look_up), function_tool(refund)],
)


@workflow
async def support(text: str) -> str:
    with durable(safe=["look_up"]):
        result = Runner.run_streamed(agent, text)
        async for _ in result.stream_events():
            pass
    return result.final_output


if __name__ == "__main__":
    set_trace_processors([])
    serve(support)
