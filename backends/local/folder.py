"""A namespace's directory: opening it, where things are in it, and how git is kept out of it."""

import errno
import os
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from backends.local import disk, formats
from backends.local.buckets import LEVELS, UID_DIGITS, Buckets
from backends.local.index import Index
from backends.local.log import Log
from backends.local.state import State
from backends.local.trees import Tree
from backends.local.wakes import Wakes, is_lease
from world import Corrupt, Invalid

_NAMESPACE_ENTRIES = (
    *(".gitignore", "format", "runs", "ids", "trash", "index", "checked", "bucket"),
    *(formats.FIRST.creating, formats.FIRST.due, formats.LATEST.creating, formats.LATEST.due),
)
_GITIGNORE_HEADING = "# Written by durable-world: runs hold prompts, results and secrets.\n"
CACHED_RUNS = 2048

is_uid = re.compile("[0-9a-f]{32}").fullmatch

_TRANSIENT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EMFILE, errno.ENFILE)


def now() -> int:
    return time.time_ns() // 10**6


class Folder:
    """The directory of one namespace, with a cache of the logs that were used most recently.

    Several threads may use it at once.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.runs = root / "runs"
        self.run_tree = Tree(self.runs)
        self.ids = root / "ids"
        self.trash = root / "trash"
        self.index = Index(root / "index")
        self._buckets = Buckets(root, lambda: next(self.uids(None, reverse=True), None))
        self._lock = threading.Lock()
        self._logs: OrderedDict[str, Log] = OrderedDict()
        self._last_created = 0
        self._use(formats.LATEST)

    def _use(self, format: formats.Format) -> None:
        self.format = format
        self.creating = self.root / format.creating
        self.wakes = Wakes(self.root / format.due)

    def open(self, *, is_default_name: bool) -> None:
        """Create the directory if it is missing, and refuse one of a newer format.

        `is_default_name` says that the data directory has the name that this backend gives it, and
        so may be hidden from git as a whole.
        """
        try:
            self._prepare(is_default_name)
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and error.errno in _TRANSIENT:
                raise
            raise Invalid(
                f"Cannot keep data in {self.root.parent}: {getattr(error, 'strerror', error)}. "
                "Set WORKFLOW_LOCAL_DATA_DIR to a directory that you can write to."
            ) from None

    def _prepare(self, is_default_name: bool) -> None:
        if not (self.root / "format").exists():
            formats.create(self.root)
        self._use(formats.read(self.root))
        if not os.access(self.root, os.W_OK):
            raise PermissionError(errno.EACCES, "it is not writable")
        _ignore_in_git(self.root, is_default_name)
        if self.format is formats.LATEST:
            formats.finish_upgrade(self.root)
            self._prepare_index()
        disk.sync_paths([self.root])

    def _prepare_index(self) -> None:
        """Start the index for listing. Runs can be read without it, so a failure is no error."""
        with suppress(OSError):
            if not self.index.is_complete():
                disk.make_directory(self.index.directory)
                self.index.reserve_stamps()
                if not disk.names(self.runs):
                    self.index.mark_complete()

    def destroy(self) -> None:
        # No namespace has a dot, and the rename is the commit point.
        with suppress(FileNotFoundError):
            disk.rename(
                self.root, self.root.with_name(f"{self.root.name}.destroyed.{os.urandom(8).hex()}")
            )
        disk.sync_paths([self.root.parent])
        for remains in self.root.parent.glob(f"{self.root.name}.destroyed.*"):
            disk.remove(remains)

    def new_uid(self) -> str:
        """Return a uid that sorts after the earlier ones, so `runs/` is in order of creation."""
        bucket = ""
        if self.format.has_buckets:
            bucket = self._buckets.choose()
        with self._lock:
            self._last_created = max(self._last_created + 1, time.time_ns() // 1000)
            return f"{bucket}{self._last_created:014x}{os.urandom(9).hex()}"[:UID_DIGITS]

    def run_name(self, uid: str) -> str:
        return "/".join([*(uid[:length] for length in LEVELS), uid])

    def directory(self, uid: str) -> Path:
        return self.runs / self.run_name(uid)

    def uids(
        self, cursor: str | None, *, reverse: bool, below: Path | None = None
    ) -> Iterator[str]:
        """Yield the uids past the cursor in `runs/`, or in the directory `below`.

        Some of them may belong to no run.
        """
        directory = below or self.runs
        for name in sorted(disk.names(directory), reverse=reverse):
            if cursor and comes_before(name, cursor[: len(name)], reverse):
                continue
            if len(name) in LEVELS:
                yield from self.uids(cursor, reverse=reverse, below=directory / name)
            elif name != cursor and is_uid(name):
                yield name

    def remove_wake(self, uid: str, name: str | None) -> None:
        """Remove a wake-up or a lease that another lease may have replaced.

        Listings find a held run by its lease, and one in progress could miss both of the two.
        """
        if self.format.has_index and is_lease(name):
            try:
                self.index.stamp(uid)
            except OSError:
                # The entry stays, and a claim removes it when its time has passed.
                return
        self.wakes.remove(name)

    def id_directory(self, id: str) -> Path:
        """Return the directory whose one empty file is named for the uid that has this id."""
        return self.ids / disk.hashed(id)

    def uid_of(self, id: str) -> str | None:
        """Return the uid that the id was last given to. That run may have been deleted since."""
        return next(iter(disk.names(self.id_directory(id))), None)

    def is_marked_deleted(self, uid: str) -> bool:
        """Return whether the run was deleted while its log was too damaged to record that."""
        return (self.directory(uid) / "deleted").exists()

    def log(self, uid: str, *, keep: bool = True) -> Log:
        """Return the run's log from the cache, or a new one, which is cached if `keep` is set."""
        with self._lock:
            log = self._logs.get(uid)
            if log is not None:
                self._logs.move_to_end(uid)
                return log
            log = Log(self.directory(uid))
            if keep:
                self._logs[uid] = log
                if len(self._logs) > CACHED_RUNS:
                    self._logs.popitem(last=False)
            return log

    def forget(self, uid: str) -> None:
        with self._lock:
            self._logs.pop(uid, None)

    def state(self, log: Log, fd: int) -> State | None:
        """Return the run's state now, or None if its creation has not committed.

        The caller must hold the log's lock.
        """
        try:
            state = log.refresh(fd)
        except Corrupt:
            # A log that is being created is incomplete too, and may have been completed since.
            if (self.creating / log.directory.name).exists():
                return None
            state = log.refresh(fd)
        if not log.has_id and state.commits == 1:
            if (self.id_directory(state.run.id) / state.run.uid).exists():
                disk.sync_paths([self.ids])
            else:
                # The id is also gone if the run was deleted a moment ago.
                state = log.refresh(fd)
                if state.commits == 1:
                    return None
        log.has_id = True
        return state

    @contextmanager
    def reading(self, uid: str, *, keep: bool = True) -> Iterator[tuple[Log, int, State | None]]:
        """Open and lock the run's log, and give the log, its descriptor and its state.

        The state does not change within the block. It is None if there is no such run.
        """
        log = self.log(uid, keep=keep)
        try:
            fd = disk.open_file(log.path)
        except FileNotFoundError:
            self.forget(uid)
            yield log, -1, None
            return
        try:
            with log.lock:
                yield log, fd, self.state(log, fd)
        finally:
            os.close(fd)


