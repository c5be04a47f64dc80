"""One attempt at a call's body, and the outcome that it comes to."""

import asyncio
import traceback

from harness.errors import PossiblyRan, Unencodable, describe, storable
from harness.log.codec import pack
from harness.log.events import Failure, Outcome, Result, Uncertain
from harness.log.tenure import Tenure
from harness.replay.calls import CURRENT, Call, CallError, CurrentCall

MAX_RETRY_AFTER = 3600.0


async def attempt(tenure: Tenure, call: Call, current: CurrentCall, failures: int) -> Outcome:
    """Run the body once. Raises only if it is cancelled, or the lease is lost before the body starts."""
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
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        timed_out = limit is not None and limit.expired()
        if isinstance(error, asyncio.CancelledError) and not timed_out:
            raise
        return _failed(call, error, timed_out, failures + 1, tenure.host.now())
    try:
        return Result(call.id, pack(value))
    except Exception as error:
        return unstorable(call, error)


def unstorable(call: Call, error: Exception) -> Failure:
    message = f"The {call.kind} {call.name!r} ran, but its result cannot be stored. {describe(error)}"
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
        return Uncertain(call.id, describe(error) or "it could not tell whether its effect happened")
    else:
        failure = Failure(call.id, type(error).__name__, describe(error), traceback=frames(error))
    if delay is not None:
        failure.retry_at = now + round(delay * 1000)
    return failure


def frames(error: BaseException) -> str:
    """The innermost frames of an error's traceback, for whoever reads the log."""
    return storable("".join(traceback.format_tb(error.__traceback__, limit=-6)))
