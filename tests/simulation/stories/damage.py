"""One byte of one stored value changes, in a way that leaves it valid JSON."""

import asyncio
from dataclasses import replace

from harness import Agent, current_call, step, wait_for_signal, workflow
from harness.models import ModelResponse, Text, Usage
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise
from world import Corrupt

SOUND, CHANGED = "genuine", "Genuine"
ROUNDS = 3


def check_sound(seen):
    detail = f"{current_call().run_id} acts on {seen}"
    story().require(CHANGED not in repr(seen), Promise.DAMAGE, detail)


@step(replay="safe")
async def weigh(number: int) -> str:
    return f"{SOUND} {await outside().act(f'weigh {number}', 'safe')}"


@step(replay="safe")
async def report(seen: list) -> str:
    check_sound(seen)
    return await outside().act("report", "safe")


@workflow
async def tally() -> None:
    seen = []
    for number in range(ROUNDS):
        seen += [await weigh(number), await wait_for_signal("go")]
    await report(seen)


class Reader:
    name = "reader"

    async def respond(self, request, on_text):
        check_sound(request.messages)
        value = await outside().act(current_call()._call.id, "safe")
        return ModelResponse((Text(f"{SOUND} {value}"),), Usage(1, 1))


reader = Agent("reader", model=Reader())


class Damage(Story):
    served = (tally, reader)

    def begin(self):
        self._senders = {}
        self._ids = ["tally-0", "tally-1", "reader-0", "reader-1"]
        self._victim = self.rng.choice(self._ids)
        self._damaged = None
        """The payload as it is after the change."""
        for id in self._ids:
            self.clients.spawn(id, self._use)
        self.clients.spawn(self._victim, self._damage)

    async def _use(self, id):
        if id.startswith("tally"):
            run = await insist(self.runtime.start, tally, id=id)
            self._senders[id] = lambda text: insist(run.signal, "go", text, key=text[-1])
        else:
            session = await insist(self.runtime.session, reader, id=id)
            self._senders[id] = lambda text: self._say(session, text)
        for number in range(ROUNDS - 1):
            await self._senders[id](f"{SOUND} {number}")
            await self.clients.think()

    async def _say(self, session, text):
        try:
            await insist(session.send, text, key=text[-1])
        except Corrupt:
            # To find its turn, a send may read the log.
            self.require(session.id == self._victim, Promise.DAMAGE, f"{session.id} is unreadable")

    async def _damage(self, id):
        while id not in self._senders or not self._places():
            await asyncio.sleep(0.05)
        where, items, index = self.rng.choice(self._places())
        self._damaged = items[index].payload.replace(SOUND.encode(), CHANGED.encode(), 1)
        items[index] = replace(items[index], payload=self._damaged)
        self.storage.blockable.add(id)
        self.cluster.count(f"damaged {where}", id, index + 1)

    def _places(self):
        stored = self.storage.stored(self._victim)
        return [
            (where, items, index)
            for where, items in (("event", stored.events), ("message", stored.inbox))
            for index, item in enumerate(items)
            if SOUND.encode() in (item.payload or b"")
        ]

    async def calm(self):
        """The last round goes to a worker that has nothing in its caches."""
        await self.until_no(self.waiting_clients, Promise.NOT_STRANDED)
        self.cluster.kill_all()
        for id in self._ids:
            await self._senders[id](f"{SOUND} {ROUNDS}")
        self.cluster.start_spare()
        await super().calm()

    def is_open(self, run):
        if run.id == self._victim and run.status == "blocked":
            return False
        return super().is_open(run)

    async def audit(self):
        stored = self.storage.stored(self._victim)
        due = []
        # A message that a worker had read before it changed goes into the log as it was.
        if any(each.payload == self._damaged for each in (*stored.events, *stored.inbox)):
            due = [self._victim]
        named = list((await self.runtime.find_damage()).damaged)
        self.require(named == due, Promise.DAMAGE_FOUND, f"it names {named}, and not {due}")
