"""The crashes. In each case the first worker sends itself one signal, at one point of its code."""

from dataclasses import dataclass
from signal import SIGKILL, SIGSTOP, Signals


@dataclass(frozen=True)
class Case:
    """One crash: the `signal` that the first worker gets when it reaches `point`."""

    name: str
    title: str
    point: str | None = None
    signal: Signals = SIGKILL


CASES = [
    Case("no-crash", "No crash"),
    Case("after-effect", "Killed in a step, after its effect", "after refund"),
    Case("before-effect", "Killed in a step, before its effect", "before refund"),
    Case("between-steps", "Killed between two steps", "between steps"),
    Case("parallel", "Killed in one of two parallel steps, the other done", "beside mail"),
    Case("after-start", "Killed once the start is acknowledged", "start acknowledged"),
    Case("after-approval", "Killed once the approval is acknowledged", "approval acknowledged"),
    Case("paused-before", "Paused in a step, before its effect", "before refund", SIGSTOP),
    Case("paused-after", "Paused in a step, after its effect", "after refund", SIGSTOP),
]
