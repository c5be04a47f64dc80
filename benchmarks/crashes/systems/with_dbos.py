"""DBOS on Postgres, without Conductor.

An executor recovers its own pending workflows when it launches, so the replacement has the same
executor id as the first worker. Steps run at least once, and no option of a step changes that. The
nearest setting is the workflow's `max_recovery_attempts=0`, which stops an interrupted run.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from dbos import DBOS, SetWorkflowID

from benchmarks.crashes import outside
from benchmarks.crashes.setups import Application, Stopped


@asynccontextmanager
async def application(address: str, run_id: str, **options: Any) -> AsyncIterator[Application]:
    @DBOS.step()
    async def perform(effect: str) -> None:
        await outside.perform(effect, f"{DBOS.workflow_id}-{DBOS.step_id}")

    @DBOS.workflow(**options)
    async def refund_order() -> None:
        await perform("reserve")
        outside.reach("waiting")
        if not await DBOS.recv_async("approval", timeout_seconds=3600):
            raise TimeoutError("No approval came.")
        await perform("refund")
        outside.reach("between steps")
        await asyncio.gather(perform("mail"), perform("restock"))

    DBOS(config={"name": "refunds", "system_database_url": address, "executor_id": "worker-1"})
    try:
        DBOS.launch()
        yield Client(refund_order, run_id)
    finally:
        DBOS.destroy()


@dataclass
class Client:
    """Starts, approves and awaits one workflow."""

    workflow: Callable[[], Coroutine[Any, Any, None]]
    run_id: str

    async def start(self) -> None:
        with SetWorkflowID(self.run_id):
            await DBOS.start_workflow_async(self.workflow)

    async def approve(self) -> None:
        await DBOS.send_async(self.run_id, True, "approval")

    async def result(self) -> list[str]:
        while True:
            workflow = await DBOS.get_workflow_status_async(self.run_id)
            assert workflow is not None
            if workflow.status == "SUCCESS":
                return []
            if workflow.status in ("ERROR", "CANCELLED", "MAX_RECOVERY_ATTEMPTS_EXCEEDED"):
                raise Stopped(workflow.status)
            await asyncio.sleep(0.25)
