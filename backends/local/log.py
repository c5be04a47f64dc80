"""One run's log file: appending to it, reading it, checkpointing it and erasing its inbox."""

import os
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple
from zlib import crc32

import orjson

from backends.local import disk, frames, packing
from backends.local.frames import Damage, Reader
from backends.local.packing import Body
from backends.local.state import INBOX, MARK_SPAN, Commit, Mark, State
from world import Corrupt, Run

_CHECKPOINT_SPAN = 2**15
_CHECKPOINT_LAYOUT = 2
"""This seeds the checksum, so a checkpoint of another layout is ignored like a damaged one."""
_FINGERPRINT_SIZE = 1024
_WRITTEN_BACK_SECONDS = 3600


class Appended(NamedTuple):
    """A frame that won its place in the log, and is not synced yet."""

    commit: Commit
    start: int
    end: int


class Log:
    """One run's log file, and the state that this process has folded from it.

    The state holds synced commits only. Hold `lock` to use it. Only this process's threads share
    that lock; other processes are kept in order by the rule in `frames`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / "log"
        self.lock = threading.Lock()
        self.has_id = False
        """Whether the run is known to have been given its id, which commits its creation."""
        self._forget()

    def _forget(self) -> None:
        self._state: State | None = None
        self._marker = b""
        self._size = 0
        self._last_read = ("", Mark(0, 0, 0))
        """The series last read and where that read ended, for a reader that goes on from there."""
        self._next_checkpoint = _CHECKPOINT_SPAN

    def stream_path(self, name: str) -> Path:
        return self.directory / f"stream-{disk.hashed(name)}"

    def create(self, commit: Commit, body: Body) -> None:
        """Write the file with its first commit.

        The caller syncs it before anyone can find the run.
        """
        self._marker = frames.new_marker()
        with disk.opened(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND) as fd:
            appended = self.append(fd, commit, body)
            assert appended
        # The fold takes the record in the form in which JSON gives it back.
        self._apply(orjson.loads(orjson.dumps(commit)), appended.start, appended.end)
        self._size = appended.end

    def refresh(self, fd: int) -> State:
        """Fold in the commits that were added since the last call. Raises `Corrupt`."""
        if self._state is not None and os.lseek(fd, 0, os.SEEK_END) == self._size:
            return self._state
        stat = disk.settled(fd)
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
            for frame in reader.frames(self._marker, *self._next_commit()):
                self._apply(packing.commit_of(frame), frame.start, frame.end)
            if self._state is None:
                raise Damage("its first commit is unreadable")
        except Damage as damage:
            self._forget()
            raise self.corrupt(damage) from None
        self._size = stat.st_size
        return self._state

    def append(self, fd: int, commit: Commit, body: Body) -> Appended | None:
        """Add a commit to the state that `refresh` gave, or return None if another came first."""
        meta = packing.pack_meta(commit, orjson.dumps(commit), body)
        _, number = self._next_commit()
        pieces = frames.encode(self._marker, self._size, number, meta, body.pieces, body.crc)
        # Looking first spares the log most of the frames that would lose.
        if os.lseek(fd, 0, os.SEEK_END) != self._size:
            return None
        if disk.append(fd, pieces, self._size) != self._size:
            return None
        return Appended(commit, self._size, self._size + sum(map(len, pieces)))

    def synced(self, fd: int, appended: Appended, run: Run) -> None:
        """Fold in a frame that is now durable, and save a checkpoint if one is due.

        `run` is the record that the frame's commit leads to.
        """
        if self._state is not None and self._size == appended.start:
            self._state.advance(*appended, run)
            self._size = appended.end
        self.checkpoint_if_due(fd)

    def checkpoint_if_due(self, fd: int) -> None:
        if self._state is not None and self._state.end >= self._next_checkpoint:
            with suppress(OSError):
                self._save_checkpoint(fd, self._state)

    def sync_failed(self, appended: Appended) -> None:
        """Write the frame's bytes again, so that the next sync does not skip them.

        Linux marks pages clean when their sync fails.
        """
        with suppress(OSError), disk.opened(self.path, os.O_RDWR) as fd:
            frame = disk.read_at(fd, appended.end - appended.start, appended.start)
            disk.write_at(fd, frame, appended.start)

    def series(
        self, fd: int, state: State, name: str, after: int, last: int
    ) -> Iterator[tuple[Commit, bytes]]:
        """Yield each commit that holds some of positions `after + 1` to `last`, with its body."""
        if after >= last:
            return
        reader = Reader(fd, state.end)
        marks = state.marks[name]
        first = bisect_right(marks, after, key=lambda mark: mark.after) - 1
        try:
            for index in range(first, bisect_right(marks, last - 1, key=lambda mark: mark.after)):
                mark = marks[index]
                recent_name, recent = self._last_read
                start = mark
                if recent_name == name and mark.after <= recent.after <= after:
                    start = recent
                for frame in reader.frames(self._marker, start.offset, start.number):
                    commit = packing.commit_of(frame)
                    if commit.get("series") == name and commit["after"] <= after:
                        reached = commit["after"] + len(commit["sizes"])
                        if reached > after:
                            self._last_read = (
                                name,
                                Mark(commit["after"], frame.start, frame.number),
                            )
                            yield commit, packing.payloads_of(frame)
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
            f"Restore {self.directory} from a backup, or delete the run by that uid."
        )

    def _next_commit(self) -> tuple[int, int]:
        """Return the offset from which to look for the next commit, and that commit's number."""
        if self._state is None:
            return 0, 1
        return self._state.end, self._state.commits + 1

    def _apply(self, commit: Commit, start: int, end: int) -> None:
        if self._state is None:
            self._state = State.before(commit)
        self._state.apply(commit, start, end)

    def _save_checkpoint(self, fd: int, state: State) -> None:
        """Save the state without a sync. A checkpoint is only a cache, and is checked when read."""
        content = _fingerprint(fd, state) + state.dump()
        self._plan_checkpoint(state, len(content))
        draft = self.directory / "checkpoint.new"
        with disk.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as out:
            os.write(out, crc32(content, _CHECKPOINT_LAYOUT).to_bytes(4, "little") + content)
        draft.replace(self.directory / "checkpoint")

    def _load_checkpoint(self, fd: int) -> None:
        try:
            saved = (self.directory / "checkpoint").read_bytes()
        except OSError:
            return
        checksum = int.from_bytes(saved[:4], "little")
        if len(saved) > 8 and crc32(memoryview(saved)[4:], _CHECKPOINT_LAYOUT) == checksum:
            state = State.load(saved[8:])
            if _fingerprint(fd, state) == saved[4:8]:
                self._state = state
                self._plan_checkpoint(state, len(saved))

    def _plan_checkpoint(self, state: State, size: int) -> None:
        # Spacing them by their own size keeps their cost for each commit constant as the run grows.
        self._next_checkpoint = state.end + max(_CHECKPOINT_SPAN, size // 8)


def split(commit: Commit, body: bytes, after: int, last: int) -> Iterator[tuple[int, bytes]]:
    """Yield the commit's payloads at positions `after + 1` to `last`, with their positions."""
    offset = 0
    for position, size in enumerate(commit["sizes"], commit["after"] + 1):
        if after < position <= last:
            yield position, body[offset : offset + size]
        offset += size


def _fingerprint(fd: int, state: State) -> bytes:
    """Return a checksum of the log's end, which ties a checkpoint to the log it was made from."""
    start = max(state.end - _FINGERPRINT_SIZE, 0)
    return crc32(disk.read_at(fd, state.end - start, start)).to_bytes(4, "little")


def scrub_inbox(log: Log) -> None:
    """Erase the messages of a deleted run whose log is kept for its forks.

    The inbox shares the file with the events. The file is therefore copied with the payload, key
    and digest of each message blanked, and the copy takes its place. A crash leaves the old file or
    the new one. Every frame keeps its offset and its length, so what other processes have cached
    about the log stays true. A deleted run takes no commit, so none can be lost.
    """
    done = log.directory / "scrubbed"
    if done.exists():
        return
    draft = log.directory / f"log.{os.urandom(4).hex()}.new"
    try:
        # The last fork may be deleted meanwhile, and a damaged log cannot be copied faithfully.
        with suppress(FileNotFoundError, frames.Damage):
            with disk.opened(log.path) as source, draft.open("xb") as copy:
                _copy_without_messages(source, copy)
            disk.sync_paths([draft])
            disk.rename(draft, log.path)
            disk.unlink(log.directory / "checkpoint")
            disk.sync_paths([log.directory])
            disk.touch(done)
    finally:
        disk.unlink(draft)


def _copy_without_messages(source: int, copy: BinaryIO) -> None:
    size = os.fstat(source).st_size
    reader = frames.Reader(source, size)
    marker = reader.read(0, frames.MARKER_SIZE)
    for frame in reader.frames(marker, 0, 1):
        meta, body = frame.meta, frame.body
        commit = packing.commit_of(frame)
        if commit.get("series") == INBOX:
            commit["message"] = ("", "")
            meta = orjson.dumps(commit).ljust(len(meta))
            body = bytes(len(frame.meta) + len(body) - len(meta))
        # Torn and losing frames may hold messages too. Skipping them leaves zeros in their place.
        copy.seek(frame.start)
        checksum = frames.checksum([body])
        copy.writelines(frames.encode(marker, frame.start, frame.number, meta, [body], checksum))
    copy.truncate(size)
