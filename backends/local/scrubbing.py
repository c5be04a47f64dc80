"""Erasing the inbox of a deleted run whose log is kept for its forks.

The inbox shares the log's file with the events. The file is copied with each message blanked, and
the copy then takes its place. Every frame keeps its offset and its length, so what other processes
have cached about the log stays true. A deleted run takes no commit, so none can be lost.
"""

import os
from contextlib import suppress
from typing import BinaryIO

import orjson

from backends.local import disk, frames
from backends.local.log import Log
from backends.local.state import INBOX, Commit


def scrub_inbox(log: Log) -> None:
    """Blank the payload, key and digest of every message. A crash leaves the old or new file."""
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
            draft.replace(log.path)
            (log.directory / "checkpoint").unlink(missing_ok=True)
            disk.sync_paths([log.directory])
            disk.touch(done)
    finally:
        draft.unlink(missing_ok=True)


def _copy_without_messages(source: int, copy: BinaryIO) -> None:
    size = os.fstat(source).st_size
    reader = frames.Reader(source, size)
    marker = reader.read(0, frames.MARKER_SIZE)
    for frame in reader.frames(marker, 0, 1):
        meta, body = frame.meta, frame.body
        commit: Commit = orjson.loads(meta)
        if commit.get("series") == INBOX:
            commit["message"] = ("", "")
            meta = orjson.dumps(commit).ljust(len(meta))
            body = bytes(len(body))
        # Torn and losing frames may hold messages too. Skipping them leaves zeros in their place.
        copy.seek(frame.start)
        checksum = frames.checksum([body])
        copy.writelines(frames.encode(marker, frame.start, frame.number, meta, [body], checksum))
    copy.truncate(size)
