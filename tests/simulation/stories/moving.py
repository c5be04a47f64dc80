"""Runs move to a second World in mid-work, by a command that is killed and run again.

Each World has its own faulty network and its own workers. People go on writing to the old one.
"""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from functools import cache

from harness import Agent, Limit, current_call, sleep, step, subtask, workflow
from harness.models import ModelResponse, Text, ToolCall, Usage
from harness.runs.lifecycle import COPYING, MOVED
from harness.transfer import IntoWorld, Report, move_runs
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.cluster import Cluster
from tests.simulation.loop import Process
from tests.simulation.network import Network
from tests.simulation.outside import Outside
from tests.simulation.storage import Storage, marks_in
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise
from world import NotFound, Unavailable

PARCELS = ["parcel-0", "parcel-1"]


@step
async def ship(leg: int) -> None:
    story().note_shipment(current_call().run_id, leg)
    await outside().take_time()


@step(replay="safe")
async def arrive() -> None:
    story().arrived.add(current_call().run_id)


@cache
def parcel(cap):
    @workflow(name="parcel", limits=[Limit(starts=cap, per=86_400)])
    async def run() -> None:
        for leg in range(2):
            with suppress(Exception):
                await ship(leg)
            await sleep(3)
        await arrive()

    return run


class Clerk:
    """It gives its first message to a sub-task."""

    name = "clerk"

    async def respond(self, request, on_text):
        id, last = current_call().run_id, request.messages[-1]
        said = [each.text for each in request.messages if each.role == "user"]
        story().heard[id] = marks_in(" ".join(said))
        await outside().take_time()
        if id == "desk" and len(request.messages) == 1:
            tasks = json.dumps({"tasks": ["Look it up."], "fork": story().chance(0.5)})
            return ModelResponse((ToolCall("call", "subtask", tasks),), Usage(1, 1))
        if id != "desk":
            await asyncio.sleep(story().rng.random() * 4)
        for result in last.tool_results:
            story().require("Found." in result.content, Promise.MOVED, f"it is told {result}")
        return ModelResponse((Text("Found."),), Usage(1, 1))


clerk = Agent("clerk", model=Clerk(), tools=[subtask])


class Moving(Story):
    served = (clerk, parcel(1))
    """The cap keeps one parcel waiting in a queue of the old World's ledger."""

    def begin(self):
        self.storage.has_limits = True
        self.arrived = set()
        self.heard = {}
        self._shipments = Counter()
        self._sent = []
        self._build_the_target()
        for id in PARCELS:
            self.clients.spawn(id, self._start)
        self.clients.spawn("desk", self._open_the_desk)

    def _build_the_target(self):
        trace = self.outside.trace
        self._target = Storage(self.loop, trace)
        self._target.has_limits = True
        self._networks = self.cluster.network, Network(self.loop, trace, self._target, self.rng)
        self._networks[1].faults = self._networks[0].faults
        beyond = Outside(self.loop, trace, self._target, self.rng, may_have_limits=False)
        beyond.story = self
        self._target_cluster = Cluster(self._networks[1], beyond, _AfterTheMove)
        self.storage.on_request = self._target.on_request = self._check_one_world

    async def _start(self, id):
        await insist(self.runtime.start, "parcel", id=id)

    async def _open_the_desk(self, id):
        self._desk = await insist(self.runtime.session, clerk, id=id)
        await self._write(id)

    async def _write(self, id):
        mark = self.outside.mark(id)
        self._sent.append(mark)
        try:
            await insist(self._desk.send, mark, key=mark)
        except NotFound:
            # The message is stored all the same, and the next copy forwards it.
            self.count("late message")

    async def _write_during_the_move(self, id):
        for _ in range(2):
            await self._write(id)
            await self.clients.think()

    def note_shipment(self, id, leg):
        self._shipments[id, leg] += 1
        self.require(self._shipments[id, leg] == 1, Promise.NEVER, f"{id} ships leg {leg} again")

    def _check_one_world(self, operation, args):
        both = _live(self.storage) & _live(self._target)
        self.require(not both, Promise.ONE_WORLD, f"{sorted(both)} are live in both")

    async def play(self):
        async with self.runtime:
            self.cluster.start()
            self.cluster.start()
            self.begin()
            await self.cluster.storm(self.rng.uniform(0.5, 3))
            self.cluster.kill_all()
            await self.until_no(self.waiting_clients, Promise.NOT_STRANDED)

            self.outside.trace.note("The move begins.")
            self._networks[0].fault_rate = self._networks[1].fault_rate
            self.clients.spawn("desk", self._write_during_the_move)
            await self._move()
            self._target_cluster.start()
            self._target_cluster.start()
            await self._target_cluster.storm(self.rng.uniform(0.5, 3))

            self.outside.trace.note("The faults stop.")
            self._networks[0].fault_rate = 0
            self._target_cluster.start_spare()
            await self.until_no(self.waiting_clients, Promise.NOT_STRANDED)
            await self._move()
            await self.until_no(self.unfinished, Promise.MOVED)
            self._target_cluster.kill_all()

    async def _move(self):
        """Run the command until it ends with no refusal. Its first tries may be killed."""
        # Naming a session takes its sub-tasks along.
        ids = self.rng.choice([[], ["desk", *PARCELS]])
        for tries in range(20):
            mover, report = Process(self.loop, "mover"), Report()
            task = mover.spawn(self._copy(mover, ids, report))
            lifetime = None
            if tries < 3:
                lifetime = self.rng.random() * self.rng.choice([0.05, 0.5, 2])
            await asyncio.wait([task], timeout=lifetime)
            mover.is_dead = True
            if not task.done():
                self.cluster.count("mover killed")
            elif task.result() and not report.refused:
                return
            await asyncio.sleep(0.5)
        self.require(False, Promise.MOVED, f"the move still refuses {report.refused}")

    async def _copy(self, mover, ids, report):
        source, target = (network.connect(mover) for network in self._networks)
        try:
            async with source, target:
                await move_runs(source, IntoWorld(target), ids, report)
        except Unavailable:
            return False
        return True

    def unfinished(self):
        found = [f"{id} is still in the old World" for id in sorted(_live(self.storage))]
        found += [f"{run.id} is {run.status}" for run in self._target.runs() if self.is_open(run)]
        found += [f"{id} has not arrived" for id in PARCELS if id not in self.arrived]
        if self.heard.get("desk") != self._sent:
            found.append(f"the desk has heard {self.heard.get('desk')} of {self._sent}")
        return found


class _AfterTheMove(Story):
    """What the workers of the new World serve."""

    served = (clerk, parcel(100))


def _live(storage):
    return {run.id for run in storage.runs() if not run.definition.startswith((MOVED, COPYING))}
