"""An on-call agent. Try it with:

durable-world run examples/on_call.py "Is d-42 healthy? Roll it back if not." --session incident-7

It uses a scripted model unless MODEL names a real one, such as anthropic/NAME.
"""

import os

from harness import Agent, current_call, tool
from harness.testing import ScriptedModel, call


@tool(replay="safe")
async def deployment_status(deployment_id: str) -> str:
    """The health of a deployment."""
    return "error rate 34%"


@tool
async def roll_back(deployment_id: str) -> str:
    """Go back to the previous release."""
    return f"rolled back, request {current_call().idempotency_key}"


script = ScriptedModel(
    call("deployment_status", deployment_id="d-42"),
    call("roll_back", deployment_id="d-42"),
    "d-42 was failing a third of its requests, so I rolled it back.",
    then="The script ends here. Set MODEL to talk to a real model.",
)

ops = Agent(
    "ops",
    model=os.environ.get("MODEL") or script,
    instructions="You are on call. Check before you act.",
    tools=[deployment_status, roll_back],
)
