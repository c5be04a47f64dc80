"""A thread that runs jobs in order.

An executor would add a second future and its locks to every commit.
"""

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
    def __init__(self, name: str) -> None:
        self._jobs: _Jobs = SimpleQueue()
        # A daemon, so that a World left open does not keep the process alive. Stores survive being
        # cut off.
        threading.Thread(target=_serve, args=[self._jobs], name=name, daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], T], *, last: bool = False) -> asyncio.Future[T]:
        """Cancelling skips a job that has not started, unless it is the `last`, after which the
        thread ends.
        """
        reply: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, reply, last))
        return reply


def _serve(jobs: _Jobs) -> None:
    while _run_next(jobs):
        pass


def _run_next(jobs: _Jobs) -> bool:
    """A function of its own, so that an idle thread holds on to no job."""
    if (entry := jobs.get()) is None:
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
