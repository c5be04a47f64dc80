"""Engine bugs that the simulation found, each cut down to its cause."""

import asyncio

from backends import open_world
from harness import Agent, Runtime, projection, tool
from harness.log.writer import LogWriter
from harness.testing import ScriptedModel, call


async def test_a_stopping_worker_does_not_spin_while_a_projection_ends(monkeypatch):
    """The next model call is due at once and may not start, so it must not set the length of the wait."""
    working, feeding, commits, commit = asyncio.Event(), asyncio.Event(), [], LogWriter.commit

    async def counted(log):
        commits.append(log)
        await commit(log)

    @tool
    async def work() -> str:
        working.set()
        await asyncio.sleep(0.05)
        return "done"

    agent = Agent("agent", model=ScriptedModel(call("work"), "Done."), tools=[work])

    @projection(agent)
    async def slow(change):
        feeding.set()
        await asyncio.sleep(0.3)

    monkeypatch.setattr(LogWriter, "commit", counted)
    async with Runtime(agent, slow, world=open_world("memory")) as runtime:
        await (await runtime.session(agent)).send("Go")
        await working.wait()
        await feeding.wait()
    assert len(commits) < 20
