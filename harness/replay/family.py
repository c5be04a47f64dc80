"""A workflow's owner and children, as a fold of its records.

It needs no code, so it serves a blocked run too.
"""

import asyncio

from harness.kin import effects
from harness.log.codec import digest
from harness.log.events import (
    CancelRequested,
    Finished,
    ForkPoint,
    Intent,
    Record,
    Replied,
    Result,
    Retried,
    Started,
)
from harness.models import Usage
from harness.models.messages import stored_usage
from harness.replay.journal import Journal
from harness.status import Status


def child_id(seed: str, call: str) -> str:
    return f"sub-{digest([seed, call])[:20]}"


class Family:
    def __init__(self) -> None:
        self.started = Started("", None)
        self.replies: dict[str, Replied] = {}
        """By the id of the call that asked for each."""
        self._usage: dict[str, Usage] = {}
        self._retries = 0
        self._children: dict[str, str | None] = {}
        self._asked: dict[str, bool] = {}
        """Whether each call to a child has its result."""
        self._is_cancelled = False

    def apply(self, record: Record) -> None:
        if type(record) is Intent:
            if record.kind == "message":
                self._asked.setdefault(record.call, False)
                if record.name == "spawn":
                    self._children.setdefault(record.call, (record.arguments or {}).get("id"))
        elif type(record) is Result:
            if record.call in self._asked:
                self._asked[record.call] = True
        elif isinstance(record, Replied):
            self.replies.setdefault(record.token, record)
            self._usage[record.token] = Usage(**record.usage or {})
        elif isinstance(record, Retried):
            self._retries += 1
        elif isinstance(record, Started):
            self.started = record
        elif isinstance(record, CancelRequested):
            self._is_cancelled = True
        elif isinstance(record, ForkPoint):
            self._leave_parent()

    def _leave_parent(self) -> None:
        """The parent's children reply to the parent.

        Calls that were open there are made again, to new children.
        """
        lost = (
            "It belongs to the run that this one was forked from. Fork before it was started, or "
            "after it ended."
        )
        done = [token for token, has_result in self._asked.items() if has_result]
        self.replies = {
            id: self.replies.get(id) or Replied(id, Status.FAILED, None, "Forked", lost)
            for id in done
        }
        self._asked, self._children, self._usage = dict.fromkeys(done, True), {}, {}

    async def wind_up(self, journal: Journal, finished: Finished) -> None:
        """Tell the owner, and pass a cancellation on.

        The run keeps its lease until then, so a crash repeats this.
        """
        host, run, reply_to = journal.tenure.host, journal.tenure.run, self.started.reply_to
        children = self._children if self._is_cancelled else {}
        if reply_to is None and not children:
            return
        await journal.log.commit()
        ids = [given or child_id(self.started.seed, call) for call, given in children.items()]
        await asyncio.gather(*(effects.cancel_child(host, run, id, "owner") for id in ids))
        if reply_to is not None:
            outcome = finished.status, finished.value, finished.error, finished.message
            usage = stored_usage(sum(self._usage.values(), Usage()))
            await effects.reply(
                host, reply_to, Replied(reply_to[2], *outcome, usage), self._retries
            )
