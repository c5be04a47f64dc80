"""`durable-world demo`: kill a worker inside a rollback, and let a second process finish the turn."""

import asyncio
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from harness.agents.model_calls import is_model_call
from harness.cli import demo_worker
from harness.cli.demo_worker import Ledger
from harness.cli.terminal import say
from harness.cli.timeline import print_timeline
from harness.client.session import Session
from harness.log.events import Result
from harness.models.pool import ModelPool
from harness.runs.reading import read_log
from harness.runs.storage import random_id
from harness.runtime import Runtime
from world import Invalid, Unavailable


async def demo(model: str | None) -> None:
    began = time.monotonic()
    if model is not None:
        models = ModelPool()
        models.get(model)
        await models.close()
    # An agent of its own, so that two demos on one World do not take each other's sessions.
    name = f"demo-{random_id()[:8]}"
    async with Runtime(worker=False, poll=0.1) as client:
        world = client.world
        if not world.persistent:
            raise Invalid(
                "Two processes cannot share the memory backend. Unset WORKFLOW_TARGET_WORLD to "
                "use files."
            )
        say(f"World: {world.location}")
        say(
            "Model: "
            f"{model or 'scripted (pass --model anthropic/NAME or openai/NAME for a real one)'}\n"
        )
        session = await client.session(name, id=name)
        with tempfile.TemporaryDirectory() as folder:
            ledger = Ledger(Path(folder, "ledger"))
            ledger.path.touch()
            reply = await _crash_and_resume(session, ledger, [name, str(ledger.path), model or ""])
            billed, rollbacks = ledger.count("model"), ledger.count("rollback")
        entries = await read_log(world, await world.runs.get(session.id))
    say()
    print_timeline(entries)
    logged = sum(
        isinstance(record, Result) and is_model_call(record.call) for _, _, record in entries
    )
    say(f"\n{reply}\n", "bold")
    say("Counted outside the log:")
    say(f"  model calls: {billed} ({billed - logged} repeated)")
    say(f"  rollbacks:   {rollbacks}")
    # `make demo` does not put the command on PATH.
    command = (
        "durable-world"
        if shutil.which("durable-world")
        else f"{shlex.quote(sys.executable)} -m harness.cli"
    )
    say(
        f"It took {time.monotonic() - began:.1f} s. See it again: {command} show {session.id}",
        "dim",
    )


async def _crash_and_resume(session: Session, ledger: Ledger, arguments: list[str]) -> str:
    turn = await session.send(demo_worker.PROMPT)

    async def is_over() -> bool:
        return not await session.open_turns()

    async def is_rolling_back() -> bool:
        return bool(ledger.count("rollback")) or await is_over()

    async with _worker(arguments) as first:
        say(f"Worker {first.pid} takes the turn.")
        await _watch(first, is_rolling_back)
        if not ledger.count("rollback"):
            reply = await turn.result()
            say("The model chose not to roll back, so no worker was killed.", "yellow")
            return reply.text
        first.kill()
        say(
            f"Worker {first.pid} got SIGKILL inside roll_back (exit status {await first.wait()}).",
            "bold red",
        )
    async with _worker(arguments) as second:
        say(f"Worker {second.pid} takes over when the {demo_worker.LEASE:g} s lease runs out.")
        await _watch(second, is_over)
    return (await turn.result()).text


@asynccontextmanager
async def _worker(arguments: list[str]) -> AsyncIterator[asyncio.subprocess.Process]:
    # -P: a module in the current folder must not stand in for one of ours.
    command = [sys.executable, "-P", "-m", demo_worker.__name__, *arguments]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        yield process
    finally:
        assert process.stdin is not None
        process.stdin.close()
        await process.wait()


async def _watch(
    worker: asyncio.subprocess.Process, condition: Callable[[], Awaitable[bool]]
) -> None:
    while not await condition():
        if worker.returncode is not None:
            raise Unavailable(
                f"The demo's worker ended by itself, with exit status {worker.returncode}."
            )
        await asyncio.sleep(0.05)
