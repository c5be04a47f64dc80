"""A deploy changes the caps on the starts of workflows, of an agent's turns and of a step."""

import asyncio
from collections import defaultdict
from functools import cache

from harness import Agent, Limit, current_call, step, workflow
from harness.log.events import Input
from harness.models import ModelResponse, Text, Usage
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise

WINDOW = 1.0
TURN_CAPS = (1, 2)
"""The starts in a window that the two versions in the fleet allow."""
BACKLOG = 5


class Greeter:
    name = "greeter"

    async def respond(self, request, on_text):
        value = await outside().act(current_call()._call.id, "safe")
        return ModelResponse((Text(value),), Usage(1, 1))


async def note_turn(context):
    """The instructions are the first thing that a worker asks for when it begins a turn."""
    story().note_turn(current_call().run_id, current_call().message_context)
    return ""


@cache
def greeter(cap):
    limits = [Limit(starts=cap, per=WINDOW)]
    return Agent("greeter", model=Greeter(), instructions=note_turn, limits=limits)


async def note_visit():
    story().visits.add(current_call().run_id)


class Host:
    name = "host"

    async def respond(self, request, on_text):
        await note_visit()
        return ModelResponse((Text("Welcome."),), Usage(1, 1))


@cache
def visit(kind, cap):
    """Return a definition that has the cap on its runs, its turns or its step, for a whole day."""
    limits = {}
    if cap is not None:
        limits[kind] = [Limit(starts=cap, per=86_400)]
    if kind == "agent":
        return Agent("visit", model=Host(), limits=limits.get("agent", ()))
    enter = step(name="enter", replay="safe", limits=limits.get("step", ()))(note_visit)

    @workflow(name="visit", limits=limits.get("workflow", ()))
    async def run() -> None:
        await enter()

    return run


class ChangedLimits(Story):
    unwatched = ("enter", "host")

    @classmethod
    def definitions(cls, rng):
        return [greeter(rng.choice(TURN_CAPS))]

    def begin(self):
        self.storage.has_limits = True
        self.visits = set()
        self._turns = set()
        self._starts = defaultdict(list)
        self._turn_cap = max(TURN_CAPS)
        for number in range(3):
            self.clients.spawn(f"greeter-{number}", self._chat)

    async def _chat(self, id):
        session = await insist(self.runtime.session, "greeter", id=id)
        for _ in range(2):
            mark = self.outside.mark(id)
            await insist(session.send, mark, key=mark, context=mark)
            self.clients.acknowledge(id, Input, f"turn='{mark}'")

    def note_turn(self, id, mark):
        """Count a turn as it first begins, if that is on a worker that holds its lease."""
        lease = self.storage.lease_of(id)
        is_first = mark not in self._turns
        self._turns.add(mark)
        if not is_first or lease is None or lease[0] is not self.loop.process:
            return
        starts = self._starts[self._turn_cap]
        starts.append(self.loop.now)
        recent = sum(at > self.loop.now - WINDOW for at in starts)
        if recent == self._turn_cap:
            self.count("turns reached")
        detail = f"{recent} turns began within {WINDOW} s, under a cap of {self._turn_cap}"
        self.require(recent <= self._turn_cap, Promise.RATE, detail)

    async def calm(self):
        await super().calm()
        await self._lower_the_rate_of_turns()
        await self._change_a_cap()

    async def _lower_the_rate_of_turns(self):
        self._turn_cap = min(TURN_CAPS)
        self.restart_with(greeter(self._turn_cap))
        await self._chat("greeter-0")
        await super().calm()

    async def _change_a_cap(self):
        """With no fault, and a window that outlasts the story, the number of starts is exact."""
        kind = self.rng.choice(["workflow", "agent", "step"])
        changes = {"raised": (1, 3), "lowered": (4, 2)}
        # The calls that wait for a step's limit notice its removal only within an hour.
        if kind != "step":
            changes["removed"] = 1, None
        change = self.rng.choice(list(changes))
        old, new = changes[change]
        self.count(f"cap {change}")
        early = self.rng.randint(1, 3)
        await self._visit(visit(kind, old), range(early), min(early, old))
        due = max(len(self.visits), new or BACKLOG)
        await self._visit(visit(kind, new), range(early, BACKLOG), due)

    async def _visit(self, definition, numbers, due):
        self.restart_with(definition)
        for number in numbers:
            if isinstance(definition, Agent):
                session = await self.runtime.session(definition, id=f"visit-{number}")
                await session.send("Hello.")
            else:
                await self.runtime.start(definition, id=f"visit-{number}")

        def wrong_count():
            if len(self.visits) == due:
                return []
            return [f"{len(self.visits)} visits have started, and not {due}"]

        await self.until_no(wrong_count, Promise.NEW_CAP)
        await asyncio.sleep(2)
        await self.until_no(wrong_count, Promise.NEW_CAP)
