"""Syncing many files at once, so that the syncs share the drive's flushes.

Starting a thread costs as much as a sync, so a process keeps its helpers while groups keep coming.
A caller works on its own group too, and never waits for a helper to become free.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

assert sys.platform != "win32"

HELPERS = 7
IDLE_SECONDS = 1.0
"""A helper ends when it has had no work for this long."""


class _Group:
    """The files of one call of `sync_all`. Each thread that works on them takes the next."""

    def __init__(self, sync_one: Callable[[int], None], fds: Sequence[int]) -> None:
        self._sync_one = sync_one
        self._waiting = deque(fds)
        self.outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        """One item for each file whose sync has ended."""

    def work(self) -> None:
        while True:
            try:
                fd = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._sync_one(fd)
            except Exception as error:
                self.outcomes.put(error)
            else:
                self.outcomes.put(None)


class _Helpers:
    """The threads that help with the groups of this process."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as the child of a fork must, because it has none of the threads."""
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._invitations: SimpleQueue[_Group] = SimpleQueue()

    def invite(self, group: _Group, count: int) -> None:
        """Ask some helpers to work on the group. They may come late, or not at all."""
        with self._lock:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            # Only one is added at a time, so that a lone group does not pay for them all.
            if len(self._threads) < count:
                self._add_thread()
            for _ in range(min(count, len(self._threads))):
                self._invitations.put(group)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, name="durable-world local sync", daemon=True)
        with suppress(RuntimeError):  # The process is at its limit of threads.
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        with suppress(Empty):
            while True:
                self._invitations.get(timeout=IDLE_SECONDS).work()


_helpers = _Helpers()
os.register_at_fork(after_in_child=_helpers.forget)


def sync_all(sync_one: Callable[[int], None], fds: Sequence[int]) -> None:
    """Call `sync_one` on each file. No sync is still running when this returns or raises."""
    if len(fds) == 1:
        sync_one(fds[0])
        return
    group = _Group(sync_one, fds)
    _helpers.invite(group, min(len(fds) - 1, HELPERS))
    group.work()
    outcomes = [group.outcomes.get() for _ in fds]
    for outcome in outcomes:
        if outcome is not None:
            raise outcome
