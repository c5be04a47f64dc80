"""A workflow's owner and children, as a fold of its records.

The fold needs none of the workflow's code, so it serves a blocked run too.
"""

import asyncio

from harness.engine.journal import Journal
from harness.log.events import (
    CancelRequested,
    ContinuedAsNew,
    Finished,
    ForkPoint,
    Intent,
    Record,
    Replied,
    Result,
    Retried,
    Started,
)
from harness.models.messages import Usage, stored_usage
from harness.runs.delivery import Address, cancel_child, send_reply
from harness.runs.labels import child_id, owned_by
from harness.runs.lifecycle import Status, is_open

_LEFT_WITH_PARENT = (
    "It belongs to the run that this one was forked from. Fork before it was started, or after it "
    "ended."
)


class Relations:
    """Who waits for one workflow's result, which children it has, and what they have replied."""

    def __init__(self) -> None:
        self.reply_to: list[object] | None = None
        """The stored address of its owner."""
        self.depth = 0
        self.retries = 0
        self.replies: dict[str, Replied] = {}
        """The replies of children and entities, by the id of the call that asked for each."""
        self._seed = ""
        self._usage: dict[str, Usage] = {}
        self._children: dict[str, str | None] = {}
        """The id that each `spawn` gave its child, if it gave one, by the id of the call."""
        self._has_earlier_children = False
        self._messages: dict[str, bool] = {}
        """Whether each call to another run has its result."""
        self._is_cancelled = False

    @property
    def usage(self) -> dict[str, int]:
        """The tokens of the children that have replied."""
        return stored_usage(sum(self._usage.values(), Usage()))

    def apply(self, record: Record) -> None:
        if type(record) is Intent:
            if record.kind == "message":
                self._messages.setdefault(record.call, False)
                if record.name == "spawn":
                    self._children.setdefault(record.call, (record.arguments or {}).get("id"))
        elif type(record) is Result:
            if record.call in self._messages:
                self._messages[record.call] = True
        elif isinstance(record, Replied):
            self.replies.setdefault(record.token, record)
            self._usage[record.token] = Usage(**record.usage or {})
        elif isinstance(record, Retried):
            self.retries += 1
        elif isinstance(record, Started | ContinuedAsNew):
            self._start(record)
        elif isinstance(record, CancelRequested):
            self._is_cancelled = True
        elif isinstance(record, ForkPoint):
            self._leave_parent()

    def _start(self, record: Started | ContinuedAsNew) -> None:
        self._seed = record.seed
        self.reply_to = record.reply_to
        self.depth = record.depth
        if isinstance(record, ContinuedAsNew):
            self.retries = record.retries
            self._usage = {"": Usage(**record.usage)}
            self._has_earlier_children = True

    def _leave_parent(self) -> None:
        """Fail the waits for the parent's children, which reply to the parent.

        A call that was still open in the parent is made again, to a new child.
        """
        sent = [call for call, has_result in self._messages.items() if has_result]
        self.replies = {
            call: self.replies.get(call)
            or Replied(call, Status.FAILED, None, "Forked", _LEFT_WITH_PARENT)
            for call in sent
        }
        self._messages = dict.fromkeys(sent, True)
        self._children = {}
        self._usage = {}

    async def announce_end(self, journal: Journal, finished: Finished) -> None:
        """Pass a cancellation on to the children, and tell the owner how the run ended.

        The run keeps its lease until this is done, so after a crash the next holder repeats it.
        """
        storage, run = journal.held.storage, journal.held.run
        owner = Address.from_stored(self.reply_to)
        cancels = self._is_cancelled and (self._children or self._has_earlier_children)
        if owner is None and not cancels:
            return
        await journal.log.commit()
        if cancels:
            ids = [id or child_id(self._seed, call) for call, id in self._children.items()]
            if self._has_earlier_children:
                ids += [each.id async for each in storage.all_runs(owned_by(run)) if is_open(each)]
            await asyncio.gather(*(cancel_child(storage, run, id, "owner") for id in ids))
        if owner is not None:
            outcome = finished.status, finished.value, finished.error, finished.message
            reply = Replied(owner.token, *outcome, self.usage)
            await send_reply(storage, owner, reply, self.retries)
