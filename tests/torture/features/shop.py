"""The agent and the workflow that several kinds of client call. Each charges, and confirms."""

from harness import Agent, PossiblyRan, current_call, step, tool, workflow
from harness.models import ModelResponse, Text, ToolCall, Usage
from tests.support.agents import last_results
from tests.support.processes import note
from tests.torture.features.effects import charge, confirm


class Cashier:
    """Charges, and then streams a reply whose start differs with each attempt."""

    name = "cashier"

    async def respond(self, request, on_text):
        job = request.messages[0].text
        if not request.messages[-1].tool_results:
            id = f"call-{len(request.messages)}"
            return ModelResponse((ToolCall(id, "charge", f'{{"job": "{job}"}}'),), Usage(1, 1))
        on_text(start := f"Attempt {current_call().attempt}: ")
        on_text(outcome := await confirm(job, last_results(request)))
        note("answer", job=job, text=start + outcome)
        return ModelResponse((Text(start + outcome),), Usage(1, 1))


cashier = Agent("cashier", model=Cashier(), tools=[tool(charge)])
charge_step, confirm_step = step(charge), step(replay="safe")(confirm)


@workflow
async def order(job: str) -> str:
    try:
        outcome = await charge_step(job)
    except PossiblyRan:
        outcome = "It possibly ran."
    return await confirm_step(job, outcome)
