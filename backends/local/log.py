"""One run's log file, and what this process knows of it."""

import os
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import orjson

from backends.local import disk, frames
from backends.local.frames import Damage, Reader
from backends.local.state import MARK_SPAN, Commit, State
from backends.local.tables import Mark
from world import Corrupt

_CHECKPOINT_SPAN = 2**15
_CHECKPOINT_LAYOUT = 1
"""It starts the checksum, so a checkpoint of another layout is passed over like a damaged one."""
_FINGERPRINT_SIZE = 1024
_WRITTEN_BACK_SECONDS = 3600


class Appended(NamedTuple):
    """A frame that counts, and is not synced yet."""

    meta: bytes
    start: int
    end: int


class Log:
    """`state` holds synced commits only.

    Hold `lock`, which only this process's threads share, to use it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "log"
        self.lock = threading.Lock()
        self.has_id = False
        """Whether the run is known to have been given its id, which is what commits its creation.
        """
        self._forget()

    def _forget(self) -> None:
        self._state: State | None = None
        self._marker = b""
        self._size = 0
        self._last_read = ("", Mark(0, 0, 0))
        """Where a reader that follows a series goes on, which is nearer than the mark before it."""
        self._next_checkpoint = _CHECKPOINT_SPAN

    def create(self, commit: Commit, payloads: Sequence[bytes]) -> None:
        """Write the file with its first commit.

        The caller syncs it before anyone can find the run.
        """
        self._marker = frames.new_marker()
        with disk.opened(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND) as fd:
            appended = self.append(fd, commit, payloads, frames.checksum(payloads))
            assert appended
        self._apply(*appended)
        self._size = appended.end

    def refresh(self, fd: int) -> State:
        """Catch up with the file. Raises `Corrupt`."""
        stat = os.fstat(fd)
        if self._state is not None and stat.st_size == self._size:
            return self._state
        if stat.st_size < self._size:
            self._forget()
        # The last writer may not have synced yet, or ever. Nobody may act on a commit that a power
        # cut can undo.
        if self._state is not None or time.time() - stat.st_mtime < _WRITTEN_BACK_SECONDS:
            disk.sync([fd])
        reader = Reader(fd, stat.st_size)
        if self._state is None:
            self._marker = reader.read(0, frames.MARKER_SIZE)
            if stat.st_size >= _CHECKPOINT_SPAN:
                self._load_checkpoint(fd)
                if self._state is not None and self._state.end > stat.st_size:
                    # It was written since the file's size was taken.
                    return self.refresh(fd)
        try:
            position, commits = (self._state.end, self._state.commits) if self._state else (0, 0)
            for frame in reader.frames(self._marker, position, commits + 1):
                self._apply(frame.meta, frame.start, frame.end)
            if self._state is None:
                raise Damage("its first commit is unreadable")
        except Damage as damage:
            self._forget()
            raise self.corrupt(damage) from None
        self._size = stat.st_size
        return self._state

    def append(
        self, fd: int, commit: Commit, payloads: Sequence[bytes], crc: int
    ) -> Appended | None:
        """Add a commit to the state that `refresh` gave. None if another writer came first."""
        meta = orjson.dumps(commit)
        number = self._state.commits + 1 if self._state else 1
        pieces = frames.encode(self._marker, self._size, number, meta, payloads, crc)
        # Looking first spares the log most of the frames that would lose.
        if (
            os.lseek(fd, 0, os.SEEK_END) != self._size
            or disk.append(fd, pieces, self._size) != self._size
        ):
            return None
        return Appended(meta, self._size, self._size + sum(map(len, pieces)))

    def synced(self, fd: int, appended: Appended) -> None:
        if self._state is not None and self._size == appended.start:
            self._apply(*appended)
            self._size = appended.end
        if self._state is not None and self._state.end >= self._next_checkpoint:
            with suppress(OSError):
                self._save_checkpoint(fd, self._state)

    def sync_failed(self, appended: Appended) -> None:
        """Write the same bytes again: Linux marks pages clean when their sync fails, and the next
        would skip them.
        """
        with suppress(OSError), disk.opened(self.path, os.O_RDWR) as fd:
            os.pwrite(
                fd, os.pread(fd, appended.end - appended.start, appended.start), appended.start
            )

    def series(
        self, fd: int, state: State, name: str, after: int, last: int
    ) -> Iterator[tuple[Commit, bytes]]:
        """The commits that hold positions `after + 1` to `last` of a series, with their bodies."""
        if after >= last:
            return
        reader = Reader(fd, state.end)
        marks = state.marks[name]
        first = bisect_right(marks, after, key=lambda mark: mark.after) - 1
        try:
            for index in range(first, bisect_right(marks, last - 1, key=lambda mark: mark.after)):
                mark = marks[index]
                recent_name, recent = self._last_read
                start = (
                    recent if recent_name == name and mark.after <= recent.after <= after else mark
                )
                for frame in reader.frames(self._marker, start.offset, start.number):
                    commit: Commit = orjson.loads(frame.meta)
                    if commit.get("series") == name and commit["after"] <= after:
                        reached = commit["after"] + len(commit["sizes"])
                        if reached > after:
                            self._last_read = (
                                name,
                                Mark(commit["after"], frame.start, frame.number),
                            )
                            yield commit, frame.body
                            after = reached
                        if after >= last:
                            return
                    if frame.end >= mark.offset + MARK_SPAN:
                        break
            raise Damage(f"position {after + 1} of {name!r} is unreadable")
        except Damage as damage:
            raise self.corrupt(damage) from None

    def corrupt(self, reason: object) -> Corrupt:
        return Corrupt(
            f"The run {self.directory.name} is damaged: {reason}. "
            f"Restore {self.directory} from a backup, or delete the run."
        )

    def _apply(self, meta: bytes, start: int, end: int) -> None:
        commit: Commit = orjson.loads(meta)
        if self._state is None:
            self._state = State.before(commit)
        self._state.apply(commit, start, end)

    def _save_checkpoint(self, fd: int, state: State) -> None:
        """A checkpoint is only a cache, so it is checked when read and never synced."""
        content = _fingerprint(fd, state) + state.dump()
        self._plan_checkpoint(state, len(content))
        draft = self.directory / "checkpoint.new"
        with disk.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as out:
            os.writev(out, [crc32(content, _CHECKPOINT_LAYOUT).to_bytes(4, "little"), content])
        draft.replace(self.directory / "checkpoint")

    def _load_checkpoint(self, fd: int) -> None:
        try:
            saved = (self.directory / "checkpoint").read_bytes()
        except OSError:
            return
        if len(saved) > 8 and crc32(memoryview(saved)[4:], _CHECKPOINT_LAYOUT) == int.from_bytes(
            saved[:4], "little"
        ):
            state = State.load(saved[8:])
            if _fingerprint(fd, state) == saved[4:8]:
                self._state = state
                self._plan_checkpoint(state, len(saved))

    def _plan_checkpoint(self, state: State, size: int) -> None:
        # Spacing them by their own size keeps their cost for each commit constant as the run grows.
        self._next_checkpoint = state.end + max(_CHECKPOINT_SPAN, size // 8)


def split(commit: Commit, body: bytes, after: int, last: int) -> Iterator[tuple[int, bytes]]:
    """The commit's payloads at positions `after + 1` to `last`, with their positions."""
    offset = 0
    for position, size in enumerate(commit["sizes"], commit["after"] + 1):
        if after < position <= last:
            yield position, body[offset : offset + size]
        offset += size


def _fingerprint(fd: int, state: State) -> bytes:
    """Ties a checkpoint to the log that it was made from."""
    start = max(state.end - _FINGERPRINT_SIZE, 0)
    return crc32(os.pread(fd, state.end - start, start)).to_bytes(4, "little")
