"""Each worker's clock is ahead of storage's or behind it, by up to several leases."""

from collections import Counter, defaultdict

from harness import Limit, current_call, now, sleep, step, workflow
from harness.log.events import Started
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.story import Story, story
from tests.simulation.trace import Promise

CAP, WINDOW = 2, 1.0
NAP = 1.5
ROUNDS = 3
MAX_CLAIMS = 40
"""Each fault and each wait costs a claim or two. A loop of claims costs hundreds."""


@step(replay="safe", limits=[Limit(starts=CAP, per=WINDOW)])
async def punch(round: int, time: float) -> str:
    story().note_punch(current_call().run_id, round, time)
    return await outside().act(f"punch {round}", "safe")


@step
async def clock_out() -> str:
    return await outside().act("clock out", "never")


@workflow
async def shift() -> None:
    for round in range(ROUNDS):
        await punch(round, now().timestamp())
        if round == 0:
            await sleep(NAP)
    await clock_out()


class Skew(Story):
    served = (shift,)

    def __init__(self, *parts):
        super().__init__(*parts)
        self._most = self.rng.choice([0.2, 0.2, 5])
        """The seconds by which a worker's clock can be wrong."""

    def worker_options(self):
        skew = self._most * self.rng.choice([-1, 1, self.rng.uniform(-1, 1)])
        self.outside.trace.note("The next worker's clock is off by", skew)
        return {"clock": lambda: self.loop.clock() + skew}

    def begin(self):
        self.storage.has_limits = True
        self._starts = []
        self._punches = defaultdict(dict)
        """By run and round: the true time of the first attempt, and the workflow's own time."""
        for number in range(4):
            self.clients.spawn(f"shift-{number}", self._start)

    async def _start(self, id):
        await insist(self.runtime.start, shift, id=id)
        self.clients.acknowledge(id, Started)

    def note_punch(self, id, round, time):
        lease = self.storage.lease_of(id)
        if lease is not None and lease[0] is self.loop.process:
            self._check_rate()
        punches = self._punches[id]
        punches.setdefault(round, (self.loop.now, time))
        if round == 0:
            return
        true_before, time_before = punches[round - 1]
        detail = f"the time of {id} went back by {time_before - time:.3f} s"
        self.require(time >= time_before, Promise.CLOCKS, detail)
        if round == 1:
            slept = self.loop.now - true_before
            is_enough = slept > NAP - 2 * self._most - 0.002 and time > time_before + NAP - 0.002
            detail = f"{id} slept for {slept:.3f} s, and by its own time {time - time_before:.3f} s"
            self.require(is_enough, Promise.CLOCKS, detail)

    def _check_rate(self):
        self._starts.append(self.loop.now)
        recent = sum(at > self.loop.now - WINDOW for at in self._starts)
        if recent == CAP:
            self.count("starts reached")
        self.require(recent <= CAP, Promise.RATE, f"{recent} steps started within {WINDOW} s")

    async def audit(self):
        await super().audit()
        claims = Counter(id for id, _ in self.storage.leased_to if id.startswith("shift"))
        [(id, most)] = claims.most_common(1)
        self.require(most <= MAX_CLAIMS, Promise.FREE_WAITING, f"{id} was claimed {most} times")
