"""The records that a workflow's code is fed: its ancestors' and its own, less what a retry took
back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.log.events import (
    Checked,
    Failure,
    Finished,
    ForkPoint,
    Intent,
    Outcome,
    Record,
    Replied,
    Result,
    Retried,
    Signal,
    Uncertain,
)
from harness.log.lineage import ancestors
from harness.log.patience import FOREVER
from harness.log.reader import Entry, read_log
from world import Run, World


@dataclass(slots=True)
class History:
    records: list[Record] = field(default_factory=list)
    salvaged: dict[str, Outcome] = field(default_factory=dict)
    """The outcomes that a retry took back.

    The code gets them again if it makes those calls again.
    """
    intents: dict[str, Intent] = field(default_factory=dict)
    """The first intent of every call, including those that a retry took back."""
    checked: list[Checked] = field(default_factory=list)
    """These outlast a retry, since a salvaged call may have had such a value as an argument."""

    def read(self, entries: Sequence[Entry]) -> list[Record]:
        for entry in entries:
            if isinstance(entry.record, Intent):
                self.intents.setdefault(entry.record.call, entry.record)
            elif isinstance(entry.record, Checked):
                self.checked.append(entry.record)
        return [entry.record for entry in standing(entries, self.salvaged)]


async def read_history(world: World, run: Run) -> History:
    history = History()
    records = history.records
    for ancestor, seq in reversed([each async for each in ancestors(world, run, FOREVER)]):
        inherited = history.read(await read_log(world, ancestor, until=seq, patience=FOREVER))
        records += (record for record in inherited if not isinstance(record, Finished))
        records.append(ForkPoint(at=max((record.at for record in records), default=0)))
    records += history.read(await read_log(world, run, until=run.last_seq, patience=FOREVER))
    return history


def standing(entries: Sequence[Entry], salvaged: dict[str, Outcome]) -> list[Entry]:
    kept: list[Entry] = []
    for entry in entries:
        if not isinstance(retry := entry.record, Retried):
            kept.append(entry)
            continue
        void = [each for each in kept if each.seq > retry.after]
        never = {
            each.record.call
            for each in kept
            if isinstance(each.record, Intent) and each.record.replay == "never"
        }
        _salvage([each.record for each in void], never, salvaged)
        salvaged.pop(retry.call or "", None)
        messages = [each for each in void if isinstance(each.record, Signal | Replied)]
        if (
            messages
            and isinstance(first := messages[0].record, Replied)
            and first.token == retry.call
        ):
            # The run died of this child's failure, and now waits for the child's own retry.
            del messages[0]
        kept = [*(each for each in kept if each.seq <= retry.after), entry, *messages]
    return kept


def _salvage(records: Sequence[Record], never: set[str], salvaged: dict[str, Outcome]) -> None:
    """No result is computed twice, and no `never` call starts twice."""
    for record in records:
        if isinstance(record, Intent) and record.replay == "never":
            salvaged[record.call] = Uncertain(record.call, "it was interrupted when the run failed")
        elif isinstance(record, Result) or (isinstance(record, Failure) and record.call in never):
            salvaged[record.call] = record
