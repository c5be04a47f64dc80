"""A service calls the URLs that workflows hand it. It sends deliveries again, and garbles URLs."""

import asyncio

from harness import step, webhook, workflow
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise
from world import NotFound

SENDER = "payments"
HOOKS = 2


@step(replay="safe")
async def hand_out(name: str, url: str) -> str:
    first = story().urls.setdefault(name, url)
    story().require(first == url, Promise.WEBHOOK, f"{name} has the URLs {first} and {url}")
    return await outside().act(name, "safe")


@workflow
async def checkout(id: str, deliveries: int) -> list:
    async def collect(name):
        hook = await webhook("https://shop.example/hooks", SENDER)
        await hand_out(name, hook.url)
        return [await hook.wait() for _ in range(deliveries)]

    return list(await asyncio.gather(*(collect(f"{id}/{number}") for number in range(HOOKS))))


class Webhooks(Story):
    served = (checkout,)

    def begin(self):
        self.urls = {}
        for number in range(2):
            self.clients.spawn(f"checkout-{number}", self._buy)

    async def _buy(self, id):
        count = self.rng.randint(2, 3)
        run = await insist(self.runtime.start, checkout, id, count, id=id)
        sent = [[self.outside.mark(id) for _ in range(count)] for _ in range(HOOKS)]
        for number, marks in enumerate(sent):
            self.clients.spawn(f"{id}/{number}", self._call_back, marks)
        got = await insist(run.result)
        self.require(got == sent, Promise.WEBHOOK, f"{id} was sent {sent} and got {got}")

    async def _call_back(self, name, marks):
        while name not in self.urls:
            await asyncio.sleep(0.1)
        token = self.urls[name].rpartition("/")[2]
        if self.chance(0.3):
            try:
                await self._deliver(token[:-8] + "0" * 8, "garbled")
            except NotFound:
                self.count("webhook refused")
            else:
                self.require(False, Promise.WEBHOOK, f"{name} took a wrong signature")
        for number, mark in enumerate(marks, 1):
            await self._deliver(token, mark)
            await self.clients.think()
            if self.chance(0.5):
                self.count("redelivery")
                await self._deliver(token, self.rng.choice(marks[:number]))

    async def _deliver(self, token, mark):
        await insist(self.runtime.deliver_webhook, SENDER, token, mark, delivery_id=mark)
