"""People talk to `composed_app`, edit their messages, and review its calls."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from harness import TurnFailed, current_call
from harness.log.events import Input
from tests.simulation.clients import insist
from tests.simulation.storage import marks_in
from tests.simulation.stories import composed_app as app
from tests.simulation.stories.story import Story
from tests.simulation.trace import Promise
from world import Conflict

TENANTS = ["acme", "bolt"]


@dataclass(frozen=True)
class Sent:
    """What the sender of a message knows of it."""

    session: str
    tenant: str
    context: str
    earlier: tuple[str, ...]
    """The marks of the messages that come before it in its conversation."""


class Composition(Story):
    served = (app.front,)
    carried = (app.REQUEST,)
    unwatched = ("remember", "recall", "on_approval")

    def begin(self):
        self.messages = {}
        self.amounts = {}
        """What the model asked to wire, by the mark of its call."""
        self.answers = defaultdict(list)
        """All that the child of each call has come up with."""
        self.note_owners = {}
        self.failed_turns = set()
        """The runs and turns in which the first model has failed."""
        self._heard = set()
        self._replaced = set()
        self._children = {}
        self._approvals = {}
        self._paged = set()
        self._saved = []
        for tenant in TENANTS:
            self.clients.spawn(f"chat-{tenant}", self._chat, tenant)

    # The people who talk

    async def _chat(self, id, tenant):
        options = {"id": id, "labels": {"tenant": tenant}, "context": id}
        root = latest = await insist(self.runtime.session, app.front, **options)
        conversation, edits = [], 0
        for _ in range(self.rng.randint(2, 3)):
            mark = self.outside.mark()
            app.REQUEST.set(mark)
            if conversation and self.chance(0.35):
                turn = await self._edit(root, conversation, mark)
                edits += 1
                branches = await insist(root.branches)
                detail = f"{id} has {len(branches) - 1} branches after {edits} edits"
                self.require(len(branches) == edits + 1, Promise.BRANCH, detail)
                latest = branches[-1]
            else:
                self.messages[mark] = Sent(id, tenant, f"about {mark}", tuple(conversation))
                turn = await insist(latest.send, mark, key=mark, context=f"about {mark}")
            self.clients.acknowledge(latest.id, Input, f"turn='{mark}'")
            conversation.append(mark)
            self.clients.spawn(id, self._follow, mark, turn)
            await self.clients.think()

    async def _edit(self, root, conversation, mark):
        index = self.rng.randrange(len(conversation))
        old = conversation[index]
        while old not in self._heard:
            await asyncio.sleep(0.1)
        self._replaced.update(conversation[index:])
        del conversation[index:]
        self.messages[mark] = replace(self.messages[old], earlier=tuple(conversation))
        edit = partial(insist, root.edit, old, mark, key=mark)
        turn = await edit()
        self.count("edit")
        if self.chance(0.5):
            await edit()
        return turn

    async def _follow(self, id, mark, turn):
        try:
            await insist(turn.result)
        except TurnFailed as error:
            is_due = error.type == "Cancelled" and mark in self._replaced
            self.require(is_due, Promise.NO_ERRORS, f"{mark} of {id} failed: {error}")

    def check_history(self, turn, asked):
        self._heard.add(turn)
        due = [*self.messages[turn].earlier, turn]
        self.require(asked == due, Promise.BRANCH, f"the model is sent {asked}, and not {due}")

    # The people who review

    def on_page(self, request):
        if request.call_id not in self._paged:
            self._paged.add(request.call_id)
            self.clients.spawn(request.session_id, self._review, request)

    async def _review(self, id, request):
        session = await insist(self.runtime.get, id)
        mark, by = request.arguments["mark"], f"reviewer-{len(self._paged)}"
        verdict = self.rng.choice(["approve", "edit", "edit", "misedit", "deny"])
        answer = partial(session.approve, by=by)
        if verdict == "approve":
            self._approvals[mark] = self.amounts[mark], by
        elif verdict == "edit":
            self._approvals[mark] = 20, by
            answer = partial(answer, arguments={"amount": 20})
        elif verdict == "misedit":
            answer = partial(answer, arguments={"amount": "plenty"})
        else:
            answer = session.deny
        # An edit of the conversation may have cancelled the turn.
        with suppress(Conflict):
            await insist(answer, request.call_id)

    def check_wire(self, mark, amount, by):
        if self.amounts[mark] == app.SMALL:
            due = app.SMALL, None
        else:
            due = self._approvals.get(mark)
            detail = f"{mark} wires {amount}, and nobody approved it"
            self.require(due is not None, Promise.PREDICATE, detail)
        detail = f"{mark} wires {amount} as approved by {by}, and not {due}"
        self.require((amount, by) == due, Promise.APPROVAL, detail)

    # Children and notes

    def note_child(self, mark):
        run = current_call().run_id
        first = self._children.setdefault(mark, run)
        self.require(first == run, Promise.CHILD, f"{mark} has the children {first} and {run}")

    def check_result(self, turn, call, result):
        told = f"the model is told {result.content!r} of {call.name} {call.id}"
        if call.name in ("errand", "helper"):
            self.count(f"result of {call.name}")
            is_true = result.content in (*self.answers[call.id], "It possibly ran.")
            self.require(is_true, Promise.CHILD, told)
        elif call.name == "remember" and not result.is_error:
            self._saved.append(call.id)
        elif call.name == "recall":
            owners = {self.note_owners[mark] for mark in marks_in(result.content)}
            self.require(owners <= {self.messages[turn].tenant}, Promise.MEMORY, told)

    async def audit(self):
        await super().audit()
        for tenant in TENANTS:
            notes = await self.runtime.notes(app.memory, labels={"tenant": tenant}).all()
            own = {mark for mark, owner in self.note_owners.items() if owner == tenant}
            is_right = own.intersection(self._saved) <= notes.keys() <= own
            self.require(is_right, Promise.MEMORY, f"{tenant} has the notes {list(notes)}")
        for run in self.storage.runs():
            if run.definition == app.memory.entity.stored_name:
                entity = await self.runtime.entity(app.memory.entity, run.id, create=False)
                for mark, count in Counter(
                    each.event.key for each in await entity.events()
                ).items():
                    self.count("note written")
                    self.require(count == 1, Promise.MEMORY, f"{mark} was noted {count} times")
