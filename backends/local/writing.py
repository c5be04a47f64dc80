"""Committing changes to runs that exist, and the writes to their events, streams and inbox.

A commit has four steps. The writer decides on a change from the run's state. It stages what the
commit will point at, which is entries in the two indexes or chunks in a stream's file, and syncs
that. It appends the commit to the log, and syncs the log. If another writer appends first, it
decides again. A crash before the append leaves only staged data that nothing points at.
"""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from backends import refusals, transitions
from backends.local import disk, frames, index, packing, reading, wakes
from backends.local.folder import Folder, now
from backends.local.formats import Format
from backends.local.log import Appended, Log
from backends.local.state import (
    EVENTS,
    Commit,
    State,
    adding,
    differences,
    receiving,
    run_of,
    stream_series,
    terms_after,
)
from backends.store import StreamWrite
from world import Batch, Lease, NewMessage, Receipt, Run, Unavailable, WorldError

RETRY_SECONDS = 10.0
_STREAM_FILE = re.compile("stream-([0-9a-f]{32})")


@dataclass(slots=True)
class Change:
    """What an operation has decided to store in one commit."""

    run: Run
    """The run's record after the change."""
    commit: Commit = field(default_factory=lambda: Commit())
    """What the commit holds besides the changes to the record."""
    payloads: Sequence[bytes] = ()
    stream: str | None = None
    """The stream whose file takes the payloads. If it is None, they go into the log."""
    new_wake: bool = False
    """Whether to replace the run's entry in the index even if the record does not need that."""


Decide = Callable[[State | None, Log, int], Change | None]
"""Decides on a change, given the run's state, its log and the log's descriptor.

The state is None if there is no such run. The function raises to refuse, and returns None if there
is nothing to store. It is called again whenever the state may have changed.
"""

Outcome = Run | WorldError | None


def remove_dropped(log: Log, state: State) -> None:
    """Remove the files of dropped streams, which a writer that died may have left."""
    for name in disk.names(log.directory):
        match = _STREAM_FILE.fullmatch(name)
        if match and bytes.fromhex(match[1]) in state.dropped:
            disk.unlink(log.directory / name)


def commit(folder: Folder, uid: str, decide: Decide) -> Run | None:
    """Commit one change durably. Return the record after it, or None if there was no change."""
    (outcome,) = commit_all(folder, [(uid, decide)])
    if isinstance(outcome, WorldError):
        raise outcome
    return outcome


def commit_all(folder: Folder, requests: Sequence[tuple[str, Decide]]) -> list[Outcome]:
    """Commit a change to each of several runs, sharing the syncs. Each has its own outcome."""
    outcomes: list[Outcome] = []
    for start in range(0, len(requests), disk.OPEN_FILES):
        attempts = [
            _Attempt(folder, *request) for request in requests[start : start + disk.OPEN_FILES]
        ]
        try:
            _drive(attempts)
        finally:
            for attempt in attempts:
                attempt.close()
        outcomes += (attempt.outcome for attempt in attempts)
    return outcomes


def _drive(attempts: list["_Attempt"]) -> None:
    """Advance the attempts in rounds until all are done. Those of one round sync together."""
    deadline = time.monotonic() + RETRY_SECONDS
    rounds = 0
    while attempts:
        rounds += 1
        for attempt in attempts:
            try:
                # A process that was stopped is past its deadline, and has not really tried.
                if rounds > 10 and time.monotonic() > deadline:
                    raise Unavailable(
                        f"Other processes keep writing to the run {attempt.uid}. Try again."
                    )
                attempt.advance()
            except (OSError, WorldError) as error:
                attempt.fail(error)
        appended = [attempt for attempt in attempts if attempt.appended]
        if len(appended) > 1:
            for attempt in appended:
                assert attempt.appended
                disk.start_sync(attempt.fd, attempt.appended.end)
        if appended:
            _sync(appended, partial(disk.sync, [attempt.fd for attempt in appended]))
        staged = [attempt for attempt in attempts if attempt.unsynced and not attempt.done]
        if staged:
            paths = [path for attempt in staged for path in attempt.unsynced]
            _sync(staged, partial(disk.sync_paths, paths))
        attempts = [attempt for attempt in attempts if not attempt.done]


def _sync(attempts: list["_Attempt"], sync: Callable[[], None]) -> None:
    try:
        sync()
    except OSError as error:
        for attempt in attempts:
            attempt.fail(error)
    else:
        for attempt in attempts:
            attempt.synced()


