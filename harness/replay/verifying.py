"""`verify=`: asking the outside world what became of a call that possibly ran."""

import asyncio
from dataclasses import dataclass
from typing import Any

from harness.errors import summarise
from harness.host import logger
from harness.log.codec import pack
from harness.log.events import Abandoned, Outcome, Result, Uncertain
from harness.replay.attempt import is_from_outside, unstorable
from harness.replay.calls import CURRENT, Call, CurrentCall

VERIFY_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Ran:
    """The effect happened, and this is the call's result."""

    value: Any = None


@dataclass(frozen=True, slots=True)
class NotRun:
    """The effect did not happen and no longer can.

    The call runs again, with the same idempotency key.
    """


@dataclass(frozen=True, slots=True)
class Unknown:
    """There is no telling. The outcome stays *possibly ran*."""


def is_verifiable(call: Call, outcome: Outcome) -> bool:
    """A step that was abandoned has nobody left to tell. A tool has the model."""
    return call.verify is not None and (
        isinstance(outcome, Uncertain) or (isinstance(outcome, Abandoned) and call.kind == "tool")
    )


async def verify(
    call: Call, current: CurrentCall, doubt: Outcome, may_rerun: bool
) -> tuple[Outcome | None, str]:
    """The call's outcome, or None if it had no effect, and the verdict for the log."""
    assert call.verify is not None
    CURRENT.set(current)
    try:
        async with asyncio.timeout(max(call.policy.timeout or 0, VERIFY_SECONDS)):
            answer = await call.verify()
        if not isinstance(answer, Ran | NotRun | Unknown):
            raise TypeError(
                f"It returned a {type(answer).__name__}, not Ran(value), NotRun() or Unknown()."
            )
    except asyncio.CancelledError:
        return doubt, "unknown"
    except BaseException as error:
        if is_from_outside(error):
            raise
        logger.warning(
            "verify= of %r in the run %r counts as unknown. %s",
            call.name,
            current.run_id,
            summarise(error),
        )
        return doubt, "unknown"
    if isinstance(answer, Ran):
        try:
            return Result(call.id, pack(answer.value, call.returns)), "ran"
        except Exception as error:
            return unstorable(call, error), "ran"
    return (None, "not_run") if isinstance(answer, NotRun) and may_rerun else (doubt, "unknown")
