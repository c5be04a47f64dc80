"""A call, as the journal is asked for it and as its body sees it."""

import asyncio
import copy
import inspect
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any

from harness.host import Host
from harness.log.classes import NO_CLASSES, Classes
from harness.log.codec import Packed, digest, unpack
from harness.replay.policy import Policy
from world import Invalid


@dataclass(slots=True)
class Call:
    id: str
    kind: str
    name: str
    policy: Policy
    body: Callable[[], Awaitable[object]]
    arguments: Packed = None
    idempotency_key: str | None = None
    """Replaces the one that is derived from the run and the call's id."""
    verify: Callable[[], Awaitable[object]] | None = None
    shown: Callable[[], str] | None = None
    """Its input, for a span that is to have content."""
    returns: Classes = NO_CLASSES
    """What its result is stored and rebuilt by."""


class CallError(Exception):
    """Raised by the engine's own bodies, to say how a failure is recorded and whether it is
    retried.
    """

    def __init__(
        self, error: str, message: str, *, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.error = error
        self.retryable = retryable
        self.retry_after = retry_after


@dataclass(slots=True)
class CurrentCall:
    """What the body of a step or a tool can know of where it runs."""

    run_id: str
    attempt: int
    """1 for the first start, counting both retries and restarts after a crash."""
    _host: Host = field(repr=False)
    _context: Packed = field(repr=False)
    _seed: str = field(repr=False)
    _call: Call = field(repr=False)
    _threads: list[Future[object]] = field(default_factory=list, repr=False)
    """Threads of this attempt that were left running."""

    _occurrences: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def deps(self) -> Any:
        """What the runtime's `deps=` yielded."""
        return self._host.deps

    @property
    def context(self) -> Any:
        """A copy of the run's `context=`, as plain data."""
        return unpack(self._context)

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, on any worker, and different for every other
        call.
        """
        return self._call.idempotency_key or digest([self._seed, self._call.id])

    @property
    def _has_threads(self) -> bool:
        return bool(self._threads)

    async def _wait_for_threads(self, timeout: float | None) -> None:
        if self._threads:
            ends = [asyncio.wrap_future(thread) for thread in self._threads]
            with suppress(asyncio.CancelledError):
                await asyncio.wait(ends, timeout=timeout)


CURRENT: ContextVar[CurrentCall] = ContextVar("durable_world.current_call")


def current_call() -> CurrentCall:
    """The call that this code is the body of."""
    try:
        return CURRENT.get()
    except LookupError:
        raise RuntimeError(
            "current_call() works only inside a step or a tool that a Runtime is running."
        ) from None


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one in a thread.

    A cancelled thread cannot be stopped; it is left.
    """
    if _is_async(function):
        return await function(*args, **kwargs)
    import anyio.to_thread

    returned: Future[object] = Future()

    raised: list[BaseException] = []

    def run() -> None:
        # Not in the future, where a `CancelledError` would read as the future's own cancellation.
        value = None
        if returned.set_running_or_notify_cancel():
            try:
                value = function(*args, **kwargs)
            except BaseException as error:
                raised.append(error)
            returned.set_result(value)

    # No limit on threads: a body that queued for one could start long after its lease was checked.
    try:
        await anyio.to_thread.run_sync(
            run, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf)
        )
    except asyncio.CancelledError:
        if not returned.cancel():
            returned.add_done_callback(_discard)
            if (current := CURRENT.get(None)) is not None:
                current._threads.append(returned)
        raise
    if raised:
        raise raised.pop()
    value = returned.result()
    return await value if inspect.isawaitable(value) else value


def _discard(returned: Future[object]) -> None:
    """A plain wrapper of an async function returns a coroutine, which warns if it is neither
    awaited nor closed.
    """
    if inspect.iscoroutine(value := returned.result()):
        value.close()


def _is_async(function: object) -> bool:
    if type(function) is FunctionType and function.__code__.co_flags & inspect.CO_COROUTINE:
        return True
    return inspect.iscoroutinefunction(function)


def bound_body(
    function: Callable[..., Any], policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Awaitable[Any]]:
    """A call's body. An attempt never sees what an earlier one did to the arguments."""
    if not policy.retries and policy.verify is None:
        return (
            partial(function, *args, **kwargs)
            if _is_async(function)
            else partial(invoke, function, *args, **kwargs)
        )

    def attempt() -> Awaitable[Any]:
        own_args, own_kwargs = copy.deepcopy((args, kwargs))
        return invoke(function, *own_args, **own_kwargs)

    return attempt


def custom_key(make: Callable[..., str] | None, /, *args: Any, **kwargs: Any) -> str | None:
    """What an `idempotency_key=` function gives for these arguments."""
    if make is None:
        return None
    key = make(*args, **kwargs)
    if not isinstance(key, str) or not key:
        raise Invalid(
            f"The idempotency_key= function must return a string that is not empty, not {key!r}."
        )
    return key
