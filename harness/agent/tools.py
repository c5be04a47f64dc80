"""`@tool`: a function that a model may call. Its schema comes from its signature and docstring."""

import asyncio
import copy
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from harness.agent.content import tool_output
from harness.agent.signatures import Companion, Signature
from harness.durations import Duration, optional_seconds
from harness.errors import Diverged, Unencodable
from harness.host import logger
from harness.log.codec import Packed, digest, pack, unpack
from harness.models import ToolSpec
from harness.replay.calls import Call, bound_body, custom_key
from harness.replay.policy import Policy, Replay
from harness.replay.steps import function_name
from harness.replay.verifying import Ran
from world import Invalid

P = ParamSpec("P")
T = TypeVar("T")

_NAME = re.compile("[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, slots=True)
class Arguments:
    """What a call of a tool is to run with."""

    values: dict[str, Any]
    shown: Packed
    """All of them as plain data, for a person to review."""
    pinned: dict[str, Packed] | None
    """Those that the model's text alone does not fix: defaults, and what validators made."""


class Tool(Generic[P, T]):
    """A function that a model may call. Calling it directly calls the function, with no journal."""

    def __init__(
        self,
        function: Callable[P, T],
        name: str | None,
        policy: Policy,
        key: Callable[..., str] | None,
        approval: bool | Callable[..., bool] = False,
        approval_timeout: Duration | None = None,
    ) -> None:
        self.name = function_name("tool", function, name)
        if not _NAME.fullmatch(self.name):
            raise Invalid(
                f"Providers refuse the tool name {self.name!r}. Use name= with 1 to 64 of A-Z a-z "
                "0-9 _ -."
            )
        if inspect.iscoroutinefunction(approval) or not (
            isinstance(approval, bool) or callable(approval)
        ):
            raise Invalid(
                "approval= takes True, or a plain function that says of the arguments whether to "
                "ask."
            )
        self.policy = policy
        self.approval_timeout = optional_seconds("approval_timeout=", approval_timeout)
        self._approval = approval
        self._function = function
        self._idempotency_key = key
        self._signature = Signature(self.name, function)
        self._is_method = False
        for option, companion in (
            ("approval=", approval),
            ("idempotency_key=", key),
            ("verify=", policy.verify),
        ):
            if callable(companion):
                Companion(option, companion, self._signature)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._function(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        is_defined_here = getattr(self._function, "__qualname__", "").startswith(
            f"{owner.__qualname__}."
        )
        self._is_method |= is_defined_here

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., T]":
        """The tool of a method, bound to its object."""
        if instance is None or not self._is_method:
            return self
        method = MethodType(self._function, instance)
        key, approval = self._idempotency_key, self._approval
        return Tool(method, self.name, self.policy, key, approval, self.approval_timeout)

    @functools.cached_property
    def spec(self) -> ToolSpec:
        if self._is_method:
            raise Invalid(
                f"The tool {self.name!r} is a method. Give the agent that of an object: "
                f"shop.{self.name}."
            )
        return ToolSpec(self.name, self._signature.description, self._signature.schema())

    def parse(self, arguments: str) -> dict[str, Any]:
        """The model's arguments, validated and with defaults. Raises `Invalid`, for the model."""
        return self._signature.parse(arguments)

    def resolve(self, text: str, pinned: Mapping[str, Packed] | None) -> Arguments:
        """The arguments of a call. Those that were `pinned` earlier stay as they were then."""
        values = self.parse(text)
        given = json.loads(text.strip() or "{}")
        if type(self).parse is not Tool.parse:
            return Arguments(values, pack(given), None)
        shown, pins = {}, {}
        for name, classes in self._signature.classes.items():
            if pinned is not None and name in pinned:
                with suppress(Diverged):
                    values[name] = unpack(pinned[name], classes)
            try:
                shown[name] = pack(values[name])
                exact = pack(values[name], classes)
            except Unencodable:
                shown.setdefault(name, pack(_for_review(values[name])))
                continue
            if name not in given or digest(exact) != digest(pack(given[name])):
                pins[name] = exact
        return Arguments(values, shown, pins or None)

    def needs_approval(self, arguments: dict[str, Any]) -> bool:
        """A predicate lets the call through only by returning False."""
        if not callable(self._approval):
            return self._approval
        predicate, given = Companion("approval=", self._approval, self._signature).split(arguments)
        return asks_for_approval(self.name, lambda: predicate(**copy.deepcopy(given)))

    def call(self, id: str, arguments: dict[str, Any]) -> Call:
        call = Call(id, "tool", self.name, self.policy, functools.partial(self._run, arguments))
        if self._idempotency_key is not None:
            make, given = Companion(
                "idempotency_key=", self._idempotency_key, self._signature
            ).split(arguments)
            call.idempotency_key = custom_key(make, **given)
        if self.policy.verify is not None:
            verify, given = Companion("verify=", self.policy.verify, self._signature).split(
                arguments
            )
            call.verify = functools.partial(self._verify, verify, given)
        return call

    async def _run(self, arguments: dict[str, Any]) -> object:
        # Each attempt gets a copy of the arguments, but a default may be a client or a sentinel.
        defaults = {each.name: each.default for each in self._signature.parameters}
        kept = {name: value for name, value in arguments.items() if value is defaults[name]}
        given = {name: value for name, value in arguments.items() if name not in kept}
        function = functools.partial(self._function, **kept)
        return tool_output(self.name, await bound_body(function, self.policy, (), given)())

    async def _verify(self, verify: Callable[..., Any], arguments: dict[str, Any]) -> object:
        answer = await bound_body(verify, self.policy, (), arguments)()
        if isinstance(answer, Ran):
            return Ran(tool_output(self.name, answer.value))
        return answer


def _for_review(value: object) -> object:
    """Return a value that cannot be stored as JSON data, in which a secret is masked."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(
        value, bytes_mode="base64", fallback=lambda other: f"<{type(other).__name__}>"
    )


def asks_for_approval(tool: str, predicate: Callable[[], object]) -> bool:
    """Ask an approval predicate.

    If it raises, or answers with anything but a bool, a person decides.
    """
    try:
        answer = predicate()
    except (Exception, SystemExit, asyncio.CancelledError):
        logger.warning(
            "approval= of the tool %r raised, so the call waits for a person.", tool, exc_info=True
        )
        return True
    if isinstance(answer, bool):
        return answer
    if inspect.iscoroutine(answer):
        answer.close()
    kind = type(answer).__name__
    logger.warning(
        "approval= of the tool %r returned a %s, not a bool, so the call waits for a person.",
        tool,
        kind,
    )
    return True


@overload
def tool(function: Callable[P, T], /) -> Tool[P, T]: ...
@overload
def tool(
    *,
    replay: Replay = "never",
    retries: int = 0,
    backoff: Duration = 1.0,
    timeout: Duration | None = None,
    name: str | None = None,
    idempotency_key: Callable[..., str] | None = None,
    verify: Callable[..., Any] | None = None,
    approval: bool | Callable[..., bool] = False,
    approval_timeout: Duration | None = None,
) -> Callable[[Callable[P, T]], Tool[P, T]]: ...
def tool(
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
    approval: bool | Callable[..., bool] = False,
    approval_timeout: Duration | None = None,
) -> Any:
    """Make a function a tool. The options are those of `step`, and errors go back to the model.

    If its worker dies before the result is stored, the model is told that a `never` tool possibly
    ran, and a `safe` tool runs again with the same idempotency key. With `approval`, a call waits
    until a person approves those very arguments, or is denied after `approval_timeout`.
    """
    decorate = functools.partial(
        Tool,
        name=name,
        policy=Policy.checked(replay, retries, backoff, timeout, verify),
        key=idempotency_key,
        approval=approval,
        approval_timeout=approval_timeout,
    )
    return decorate if function is None else decorate(function)
