"""One case on one set-up: start a worker, let it crash, start another, and count."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess

from benchmarks.crashes import worker
from benchmarks.crashes.cases import Case
from benchmarks.crashes.counting import Counts, count
from benchmarks.crashes.worker import Job

# A run may have to sit out several timeouts of 10 s in a row, and slow must not count as stuck.
PATIENCE_SECONDS = 180

# Nothing shows that a resumed worker has no more effects to come, so it is watched for this long.
WATCH_SECONDS = 3

# Workers are forked from a process that has imported the libraries, which saves seconds for each.
PROCESSES = multiprocessing.get_context("forkserver")

# Starting a process polls all the others, and two threads must not poll one process at once.
_polling = threading.Lock()


class BrokenTrial(Exception):
    """A trial did not go as its case describes, so its counts would mean nothing."""


def run(job: Job, case: Case) -> Counts:
    record = job.record
    with ExitStack() as workers:
        first = workers.enter_context(_worker(job, case))
        last = first
        if case.point is not None:
            if not _wait(job, first, lambda: bool(record.find("crash"))):
                raise _broken(job, f"The worker never reached the point {case.point!r}.")
            if case.signal == signal.SIGKILL:
                _see_killed(job, first)
            last = workers.enter_context(_worker(job, None))
        # A run that does not end in time is a result, which is counted as stuck.
        _wait(job, last, lambda: bool(record.find("end")))
        if case.signal == signal.SIGSTOP:
            _resume(job, first)
    return count(record)


def _see_killed(job: Job, process: BaseProcess) -> None:
    if not _wait(job, process, lambda: _exit_code(process) == -signal.SIGKILL):
        raise _broken(job, "The first worker did not die of SIGKILL.")


def _resume(job: Job, paused: BaseProcess) -> None:
    assert paused.pid is not None
    if job.record.find("resumed"):
        raise _broken(job, "The first worker did not stay paused.")
    os.kill(paused.pid, signal.SIGCONT)
    if not _wait(job, paused, lambda: bool(job.record.find("resumed"))):
        raise _broken(job, "The paused worker did not resume.")
    time.sleep(WATCH_SECONDS)
    if _exit_code(paused) is not None:
        raise _broken(job, "The resumed worker ended while it was being watched.")


@contextmanager
def _worker(job: Job, crash: Case | None) -> Iterator[BaseProcess]:
    process = PROCESSES.Process(target=worker.main, args=(job, crash))
    with _polling:
        process.start()
    try:
        yield process
    finally:
        with _polling:
            if process.is_alive():
                process.kill()
            process.join()


def _wait(job: Job, process: BaseProcess, condition: Callable[[], bool]) -> bool:
    """Return whether `condition` came true in time. The process must not end before it does."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        code = _exit_code(process)
        if condition():
            return True
        if code is not None:
            raise _broken(job, f"A worker ended by itself, with status {code}.")
        time.sleep(0.05)
    return False


def _exit_code(process: BaseProcess) -> int | None:
    with _polling:
        return process.exitcode


def _broken(job: Job, problem: str) -> BrokenTrial:
    output = job.log.read_text(errors="replace")[-3000:]
    return BrokenTrial(f"{problem} The workers' output ends:\n{output}")
