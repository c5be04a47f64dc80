"""`@tool`: a function that a model may call. Its schema comes from its signature and docstring."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, overload

from harness.agent.content import tool_output
from harness.agent.replies import faults
from harness.durations import Duration, optional_seconds
from harness.log.classes import annotations_of
from harness.models import ToolSpec
from harness.replay.calls import Call, bound_body, custom_key
from harness.replay.policy import Policy, Replay
from harness.replay.steps import function_name
from harness.replay.verifying import Ran
from world import Invalid

P = ParamSpec("P")
T = TypeVar("T")

_NAME = re.compile("[A-Za-z0-9_-]{1,64}")


class Tool(Generic[P, T]):
    """Calling it directly calls the function, with no journal."""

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
            raise Invalid(f"Providers refuse the tool name {self.name!r}. Use name= with 1 to 64 of A-Z a-z 0-9 _ -.")
        if inspect.iscoroutinefunction(approval) or not (isinstance(approval, bool) or callable(approval)):
            raise Invalid("approval= takes True, or a plain function that says of the arguments whether to ask.")
        self.policy = policy
        self.approval_timeout = optional_seconds("approval_timeout=", approval_timeout)
        self._approval = approval
        self._function = function
        self._idempotency_key = key
        self._parameters = list(inspect.signature(function).parameters.values())
        for parameter in self._parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise Invalid(f"A model passes arguments by name, so the tool {self.name!r} cannot take {parameter}.")
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._function(*args, **kwargs)

    @functools.cached_property
    def spec(self) -> ToolSpec:
        from pydantic import PydanticUserError

        try:
            schema = self._arguments.model_json_schema()
        except PydanticUserError as error:
            raise Invalid(
                f"The parameters of the tool {self.name!r} have no JSON Schema: {error.message.splitlines()[0]} "
                "Reach clients and pools through current_call().deps."
            ) from None
        del schema["title"]
        for described in schema["properties"].values():
            described.pop("title", None)
        return ToolSpec(self.name, self._docstring[0], schema)

    def parse(self, arguments: str) -> dict[str, Any]:
        """The model's arguments, validated. Raises `Invalid` with a message for the model."""
        from pydantic import ValidationError

        try:
            parsed = self._arguments.model_validate_json(arguments.strip() or "{}")
        except ValidationError as error:
            raise Invalid(f"Invalid arguments for {self.name}. {faults(error, 'arguments')}") from None
        return {
            parameter.name: getattr(parsed, f"field{index}")
            for index, parameter in enumerate(self._parameters)
            if f"field{index}" in parsed.model_fields_set or _is_field(parameter.default)
        }

    def is_free(self, arguments: dict[str, Any]) -> bool:
        """Whether a call with these arguments runs without a person's approval."""
        return not (self._approval(**copy.deepcopy(arguments)) if callable(self._approval) else self._approval)

    def call(self, id: str, arguments: dict[str, Any]) -> Call:
        verify = self.policy.verify and functools.partial(self._verify, self.policy.verify, arguments)
        body, key = functools.partial(self._run, arguments), custom_key(self._idempotency_key, **arguments)
        return Call(id, "tool", self.name, self.policy, body, None, key, verify)

    async def _run(self, arguments: dict[str, Any]) -> object:
        return tool_output(self.name, await bound_body(self._function, self.policy, (), arguments)())

    async def _verify(self, verify: Callable[..., Any], arguments: dict[str, Any]) -> object:
        answer = await bound_body(verify, self.policy, (), arguments)()
        return Ran(tool_output(self.name, answer.value)) if isinstance(answer, Ran) else answer

    @functools.cached_property
    def _docstring(self) -> tuple[str, dict[str, str | None]]:
        import docstring_parser

        parsed = docstring_parser.parse(inspect.getdoc(self._function) or "")
        return (parsed.description or "").strip(), {each.arg_name: each.description for each in parsed.params}

    @functools.cached_property
    def _arguments(self) -> Any:
        from pydantic import ConfigDict, Field, create_model

        annotations = annotations_of(self._function)
        fields: dict[str, Any] = {}
        for index, parameter in enumerate(self._parameters):
            if parameter.annotation is not parameter.empty and parameter.name not in annotations:
                raise Invalid(
                    f"Cannot resolve the type of {parameter.name!r} in the tool {self.name!r}. "
                    "Define or import it at the top level of its module."
                )
            described = {"description": text} if (text := self._docstring[1].get(parameter.name)) else {}
            # Under an alias, since pydantic reserves names such as `schema` and those with a leading underscore.
            field = Field(alias=parameter.name, **described)  # type: ignore[call-overload]
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field{index}"] = Annotated[annotations.get(parameter.name, Any), field], default
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)


def _is_field(default: object) -> bool:
    from pydantic.fields import FieldInfo

    return isinstance(default, FieldInfo)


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

    If its worker dies before the result is stored, the model is told that a `never` tool possibly ran, and a `safe`
    tool runs again with the same idempotency key. With `approval`, a call waits until a person approves those very
    arguments, or is denied after `approval_timeout`.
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
