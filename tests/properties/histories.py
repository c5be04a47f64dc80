"""Logs of sessions that the real engine wrote, from a list of things that users and crashes do."""

from contextlib import suppress

from hypothesis import strategies as st

from harness import Agent, ask_user, subtask, tool
from harness.testing import Lab, ScriptedModel, call
from tests.support.agents import echo
from tests.support.logs import whole_history
from world import Conflict, LeaseLost


@tool(replay="safe")
async def look() -> dict:
    return {"text": "\0é"}


@tool
async def fail() -> None:
    raise OSError("no")


@tool(approval=True, approval_timeout=3600)
async def pay() -> str:
    return "paid"


LINES = {
    "chat": "Hello.",
    "tools": ["Looking.", call("look"), call("fail"), call("missing")],
    "pay": [call("pay"), call("look"), call("ask_user", question="Sure?")],
    "split": [call("subtask", tasks=["chat", "pay"]), call("fail")],
    "error": OSError("down"),
}
clerk = Agent(
    "clerk",
    model=ScriptedModel(then=lambda request: LINES.get(request.messages[-1].text) or echo(request)),
    tools=[look, fail, pay, ask_user, subtask],
)

actions = st.lists(
    st.tuples(st.sampled_from(["queue", "queue", "steer", "later"]), st.sampled_from(list(LINES)))
    | st.tuples(st.sampled_from(["approve", "deny", "cancel", "compact", "wait"]), st.none())
    | st.tuples(st.sampled_from(["fork", "crash"]), st.integers(1, 20)),
    min_size=3,
    max_size=8,
)


class History:
    def __init__(self):
        self.lab = Lab()
        self._fuse = 0

    async def play(self, actions):
        """Returns the records of the last session, its ancestors' included."""
        async with self.lab.runtime(clerk, crash_point=self._burn) as runtime:
            session = await runtime.session(clerk, id="first")
            for action, detail in actions:
                session = await self._act(session, action, detail)
                await self.lab.settle()
            self.run = await runtime.world.runs.get(session.id)
            return await whole_history(runtime.world, self.run)

    def _burn(self, boundary, name):
        self._fuse -= 1
        if self._fuse == 0:
            self.lab._simulation.jump(self.lab.clock() + 11)
            raise LeaseLost

    async def _act(self, session, action, detail):
        match action:
            case "queue" | "steer":
                await session.send(detail, when_busy=action)
            case "later":
                await session.send(detail, delay=600)
            case "approve" | "deny":
                for request in (await session.approvals())[:2]:
                    with suppress(Conflict):
                        if action == "deny":
                            await session.deny(request.call_id, "no")
                        elif request.question:
                            await session.answer(request.call_id, "yes")
                        else:
                            await session.approve(request.call_id)
            case "cancel":
                await session.cancel()
            case "compact":
                await session.compact(wait=False)
            case "wait":
                await self.lab.skip(4000)
            case "crash":
                self._fuse = detail
            case "fork":
                return await session.fork(at=max(0, (await session.info()).last_seq - detail))
        return session


EVERYTHING = [
    ("queue", "tools"),
    ("queue", "split"),
    ("approve", None),
    ("compact", None),
    ("queue", "pay"),
    ("steer", "chat"),
    ("deny", None),
    ("queue", "error"),
    ("queue", "pay"),
    ("cancel", None),
    ("queue", "pay"),
]
