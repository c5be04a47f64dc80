"""All that happened in one simulation, in order, and the first promise that it broke."""

import hashlib
from dataclasses import dataclass
from enum import Enum

from tests.simulation.loop import PROCESS


class Promise(Enum):
    STORED = "guarantee 1, acknowledged means stored"
    ONCE = "guarantee 2, a call whose result is stored never runs again"
    NEVER = "guarantee 3, a never call starts at most once"
    SAFE = "guarantee 4, a safe call runs again with the same key"
    ONE_WRITER = "guarantee 5, one writer"
    NOT_STRANDED = "guarantee 6, nothing is stranded"
    REPLAY = "guarantee 7, replay sees what the first execution saw"
    FREE_WAITING = "guarantee 8, waiting is free"
    FORKS = "guarantee 9, a fork sees its parent's past only"
    RUNNING = "guarantee 10, no more is running than a limit allows"
    RATE = "guarantee 10, no window holds more than its cap"
    BUDGET = "guarantee 10, a budget is exceeded by one call at most"
    SHARE_FREED = "guarantee 10, a dead worker's share frees itself"
    FAIRNESS = "guarantee 11, a backlog does not starve another tenant"
    POISON = "guarantee 11, a run that kills its worker is blocked alone"
    ERASURE = "guarantee 11, an erasure takes one tenant and no other"
    PRIORITY = "a higher priority goes first"
    CHEAP_QUEUE = "waiting for a limit takes no slot and no claims, and can be cancelled"
    EMPTY_LEDGER = "no ticket outlives its work"
    SINGLETON = "a singleton key has one open run"
    DEBOUNCE = "no debounced trigger is lost"
    TRANSCRIPT = "a transcript is always valid"
    STREAM = "a stream ends with the logged text"
    APPROVAL = "what was approved is what runs"
    PROJECTION = "a projection gets each event, in order"
    CHILD = "a call of a workflow or an agent has one child, and gets its result"
    HANDOFF = "after a handoff, the new agent answers"
    PREDICATE = "a call skips approval only if its predicate returns False"
    CONTEXT = "a call sees the context of its own message"
    CARRIED = "a call sees the variables that its own message carried"
    MEMORY = "a note is kept, once, for its own tenant"
    FALLBACK = "a turn starts with the first model, and stays with the one that answers"
    BRANCH = "an edit replaces a turn and all that follows it, once"
    WEBHOOK = "a webhook takes each signed delivery once"
    CLASSES = "a replayed value has the classes that it had"
    SHARED_LOG = "each position of a shared log has one entry, which its writer knows of"
    DAMAGE = "a damaged payload gives no wrong value"
    DAMAGE_FOUND = "find_damage names the damaged runs, and no others"
    KEPT = "retention deletes nothing that is open or young"
    MESSAGE_KEPT = "retention loses no acknowledged message"
    PRUNED = "retention deletes what is closed and old"
    UNBLOCKED = "a blocked run ends soon if any worker can replay it"
    NEW_CAP = "a changed limit applies at once, to what was counted before"
    CLOCKS = "a workflow's time never goes back, and its sleep is short by the skew at most"
    ATTACHMENT = "a model is given each file as it was sent"
    OUTPUT = "a turn's output is the first reply that fits, within two corrections"
    SECRET = "with keys, storage holds no plain text"
    SPANS = "each attempt that runs has one span, in the trace of its turn"
    METRICS = "the metrics count each model call that ended, once"
    TICKS = "each tick of a schedule fires once"
    ONE_WORLD = "a run is never live in two Worlds"
    MOVED = "a moved run brings its messages, its wake-up and its sub-tasks"
    NO_ERRORS = "faults cause no unexpected error"


@dataclass(frozen=True)
class Violation:
    promise: Promise
    detail: str

    def __str__(self):
        return f"{self.promise.value}: {self.detail}"


class Trace:
    def __init__(self, loop):
        self.violation = None
        self.is_closed = False
        self._loop = loop
        self._entries = []

    def note(self, *what, who=None):
        """`what` is formatted only if the trace is read, so it must not change."""
        if not self.is_closed:
            self._entries.append((self._loop.now, (who or PROCESS.get() or self).name, what))

    def require(self, holds, promise, detail):
        if not holds and not self.is_closed:
            self.violation = Violation(promise, detail)
            self.note("VIOLATED", self.violation)
            self.is_closed = True

    def fail(self, promise, detail):
        self.require(False, promise, detail)

    name = "-"

    def lines(self):
        return [f"{at:13.6f} {who:9} {' '.join(map(str, what))}" for at, who, what in self._entries]

    def digest(self):
        return hashlib.sha256("\n".join(self.lines()).encode()).hexdigest()[:16]
