"""The memory store, watched: who was given each lease, what each log holds, and how long due runs
wait.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace

from backends.memory import MemoryStore
from harness.flow.ledger import Ledger
from harness.log.encoding import decode
from harness.log.envelope import unseal
from harness.log.events import Blocked, Claimed, Debounced, Failure, Outcome
from harness.runs.labels import CULPRIT
from harness.runs.ledger_run import LEDGER_ID
from harness.runs.lifecycle import DATA
from tests.simulation.loop import EPOCH
from tests.simulation.trace import Promise
from world import WorldError

LEASE = 2.0
POLL = 0.5
ROUND_TRIPS = 0.1
"""What a few requests take on a sound network."""

_UNLIMITED = ("entity:ledger", "agent:keeper", "workflow:vigil", "workflow:nap", "workflow:solo")

POISON = "poison"
"""The id of the run that kills its workers."""

marks_in = re.compile(r"<\d+>").findall
"""Each input and each value is marked with a number of its own, by which it is followed through
logs.
"""


def is_final(record):
    return isinstance(record, Outcome) and not (
        isinstance(record, Failure) and record.retry_at is not None
    )


class Storage:
    """Runs are named by id here: the simulation never uses one twice."""

    def __init__(self, loop, trace):
        self.logs = defaultdict(list)
        self.marks = defaultdict(dict)
        """The seq at which each mark first appears in each log."""
        self.holders = {}
        """The process and token of each run's latest lease, until it is released."""
        self.spare_since = math.inf
        """Since when a sound worker has had free slots."""
        self.is_spare_closed = lambda: False
        """Whether that worker is kept empty for the trial of a suspect."""
        self.may_block = self.has_limits = self.has_poison = False
        self.claimed_as = {}
        """The status that each run had when it was last claimed."""
        self.leased_to = {}
        """The process that got each lease, by run and token."""
        self.deleted = []
        self.on_create = lambda run: None
        self.on_request = lambda operation, args: None
        """Called just before a request is carried out."""
        self.blockable = set()
        """The runs that have a reason to be blocked."""
        self.unlock = lambda payload: payload
        """Decrypts a payload, in a story that has keys."""
        self._ids = {}
        self._unlogged = defaultdict(dict)
        """Each run's messages by position, until they are acknowledged."""
        self._loop = loop
        self._trace = trace
        self._store = MemoryStore(loop.clock)

    def run(self, id):
        return self._store._by_id[id].run

    def runs(self):
        return [stored.run for id, stored in self._store._by_id.items() if id != LEDGER_ID]

    def stored(self, id):
        """The store's own events and inbox of a run, for a story to damage."""
        return self._store._by_id[id]

    def all_stored(self):
        """The same of every run, with those that are deleted and kept for their forks."""
        return list(self._store._by_uid.values())

    def id_of(self, uid):
        return self._ids[uid]

    def uids_of(self, id):
        return [uid for uid, each in self._ids.items() if each == id]

    def lease_of(self, id):
        """The process and token of the lease that stands, if one does."""
        return self.holders.get(id) if id in self._store._by_id else None

    def ledger_stream(self):
        """The number of the stream that holds the ledger of limits, or 0."""
        streams = self.run(LEDGER_ID).streams if LEDGER_ID in self._store._by_id else ()
        return max((int(name.partition(":")[2]) for name in streams), default=0)

    def tickets(self):
        ledger = Ledger()
        if number := self.ledger_stream():
            read = (self.run(LEDGER_ID).uid, f"ledger:{number}", 0, 10**6)
            for chunk in self.serve(None, "read_stream", read).chunks:
                ledger.apply(unseal(chunk.payload))
        return list(ledger.tickets.values())

    def mail(self, id):
        """What is in the inbox and not acknowledged."""
        return list(self._unlogged[id].values())

    def ancestors(self, id):
        run = self.run(id)
        while (parent := run.parent) is not None:
            run = self._store._by_uid[parent.uid].run
            yield run.id, parent.seq

    def history(self, id):
        """The records that it inherits, and then its own."""
        past = [
            record
            for above, seq in reversed(list(self.ancestors(id)))
            for record in self.logs[above][:seq]
        ]
        return past + self.logs[id]

    def serve(self, process, operation, args):
        """Carry out one request at once, and return its reply or its refusal."""
        if self.spare_since < self._loop.now and self.is_spare_closed():
            self.spare_since = self._loop.now
        self.on_request(operation, args)
        due = {run.id: run.due_at for run in self.runs()} if operation == "claim" else None
        try:
            getattr(self._store, operation)(*args).send(None)
        except StopIteration as done:
            reply = done.value
        except WorldError as refusal:
            return refusal
        match operation:
            case "create":
                for created in reply:
                    if not isinstance(created, WorldError) and created.new:
                        self._ids[created.run.uid] = created.run.id
                        self.on_create(created.run)
                        self._trace.note(
                            "creates", created.run.id, *self.ancestors(created.run.id), who=process
                        )
                        if created.run.inbox_length:
                            self._received(process, created.run.uid, 1)
                        if created.lease is not None:
                            self._leased(process, created.run)
            case "claim":
                for claim in reply:
                    self._leased(process, claim.run)
                    self._check_delay(claim.run.id, due[claim.run.id])
            case "claim_run" if reply is not None:
                self._leased(process, reply.run)
            case "renew":
                for lease, length in zip(args[0], reply, strict=True):
                    if length is not None:
                        self._check_length(self._accepted(process, lease, "renewal"))
            case "append":
                for batch, refusal in zip(args[0], reply, strict=True):
                    if refusal is None:
                        self._appended(process, batch)
            case "write":
                for write, refusal in zip(args[0], reply, strict=True):
                    if refusal is None:
                        id = self._accepted(process, write.lease, "chunk")
                        self._trace.note("streams", id, *write.payloads, who=process)
            case "drop_stream":
                self._trace.note(
                    "drops a stream of", self._accepted(process, args[0], "drop"), who=process
                )
            case "release":
                self._released(process, self._accepted(process, args[0], "release"))
            case "delete":
                self.deleted.append(self.id_of(args[0]))
                self._trace.note("deletes", self.id_of(args[0]), who=process)
            case "send" if self.id_of(args[0]) != LEDGER_ID:
                self._received(process, args[0], reply.position)
        return reply

    def _received(self, process, uid, position):
        stored = self._store._by_uid[uid]
        payload = stored.inbox[position - 1].payload
        if stored.run.definition.startswith(f"{DATA}:"):
            self._trace.note("adds entry", position, "to", stored.run.id, who=process)
        # The copy of a message that was acknowledged before a move is empty.
        elif payload and position not in self._unlogged[stored.run.id]:
            self._unlogged[self.id_of(uid)][position] = record = decode(self.unlock(payload))
            self._trace.note("sends", self.id_of(uid), position, record, who=process)

    def _leased(self, process, run):
        self.holders[run.id] = process, run.token
        self.leased_to[run.id, run.token] = process
        self.claimed_as[run.id] = run.status
        self._trace.note("claims", run.id, "with token", run.token, who=process)

    def _released(self, process, id):
        self.holders.pop(id, None)
        run = self.run(id)
        self._trace.note(
            "releases", id, run.status, "due", run.due_at and run.due_at - EPOCH * 1000, who=process
        )

    def _accepted(self, process, lease, what):
        id = self.id_of(lease.uid)
        if self.holders.get(id) != (process, lease.token):
            self._trace.fail(
                Promise.ONE_WRITER, f"{id} took a {what} of {process.name}, whose lease had ended"
            )
        return id

    def _appended(self, process, batch):
        id = self._accepted(process, batch.lease, "batch")
        log = self.logs[id]
        for payload in map(self.unlock, batch.payloads):
            record = decode(payload)
            # It names the real host and pid.
            log.append(
                record := replace(record, worker="") if isinstance(record, Claimed) else record
            )
            self._trace.note("appends", id, len(log), record, who=process)
            for mark in marks_in(payload.decode("latin-1")):
                self.marks[id].setdefault(mark, len(log))
            is_excused = self.may_block or id == POISON or id in self.blockable
            if isinstance(record, Blocked) and not is_excused:
                promise = Promise.POISON if CULPRIT in self.run(id).labels else Promise.REPLAY
                self._trace.fail(
                    promise, f"{id} is blocked for no fault of its own. {record.reason}"
                )
        for position in [each for each in self._unlogged[id] if each <= (batch.acknowledge or 0)]:
            sent = self._unlogged[id].pop(position)
            triggers = [record for record in log if isinstance(record, Debounced)]
            if triggers and position == 1:
                sent = replace(sent, arguments=triggers[-1].arguments)
            is_logged = any(replace(record, at=sent.at) == sent for record in log[batch.after :])
            self._trace.require(
                is_logged, Promise.STORED, f"message {position} left the inbox of {id}, unlogged"
            )
        if batch.release is not None:
            self._released(process, id)

    def _check_length(self, id):
        left = self.run(id).due_at / 1000 - self._loop.clock()
        self._trace.require(
            left <= LEASE + 0.001, Promise.NOT_STRANDED, f"{id} is leased for {left:.1f} s"
        )

    def _check_delay(self, id, due_at):
        self._check_length(id)
        waited = self._loop.now - max(due_at / 1000 - EPOCH, self.spare_since)
        detail = f"{id} was due for {waited:.2f} s while a worker had free slots"
        bound = POLL + ROUND_TRIPS
        if self.has_limits:
            # The worker claims no more limited runs while it waits for a dead worker's lock.
            bound += ROUND_TRIPS + LEASE / 2 * (self.run(id).definition not in _UNLIMITED)
        self._trace.require(waited <= bound, Promise.NOT_STRANDED, detail)