def comes_before(name: str, other: str, reverse: bool) -> bool:
    if reverse:
        return name > other
    return name < other


def _ignore_in_git(namespace: Path, is_default_name: bool) -> None:
    """Make git ignore a namespace's files by name, and all of a data directory that is ours.

    A full or partly read-only disk must not keep the runs from being read, so a failure is left
    for the next opening to make up.
    """
    with suppress(OSError):
        _write_gitignore(namespace, "".join(f"/{entry}\n" for entry in _NAMESPACE_ENTRIES))
        data_dir = namespace.parent
        if is_default_name and _holds_only_namespaces(data_dir):
            _write_gitignore(data_dir, "*\n")


def _holds_only_namespaces(data_dir: Path) -> bool:
    for name in disk.names(data_dir):
        entry = data_dir / name
        if not entry.is_dir() or not set(disk.names(entry)) <= set(_NAMESPACE_ENTRIES):
            return False
    return True


def _write_gitignore(directory: Path, patterns: str) -> None:
    """Write a .gitignore, unless there is one. An empty one is what a crash here leaves."""
    path = directory / ".gitignore"
    if not path.exists() or path.stat().st_size == 0:
        with disk.opened(path, os.O_WRONLY | os.O_CREAT) as fd:
            os.write(fd, (_GITIGNORE_HEADING + patterns).encode())
