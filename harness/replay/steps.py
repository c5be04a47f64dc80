"""`@step`: a function whose calls from workflow code go through the journal."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from harness.durations import Duration
from harness.errors import Unencodable
from harness.log.annotations import annotations_of
from harness.log.classes import Classes
from harness.log.codec import digest, pack_call
from harness.replay.calls import Call, bound_body, custom_key, invoke
from harness.replay.policy import Policy, Replay
from harness.replay.workflow_program import running_workflow
from world import Invalid, check_name

P = ParamSpec("P")
T = TypeVar("T")


class Step(Generic[P, T]):
    """Await it in a workflow.

    Anywhere else, such as in a test or inside another step, it is an ordinary call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        policy: Policy,
        key: Callable[..., str] | None,
    ) -> None:
        self.name = function_name("step", function, name)
        self._function = function
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters
        is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._positional = tuple(parameters) if is_simple else None
        self._policy = policy
        self._idempotency_key = key
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        return self._call(None, args, kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        if next(iter(self._signature.parameters), None) in ("self", "cls"):
            raise Invalid(
                f"@step cannot go on the method {owner.__name__}.{name}. "
                "Make it a function, and reach the object through current_call().deps."
            )

    def keyed(self, key: str) -> Callable[P, Coroutine[Any, Any, T]]:
        """The step, with its call known by `key` instead of by its arguments."""
        check_name("call key", key)
        return lambda *args, **kwargs: self._call(key, args, kwargs)

    @functools.cached_property
    def _returns(self) -> Classes:
        return Classes(annotations_of(self._function).get("return"), self._function)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        if not kwargs and self._positional is not None and len(args) == len(self._positional):
            return dict(zip(self._positional, args, strict=True))
        return self._signature.bind(*args, **kwargs).arguments

    async def _call(self, key: str | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        value: T
        program = running_workflow()
        if program is None:
            value = await invoke(self._function, *args, **kwargs)
            return value
        try:
            arguments = pack_call(self._by_name(args, kwargs))
        except Unencodable as error:
            raise Unencodable(
                f"The arguments of the step {self.name!r} cannot be stored. {error}"
            ) from None
        identity = f"{self.name}:{digest(arguments) if key is None else '=' + key}"
        if kwargs or not _IMMUTABLE.issuperset(map(type, args)):
            # A body that changed the workflow's own objects would do so live and not on replay.
            args, kwargs = copy.deepcopy((args, kwargs))
        call = Call(
            program.call_id(identity),
            "step",
            self.name,
            self._policy,
            bound_body(self._function, self._policy, args, kwargs),
            arguments,
            None
            if self._idempotency_key is None
            else custom_key(self._idempotency_key, *args, **kwargs),
            self._policy.verify and bound_body(self._policy.verify, self._policy, args, kwargs),
            returns=self._returns,
        )
        value = await program.call(call)
        return value


_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


class _StepDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
@overload
def step(function: Callable[P, T], /) -> Step[P, T]: ...
@overload
def step(
    *,
    replay: Replay = "never",
    retries: int = 0,
    backoff: Duration = 1.0,
    timeout: Duration | None = None,
    name: str | None = None,
    idempotency_key: Callable[..., str] | None = None,
    verify: Callable[..., Any] | None = None,
) -> _StepDecorator: ...
def step(
    function: Callable[..., Any] | None = None,
    /,
    *,
    replay: Replay = "never",
    retries: int = 0,
    backoff: Duration = 1.0,
    timeout: Duration | None = None,
    name: str | None = None,
    idempotency_key: Callable[..., str] | None = None,
    verify: Callable[..., Any] | None = None,
) -> Any:
    """Make a function a step. Once its result is stored it never runs again.

    If its worker dies first, a `never` step raises `PossiblyRan` in the workflow, and a `safe` step
    runs again with the same idempotency key. `retries` are for a `safe` step that raises or times
    out; they wait `backoff` seconds, doubling. `verify` is asked, with the same arguments, whenever
    the step possibly ran. A plain `def` runs in a thread.
    """
    policy = Policy.checked(replay, retries, backoff, timeout, verify)

    def decorate(function: Callable[..., Any]) -> Step[..., Any]:
        return Step(function, name, policy, idempotency_key)

    return decorate if function is None else decorate(function)


def function_name(kind: str, function: object, given: str | None) -> str:
    """The name that a decorated function goes by in the log."""
    if not callable(function):
        raise Invalid(
            f"@{kind} goes on a function, and takes its options by keyword; it got {function!r}."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Invalid(f"A {kind} returns one value, so {function!r} cannot be a generator.")
    name = given
    while name is None and isinstance(function, functools.partial):
        name = getattr(function, "__name__", None)
        function = function.func
    if name is None:
        name = getattr(function, "__name__", None)
    if name is None:
        raise Invalid(f"This {kind} has no name of its own; give it one with name=.")
    check_name(f"{kind}'s name", name)
    return name