def _body_of(change: Change, format: Format) -> packing.Body:
    if change.stream is not None:
        return packing.prepare((), may_pack=format.packs_commits)
    return packing.prepare(change.payloads, may_pack=format.packs_commits)


class _Chunks(NamedTuple):
    """Where the chunks of a change lie in the file of their stream."""

    stream: str
    offset: int
    crc: int


class _Attempt:
    """The progress of one change towards its commit.

    What the attempt has staged is used again after a lost race, if it still fits.
    """

    def __init__(self, folder: Folder, uid: str, decide: Decide) -> None:
        self.uid = uid
        self.fd = -1
        self.done = False
        self.outcome: Outcome = None
        self.unsynced: list[Path] = []
        self.appended: Appended | None = None
        self._folder = folder
        self._decide = decide
        self._log = folder.log(uid)
        self._body: packing.Body | None = None
        self._chunks: _Chunks | None = None
        self._wake: str | None = None
        self._wake_for: object = None
        self._replaced_wake: str | None = None
        self._entries: list[str] = []
        """The entries that this attempt has added to the index for listing."""
        self._terms: dict[str, int] | None = None
        """The run's terms in that index after the commit, if the commit changes them."""

    def advance(self) -> None:
        """Decide on the run as it is now. Then stage what is missing, or else append."""
        log = self._log
        if self.fd < 0:
            with suppress(FileNotFoundError):
                self.fd = disk.open_file(log.path, os.O_RDWR | os.O_APPEND)
        with log.lock:
            state = None
            if self.fd >= 0:
                state = self._folder.state(log, self.fd)
            change = self._decide(state, log, self.fd)
            if state is None or change is None:
                self.done = True
                return
            if self._body is None:
                self._body = _body_of(change, self._folder.format)
            commit = change.commit
            commit["run"] = differences(state.run, change.run)
            self._stage_wake(state, change)
            if state.run.held and not change.run.held and self._folder.format.has_index:
                self._stage_entries(state, change.run)
            if change.stream is not None:
                commit["chunks"] = self._stage_chunks(change.stream, change)
            if not self.unsynced:
                self.appended = log.append(self.fd, commit, self._body)
            if self.appended:
                self.outcome = change.run
                self._chunks = None
                if "wake" in commit:
                    self._replaced_wake = state.wake
                    if commit["wake"] is not None:
                        self._wake = None

    def _stage_wake(self, state: State, change: Change) -> None:
        old, new = state.run, change.run
        same = (old.held, old.due_at, old.token) == (new.held, new.due_at, new.token)
        if same and (new.held or old.definition == new.definition) and not change.new_wake:
            return
        generation = state.generation + 1
        place = wakes.place(new)
        if place and self._wake_for != (place, generation):
            self._folder.wakes.remove(self._wake)
            self._wake, directories = self._folder.wakes.add(new, generation)
            self._wake_for = (place, generation)
            self.unsynced += directories
        change.commit["wake"] = None
        if place:
            change.commit["wake"] = self._wake
        change.commit["generation"] = generation

    def _stage_entries(self, state: State, run: Run) -> None:
        terms = terms_after(state.terms, run)
        if terms == state.terms or run.deleted:
            self._terms = None
            return
        if terms != self._terms:
            self._terms = terms
            added = {term: token for term, token in terms.items() if term not in state.terms}
            self._entries = index.entries(run, added)
            self.unsynced += self._folder.index.add(self._log.directory, self._entries)

    def _stage_chunks(self, name: str, change: Change) -> tuple[int, int]:
        """Write the chunks to their stream's file, once, and return their offset and checksum."""
        if self._chunks is None:
            path = self._log.stream_path(name)
            try:
                with disk.opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
                    size = os.lseek(fd, 0, os.SEEK_END)
                    offset = disk.append(fd, change.payloads, size)
            except FileNotFoundError:
                # The run was deleted and purged since the decision, which gives the right refusal.
                self._decide(None, self._log, -1)
                raise
            self._chunks = _Chunks(name, offset, frames.checksum(change.payloads))
            self.unsynced.append(path)
            if change.commit["after"] == 0:  # The file is new, so its name must be synced too.
                self.unsynced.append(path.parent)
        return self._chunks.offset, self._chunks.crc

    def synced(self) -> None:
        self.unsynced = []
        if self.appended:
            assert isinstance(self.outcome, Run)
            with self._log.lock:
                self._log.synced(self.fd, self.appended, self.outcome)
            if "wake" in self.appended.commit:
                self._folder.wakes.synced(self.appended.commit["wake"])
                self._remove_replaced(self.outcome)
            self.done = True

    def _remove_replaced(self, run: Run) -> None:
        folder = self._folder
        if run.held:
            folder.remove_wake(self.uid, self._replaced_wake)
            return
        folder.wakes.remove(self._replaced_wake)
        if self._terms is not None:
            folder.index.synced(self._entries)
            with suppress(OSError):
                used = index.entries(run, self._terms)
                folder.index.remove_unused(self._log.directory, used, run.token)

    def fail(self, error: OSError | WorldError) -> None:
        if self.appended:
            self._log.sync_failed(self.appended)
        self.outcome = disk.contract_error(error, self._folder.root)
        self.done = True

    def close(self) -> None:
        """Free the descriptor, and what was staged for a commit that did not happen."""
        self._folder.wakes.remove(self._wake)
        if self.fd < 0:
            self._folder.forget(self.uid)
            return
        try:
            if self._chunks is not None or (self._entries and not self.appended):
                with suppress(OSError, WorldError):
                    self._remove_staged()
        finally:
            os.close(self.fd)

    def _remove_staged(self) -> None:
        if self._entries and reading.is_gone(self._folder, self.uid):
            self._folder.index.remove(self._log.directory, self._entries)
        if self._chunks is not None:
            with self._log.lock:
                if self._log.refresh(self.fd).is_dropped(self._chunks.stream):
                    self._log.stream_path(self._chunks.stream).unlink()


