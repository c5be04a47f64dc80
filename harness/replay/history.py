"""The records that a workflow's code is fed: its ancestors' and its own, less what a retry took back."""

from collections.abc import Sequence

from harness.log.events import (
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


async def read_history(world: World, run: Run) -> tuple[list[Record], dict[str, Outcome]]:
    """Also the outcomes that a retry took back. The code gets them again if it makes those calls again."""
    records: list[Record] = []
    salvaged: dict[str, Outcome] = {}
    for ancestor, seq in reversed([each async for each in ancestors(world, run, FOREVER)]):
        inherited = standing(await read_log(world, ancestor, until=seq, patience=FOREVER), salvaged)
        records += (entry.record for entry in inherited if not isinstance(entry.record, Finished))
        records.append(ForkPoint(at=max((record.at for record in records), default=0)))
    own = standing(await read_log(world, run, until=run.last_seq, patience=FOREVER), salvaged)
    return records + [entry.record for entry in own], salvaged


def standing(entries: Sequence[Entry], salvaged: dict[str, Outcome]) -> list[Entry]:
    kept: list[Entry] = []
    for entry in entries:
        if not isinstance(retry := entry.record, Retried):
            kept.append(entry)
            continue
        void = [each for each in kept if each.seq > retry.after]
        never = {each.record.call for each in kept if isinstance(each.record, Intent) and each.record.replay == "never"}
        _salvage([each.record for each in void], never, salvaged)
        salvaged.pop(retry.call or "", None)
        messages = [each for each in void if isinstance(each.record, Signal | Replied)]
        if messages and isinstance(first := messages[0].record, Replied) and first.token == retry.call:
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
