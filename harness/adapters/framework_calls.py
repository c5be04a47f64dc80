"""Calls that an agent framework makes from workflow code.

Their bodies are closures, known by a key.
"""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any

from harness.adapters.framework_errors import rebuilt, written
from harness.drivers import CallError, Policy, in_workflow, journal_call
from harness.durations import Duration
from harness.errors import PossiblyRan, StepFailed
from harness.log.classes import NO_CLASSES, Classes
from world import Invalid

Body = Callable[[], Awaitable[object]]

Patience = Callable[[Exception], float | None]
"""The least number of seconds to wait before another attempt after this error, or None if no
attempt can help.
"""


@dataclass(frozen=True)
class Policies:
    safe: frozenset[str]
    model: Policy

    @classmethod
    def checked(
        cls, safe: Collection[str], retries: int, backoff: Duration, timeout: Duration | None
    ) -> "Policies":
        if isinstance(safe, str) or not all(isinstance(name, str) for name in safe):
            raise Invalid(f'safe= takes the names of tools, such as ["look_up"], not {safe!r}.')
        return cls(frozenset(safe), Policy.checked("safe", retries, backoff, timeout))

    def of_tool(self, name: str) -> Policy:
        return Policy("safe" if name in self.safe else "never")


def possibly_ran(reason: str = "it was cut off before its result was stored") -> str:
    return (
        f"This call possibly ran: {reason}. Check whether it took effect before you call it again."
    )


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


async def journalled(
    name: str,
    key: dict[str, object],
    policy: Policy,
    body: Body,
    *,
    patience: Patience = lambda error: None,
    classes: Classes = NO_CLASSES,
) -> Any:
    """The body's stored result, or its error as rebuilt from the log, so that a replay sees the
    same.

    The call is known by `name`, `key` and how many such calls came before it. The body runs on the
    worker's loop with the caller's context variables, where frameworks keep the state of their run.
    Raises `PossiblyRan` as a step does.
    """
    if not in_workflow():
        return await body()

    async def attempt() -> object:
        try:
            return await body()
        except PossiblyRan:
            raise
        except Exception as error:
            wait = patience(error)
            raise CallError(
                type(error).__name__, written(error), retryable=wait is not None, retry_after=wait
            ) from error

    try:
        return await journal_call(name, key, policy, attempt, classes)
    except StepFailed as failure:
        if (error := rebuilt(failure.message)) is None:
            raise
        # The cause tells `run.retry()` which call the run died of.
        raise error from failure
