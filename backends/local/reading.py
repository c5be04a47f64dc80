"""The operations that only read. None of them changes a file."""

import os
from contextlib import ExitStack
from zlib import crc32

from backends import refusals
from backends.local import disk
from backends.local.folder import Folder, is_uid
from backends.local.frames import Reader
from backends.local.log import Log, split
from backends.local.state import EVENTS, INBOX, State, stream_series
from world import Chunk, ChunkPage, Corrupt, Event, Message, Run


def undeleted(folder: Folder, uid: str, *, keep: bool = True) -> Run | None:
    """Return the record of a run, or None if it is missing or deleted."""
    try:
        with folder.reading(uid, keep=keep) as (_, _, state):
            if state is None or state.run.deleted:
                return None
            return folder.wakes.record(state)
    except Corrupt:
        if folder.is_marked_deleted(uid) or not folder.directory(uid).exists():
            return None
        raise


def is_gone(folder: Folder, uid: str) -> bool:
    """Return whether the run is deleted, or was never created and will not be."""
    try:
        if (folder.creating / uid).exists() or undeleted(folder, uid, keep=False) is not None:
            return False
    except Corrupt:
        return False
    # A process that an upgrade has shut out no longer sees the creations in progress.
    return folder.creating.exists()


def forks(folder: Folder, uid: str) -> list[str]:
    return list(filter(is_uid, disk.names(folder.directory(uid) / "forks")))


def _is_readable(folder: Folder, run: Run) -> bool:
    """Return whether the run is undeleted, or has an undeleted descendant.

    The forks themselves are read, so that the answer is right even if a purge was cut short.
    """
    if not run.deleted:
        return True
    waiting = forks(folder, run.uid)
    while waiting:
        fork = waiting.pop()
        if not is_gone(folder, fork):
            return True
        waiting += forks(folder, fork)
    return False


def get(folder: Folder, id: str) -> Run | None:
    uid = folder.uid_of(id)
    if uid is None:
        return None
    return named_run(folder, uid)


def named_run(folder: Folder, uid: str) -> Run | None:
    """Return the run with a uid that `ids/` names, or None if it is deleted.

    A run that has lost its log must not pass for deleted, so it raises `Corrupt`.
    """
    run = undeleted(folder, uid)
    if run is None:
        check_log_is_not_lost(folder, uid)
    return run


def check_log_is_not_lost(folder: Folder, uid: str) -> None:
    """Raise `Corrupt` if the run has a directory and no log, and no creation explains that."""
    log = folder.log(uid, keep=False)
    # The order matters. A creation is noted before it makes the directory, and has written the log
    # when its note goes. A purge renames the whole directory.
    if (
        log.directory.exists()
        and not (folder.creating / uid).exists()
        and not log.path.exists()
        and not folder.is_marked_deleted(uid)
        and log.directory.exists()
    ):
        raise Corrupt(
            f"The run {uid} has lost its log. Restore {log.directory} from a backup, or remove it."
        )


def get_by_uid(folder: Folder, uid: str) -> Run | None:
    with folder.reading(uid) as (_, fd, state):
        if fd < 0:
            check_log_is_not_lost(folder, uid)
        if state is None or not _is_readable(folder, state.run):
            return None
        return folder.wakes.record(state)


def events(folder: Folder, uid: str, after: int, limit: int) -> list[Event]:
    with folder.reading(uid) as (log, fd, state):
        if state is None or not _is_readable(folder, state.run):
            raise refusals.no_run(uid)
        last = min(after + limit, state.run.last_seq)
        return [
            Event(seq, commit["token"], payload)
            for commit, body in log.series(fd, state, EVENTS, after, last)
            for seq, payload in split(commit, body, after, last)
        ]


def inbox(folder: Folder, uid: str, after: int, limit: int) -> list[Message]:
    with folder.reading(uid) as (log, fd, state):
        if state is None or state.run.deleted:
            raise refusals.no_run(uid)
        return messages(log, fd, state, after, limit)


def messages(log: Log, fd: int, state: State, after: int, limit: int) -> list[Message]:
    last = min(after + limit, state.run.inbox_length)
    found = []
    for commit, body in log.series(fd, state, INBOX, after, last):
        position = commit["after"] + 1
        payload = None
        if position > state.run.acknowledged:
            payload = body
        found.append(Message(position, *commit["message"], payload))
    return found


def stream(folder: Folder, uid: str, name: str, after: int, limit: int) -> ChunkPage:
    try:
        return _stream(folder, uid, name, after, limit)
    except FileNotFoundError:
        pass
    # Its file goes after the commit that drops it or deletes the run, so a second look finds that
    # commit.
    try:
        return _stream(folder, uid, name, after, limit)
    except FileNotFoundError:
        raise folder.log(uid).corrupt(f"the file of its stream {name!r} is missing") from None


def _stream(folder: Folder, uid: str, name: str, after: int, limit: int) -> ChunkPage:
    with ExitStack() as stack:
        log, fd, state = stack.enter_context(folder.reading(uid))
        if state is None or not _is_readable(folder, state.run):
            raise refusals.no_run(uid)
        if state.is_dropped(name):
            raise refusals.stream_dropped(uid, name)
        length = state.run.streams.get(name, 0)
        last = min(after + limit, length)
        chunks: list[Chunk] = []
        if after < last:
            data = stack.enter_context(disk.opened(log.stream_path(name)))
            reader = Reader(data, os.fstat(data).st_size)
            for commit, _ in log.series(fd, state, stream_series(name), after, last):
                offset, crc = commit["chunks"]
                body = reader.read(offset, sum(commit["sizes"]))
                if crc32(body) != crc:
                    raise log.corrupt(
                        f"its stream {name!r} is unreadable after position {commit['after']}"
                    )
                chunks += (
                    Chunk(position, commit["token"], part)
                    for position, part in split(commit, body, after, last)
                )
        return ChunkPage(chunks, name in state.closed and last == length)
