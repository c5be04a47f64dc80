"""The worker that is tortured. It serves the web apps too, so a kill cuts their clients off."""

import asyncio
import inspect
import logging
import os
from contextlib import nullcontext

from starlette.applications import Starlette
from starlette.routing import Mount

from backends import open_world
from harness import (
    Agent,
    PossiblyRan,
    Runtime,
    code_mode,
    current_call,
    step,
    subtask,
    tool,
    virtual,
    workflow,
)
from harness.cli.serving import listening
from harness.models import ModelResponse, Text, ToolCall, Usage
from harness.testing import ScriptedModel, call
from harness.web import Grant, ag_ui_app, ai_sdk_app, mcp_app
from harness.workflows.transactions import Receipts
from tests.support.agents import last_results
from tests.support.processes import note
from tests.torture.app import LEASE
from tests.torture.features.effects import charge, confirm, pass_point
from tests.torture.features.graphs import checkpointed, graph
from tests.torture.proxy import HOST

# Codemode

PROGRAM = """
for attempt in range(2):
    try:
        receipt = await charge({job!r})
        break
    except RuntimeError:
        pass
await confirm({job!r}, receipt)
"""


def write_program(request):
    return call("run_code", code=PROGRAM.format(job=request.messages[0].text))


programmer = Agent(
    "programmer",
    model=ScriptedModel(write_program, last_results),
    tools=[code_mode([tool(charge), tool(replay="safe")(confirm)])],
)

# Transactional steps

DEBITS = 3


@step(transaction=True)
async def debit(job: str, number: int) -> int:
    done = current_call().connection.execute(f"INSERT INTO debits VALUES ('{job}', {number})")
    if inspect.isawaitable(done):
        await done
        # On SQLite, a wait here would keep the only write lock from all the other jobs.
        await pass_point(job, 1)
    return number


@workflow
async def debits(job: str) -> list:
    return [await debit(job, number) for number in range(DEBITS)]


def stop_between_commit_and_log():
    transact = Receipts._transact

    async def transact_and_stop(*args):
        receipt = await transact(*args)
        for point in (0, 1):
            await pass_point(current_call().run_id, point)
        return receipt

    Receipts._transact = transact_and_stop


# A workspace, and two sub-tasks that edit one file

MIDDLE = "".join(f"{number}\n" for number in range(8))


async def edit_files(request):
    asked = max(index for index, each in enumerate(request.messages) if each.role == "user")
    job, _, end = request.messages[asked].text.partition(" ")
    lines = [
        call("write", path="shared.txt", content=f"top\n{MIDDLE}bottom\n"),
        call("subtask", tasks=[f"{job} top", f"{job} bottom"]),
    ]
    if end:
        lines = [
            call("bash", command=f"echo {job} >> {end}.txt"),
            call("edit", path="shared.txt", old=end, new=end.upper()),
        ]
    done = sum(each.role == "assistant" for each in request.messages[asked:])
    if done < len(lines):
        return lines[done]
    await pass_point(job, int(bool(end)))
    return "Done."


editor = Agent("editor", model=ScriptedModel(then=edit_files), tools=[subtask], workspace=virtual())

# What the web apps serve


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


def web_app(runtime):
    def authorize(access):
        return Grant(by="tester", can_see_errors=True)

    routes = [
        Mount("/ai-sdk", ai_sdk_app(runtime, cashier, authorize=authorize, sdk_version=7)),
        Mount("/ag-ui", ag_ui_app(runtime, cashier, authorize=authorize)),
        Mount("/mcp", mcp_app(runtime, [order], authorize=authorize, wait=2)),
    ]
    return Starlette(routes=routes)


async def serve():
    async with open_world() as world:
        served = [programmer, editor, graph, checkpointed, cashier, order]
        if world.transactions is not None:
            served.append(debits)
            stop_between_commit_and_log()
        runtime = Runtime(*served, world=world, lease=LEASE, poll=0.2, deps=nullcontext(world))
        async with runtime, listening(web_app(runtime), HOST, 0) as url:
            note("worker", url=url)
            await runtime.serve()


def main():
    logging.basicConfig(filename="workers.log", format=f"{os.getpid()} %(levelname)s %(message)s")
    try:
        asyncio.run(serve())
    except Exception:
        logging.exception("The worker ends.")
        raise SystemExit(1) from None


if __name__ == "__main__":
    main()
