"""durable-world on Postgres, with the default lease of 10 s."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from backends import open_world
from benchmarks.crashes import outside
from benchmarks.crashes.setups import Application, Stopped
from harness import PossiblyRan, RunFailed, Runtime, current_call, step, wait_for_signal, workflow


@asynccontextmanager
async def application(address: str, run_id: str, **options: Any) -> AsyncIterator[Application]:
    @step(**options)
    async def perform(effect: str) -> None:
        await outside.perform(effect, current_call().idempotency_key)

    @workflow
    async def refund_order() -> list[str]:
        in_doubt = []

        async def attempt(effect: str) -> None:
            try:
                await perform(effect)
            except PossiblyRan:
                in_doubt.append(effect)

        await attempt("reserve")
        outside.reach("waiting")
        await wait_for_signal("approval")
        await attempt("refund")
        outside.reach("between steps")
        await asyncio.gather(attempt("mail"), attempt("restock"))
        return in_doubt

    async with Runtime(refund_order, world=open_world("postgres", url=address)) as runtime:
        yield Client(runtime, run_id)


@dataclass
class Client:
    """Starts, approves and awaits one run."""

    runtime: Runtime
    run_id: str

    async def start(self) -> None:
        await self.runtime.start("refund_order", id=self.run_id)

    async def approve(self) -> None:
        run = await self.runtime.run(self.run_id)
        await run.signal("approval", True)

    async def result(self) -> list[str]:
        run = await self.runtime.run(self.run_id)
        try:
            return list(await run.result())
        except RunFailed as error:
            raise Stopped(error) from error
