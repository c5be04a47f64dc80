"""Keeping a worker's signal handlers out of the processes that its steps fork.

A forked child inherits the handlers, and the socket through which asyncio hears of signals. So
when `multiprocessing` terminates a child, the child would live on and the worker would shut down.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_workers: list[None] = []
_forking = threading.local()


@contextmanager
def plain_signals_in_children() -> Iterator[None]:
    """While the block runs, a forked child handles signals as a new Python process does."""
    _workers.append(None)
    try:
        yield
    finally:
        _workers.pop()


def _before_fork() -> None:
    # A signal must not reach the child before its handlers are reset.
    _forking.mask = None
    if _workers:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
