"""Stopping one operation at a chosen point, as a crash would.

A World that processes can share is opened in a forked process. That process counts the lines of
Python that it runs outside the standard library, on any thread, and gets SIGKILL before the chosen
one. Any other World's operation is cancelled as it comes back from the chosen wait.
"""

import asyncio
import itertools
import os
import pickle
import signal
import sys
import threading
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, BinaryIO

from conformance.concurrency import ProcessPeer, can_share, frame
from conformance.context import Context, Namespace

Write = Callable[[Context], Coroutine[Any, Any, object]]
Interrupt = Callable[[Write, int | None], Awaitable[int | None]]
"""Runs a write up to a point, counted from 1, or to its end if the point is None.

Returns how many points the write passed if it ended, and None if it was stopped.
"""

_LONGEST_WRITE_SECONDS = 60


@asynccontextmanager
async def interrupter(ctx: Context) -> AsyncIterator[Interrupt]:
    if not (hasattr(os, "fork") and can_share(ctx.namespace)):
        yield partial(_cancel, ctx)
        return
    forker = _Forker(ctx.namespace)
    try:
        await forker.start()
        yield forker.kill_writer
    finally:
        await forker.close()


async def _cancel(ctx: Context, write: Write, point: int | None) -> int | None:
    async def run() -> int:
        return await _count_waits(write(ctx), point)

    task = asyncio.create_task(run())
    await asyncio.gather(task, return_exceptions=True)
    if task.cancelled():
        return None
    return task.result()


@types.coroutine
def _count_waits(
    write: Coroutine[Any, Any, object],
    cancel_at: int | None,
) -> Generator[Any, None, int]:
    """Drive a coroutine as `await` does, but end its wait number `cancel_at` by cancelling it."""
    waits = 0
    error: BaseException | None = None
    while True:
        try:
            if error is None:
                awaited = write.send(None)
            else:
                awaited = write.throw(error)
        except StopIteration:
            return waits
        waits += 1
        error = None
        try:
            yield awaited
        except (Exception, asyncio.CancelledError) as raised:
            error = raised
        if waits == cancel_at:
            error = asyncio.CancelledError()


class _Forker(ProcessPeer):
    """A process that has imported the backend and forks each writer, to save time."""

    module = __name__

    async def kill_writer(self, write: Write, point: int | None) -> int | None:
        lines: int | None = await self.ask((write, point))
        return lines


class _LineCounter:
    """A tracer that counts the backend's lines of Python, and kills the process at a chosen one."""

    def __init__(self, fatal_line: int | None) -> None:
        self.is_counting = False
        self._fatal_line = fatal_line
        self._lines = itertools.count(1)

    def total(self) -> int:
        return next(self._lines) - 1

    def trace_call(self, frame: types.FrameType, event: str, argument: object) -> Any:
        # How often the event loop turns varies from run to run, and would shift the count.
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if self.is_counting and package not in sys.stdlib_module_names and package != "conformance":
            return self._trace_line
        return None

    def _trace_line(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if event == "line" and next(self._lines) == self._fatal_line:
            os.kill(os.getpid(), signal.SIGKILL)
        return self._trace_line


async def _write_and_die(
    namespace: Namespace,
    write: Write,
    point: int | None,
    report: int,
) -> None:
    """Report the count of lines or the error, and end before any background work can."""
    counter = _LineCounter(point)
    threading.settrace(counter.trace_call)
    try:
        async with namespace.open() as ctx:
            sys.settrace(counter.trace_call)
            counter.is_counting = True
            await write(ctx)
            os.write(report, pickle.dumps((counter.total(), None)))
            os._exit(0)
    except Exception as error:
        os.write(report, pickle.dumps((None, f"{type(error).__name__}: {error}")))


def _fork_writer(namespace: Namespace, write: Write, point: int | None) -> object:
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            # A writer that hangs must not outlive the check.
            signal.alarm(_LONGEST_WRITE_SECONDS)
            asyncio.run(_write_and_die(namespace, write, point, writing))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        report = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if report:
        return pickle.loads(report)
    if status == -signal.SIGKILL:
        return None, None
    return None, f"The writer ended with status {status}."


def _read(requests: BinaryIO) -> Any:
    return pickle.loads(requests.read(int.from_bytes(requests.read(4))))


def main() -> None:
    """Serve a `_Forker`. This process never opens the World, so it has no threads when it forks."""
    # Whatever the backend prints must not mix with the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, KeyboardInterrupt):
        target, settings = _read(sys.stdin.buffer)
        namespace = Namespace(target, settings, settings["namespace"])
        namespace.world()  # This imports the driver.
        reply: object = None, None
        while True:
            replies.write(frame(reply))
            replies.flush()
            reply = _fork_writer(namespace, *_read(sys.stdin.buffer))
