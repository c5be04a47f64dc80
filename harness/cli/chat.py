"""`durable-world run`: one turn of an agent, streamed to the terminal."""

import asyncio
import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from harness.agents.agent import Agent
from harness.cli.terminal import inert, one_line, say
from harness.client.session import Session
from harness.client.turn import Turn
from harness.runs.views import RunInfo
from harness.runtime import Runtime
from world import Invalid, NotFound


async def chat(
    runtime: Runtime, app: str, prompt: str | None, session_id: str | None, name: str | None
) -> None:
    if prompt is None and session_id is None:
        raise Invalid(
            "Give a prompt, or --session ID to resume a session. `durable-world list` shows the "
            "ids."
        )
    if prompt is not None and not prompt.strip():
        raise Invalid("The prompt is empty. Leave it out to resume a session.")
    async with runtime.world, AsyncExitStack() as stack:
        agent = await _choose(runtime, app, session_id, name)
        await stack.enter_async_context(runtime)
        session = await runtime.session(agent, id=session_id, create=prompt is not None)
        if session_id is None:
            say(f"session {session.id}", "dim", aside=True)
        await converse(
            session, prompt, ["durable-world", "run", app, "--session", session.id], ["--app", app]
        )


async def converse(
    session: Session, prompt: str | None, resume: list[str], where: Sequence[str] = ()
) -> None:
    """Finish the open turns, and then the prompt's.

    `where` has the options that lead another command to the World.
    """
    turns = await session.open_turns()
    if turns and await session.status() == "running":
        say("Resuming. If the last worker died, its lease has to run out first.", "dim", aside=True)
    if prompt is not None:
        turns.append(await session.send(prompt))
    if not turns:
        say(f"The session {session.id!r} has nothing to resume.", aside=True)
    try:
        for turn in turns:
            await _follow(turn, session.id, where)
    except asyncio.CancelledError:
        again = shlex.join(resume)
        say(
            "\nStopping once calls in flight end; Ctrl-C again cuts them off. Resume with: "
            f"{again}",
            aside=True,
        )
        raise
    for turn in turns[-1:]:
        if (stop := (await turn.result()).stop) != "end":
            say(f"The model stopped early: {stop}.", "yellow", aside=True)


async def _choose(runtime: Runtime, app: str, session_id: str | None, name: str | None) -> Agent:
    agents = {each.name: each for each in runtime.definitions if isinstance(each, Agent)}
    if name is None and session_id is not None and len(agents) > 1:
        with suppress(NotFound):
            name = RunInfo.of(await runtime.world.runs.get(session_id)).name
    if name is None and len(agents) == 1:
        [name] = agents
    if name not in agents:
        choice = (
            f"Pick one of {', '.join(agents)} with --agent." if agents else "Define an Agent in it."
        )
        raise Invalid(
            f"{app} has {'several agents' if agents and name is None else 'no such agent'}. "
            f"{choice}"
        )
    return agents[name]


async def _follow(turn: Turn, session_id: str, where: Sequence[str]) -> None:
    in_line = False
    async for chunk in turn.stream():
        if in_line and chunk.type != "text":
            print(flush=True)
        in_line = chunk.type == "text"
        if chunk.type == "text":
            sys.stdout.write(inert(chunk.text))
            sys.stdout.flush()
        elif chunk.type == "rewind":
            say("(That attempt was cut off; disregard it.)", "yellow", aside=True)
        elif chunk.type == "tool_start":
            say(one_line(f"→ {chunk.tool} {chunk.arguments}", 200), "cyan", aside=True)
        elif chunk.type == "approval":
            verb = (
                ["answer", session_id, chunk.call_id, "TEXT"]
                if chunk.tool == "ask_user"
                else ["approve", session_id, chunk.call_id]
            )
            say(one_line(f"? {chunk.tool} {chunk.arguments}"), "yellow", aside=True)
            say(
                one_line(f"  It waits for: durable-world {shlex.join([*verb, *where])}"),
                "yellow",
                aside=True,
            )
        elif chunk.is_error:
            say(one_line(f"✗ {chunk.tool} gave no result"), "yellow", aside=True)
    if in_line:
        print(flush=True)
