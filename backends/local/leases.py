"""Claiming runs, renewing and releasing their leases, and clearing stale entries of due runs.

A claim reads the clock, and then the end of the lease. A renewal moves that end, and then reads the
clock. If the old end has not come, no claim can have found the lease expired. If it has come, the
renewal goes to the log and races the claims there.
"""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from backends import refusals, transitions
from backends.local import checking, disk, lifecycle, reading
from backends.local.folder import Folder, now
from backends.local.log import Log
from backends.local.state import State, run_of
from backends.local.wakes import Wake
from backends.local.writing import Change, commit, commit_all, remove_dropped
from world import Claim, Corrupt, Lease, LeaseLost, Release, Run, Unavailable

logger = logging.getLogger("durable_world")

_SWEEP_SECONDS = 60.0


class Leases:
    """The lease operations of one namespace.

    A worker claims all the time, so claims also do the upkeep: they clear what killed processes
    left, and check the two indexes.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._damaged: set[str] = set()
        """Claims skip these runs until the next sweep, so that no poll reports one again."""
        self._next_sweep = 0.0
        self._check = checking.SlowPass(folder)

    def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> list[Claim]:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            self._damaged = set()
            lifecycle.sweep(self._folder)
        self._check.advance()
        claims: list[Claim] = []
        failures: list[Unavailable] = []
        due = self._due(definitions)
        # One run that cannot be written must not hide the others, but a full disk fails them all.
        while len(failures) < disk.OPEN_FILES:
            uids = list(itertools.islice(due, min(limit - len(claims), disk.OPEN_FILES)))
            if not uids:
                break
            decide = partial(self._take, definitions, lease_ms, now())
            outcomes = commit_all(self._folder, [(uid, decide) for uid in uids])
            claims += (_claim(outcome) for outcome in outcomes if isinstance(outcome, Run))
            failures += (outcome for outcome in outcomes if isinstance(outcome, Unavailable))
        if failures and not claims:
            raise failures[0]
        return claims

    def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        moment = now()

        def decide(state: State | None, log: Log, _: int) -> Change | None:
            if state is None or state.run.deleted:
                raise refusals.no_run(id)
            if not transitions.is_unheld(self._folder.wakes.record(state), moment):
                return None
            return _claiming(state, log, lease_ms, moment)

        run = reading.get(self._folder, id)
        if run is None:
            raise refusals.no_run(id)
        claimed = commit(self._folder, run.uid, decide)
        if claimed is None:
            return None
        return _claim(claimed)

    def renew(self, leases: Sequence[Lease], lease_ms: int) -> list[int | None]:
        lengths: dict[Lease, int] = {}
        late = []
        for lease in leases:
            try:
                run = self._extend(lease, lease_ms)
            except (LeaseLost, Corrupt):
                continue
            if run is None:
                late.append(lease)
            else:
                lengths[lease] = run.inbox_length
        moment = now()

        def decide(lease: Lease, state: State | None, *_: object) -> Change:
            renewed = transitions.renewed(run_of(state), lease, lease_ms, moment)
            return Change(renewed, new_wake=True)

        outcomes = commit_all(self._folder, [(lease.uid, partial(decide, lease)) for lease in late])
        for lease, outcome in zip(late, outcomes, strict=True):
            if isinstance(outcome, Unavailable):
                raise outcome
            if isinstance(outcome, Run):
                lengths[lease] = outcome.inbox_length
        return [lengths.get(lease) for lease in leases]

    def release(self, lease: Lease, release: Release) -> None:
        moment = now()

        def decide(state: State | None, *_: object) -> Change:
            return Change(transitions.released(run_of(state), lease, release, moment))

        commit(self._folder, lease.uid, decide)

    def _extend(self, lease: Lease, lease_ms: int) -> Run | None:
        """Renew without a commit, or return None if the lease has expired or is being shortened."""
        wakes = self._folder.wakes
        with self._folder.reading(lease.uid) as (_, _, state):
            moment = now()
            run = transitions.renewed(run_of(state), lease, lease_ms, moment)
            assert state and state.wake and run.due_at
            old_end = wakes.record(state).due_at or 0
            extended = moment < old_end <= run.due_at and wakes.extend(state.wake, run.due_at)
            if extended and now() < old_end:
                return run
            return None

    def _take(
        self,
        definitions: Sequence[str],
        lease_ms: int,
        moment: int,
        state: State | None,
        log: Log,
        _: int,
    ) -> Change | None:
        if (
            state
            and state.run.definition in definitions
            and transitions.is_due(self._folder.wakes.record(state), moment)
        ):
            return _claiming(state, log, lease_ms, moment)
        return None

    def _due(self, definitions: Sequence[str]) -> Iterator[str]:
        """Yield the uids of the due runs, oldest first, and clear stale entries on the way."""
        for wake in self._folder.wakes.due(definitions, now()):
            if wake.uid in self._damaged:
                continue
            try:
                with self._folder.reading(wake.uid) as (_, _, state):
                    counts = state is not None and state.wake == wake.name
                    wanted = state is not None and state.run.definition in definitions
                if not counts:
                    self._clear(wake)
                elif wanted:
                    yield wake.uid
            except OSError:
                # The attempt to claim it will report this.
                yield wake.uid
            except Corrupt as error:
                if reading.is_gone(self._folder, wake.uid):
                    self._folder.wakes.remove(wake.name)
                else:
                    self._damaged.add(wake.uid)
                    logger.warning("Not claimed: %s", error)

    def _clear(self, wake: Wake) -> None:
        """Remove an entry that its run does not name, once no commit can ever name it."""
        folder = self._folder
        with folder.reading(wake.uid) as (_, _, state):
            dead = (
                state is not None
                and state.wake != wake.name
                and state.generation >= wake.generation
            )
        # The commit that named it may have been lost, along with the entry that it replaced.
        # Or a process that an upgrade shut out has released the run, and listings need this entry
        # until the run has its own.
        try:
            checking.restore(folder, wake.uid)
        except (OSError, Unavailable):
            return

        def use_up(state: State | None, *_: object) -> Change | None:
            if state is None or state.generation >= wake.generation:
                return None
            return Change(state.run, {"generation": wake.generation})

        if dead or reading.is_gone(folder, wake.uid):
            folder.remove_wake(wake.uid, wake.name)
        elif folder.wakes.age(wake.name) >= lifecycle.ABANDONED_SECONDS:
            # Its writer may only be stopped. With the generation used up, it would stage a new
            # entry.
            with suppress(Unavailable):
                if commit(folder, wake.uid, use_up):
                    folder.wakes.remove(wake.name)


def _claiming(state: State, log: Log, lease_ms: int, moment: int) -> Change:
    if state.run.held and state.dropped.data:
        remove_dropped(log, state)
    return Change(transitions.claimed(state.run, lease_ms, moment))


def _claim(run: Run) -> Claim:
    return Claim(run, Lease(run.uid, run.token))
