"""The world outside the log: a record of every effect, and the checks that each must pass as it
starts.
"""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from harness import NotRun, Ran, Unknown, current_call
from harness.log.events import Intent, Result
from tests.simulation.limits import Meters
from tests.simulation.loop import PROCESS
from tests.simulation.storage import LEASE, is_final, marks_in
from tests.simulation.trace import Promise


@dataclass
class Effects:
    """What one call has done, over all its attempts."""

    run: str
    call: str
    replay: str
    key: str
    attempts: list[int] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    """One for each time that it took effect."""


class Outside:
    def __init__(self, loop, trace, storage, rng, may_have_limits):
        self.has_limits = storage.has_limits = may_have_limits and rng.random() < 0.65
        self.meters = Meters(loop, trace, storage, self.has_limits)
        self.began = {}
        """When each run's first body started."""
        self.cancelled = set()
        self.trace = trace
        self.storage = storage
        self.rng = rng
        self.calls = {}
        """By run and by the application's own name for the call, which owes nothing to the engine.
        """
        self.origins = {}
        """The run that each mark was made in or for."""
        self.views = defaultdict(list)
        """All that a workflow had seen, at each of its effects."""
        self.approved = set()
        self.projected = defaultdict(dict)
        self.booked = {}
        """The seq that each command to the shared ledger was said to have."""
        self.repeats = Counter()
        """How often a command may count beyond once: a workflow's fork repeats what had no result.
        """
        self.on_effect = lambda process: None
        self.on_approval = lambda request: None
        self.on_poison = lambda: None
        self.story = None
        """The story that is played, with the part of the record that only it keeps."""
        self._loop = loop
        self._keys = {}
        self._barred = Counter()

    def mark(self, origin=None):
        self.origins[mark := f"<{len(self.origins)}>"] = origin
        return mark

    def begin(self, name, replay):
        """Note that a body starts."""
        current, process, require = current_call(), PROCESS.get(), self.trace.require
        run, call, key = current.run_id, current._call.id, current.idempotency_key
        self.trace.note("starts", run, name, "attempt", current.attempt, "key", key)
        effects = self.calls.setdefault((run, name), Effects(run, call, replay, key))
        what = f"{name} of {run}"
        own = [
            record
            for record in self.storage.logs[run]
            if getattr(record, "call", None) == effects.call
        ]
        require(
            not any(map(is_final, own)), Promise.ONCE, f"{what} starts though its outcome is stored"
        )
        inherited = (
            record
            for above, seq in self.storage.ancestors(run)
            for record in self.storage.logs[above][:seq]
        )
        is_known = any(isinstance(record, Result) and record.call == call for record in inherited)
        require(not is_known, Promise.ONCE, f"{what} starts though it inherits a result")
        if replay == "never":
            is_first = all(attempt <= self._barred[key] for attempt in effects.attempts)
            require(is_first, Promise.NEVER, f"{what} starts a second time")
            has_intent = any(
                isinstance(record, Intent) and record.attempt == current.attempt for record in own
            )
            require(has_intent, Promise.NEVER, f"{what} starts before its intent is stored")
        require(
            key == effects.key, Promise.SAFE, f"{what} has another key on attempt {current.attempt}"
        )
        require(
            self._keys.setdefault(key, effects) is effects,
            Promise.SAFE,
            f"{what} has the key of another call",
        )
        holder, _ = self.storage.holders.get(run, (None, 0))
        require(
            holder is process,
            Promise.ONE_WRITER,
            f"{what} starts on {process.name}, which has lost the run",
        )
        self.began.setdefault(run, self._loop.now)
        effects.attempts.append(current.attempt)
        self.on_effect(process)
        return effects

    async def act(self, name, replay, seconds=None):
        """A whole body: it takes time before its effect and after it.

        Returns a value that no other gives.
        """
        with self.meters.body():
            effects, current = self.begin(name, replay), current_call()
            await self.take_time(seconds)
            if current.attempt <= self._barred[effects.key]:
                raise ConnectionError("The service has barred this attempt.")
            value = self.finish(effects)
            if seconds is None:
                await self.take_time()
            return value

    def finish(self, effects):
        effects.values.append(value := self.mark(effects.run))
        self.trace.note("effect", effects.run, value)
        self.on_effect(PROCESS.get())
        return value

    async def take_time(self, seconds=None):
        if seconds is None:
            seconds = self.rng.random() * (1.5 * LEASE if self.rng.random() < 0.02 else 0.1)
        await asyncio.sleep(seconds)

    async def verify(self, name):
        current = current_call()
        await self.take_time()
        effects = self.calls.get((current.run_id, name))
        if self.rng.random() < 0.2:
            return Unknown()
        if effects and effects.values:
            return Ran(effects.values[0])
        self._barred[current.idempotency_key] = max(
            self._barred[current.idempotency_key], current.attempt
        )
        return NotRun()

    def check_sight(self, run, text, what):
        """A fork may see only what its ancestors' logs held when it was forked."""
        for above, seq in self.storage.ancestors(run):
            for mark in marks_in(text):
                if (
                    self.origins[mark] == above
                    and self.storage.marks[above].get(mark, seq + 1) > seq
                ):
                    self.trace.fail(
                        Promise.FORKS,
                        f"{what} of {run} has {mark}, which {above} had not at seq {seq}",
                    )
