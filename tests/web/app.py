"""An on-call agent whose first attempt at its first reply hangs, for a test to kill it there."""

from harness import Agent, Runtime, current_call, tool, virtual
from harness.testing import ScriptedModel, call
from tests.support.waiting import forever

MARKUP = "<img src=x onerror=\"document.title='owned'\">"


@tool(approval=True)
async def roll_back(deployment: str) -> str:
    return "rolled back"


class Hesitant(ScriptedModel):
    async def respond(self, request, on_text):
        if request.messages[-1].text == "Fix d-42" and current_call().attempt == 1:
            on_text("Let me think")
            await forever()
        return await super().respond(request, on_text)


model = Hesitant(
    ["Checking.", call("bash", command="echo failing > notes")],
    call("roll_back", deployment="d-42"),
    then=f"All done {MARKUP} now.",
)
runtime = Runtime(
    Agent("ops", model=model, tools=[roll_back], workspace=virtual()), lease=1, poll=0.05
)
