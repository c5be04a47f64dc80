"""Schedules tick through the faults, on a night when the clocks of Oslo change."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

from harness import Agent, Schedule, current_call, step, workflow
from harness.models import ModelResponse, Text, Usage
from tests.simulation.app import outside
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise

ZONE = "Europe/Oslo"
SECONDS = ["00", "02", "04"]


@dataclass(frozen=True)
class Night:
    """Two full hours in UTC, and when a schedule for just after two o'clock is due in them."""

    day: str
    hours: tuple[str, str]
    two_o_clock: list[str]

    def time(self, hour):
        return datetime.fromisoformat(f"{self.day}T{hour}:00:00Z").timestamp()


NIGHTS = {
    "skipped": Night("2027-03-28", ("01", "02"), ["01:00:00"]),
    "repeated": Night("2027-10-31", ("00", "01"), ["00:00:00", "00:00:02", "00:00:04"]),
}


@step(replay="safe")
async def chime() -> str:
    story().note_tick(current_call().run_id)
    return await outside().act("chime", "safe")


@workflow
async def bell() -> None:
    await chime()


class Watchman:
    name = "watchman"

    async def respond(self, request, on_text):
        story().heard = sum(message.role == "user" for message in request.messages)
        value = await outside().act(current_call()._call.id, "safe")
        return ModelResponse((Text(value),), Usage(1, 1))


watchman = Agent("watchman", model=Watchman())
SCHEDULES = (
    Schedule("fixed", "0,2,4 0 2 * * *", bell, timezone=ZONE, catch_up=True),
    Schedule("hourly", "0,2,4 0 * * * *", bell, timezone=ZONE, catch_up=True),
    Schedule("all", "0,2,4 0 * * * *", watchman, "Well?", session="watch", catch_up=True),
    Schedule("latest", "0,2,4 0 * * * *", bell),
)


class Schedules(Story):
    served = (bell, watchman, *SCHEDULES)

    async def play(self):
        self.heard = 0
        self._fired = set()
        kind = self.rng.choice(list(NIGHTS))
        self.count(f"{kind} hour")
        self._night = NIGHTS[kind]
        first_hour = self._night.time(self._night.hours[0])
        await self._sleep_until(first_hour - 300)
        with self.cluster.truce():
            self.cluster.start()
            await self.until_no(self._unregistered, Promise.NOT_STRANDED)
        self.cluster.kill_all()
        await self._sleep_until(first_hour - 0.5)
        await super().play()

    def begin(self):
        """The schedules need no client."""

    async def _sleep_until(self, time):
        await asyncio.sleep(time - self.loop.clock())

    def _unregistered(self):
        waiting = {run.id for run in self.storage.runs() if run.status == "waiting"}
        return [f"{each.name} is not set" for each in SCHEDULES if each.stored_name not in waiting]

    def note_tick(self, id):
        self._fired.add(id)
        name, _, tick = id.partition("@")
        is_due = id in self._ids(name, self._ticks(*self._night.hours))
        is_due = is_due and datetime.fromisoformat(tick).timestamp() <= self.loop.clock()
        self.require(is_due, Promise.TICKS, f"{id} runs, and is not due")

    def is_open(self, run):
        if run.id.startswith("schedule:"):
            return run.held or run.due_at < (self.loop.clock() + 60) * 1000
        return super().is_open(run)

    async def calm(self):
        """The ticks of the second hour pass while no worker runs."""
        await super().calm()
        self.cluster.kill_all()
        await self._sleep_until(self._night.time(self._night.hours[1]) + 30)
        self.cluster.start_spare()
        await super().calm()

    def _ticks(self, *hours):
        return [f"{hour}:00:{second}" for hour in hours for second in SECONDS]

    def _ids(self, name, ticks):
        return {f"{name}@{self._night.day}T{tick}Z" for tick in ticks}

    async def audit(self):
        await super().audit()
        first, second = self._night.hours
        due = self._ids("fixed", self._night.two_o_clock)
        due |= self._ids("hourly", self._ticks(first, second))
        due |= self._ids("latest", [self._ticks(first)[-1], self._ticks(second)[-1]])
        # Whether these were missed depends on the faults.
        optional = self._ids("latest", self._ticks(first)[:-1])
        wrong = sorted((self._fired - optional) ^ due)
        self.require(not wrong, Promise.TICKS, f"{wrong} fired and were not due, or the reverse")
        detail = f"the session got {self.heard} messages"
        self.require(self.heard == 2 * len(SECONDS), Promise.TICKS, detail)
