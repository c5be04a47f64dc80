"""An agent of the OpenAI Agents SDK in a workflow, whose model charges and then confirms."""

import json
import uuid

import agents
from agents import Agent, Model, ModelResponse, Runner, Usage, function_tool
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

from harness import workflow
from harness.adapters.openai_agents import durable
from tests.torture.features.effects import charge, confirm
from tests.torture.features.kind import Kind
from tests.torture.features.verdict import judge_charge


class Scripted(Model):
    async def get_response(self, system_instructions, input, *args, **kwargs):
        job = input[0]["content"]
        match [item["output"] for item in input if "output" in item]:
            case []:
                item = _call("charge", job=job)
            case [outcome]:
                item = _call("confirm", job=job, outcome=outcome)
            case [*_, outcome]:
                item = _message(outcome)
        return ModelResponse([item], Usage(requests=1), None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


def _call(name, **arguments):
    """Like a provider, it makes up a new id each time that it is asked."""
    return ResponseFunctionToolCall(
        type="function_call", call_id=uuid.uuid4().hex, name=name, arguments=json.dumps(arguments)
    )


def _message(text):
    content = [ResponseOutputText(type="output_text", text=text, annotations=[])]
    return ResponseOutputMessage(
        type="message", id="m", role="assistant", status="completed", content=content
    )


agent = Agent("shop", model=Scripted(), tools=[function_tool(charge), function_tool(confirm)])


@workflow
async def with_openai_agents(job: str) -> str:
    with durable(safe=["confirm"]):
        return (await Runner.run(agent, job)).final_output


class OpenAIAgents(Kind):
    def definitions(self):
        # Without its exporter, the SDK can upload nothing.
        agents.set_trace_processors([])
        return [with_openai_agents]

    async def do(self, client, job):
        return await client.start("with_openai_agents", job)

    def judge(self, job, effects, outcome):
        return judge_charge(effects, outcome)
