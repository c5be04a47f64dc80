"""Running a call's body once, and asking `verify=` what became of a call that possibly ran."""

import asyncio
import dis
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from harness.engine.calls import CURRENT, Call, CallError, CurrentCall
from harness.engine.held_run import HeldRun
from harness.errors import PossiblyRan, Unencodable, describe, frames, logger, summarise
from harness.log.codec import pack
from harness.log.events import Abandoned, Failure, Outcome, Result, Uncertain

MAX_RETRY_AFTER = 3600.0
VERIFY_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Ran:
    """The answer of a `verify=` function: the effect happened, and `value` is the call's result."""

    value: Any = None


@dataclass(frozen=True, slots=True)
class NotRun:
    """The answer of a `verify=` function: the effect did not happen, and no longer can.

    The call runs again, with the same idempotency key.
    """


@dataclass(frozen=True, slots=True)
class Unknown:
    """The answer of a `verify=` function that cannot tell. The outcome stays *possibly ran*."""


async def attempt(
    held: HeldRun,
    call: Call,
    current: CurrentCall[Any],
    failures: int,
    is_wanted: Callable[[], bool],
) -> Outcome:
    """Run the body once, and return how it ended.

    This raises only if the task is cancelled from outside the body. `is_wanted` returns False once
    the journal may have cancelled it.
    """
    CURRENT.set(current)
    limit = None
    try:
        if call.policy.timeout is None:
            value = await call.body()
        else:
            async with asyncio.timeout(call.policy.timeout) as limit:
                value = await call.body()
    except BaseException as error:
        timed_out = limit is not None and limit.expired()
        is_cancelled = isinstance(error, asyncio.CancelledError) and not timed_out
        # The engine is not alone in cancelling tasks: `asyncio.run` does so at its end.
        if is_from_outside(error) or (is_cancelled and (not is_wanted() or _is_cancelling())):
            raise
        _log_failure(call, current, error)
        return _failed(call, error, timed_out, failures + 1, held.storage.now())
    return _result(call, value)


def is_from_outside(error: BaseException) -> bool:
    """Return whether this is a real Ctrl-C or Python closing a coroutine, and no body raised it."""
    if not isinstance(error, KeyboardInterrupt | GeneratorExit):
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or last.tb_frame.f_globals.get("__name__") == "asyncio.runners":
        return True
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


def _is_cancelling() -> bool:
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


def _log_failure(call: Call, current: CurrentCall[Any], error: BaseException) -> None:
    # A tool's error goes to the model, so the application would not otherwise hear of it.
    if call.kind in ("tool", "hook") and not isinstance(error, CallError | asyncio.CancelledError):
        logger.warning(
            "The %s %r raised in the run %r.", call.kind, call.name, current.run_id, exc_info=error
        )


def _result(call: Call, value: object) -> Outcome:
    try:
        return Result(call.id, pack(value, call.returns))
    except Exception as error:
        message = f"The {call.kind} {call.name!r} ran, but its result cannot be stored."
        return Failure(call.id, Unencodable.__name__, f"{message} {describe(error)}")


def _failed(call: Call, error: BaseException, timed_out: bool, failures: int, now: int) -> Outcome:
    delay = call.policy.delay(failures)
    if timed_out:
        reason = f"it did not finish within its timeout of {call.policy.timeout:g} s"
        if call.policy.replay == "never":
            return Uncertain(call.id, reason)
        failure = Failure(call.id, "TimeoutError", reason)
    elif isinstance(error, CallError):
        failure = Failure(call.id, error.error, describe(error))
        if not error.retryable:
            delay = None
        elif delay is not None and error.retry_after is not None:
            delay = max(delay, min(error.retry_after, MAX_RETRY_AFTER))
    elif isinstance(error, PossiblyRan) and delay is None:
        reason = describe(error) or "it could not tell whether its effect happened"
        return Uncertain(call.id, reason)
    else:
        failure = Failure(call.id, type(error).__name__, describe(error), traceback=frames(error))
    if delay is not None:
        failure.retry_at = now + round(delay * 1000)
    return failure


def is_verifiable(call: Call, outcome: Outcome) -> bool:
    """Return whether to ask `verify=` about this outcome.

    An abandoned step has nobody left to tell. An abandoned tool call still has the model.
    """
    if call.verify is None:
        return False
    if isinstance(outcome, Abandoned):
        return call.kind == "tool"
    return isinstance(outcome, Uncertain)


async def verify(
    call: Call, current: CurrentCall[Any], doubt: Outcome, may_rerun: bool
) -> tuple[Outcome | None, str]:
    """Return the call's outcome, or None if it had no effect, and the verdict for the log."""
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
        message = "verify= of %r in the run %r counts as unknown. %s"
        logger.warning(message, call.name, current.run_id, summarise(error))
        return doubt, "unknown"
    if isinstance(answer, Ran):
        return _result(call, answer.value), "ran"
    if isinstance(answer, NotRun) and may_rerun:
        return None, "not_run"
    return doubt, "unknown"
