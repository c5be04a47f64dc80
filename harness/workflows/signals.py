"""Matching the signals that a workflow was sent with the waits of its code."""

import asyncio
import itertools
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from harness.log.classes import Classes
from harness.log.codec import Packed
from harness.workflows.inputs import Inputs, Misfit


@dataclass(slots=True, eq=False)
class _Unread:
    """A signal that no wait has taken yet."""

    name: str
    value: Packed
    number: int
    """Its place among all the run's signals."""
    ordinal: int
    """Its place among those with its name."""
    misfits: list[object] = field(default_factory=list)
    """The types that it was offered to and does not fit."""


class _Wait(NamedTuple):
    """One `wait_for_signal`, with the classes that it decodes a value by."""

    future: asyncio.Future[Any]
    classes: Classes


class Signals:
    """The unread signals of one workflow, and the waits that no signal has ended yet."""

    def __init__(self) -> None:
        self._unread: dict[str, deque[_Unread]] = {}
        self._waits: dict[str, list[_Wait]] = {}
        self._numbers = itertools.count()
        self._counts: Counter[str] = Counter()

    def add(self, name: str, value: Packed) -> None:
        self._counts[name] += 1
        signal = _Unread(name, value, next(self._numbers), self._counts[name])
        self._unread.setdefault(name, deque()).append(signal)

    def wait(self, name: str, future: asyncio.Future[Any], classes: Classes) -> None:
        self._waits.setdefault(name, []).append(_Wait(future, classes))

    def awaited_names(self) -> list[str]:
        for name, waits in list(self._waits.items()):
            waits[:] = [wait for wait in waits if not wait.future.done()]
            if not waits:
                del self._waits[name]
        return list(self._waits)

    def unread(self) -> list[list[Packed]]:
        """Return the name and the value of each unread signal, oldest first."""
        signals = sorted(itertools.chain(*self._unread.values()), key=lambda each: each.number)
        return [[signal.name, signal.value] for signal in signals]

    def offer(self, inputs: Inputs) -> bool:
        """Offer the oldest signal that a wait has not passed over. Return whether there was one."""
        if not self._unread:
            return False
        offers = []
        for name in self.awaited_names():
            for wait in self._waits[name]:
                for signal in self._unread.get(name, ()):
                    if wait.classes.annotation not in signal.misfits:
                        offers.append((signal, wait))
                        break
        if not offers:
            return False
        signal, wait = min(offers, key=lambda offer: offer[0].number)
        key = f"signal:{signal.name}:{signal.ordinal}:{len(signal.misfits)}"
        try:
            wait.future.set_result(inputs.signal(key, signal.value, wait.classes))
        except Misfit:
            signal.misfits.append(wait.classes.annotation)
            return True
        except ValueError as error:
            # Only in a log of 0.1.0, which raised pydantic's error in the workflow.
            wait.future.set_exception(error)
        self._unread[signal.name].remove(signal)
        if not self._unread[signal.name]:
            del self._unread[signal.name]
        return True
