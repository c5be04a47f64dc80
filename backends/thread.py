"""A worker thread for the backends whose storage calls block."""

import asyncio
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Jobs = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any], bool] | None]


class Thread:
    """A thread that runs blocking jobs one at a time, in the order of their submission.

    It stands in for an executor, which would add a second future and its locks to every commit.
    """

    def __init__(self, name: str) -> None:
        self._jobs: _Jobs = SimpleQueue()
        # The thread is a daemon, so that a World left open does not keep the process alive. That is
        # safe because a store must survive a crash at any point.
        threading.Thread(target=_serve, args=[self._jobs], name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], T], *, last: bool = False) -> asyncio.Future[T]:
        """Queue a job, and return the future of its result.

        Cancelling the future skips a job that has not started. A job marked `last` runs even then,
        and the thread ends after it.
        """
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, reply, last))
        return reply


def _serve(jobs: _Jobs) -> None:
    while _run_next(jobs):
        pass


def _run_next(jobs: _Jobs) -> bool:
    """Run one job, and return whether more may follow.

    This is a function of its own so that an idle thread keeps no reference to its last job.
    """
    entry = jobs.get()
    if entry is None:
        return False
    job, reply, last = entry
    if last or not reply.cancelled():
        result, failure = None, None
        try:
            result = job()
        except Exception as error:
            failure = error
        with suppress(RuntimeError):  # The loop is closed, so nobody waits.
            reply.get_loop().call_soon_threadsafe(_settle, reply, result, failure)
    return not last


def _settle(reply: asyncio.Future[Any], result: object, failure: Exception | None) -> None:
    if reply.cancelled():
        return
    if failure is None:
        reply.set_result(result)
    else:
        reply.set_exception(failure)
