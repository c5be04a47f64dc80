"""Workers delete old runs, while messages come for sessions that are just being deleted."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from harness import Agent, current_call, step, wait_for_signal, workflow
from harness.models import ModelResponse, Text, Usage
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise
from world import NotFound

RETENTION = 1.5


async def work_on(name):
    """A worker begins a body only while it has the lease, so the run has an event after this."""
    story().note_activity(current_call().run_id, story().loop.now)
    await outside().take_time()
    story().done.add(name)


class Listener:
    name = "listener"

    async def respond(self, request, on_text):
        await work_on(request.messages[-1].text)
        return ModelResponse((Text("Heard."),), Usage(1, 1))


@step(replay="safe")
async def close_case() -> None:
    await work_on(current_call().run_id)


@workflow
async def case() -> None:
    await wait_for_signal("close")
    await close_case()


listener = Agent("listener", model=Listener())


class Retention(Story):
    served = (listener, case)
    retention = RETENTION

    def begin(self):
        self.done = set()
        """The messages that the model has answered, and the cases that are closed."""
        self._active_at = {}
        self._acknowledged = []
        self._is_wanted = defaultdict(asyncio.Event)
        """Set when a worker asks for a run by its id, as it does to delete it."""
        self.storage.on_request = self._on_request
        for number in range(3):
            self.clients.spawn(f"chat-{number}", self._chat)
        self.clients.spawn("case", self._case)

    def note_activity(self, id, at):
        self._active_at[id] = max(at, self._active_at.get(id, at))

    def _on_request(self, operation, args):
        if operation == "claim_run":
            self._is_wanted[args[0]].set()
        elif operation == "delete":
            self._check_deletion(args[0])

    def _check_deletion(self, uid):
        for run in self.storage.runs():
            if run.uid == uid:
                self.count("pruned")
                age = self.loop.now - self._active_at.get(run.id, 0)
                detail = f"{run.id} is deleted {age:.2f} s after it was active"
                self.require(age > RETENTION - 0.002, Promise.KEPT, detail)
                is_open = run.id == "case" and run.id not in self.done
                self.require(not is_open, Promise.KEPT, f"{run.id} is deleted while it is open")

    async def _chat(self, id):
        try:
            session = await insist(self.runtime.session, listener, id=id)
            for _ in range(3):
                mark, began = self.outside.mark(id), self.loop.now
                await insist(session.send, mark, key=mark)
                self._acknowledged.append(mark)
                self.note_activity(id, began)
                await self._wait_to_send(id)
        except NotFound:
            self.count("message refused")

    async def _wait_to_send(self, id):
        if self.chance(0.3):
            await asyncio.sleep(RETENTION * self.rng.uniform(0.5, 1.2))
            return
        self._is_wanted[id].clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._is_wanted[id].wait(), 4 * RETENTION)
            self.count("message during a deletion")
            await asyncio.sleep(self.rng.random() * self.rng.choice([0, 0.003, 0.03]))

    async def _case(self, id):
        run = await insist(self.runtime.start, case, id=id)
        await asyncio.sleep(RETENTION * self.rng.uniform(1, 3))
        # A signal that is sent again can find that the run has ended and is gone.
        with suppress(NotFound):
            await insist(run.signal, "close", key="close")

    async def calm(self):
        await self.until_no(self.waiting_clients, Promise.NOT_STRANDED)
        await self.until_no(self._unanswered, Promise.MESSAGE_KEPT)
        await self.until_no(self._left, Promise.PRUNED)

    def _unanswered(self):
        return [f"{mark} has no answer" for mark in self._acknowledged if mark not in self.done]

    def _left(self):
        return [f"{run.id} is still there" for run in self.storage.runs()]