def append(folder: Folder, group: Sequence[Batch]) -> list[WorldError | None]:
    moment = now()

    def decide(batch: Batch, state: State | None, *_: object) -> Change:
        run = transitions.appended(run_of(state), batch, moment)
        return Change(
            run, adding(EVENTS, batch.after, batch.lease.token, batch.payloads), batch.payloads
        )

    return _refusals(
        commit_all(folder, [(batch.lease.uid, partial(decide, batch)) for batch in group])
    )


def write(folder: Folder, group: Sequence[StreamWrite]) -> list[WorldError | None]:
    def decide(write: StreamWrite, state: State | None, *_: object) -> Change:
        state, name = _found(state, write.lease), write.name
        run = transitions.written(
            state.run, write, closed=name in state.closed, dropped=state.is_dropped(name)
        )
        added = adding(stream_series(name), write.after, write.lease.token, write.payloads)
        return Change(run, added, write.payloads, stream=name)

    return _refusals(
        commit_all(folder, [(write.lease.uid, partial(decide, write)) for write in group])
    )


def close_stream(folder: Folder, lease: Lease, name: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        state = _found(state, lease)
        run = transitions.stream_closed(state.run, lease, name, dropped=state.is_dropped(name))
        if name in state.closed:
            return None
        return Change(run, {"close": name})

    commit(folder, lease.uid, decide)


def drop_stream(folder: Folder, lease: Lease, name: str) -> None:
    def decide(state: State | None, *_: object) -> Change | None:
        state = _found(state, lease)
        run = transitions.stream_dropped(state.run, lease, name)
        if state.is_dropped(name):
            return None
        return Change(run, {"drop": name})

    commit(folder, lease.uid, decide)
    disk.unlink(folder.log(lease.uid).stream_path(name))


def send(folder: Folder, uid: str, message: NewMessage) -> Receipt:
    moment = now()
    receipt = Receipt(0, message.digest)

    def decide(state: State | None, log: Log, fd: int) -> Change | None:
        nonlocal receipt
        if state is None or state.run.deleted:
            raise refusals.no_run(uid)
        for position in state.candidates(message.key):
            (earlier,) = reading.messages(log, fd, state, position - 1, 1)
            if earlier.key == message.key:
                receipt = Receipt(position, earlier.digest)
                return None
        run = transitions.sent(state.run, moment)
        receipt = Receipt(run.inbox_length, message.digest)
        received = receiving(message, state.run.inbox_length)
        return Change(run, received, [message.payload], new_wake=folder.wakes.is_missing(state))

    commit(folder, uid, decide)
    return receipt


def _found(state: State | None, lease: Lease) -> State:
    if state is None:
        raise refusals.lease_lost(lease)
    return state


def _refusals(outcomes: Sequence[Outcome]) -> list[WorldError | None]:
    """Keep the errors, and put None for each write that succeeded."""
    errors: list[WorldError | None] = [None] * len(outcomes)
    for place, outcome in enumerate(outcomes):
        if isinstance(outcome, WorldError):
            errors[place] = outcome
    return errors
