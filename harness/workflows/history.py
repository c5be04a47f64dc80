"""The records that a workflow's code is fed, and how a manual retry changes them.

They are the run's ancestors' and its own, from the latest `continue_as_new` on, less those that a
retry discarded.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from harness.log.events import (
    Abandoned,
    Checked,
    Claimed,
    ContinuedAsNew,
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
from harness.runs.reading import Entry, entry_of, lineage, read_backwards
from harness.runs.storage import Storage
from world import MAX_BATCH, Conflict, Run


@dataclass(slots=True)
class History:
    """The records to replay, and what the code must know of them before the replay starts."""

    records: list[Record] = field(default_factory=list)
    salvaged: dict[str, Outcome] = field(default_factory=dict)
    """The outcomes that a retry discarded. The code gets them if it makes those calls again."""
    intents: dict[str, Intent] = field(default_factory=dict)
    """The first intent of every call, including those that a retry discarded."""
    checked: list[Checked] = field(default_factory=list)
    """Every validated input. A salvaged call may have had one from a discarded part of the log."""
    earlier_signals: list[Record] = field(default_factory=list)
    """The signals and continuations ahead of `records`, which say what signals are unread."""
    size: int = 0
    """The bytes that the records take in storage."""

    def extend(self, entries: Sequence[Entry]) -> None:
        """Add the events of one log."""
        for _, _, record, size in entries:
            self.size += size
            if isinstance(record, Intent):
                self.intents.setdefault(record.call, record)
            elif isinstance(record, Checked):
                self.checked.append(record)
        self.records += (entry.record for entry in _after_retries(entries, self.salvaged))


async def read_history(storage: Storage, run: Run) -> History:
    logs: list[list[Entry]] = []
    async with aclosing(lineage(storage, run, run.last_seq)) as line:
        async for log, until in line:
            entries = await _read_back_to(storage, log, until, _holds_signals)
            logs.insert(0, entries)
            if entries and _holds_signals(entries[0].record):
                break
    history = History(earlier_signals=_cut_at_continuation(logs))
    *inherited, own = logs
    time = 0
    for entries in inherited:
        count = len(history.records)
        history.extend(entries)
        added = [each for each in history.records[count:] if not isinstance(each, Finished)]
        time = max([time, *(record.at for record in added)])
        history.records[count:] = [*added, ForkPoint(at=time)]
    history.extend(own)
    return history


async def since_continuation(storage: Storage, run: Run) -> list[Entry]:
    """Return the run's own events, from its latest continuation or from its start."""
    return await _read_back_to(storage, run, run.last_seq, _is_continuation)


async def _read_back_to(
    storage: Storage, run: Run, until: int, is_first: Callable[[Record], bool]
) -> list[Entry]:
    entries: list[Entry] = []
    async with aclosing(read_backwards(storage, run, 0, until, MAX_BATCH)) as pages:
        async for page in pages:
            for event in page:
                entries.append(entry_of(run, event))
                if is_first(entries[-1].record):
                    return entries[::-1]
    return entries[::-1]


def _is_continuation(record: Record) -> bool:
    return isinstance(record, ContinuedAsNew)


def _holds_signals(record: Record) -> bool:
    return isinstance(record, ContinuedAsNew) and record.signals is not None


def _cut_at_continuation(logs: list[list[Entry]]) -> list[Record]:
    """Remove all that is ahead of the latest continuation, and return what it says of signals."""
    for number in reversed(range(len(logs))):
        log = logs[number]
        for index in reversed(range(len(log))):
            if _is_continuation(log[index].record):
                earlier = [entry.record for entry in itertools.chain(*logs[:number], log[:index])]
                logs[: number + 1] = [log[index:]]
                return [each for each in earlier if isinstance(each, Signal | ContinuedAsNew)]
    return []


def _after_retries(entries: Sequence[Entry], salvaged: dict[str, Outcome]) -> list[Entry]:
    """Return the events that no retry has discarded. Outcomes to keep are added to `salvaged`."""
    kept: list[Entry] = []
    for entry in entries:
        retry = entry.record
        if not isinstance(retry, Retried):
            kept.append(entry)
            continue
        discarded = [each for each in kept if each.seq > retry.after]
        intents = [each.record for each in kept if isinstance(each.record, Intent)]
        never = {intent.call for intent in intents if intent.replay == "never"}
        _salvage([each.record for each in discarded], never, salvaged)
        salvaged.pop(retry.call or "", None)
        messages = [each for each in discarded if isinstance(each.record, Signal | Replied)]
        if messages and retry.call is not None and _failed_call(messages[0].record) == retry.call:
            # The run died of this child's failure, and now waits for the child's own retry.
            del messages[0]
        kept = [*(each for each in kept if each.seq <= retry.after), entry, *messages]
    return kept


def _salvage(records: Sequence[Record], never: set[str], salvaged: dict[str, Outcome]) -> None:
    """Keep the outcomes that ensure no result is computed twice and no `never` call restarts."""
    for record in records:
        if isinstance(record, Intent) and record.replay == "never":
            salvaged[record.call] = Uncertain(record.call, "it was interrupted when the run failed")
        elif isinstance(record, Result) or (isinstance(record, Failure) and record.call in never):
            salvaged[record.call] = record


def plan_retry(log: Sequence[Entry], force: bool) -> Retried:
    """Return the event that retries a failed run. Raises `Conflict` if that takes `force`."""
    entries = _after_retries(log, {})
    end, finished = next(
        (index, entry.record)
        for index, entry in enumerate(entries)
        if isinstance(entry.record, Finished)
    )
    failures = []
    if finished.call is not None:
        failures = [each for each in entries[:end] if _failed_call(each.record) == finished.call]
    if not failures:
        # The code itself raised. It is replayed to that point, and may have been mended since.
        while end and isinstance(entries[end - 1].record, Abandoned | Claimed):
            end -= 1
        return Retried(None, entries[end].seq - 1)
    failed_at = failures[-1].seq
    if isinstance(failures[0].record, Replied):
        failed_at = failures[0].seq
    if not force:
        _check_safe_to_retry(entries, finished.call, failed_at)
    return Retried(finished.call, failed_at - 1)


def _check_safe_to_retry(entries: Sequence[Entry], call: str | None, failed_at: int) -> None:
    for seq, _, intent, _ in entries:
        if not isinstance(intent, Intent):
            continue
        if intent.call == call and intent.replay == "never":
            raise Conflict(
                f"The step {intent.name!r} starts at most once, and possibly had its effect. "
                "Force a retry if not."
            )
        if seq > failed_at and intent.attempt == 1:
            raise Conflict(
                f"The run called {intent.name!r} after the failure, which may have undone steps. "
                "Force a retry if not."
            )


def _failed_call(record: Record) -> str | None:
    """Return the id of the call that this record can have failed."""
    if isinstance(record, Replied):
        return record.token
    if isinstance(record, Failure | Uncertain):
        return record.call
    return None
