"""Matching the signals that a workflow was sent with the waits of its code.

Unread signals outlast `continue_as_new`. If each continuation held a copy of them all, a backlog
would make the log grow with its square. So a continuation holds a copy only while that is small, or
once enough continuations have passed to pay for it. The others note just which signals were taken.
"""

import asyncio
import itertools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from harness.log.classes import Classes
from harness.log.codec import Packed
from harness.log.events import ContinuedAsNew, Record, Signal
from harness.workflows.inputs import Inputs, Misfit

_COPY_BYTES_PER_CONTINUATION = 4096
_MAX_COPY_BYTES = 16 * 2**20


@dataclass(frozen=True, slots=True)
class _Unread:
    """A signal that no wait has taken yet."""

    name: str
    value: Packed
    size: int
    number: int
    """Its place among all the signals since the latest copy."""
    ordinal: int
    """Its place among those with its name."""


class _Wait(NamedTuple):
    """One `wait_for_signal`, with the classes that it decodes a value by."""

    future: asyncio.Future[Any]
    classes: Classes


class Signals:
    """The unread signals of one run, and the waits of its code that no signal has ended yet."""

    def __init__(self) -> None:
        self._clear_unread()
        self._clear_waits()

    def _clear_unread(self) -> None:
        self._unread: dict[str, OrderedDict[int, _Unread]] = {}
        self.size = 0
        """The bytes of the unread signals."""
        self._numbers = itertools.count()
        self._counts: dict[str, int] = {}
        self._continuations_since_copy = 0

    def _clear_waits(self) -> None:
        self._waits: dict[str, list[_Wait]] = {}
        self._misfits: dict[int, list[object]] = {}
        """For a signal's number, the types that it was offered to and does not fit."""
        self.taken: list[int] = []
        """The numbers of the signals that the code has taken since it started."""

    def apply(self, record: Record) -> None:
        if isinstance(record, Signal):
            self._add(record.name, record.value)
        elif isinstance(record, ContinuedAsNew):
            self._carry_over(record)

    def wait(self, name: str, future: asyncio.Future[Any], classes: Classes) -> None:
        self._waits.setdefault(name, []).append(_Wait(future, classes))

    def awaited_names(self) -> list[str]:
        for name, waits in list(self._waits.items()):
            waits[:] = [wait for wait in waits if not wait.future.done()]
            if not waits:
                del self._waits[name]
        return list(self._waits)

    def copy_if_cheap(self) -> list[list[Packed]] | None:
        """Return the name and value of each unread signal, if a continuation is to hold them."""
        allowed = (self._continuations_since_copy + 1) * _COPY_BYTES_PER_CONTINUATION
        if self.size > min(allowed, _MAX_COPY_BYTES):
            return None
        signals = [signal for queue in self._unread.values() for signal in queue.values()]
        signals.sort(key=lambda signal: signal.number)
        return [[signal.name, signal.value] for signal in signals]

    def offer(self, inputs: Inputs) -> bool:
        """Offer the oldest signal that a wait has not passed over. Return whether there was one."""
        if not self._unread:
            return False
        offers = []
        for name in self.awaited_names():
            for wait in self._waits[name]:
                signal = self._first_for(name, wait)
                if signal is not None:
                    offers.append((signal, wait))
        if not offers:
            return False
        signal, wait = min(offers, key=lambda offer: offer[0].number)
        misfits = self._misfits.pop(signal.number, [])
        key = f"signal:{signal.name}:{signal.ordinal}:{len(misfits)}"
        try:
            wait.future.set_result(inputs.signal(key, signal.value, wait.classes))
        except Misfit:
            self._misfits[signal.number] = [*misfits, wait.classes.annotation]
            return True
        except ValueError as error:
            # Only in a log of 0.1.0, which raised pydantic's error in the workflow.
            wait.future.set_exception(error)
        self._remove(signal.name, signal.number)
        self.taken.append(signal.number)
        return True

    def _first_for(self, name: str, wait: _Wait) -> _Unread | None:
        if name in self._unread:
            for signal in self._unread[name].values():
                if wait.classes.annotation not in self._misfits.get(signal.number, ()):
                    return signal
        return None

    def _add(self, name: str, value: Packed) -> None:
        self._counts[name] = self._counts.get(name, 0) + 1
        size = len(orjson.dumps([name, value]))
        signal = _Unread(name, value, size, next(self._numbers), self._counts[name])
        self._unread.setdefault(name, OrderedDict())[signal.number] = signal
        self.size += size

    def _remove(self, name: str, number: int) -> None:
        self.size -= self._unread[name].pop(number).size
        if not self._unread[name]:
            del self._unread[name]

    def _carry_over(self, continuation: ContinuedAsNew) -> None:
        self._clear_waits()
        if continuation.signals is not None:
            self._clear_unread()
            for name, value in continuation.signals:
                self._add(name, value)
            return
        self._continuations_since_copy += 1
        # These are still here if the code that took them was not replayed.
        for number in continuation.taken:
            for name in [name for name, queue in self._unread.items() if number in queue]:
                self._remove(name, number)
