"""Erasing every run that has some labels, as for a tenant who leaves."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from harness.client.retention import fail_callers
from harness.flow import transitions
from harness.flow.store import LOCK_RETRY_SECONDS, LedgerStore
from harness.log.events import Command
from harness.runs import erasure
from harness.runs.leasing import LEASE_MS
from harness.runs.lifecycle import DELETING, home_definition, is_open
from harness.runs.reading import read_current
from harness.runs.storage import Storage
from world import MAX_BATCH, Corrupt, LeaseLost, NotFound, Run, RunQuery

_AT_ONCE = 20
_MAX_WAIT_SECONDS = 30
_CLAIM_MS = 1000
"""How long a worker takes, at most, to enter a run that it claimed just before its deletion."""


@dataclass(slots=True)
class Erased:
    """What `Runtime.erase` removed, or with `dry_run` would remove."""

    runs: Counter[str] = field(default_factory=Counter)
    """How many runs of each kind: `agent`, `workflow`, `entity` and an adapter's `data`."""
    events: int = 0
    """How many events their logs had."""
    kept_for_forks: list[str] = field(default_factory=list)
    """The ids of erased runs whose logs stay, because a run without the labels is their fork."""

    def _count(self, run: Run) -> None:
        self.runs[home_definition(run).removeprefix(DELETING).partition(":")[0]] += 1
        self.events += run.last_seq


async def erase(storage: Storage, labels: Mapping[str, str], *, dry_run: bool) -> Erased:
    """Delete the runs with these labels, and all traces of them. A repeat finishes the work."""
    report = Erased()
    query = RunQuery(labels=labels, limit=MAX_BATCH)
    if dry_run:
        async for run in storage.all_runs(query):
            report._count(run)
        return report
    # The record of an interrupted deletion holds the id of its session.
    await erasure.finish_erasures(storage)
    erased: dict[str, str] = {}
    seen: set[str] = set()
    settled_at = 0
    # Owners are older and go first, which stops them from creating more.
    while runs := [run async for run in storage.all_runs(query) if run.uid not in seen]:
        seen.update(run.uid for run in runs)
        for start in range(0, len(runs), _AT_ONCE):
            some = runs[start : start + _AT_ONCE]
            deleted = await asyncio.gather(*(_delete(storage, run, labels) for run in some))
            for run in itertools.compress(some, deleted):
                report._count(run)
                erased[run.uid] = run.id
                settled_at = max(settled_at, _settled_at(run, storage.now()))
    await asyncio.sleep(min((settled_at - storage.now()) / 1000, _MAX_WAIT_SECONDS))
    kept = await _still_stored(storage, list(erased))
    report.kept_for_forks = [erased[run.uid] for run in kept]
    await _drop_tickets(storage)
    await storage.scrub()
    await _check_none_unreadable(storage, query)
    return report


async def _check_none_unreadable(storage: Storage, query: RunQuery) -> None:
    """Raise `Corrupt` if a run may have the labels, but is too damaged for anyone to tell."""
    unreadable: dict[str, str] = {}
    async for _ in storage.all_runs(query, unreadable):
        pass
    if unreadable:
        raise Corrupt(
            "The readable runs are erased, but these damaged ones may have the labels too: "
            f"{', '.join(unreadable)}. Restore them or delete them with force, and erase again."
        )


async def _delete(storage: Storage, run: Run, labels: Mapping[str, str]) -> bool:
    """Delete a run, unless it is an entity that another tenant has just begun to share."""
    commands: list[Command] = []
    if run.definition.startswith("entity:"):
        with suppress(NotFound, Corrupt):
            run, unread = await read_current(storage, run)
            commands = [each for each in unread if isinstance(each, Command)]
    lost = {name for command in commands for name in command.disowns or ()}
    if not labels.items() <= run.labels.items() or not lost.isdisjoint(labels):
        return False
    await fail_callers(storage, run, commands)
    await storage.runs.delete(run.uid)
    return True


def _settled_at(run: Run, now: int) -> int:
    """Return when workers will have stopped a deleted run, and told the ledger their last of it."""
    if run.held and run.due_at is not None:
        # A worker renews its leases four times in each period.
        return now + max((run.due_at - now) // 2, _CLAIM_MS)
    if is_open(run):
        return now + _CLAIM_MS
    return 0


async def _still_stored(storage: Storage, uids: list[str]) -> list[Run]:
    async def find(uid: str) -> Run | None:
        with suppress(NotFound):
            return await storage.runs.get_by_uid(uid)
        return None

    found: list[Run | None] = []
    for start in range(0, len(uids), _AT_ONCE):
        found += await asyncio.gather(*map(find, uids[start : start + _AT_ONCE]))
    return [run for run in found if run is not None]


async def _drop_tickets(storage: Storage) -> None:
    """Rewrite the ledger without the tickets of deleted runs, which hold their ids and labels."""
    store = LedgerStore(storage)
    await store.refresh()
    if store.run is None:
        return None
    # Every ticket is checked, as an erasure that was cut off has left no list of its runs.
    uids = {ticket.uid for ticket in store.ledger.tickets.values()}
    gone = uids - {run.uid for run in await _still_stored(storage, list(uids)) if not run.deleted}
    while True:
        lock = await store.lock(LEASE_MS)
        if lock is None:
            await asyncio.sleep(LOCK_RETRY_SECONDS)
            continue
        try:
            newer = {ticket.uid for ticket in store.ledger.tickets.values()} - uids
            live = {run.uid for run in await _still_stored(storage, list(newer)) if not run.deleted}
            uids |= newer
            gone |= newer - live
            for ticket in [each for uid in gone for each in store.ledger.of_run(uid)]:
                transitions.finish(store.ledger, ticket.key, ticket.token)
                transitions.withdraw(store.ledger, ticket.key, ticket.token)
            return await store.commit(lock, rewrite=True)
        except LeaseLost:
            store.forget()
        finally:
            await store.unlock(lock)
