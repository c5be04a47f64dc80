"""Temporal, with ordinary activities in the default sandbox.

An activity must have a timeout, and it gets the 10 s that our lease has. With `maximum_attempts=1`
an activity runs at most once, and its timeout tells the workflow that the effect is in doubt.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, client, exceptions, workflow
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from benchmarks.crashes import outside
    from benchmarks.crashes.setups import Application, Stopped


@activity.defn
async def perform(effect: str) -> None:
    info = activity.info()
    await outside.perform(effect, f"{info.workflow_run_id}-{info.activity_id}")


@workflow.defn
class RefundOrder:
    """The workflow. It returns the effects whose activities timed out for good."""

    @workflow.init
    def __init__(self, maximum_attempts: int) -> None:
        self._retries = RetryPolicy(maximum_attempts=maximum_attempts)
        self._approved = False
        self._in_doubt: list[str] = []

    @workflow.run
    async def run(self, maximum_attempts: int) -> list[str]:
        await self._attempt("reserve")
        _reach("waiting")
        await workflow.wait_condition(lambda: self._approved)
        await self._attempt("refund")
        _reach("between steps")
        await asyncio.gather(self._attempt("mail"), self._attempt("restock"))
        return self._in_doubt

    @workflow.signal
    def approve(self) -> None:
        self._approved = True

    async def _attempt(self, effect: str) -> None:
        try:
            await workflow.execute_activity(
                perform,
                effect,
                start_to_close_timeout=timedelta(seconds=10),
                retry_policy=self._retries,
            )
        except exceptions.ActivityError as error:
            if not isinstance(error.cause, exceptions.TimeoutError):
                raise
            self._in_doubt.append(effect)


def _reach(point: str) -> None:
    with workflow.unsafe.sandbox_unrestricted():
        outside.reach(point)


@asynccontextmanager
async def application(
    address: str, run_id: str, maximum_attempts: int = 0
) -> AsyncIterator[Application]:
    """Start a worker on a task queue of its own. Temporal's default of 0 attempts is no limit."""
    connection = await client.Client.connect(address)
    async with Worker(connection, task_queue=run_id, workflows=[RefundOrder], activities=[perform]):
        yield Client(connection, run_id, maximum_attempts)


@dataclass
class Client:
    """Starts, approves and awaits one workflow."""

    connection: client.Client
    run_id: str
    maximum_attempts: int

    async def start(self) -> None:
        await self.connection.start_workflow(
            RefundOrder.run, self.maximum_attempts, id=self.run_id, task_queue=self.run_id
        )

    async def approve(self) -> None:
        await self.connection.get_workflow_handle(self.run_id).signal(RefundOrder.approve)

    async def result(self) -> list[str]:
        try:
            return list(await self.connection.get_workflow_handle(self.run_id).result())
        except client.WorkflowFailureError as error:
            raise Stopped(error.cause) from error
