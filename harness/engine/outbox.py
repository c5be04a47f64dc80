"""The outbox: what a run has still to do to other runs.

An entry follows from an event, so it is stored with that event. It is then sent, and a `Delivered`
event removes it. After a crash between the two it is sent again, which is harmless.
"""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from harness.engine.journal import Journal
from harness.log.events import Delivered, Record, Replied
from harness.runs.delivery import Address, cancel_child, send_reply


class OutboxEntry(Protocol):
    """One effect on another run. Sending it twice is the same as sending it once."""

    async def send(self, journal: Journal, key: str) -> Record | None:
        """Send it. Return a record for the sender's own log, if it can never be sent."""


@dataclass(slots=True)
class SendReply:
    """An outbox entry that tells a waiting run how a turn or a command ended."""

    to: Address
    reply: Replied

    async def send(self, journal: Journal, key: str) -> None:
        await send_reply(journal.held.storage, self.to, self.reply)


@dataclass(slots=True)
class CancelChild:
    """An outbox entry that asks one of the run's children to stop."""

    child: str

    async def send(self, journal: Journal, key: str) -> None:
        await cancel_child(journal.held.storage, journal.held.run, self.child, key)


async def send_outbox(journal: Journal, outbox: Mapping[str, OutboxEntry]) -> None:
    """Store the events that the entries follow from, send the entries, and record that."""
    await journal.log.commit()
    entries = dict(outbox)
    failures: list[Record | None] = []
    for phase in range(3):
        keys = [key for key, entry in entries.items() if _phase(entry) == phase]
        failures += await asyncio.gather(*(entries[key].send(journal, key) for key in keys))
    journal.record(Delivered(list(entries)))
    for failure in failures:
        if failure is not None:
            journal.record(failure)


def _phase(entry: OutboxEntry) -> int:
    """A child is started before it is cancelled, and that before an owner hears of the end."""
    return {CancelChild: 1, SendReply: 2}.get(type(entry), 0)
