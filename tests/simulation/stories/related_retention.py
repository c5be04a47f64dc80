"""Workers delete old sessions that have sub-tasks, branches and forks, some of them in use."""

import asyncio
import json
from collections import defaultdict
from contextlib import suppress
from functools import partial

from harness import Agent, current_call, subtask
from harness.models import ModelResponse, Text, ToolCall, Usage
from harness.runs.labels import OWNER
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.storage import marks_in
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise
from world import NotFound

RETENTION = 1.5
DONE = "Done."


class Foreman:
    """It hands a message that starts with `delegate` to two sub-tasks, of which one is slow."""

    name = "foreman"

    async def respond(self, request, on_text):
        last = request.messages[-1]
        asked = [marks_in(each.text) for each in request.messages if each.role == "user"]
        marks = [mark for each in asked for mark in each]
        story().note_request(current_call().run_id, marks, last)
        if last.text.startswith("delegate"):
            tasks = json.dumps({"tasks": ["quick", "slow"], "fork": story().chance(0.5)})
            return ModelResponse((ToolCall(marks[-1], "subtask", tasks),), Usage(1, 1))
        if last.text.endswith("slow"):
            await asyncio.sleep(RETENTION * 1.5)
        await outside().take_time()
        story().answered.update(marks[-1:])
        return ModelResponse((Text(DONE),), Usage(1, 1))


foreman = Agent("foreman", model=Foreman(), tools=[subtask])


class RelatedRetention(Story):
    served = (foreman,)
    retention = RETENTION

    def begin(self):
        self.answered = set()
        self._acknowledged = []
        self._conversations = {}
        """The marks that the model must be sent, by the last of them."""
        self._active_at = defaultdict(float)
        """When the latest acknowledged message was sent to each session or to its branch."""
        self._is_owner_waiting = False
        self.storage.on_request = self._on_request
        self.clients.spawn("edited", self._until_it_is_gone, self._go_on_in_a_branch)
        self.clients.spawn("forked", self._until_it_is_gone, self._go_on_in_a_fork)
        self.clients.spawn("owner", self._until_it_is_gone, self._delegate)

    # What the outside sees

    def note_request(self, id, marks, last):
        if id == "owner" and last.tool_results:
            self.count("results of sub-tasks")
            told = last.tool_results[0].content
            self.require(told.count(DONE) == 2, Promise.KEPT, f"the owner is told {told!r}")
        if id == "owner":
            self._is_owner_waiting = not last.tool_results
        if marks and marks[-1] in self._conversations:
            due = self._conversations[marks[-1]]
            self.require(marks == due, Promise.FORKS, f"{id} is sent {marks}, and not {due}")
        if id == "fork" and "forked" in self.storage.deleted:
            self.count("turn of an orphan")

    def _on_request(self, operation, args):
        if operation != "delete":
            return
        for run in self.storage.runs():
            if run.uid == args[0]:
                self._check_deletion(run)

    def _check_deletion(self, run):
        self.count("pruned")
        session = run.labels.get(OWNER, run.id)
        if session == "owner" and run.id != session:
            detail = f"{run.id} is deleted while its owner waits"
            self.require(not self._is_owner_waiting, Promise.KEPT, detail)
            return
        age = self.loop.now - self._active_at[session]
        detail = f"{run.id} is deleted {age:.2f} s after {session} or its branch took a message"
        self.require(age > RETENTION - 0.002, Promise.KEPT, detail)

    # The people

    async def _until_it_is_gone(self, id, script):
        """An outage can keep a person away for longer than the retention."""
        with suppress(NotFound):
            await script(await insist(self.runtime.session, foreman, id=id))

    async def _say(self, id, send, earlier, verb="note"):
        """Send a message, wait for its answer, and return the conversation."""
        mark, began = self.outside.mark(), self.loop.now
        self._conversations[mark] = [*earlier, mark]
        turn = await insist(send, f"{verb} {mark}", key=mark)
        self._acknowledged.append(mark)
        self._active_at[id] = began
        await insist(turn.result)
        return self._conversations[mark]

    async def _keep_talking(self, id, session, conversation):
        for _ in range(3):
            await asyncio.sleep(RETENTION * self.rng.uniform(0.5, 1.1))
            conversation = await self._say(id, session.send, conversation)

    async def _go_on_in_a_branch(self, root):
        [first] = await self._say(root.id, root.send, [])
        conversation = await self._say(root.id, partial(root.edit, first), [])
        branch = (await insist(root.branches))[-1]
        if branch.id != root.id:
            self.count("branch")
            await self._keep_talking(root.id, branch, conversation)

    async def _go_on_in_a_fork(self, parent):
        conversation = await self._say(parent.id, parent.send, [])
        await self._keep_talking("fork", await insist(parent.fork, id="fork"), conversation)

    async def _delegate(self, owner):
        await self._say(owner.id, owner.send, [], "delegate")

    async def calm(self):
        await self.until_no(self.waiting_clients, Promise.NOT_STRANDED)
        await self.until_no(self._unanswered, Promise.MESSAGE_KEPT)
        await self.until_no(self._left, Promise.PRUNED)

    def _unanswered(self):
        return [f"{mark} has no answer" for mark in self._acknowledged if mark not in self.answered]

    def _left(self):
        return [f"{each.run.id} is still stored" for each in self.storage.all_stored()]
