"""One attempt at a call's body, and the outcome that it comes to."""

import asyncio
import dis
import traceback
from collections.abc import Callable

from harness.errors import PossiblyRan, Unencodable, describe, storable
from harness.host import logger
from harness.log.codec import pack
from harness.log.events import Failure, Outcome, Result, Uncertain
from harness.log.tenure import Tenure
from harness.replay.calls import CURRENT, Call, CallError, CurrentCall

MAX_RETRY_AFTER = 3600.0


async def attempt(
    tenure: Tenure, call: Call, current: CurrentCall, failures: int, is_wanted: Callable[[], bool]
) -> Outcome:
    """Run the body once.

    Raises only if the engine cancels it, or the lease is lost before it starts.
    """
    if tenure.lost or tenure.is_doubtful():
        await tenure.confirm()
    CURRENT.set(current)
    limit = None if call.policy.timeout is None else asyncio.timeout(call.policy.timeout)
    try:
        if limit is None:
            value = await call.body()
        else:
            async with limit:
                value = await call.body()
    except BaseException as error:
        timed_out = limit is not None and limit.expired()
        is_cancelled = isinstance(error, asyncio.CancelledError) and not timed_out
        if is_from_outside(error) or (is_cancelled and not is_wanted()):
            raise
        if is_cancelled and _is_cancelling():
            # Someone who is not the engine cancelled the task, as `asyncio.run` does at its end.
            raise
        _log_failure(call, current, error)
        return _failed(call, error, timed_out, failures + 1, tenure.host.now())
    try:
        return Result(call.id, pack(value, call.returns))
    except Exception as error:
        return unstorable(call, error)


def is_from_outside(error: BaseException) -> bool:
    """Whether this is a real Ctrl-C, or Python closing a coroutine, and not what a body raised."""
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


def _log_failure(call: Call, current: CurrentCall, error: BaseException) -> None:
    """A tool's error goes to the model, so the application would not otherwise hear of it."""
    if call.kind in ("tool", "hook") and not isinstance(error, CallError | asyncio.CancelledError):
        logger.warning(
            "The %s %r raised in the run %r.", call.kind, call.name, current.run_id, exc_info=error
        )


def unstorable(call: Call, error: Exception) -> Failure:
    message = (
        f"The {call.kind} {call.name!r} ran, but its result cannot be stored. {describe(error)}"
    )
    return Failure(call.id, Unencodable.__name__, message)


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
        return Uncertain(
            call.id, describe(error) or "it could not tell whether its effect happened"
        )
    else:
        failure = Failure(call.id, type(error).__name__, describe(error), traceback=frames(error))
    if delay is not None:
        failure.retry_at = now + round(delay * 1000)
    return failure


def frames(error: BaseException) -> str:
    """The innermost frames of an error's traceback, for whoever reads the log."""
    return storable("".join(traceback.format_tb(error.__traceback__, limit=-6)))
