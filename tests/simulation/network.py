"""Each process's own faulty connection to the one store."""

from collections import Counter
from contextvars import Context
from functools import partial

from backends.store_world import StoreWorld
from tests.simulation.storage import LEASE
from world import Unavailable

WRITES = frozenset({"create", "append", "write", "send", "release", "drop_stream"})


class Network:
    def __init__(self, loop, trace, storage, rng):
        self.loop = loop
        self.trace = trace
        self.storage = storage
        self.rng = rng
        self.faults = Counter()
        self.fault_rate = rng.choice([0, 0.01, 0.04, 0.1])
        self.hint_loss = rng.choice([0, 0.3, 1])
        """It stays when the faults stop, as polling alone must be correct."""
        self.latency = rng.choice([0.001, 0.01])
        self.down_until = {}
        """By process, or for all under None."""
        self.on_write = lambda process, operation: None
        """Called once a write has landed, and also before a message leaves."""
        self.worlds = {}
        self._context = Context()

    def connect(self, process):
        world = self.worlds[process] = _World(self, process)
        return world

    def count(self, fault, *what, who=None):
        self.faults[fault] += 1
        self.trace.note("FAULT", fault, *what, who=who)

    def later(self, delay, callback, *args):
        """Outside any process, so a pause does not hold it up."""
        self.loop.call_later(delay, callback, *args, context=self._context)

    def hint(self, topic):
        for process, world in self.worlds.items():
            if not process.is_dead and topic in world.hints.topics():
                if self.rng.random() < self.hint_loss:
                    self.faults["dropped hint"] += 1
                else:
                    self.loop.call_later(
                        self._hop(), world.hints.publish, topic, context=process.context
                    )

    async def request(self, process, operation, *args):
        reply, there, back, fault = self.loop.create_future(), self._hop(), self._hop(), None
        if operation == "send":
            self.on_write(process, operation)
        if self.loop.now < max(self.down_until.get(process, 0), self.down_until.get(None, 0)):
            self.later(there, _settle, reply, Unavailable("Storage is down."))
            return await reply
        if self.rng.random() < self.fault_rate * (2 if operation in WRITES else 1):
            fault = self.rng.choice(
                ["lost request", "lost reply", "slow request", "slow reply", "late request"]
            )
            self.count(fault, operation, who=process)
            delay = self.rng.choice([0.05, 0.3, 1.5 * LEASE]) * self.rng.uniform(0.5, 1)
            there += delay * (fault in ("slow request", "late request"))
            back += delay * (fault == "slow reply")
        if fault in ("lost request", "late request"):
            # A late request lands after its sender has given up on it, and maybe after the repeat.
            self.later(self._hop(), _settle, reply, Unavailable("The request timed out."))
        if fault != "lost request":
            self.later(
                there, self._land, process, operation, args, reply, back, fault == "lost reply"
            )
        return await reply

    def _land(self, process, operation, args, reply, back, is_lost):
        if not process.is_dead:
            outcome = self.storage.serve(process, operation, args)
            self.later(
                back, _settle, reply, Unavailable("The connection was cut.") if is_lost else outcome
            )
            if operation in WRITES:
                self.on_write(process, operation)

    def _hop(self):
        return self.latency * (0.1 + 0.9 * self.rng.random())


def _settle(reply, outcome):
    if not reply.done():
        (reply.set_exception if isinstance(outcome, Exception) else reply.set_result)(outcome)


class _Connection:
    """A `Store` whose every operation is a request over the network."""

    persistent = True
    location = "simulation"

    def __init__(self, network, process):
        self._request = partial(network.request, process)

    async def open(self, namespace, hints):
        pass

    async def close(self):
        pass

    def __getattr__(self, operation):
        return partial(self._request, operation)


class _World(StoreWorld):
    def __init__(self, network, process):
        super().__init__(_Connection(network, process), "simulation")
        self._network = network

    def publish(self, topics):
        for topic in topics:
            self._network.hint(topic)
