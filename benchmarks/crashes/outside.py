"""What every system's workflow calls: the outside service, and the points where a worker crashes.

No system's own test hooks are used, so each one stores its state just as it does in production.
"""

import asyncio
import signal

from benchmarks.crashes.cases import Case
from benchmarks.crashes.record import Record

EFFECTS = ("reserve", "refund", "mail", "restock")

# A request takes this long to reach the service. A system that stores its state in the background
# can use that time, as it could with a real service.
REQUEST_SECONDS = 0.1

# A system has this long to store a result, where a case says that the step is done.
SETTLE_SECONDS = 1.0

_record: Record
_crash: Case | None = None


def set_up(record: Record, crash: Case | None) -> None:
    """Tell this process where to write, and which crash to suffer."""
    global _record, _crash
    _record = record
    _crash = crash


async def perform(effect: str, key: str) -> None:
    """Have an effect. This is the whole body of every step. `key` is its idempotency key."""
    if effect == "restock" and _crashes_at("beside mail"):
        await until_passed("after mail")
        await asyncio.sleep(SETTLE_SECONDS)
        reach("beside mail")
    await asyncio.sleep(REQUEST_SECONDS)
    reach(f"before {effect}")
    _record.add("effect", name=effect, key=key)
    reach(f"after {effect}")


def reach(point: str) -> None:
    """Write down that this process got to `point`, and crash if the case says so."""
    global _crash
    _record.add("point", name=point)
    if _crash is None or _crash.point != point:
        return
    number = _crash.signal
    _crash = None
    _record.add("crash")
    signal.raise_signal(number)
    _record.add("resumed")


def passed(point: str) -> bool:
    """Return whether any worker of this trial has reached `point`."""
    return bool(_record.find("point", name=point))


async def until_passed(point: str) -> None:
    while not passed(point):
        await asyncio.sleep(0.05)


def _crashes_at(point: str) -> bool:
    return _crash is not None and _crash.point == point
