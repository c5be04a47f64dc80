"""Committing changes to runs that exist: decide, stage what the commit will point at, append, sync."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from backends.local import disk, frames, wakes
from backends.local.folder import Folder
from backends.local.log import Appended, Log
from backends.local.state import Commit, State, differences
from world import Run, Unavailable, WorldError

PATIENCE_SECONDS = 10.0
_STREAM_FILE = re.compile("stream-([0-9a-f]{32})")


@dataclass(slots=True)
class Change:
    run: Run
    """The record after it."""
    commit: Commit = field(default_factory=lambda: Commit())
    """What it holds besides the record's changes."""
    payloads: Sequence[bytes] = ()
    stream: str | None = None
    """The stream whose file takes the payloads."""
    new_wake: bool = False
    """Replace the run's entry in the index even if the record would not need it."""


Decide = Callable[[State | None, Log, int], Change | None]
"""Gets the run's state (None if there is no such run), its log and the log's descriptor. Raises to
refuse, and returns None if there is nothing to store. It is asked again whenever the state may have
changed.
"""

Outcome = Run | WorldError | None


def stream_path(log: Log, name: str) -> Path:
    return log.directory / f"stream-{disk.hashed(name)}"


def remove_dropped(log: Log, state: State) -> None:
    """Remove the files of streams whose dropper died before it could."""
    for name in disk.names(log.directory):
        if (match := _STREAM_FILE.fullmatch(name)) and bytes.fromhex(match[1]) in state.dropped:
            (log.directory / name).unlink(missing_ok=True)


def commit(folder: Folder, uid: str, decide: Decide) -> Run | None:
    """The record after the change, or None if there was none."""
    (outcome,) = commit_all(folder, [(uid, decide)])
    if isinstance(outcome, WorldError):
        raise outcome
    return outcome


def commit_all(folder: Folder, requests: Sequence[tuple[str, Decide]]) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for start in range(0, len(requests), disk.OPEN_FILES):
        attempts = [
            _Attempt(folder, *request) for request in requests[start : start + disk.OPEN_FILES]
        ]
        try:
            _drive(folder, attempts)
        finally:
            for attempt in attempts:
                attempt.close()
        outcomes += (attempt.outcome for attempt in attempts)
    return outcomes


def _drive(folder: Folder, attempts: list["_Attempt"]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    rounds = 0
    while waiting := [attempt for attempt in attempts if not attempt.done]:
        rounds += 1
        for attempt in waiting:
            try:
                # A process that was stopped is past its deadline, and has not really tried.
                if rounds > 10 and time.monotonic() > deadline:
                    raise Unavailable(
                        f"Other processes keep writing to the run {attempt.uid}. Try again."
                    )
                attempt.advance()
            except (OSError, WorldError) as error:
                attempt.fail(error)
        if appended := [attempt for attempt in waiting if attempt.appended]:
            _sync(appended, lambda: disk.sync([attempt.fd for attempt in appended]))
        if staged := [attempt for attempt in waiting if attempt.unsynced and not attempt.done]:
            _sync(
                staged,
                lambda: disk.sync_paths(path for attempt in staged for path in attempt.unsynced),
            )


def _sync(attempts: list["_Attempt"], sync: Callable[[], None]) -> None:
    try:
        sync()
    except OSError as error:
        for attempt in attempts:
            attempt.fail(error)
    else:
        for attempt in attempts:
            attempt.synced()


class _Attempt:
    """One run's way to a commit.

    What it has staged is used again after a lost race, if it still fits.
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
        self._crc: int | None = None
        self._chunks: tuple[str, int] | None = None
        self._wake: str | None = None
        self._wake_for: object = None
        self._replaced_wake: str | None = None

    def advance(self) -> None:
        """Decide on the run as it is now. Then stage what is missing, or else append."""
        log = self._log
        if self.fd < 0:
            with suppress(FileNotFoundError):
                self.fd = os.open(log.path, os.O_RDWR | os.O_APPEND)
        with log.lock:
            state = self._folder.state(log, self.fd) if self.fd >= 0 else None
            change = self._decide(state, log, self.fd)
            if state is None or change is None:
                self.done = True
                return
            if self._crc is None:
                self._crc = frames.checksum(change.payloads)
            commit = change.commit
            commit["run"] = differences(state.run, change.run)
            self._stage_wake(state, change)
            if change.stream is not None:
                commit["chunks"] = (self._stage_chunks(change.stream, change), self._crc)
            if not self.unsynced:
                body = ((), 0) if change.stream is not None else (change.payloads, self._crc)
                self.appended = log.append(self.fd, commit, *body)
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
        change.commit["wake"] = self._wake if place else None
        change.commit["generation"] = generation

    def _stage_chunks(self, name: str, change: Change) -> int:
        if self._chunks is None:
            path = stream_path(self._log, name)
            try:
                with disk.opened(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) as fd:
                    self._chunks = (
                        name,
                        disk.append(fd, change.payloads, os.lseek(fd, 0, os.SEEK_END)),
                    )
            except FileNotFoundError:
                # The run was deleted and purged since the decision, which gives the right refusal.
                self._decide(None, self._log, -1)
                raise
            self.unsynced += [path] if change.commit["after"] else [path, path.parent]
        return self._chunks[1]

    def synced(self) -> None:
        self.unsynced = []
        if self.appended:
            with self._log.lock:
                self._log.synced(self.fd, self.appended)
            self._folder.wakes.remove(self._replaced_wake)
            self.done = True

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
            with suppress(OSError, WorldError):
                if self._chunks is not None:
                    with self._log.lock:
                        if self._log.refresh(self.fd).is_dropped(self._chunks[0]):
                            stream_path(self._log, self._chunks[0]).unlink()
        finally:
            os.close(self.fd)
