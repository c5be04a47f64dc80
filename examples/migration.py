"""A workflow that plans, tries three items, and then fans out to implement, review and fix the
rest.

Run it with `python examples/migration.py`. It uses scripted models unless MODEL names a real one.
"""

import asyncio
import json
import os

from pydantic import BaseModel

from harness import Agent, Runtime, spawn, workflow
from harness.testing import ScriptedModel


class Plan(BaseModel):
    modules: list[str]


class Review(BaseModel):
    problem: str | None


def model(script):
    return os.environ.get("MODEL") or ScriptedModel(
        then=lambda request: script(request.messages[-1].text)
    )


def find_fault(patch):
    return json.dumps({"problem": "A test is missing." if patch == "Patch: Port m5." else None})


planner = Agent(
    "planner",
    model=model(lambda _: json.dumps({"modules": [f"m{n}" for n in range(8)]})),
    output=Plan,
)
coder = Agent("coder", model=model(lambda task: f"Patch: {task}"), concurrency=4)
reviewer = Agent(
    "reviewer", model=model(find_fault), instructions="Review the patch.", output=Review
)


@workflow
async def port(module: str, plan_id: str) -> str:
    author = await spawn(coder, f"Port {module}.", fork_of=plan_id)
    for fixes in range(3):
        review = await spawn(reviewer, (await author.result()).text)
        if (problem := (await review.result()).output.problem) is None:
            return "fixed" if fixes else "clean"
        if fixes < 2:
            await author.send(f"Fix this: {problem}")
    return "stuck"


@workflow
async def migrate(goal: str) -> dict[str, str]:
    planning = await spawn(planner, goal)
    modules = (await planning.result()).output.modules

    async def port_all(some: list[str]) -> dict[str, str]:
        children = await asyncio.gather(*(spawn(port, module, planning.id) for module in some))
        return {module: await child.result() for module, child in zip(some, children, strict=True)}

    trial = await port_all(modules[:3])
    return trial if "stuck" in trial.values() else trial | await port_all(modules[3:])


async def main() -> None:
    async with Runtime(migrate, port, planner, coder, reviewer) as runtime:
        run = await runtime.start(
            migrate, "Port the billing modules to the new API.", id="migration-1"
        )
        print(await run.result(), await run.usage(), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
