"""An on-call agent that waits for a person, with no worker running meanwhile:

python examples/approval.py          # works until the rollback needs approval, and exits
durable-world approvals
durable-world approve incident-8 CALL
python examples/approval.py          # finishes the turn
"""

import asyncio
import os
from datetime import timedelta

from harness import Agent, ApprovalRequest, Runtime, tool
from harness.testing import ScriptedModel, call


@tool(approval=True, approval_timeout=timedelta(days=3))
async def roll_back(deployment_id: str) -> str:
    """Go back to the previous release."""
    print(f"Rolling back {deployment_id}.")
    return "rolled back"


async def page(request: ApprovalRequest) -> None:
    print(f"Paging: durable-world approve {request.session_id} {request.call_id}")


script = ScriptedModel(
    call("roll_back", deployment_id="d-42"), lambda ask: ask.messages[-1].tool_results[0].content
)
ops = Agent("ops", model=os.environ.get("MODEL") or script, tools=[roll_back], on_approval=page)


async def main() -> None:
    async with Runtime(ops) as runtime:
        session = await runtime.session(ops, id="incident-8")
        turn = await session.send("d-42 is failing. Roll it back.", key="alert-1")
        await runtime.drain(deadline=120)
        print(
            "Waiting for a person." if await session.approvals() else (await turn.result(10)).text
        )


if __name__ == "__main__":
    asyncio.run(main())
