"""`@workflow`: an async function that is replayed from its log."""

import functools
import inspect
import itertools
from collections.abc import Callable, Coroutine
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

from harness.client.messages import pack_input
from harness.errors import Diverged
from harness.log.annotations import annotations_of
from harness.log.classes import UNCHECKED, Classes
from harness.log.codec import Packed, pack_call
from harness.replay.inputs import Inputs
from harness.replay.journal import Journal
from harness.replay.program import Definition, Program, optional_count, stored_name
from harness.replay.steps import function_name
from harness.replay.workflow_program import WorkflowProgram, running_workflow
from world import Corrupt, Invalid

P = ParamSpec("P")
T = TypeVar("T")


class Arguments(NamedTuple):
    """A workflow's `[args, kwargs]`, in the form that is stored and in the one that identifies
    them.
    """

    stored: Packed
    plain: Packed


class Workflow(Definition, Generic[P, T]):
    """Start it with `Runtime.start`.

    Awaited inside another workflow, it runs as part of that one.
    """

    kind = "workflow"

    def __init__(
        self,
        function: Callable[P, Coroutine[Any, Any, T]],
        name: str | None,
        concurrency: int | None = None,
    ) -> None:
        self.concurrency = optional_count("concurrency=", concurrency)
        self.name = function_name("workflow", function, name)
        stored_name(self.kind, self.name)
        if not inspect.iscoroutinefunction(function):
            raise Invalid(f"The workflow {self.name!r} must be an `async def` function.")
        self._function: Callable[..., Coroutine[Any, Any, T]] = function
        self._signature = inspect.signature(function)
        _check_parameters(self.name, self._signature)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        if running_workflow() is None:
            raise RuntimeError(
                f"A workflow needs a Runtime: `await runtime.start({self.name}, ...)`."
            )
        return self._function(*args, **kwargs)

    def program(self, journal: Journal) -> Program:
        return WorkflowProgram(journal, self._entrance, self.returns)

    def bind(self, args: Any, kwargs: Any) -> inspect.BoundArguments:
        try:
            return self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Invalid(
                f"The arguments do not fit the workflow {self.name}{self._signature}: {error}."
            ) from None

    def pack_arguments(self, args: Any, kwargs: Any) -> Arguments:
        """Raises `Invalid` if they do not fit the signature, or a replay could not rebuild them."""
        if not kwargs and len(args) == self._positional_count:
            # Binding by the signature costs as much as a step.
            return pack_arguments(args, kwargs, list(self._classes.values()))
        bound = self.bind(args, kwargs)
        places = self.bind(range(len(bound.args)), {key: key for key in bound.kwargs})
        by_place: dict[Any, Classes] = {}
        for name, given in places.arguments.items():
            if not isinstance(given, tuple | dict):
                given = [given]
            by_place.update(dict.fromkeys(given, self._classes[name]))
        return pack_arguments(bound.args, bound.kwargs, by_place)

    @functools.cached_property
    def returns(self) -> Classes:
        return Classes(annotations_of(self._function).get("return"), self._function)

    @functools.cached_property
    def _classes(self) -> dict[str, Classes]:
        annotations = annotations_of(self._function)
        return {
            name: Classes(annotations.get(name), self._function)
            for name in self._signature.parameters
        }

    @functools.cached_property
    def _positional_count(self) -> int | None:
        """How many parameters it has, if all can be given by position."""
        parameters = self._signature.parameters.values()
        if all(
            each.kind in (each.POSITIONAL_OR_KEYWORD, each.POSITIONAL_ONLY) for each in parameters
        ):
            return len(parameters)
        return None

    def _entrance(self, arguments: Packed, inputs: Inputs) -> Callable[[], Coroutine[Any, Any, T]]:
        trees, keyword_trees = arguments
        try:
            args, kwargs = self._decode(trees, keyword_trees, inputs)
        except (Diverged, Corrupt):
            raise
        except Exception as error:
            return functools.partial(_fail, error)

        async def run() -> T:
            # Called inside the task, so that a wrapper that takes other arguments fails the run.
            return await self._function(*args, **kwargs)

        return run

    def _decode(
        self, trees: list[Packed], keyword_trees: dict[str, Packed], inputs: Inputs
    ) -> tuple[Any, Any]:
        """A client without the classes sends plain data. What does not validate fails the run."""

        def decode(place: object, tree: Packed, name: str) -> Any:
            key, classes = f"argument:{place}", self._classes[name]
            if tree is not None and classes.reachable:
                return inputs.argument(key, tree, classes)
            return inputs.decode(key, tree, classes)

        if not keyword_trees and len(trees) == self._positional_count:
            return list(map(decode, itertools.count(), trees, self._classes)), {}
        try:
            places = self.bind(range(len(trees)), {key: key for key in keyword_trees})
        except Invalid as error:
            raise Diverged(f"{error} Deploy code that takes them, or cancel the run.") from None
        args, kwargs = list(trees), dict(keyword_trees)
        for name, given in places.arguments.items():
            if not isinstance(given, tuple | dict):
                given = [given]
            for place in given:
                if isinstance(place, int):
                    args[place] = decode(place, trees[place], name)
                else:
                    kwargs[place] = decode(place, keyword_trees[place], name)
        return args, kwargs


async def _fail(error: Exception) -> Any:
    raise error


def pack_arguments(args: Any, kwargs: Any, classes: Any = None) -> Arguments:
    """`classes` has those of each argument, by its position or keyword. A client may lack them."""

    def exact(place: object, value: object) -> Packed:
        known = UNCHECKED if classes is None else classes[place]
        return pack_input("An argument of the workflow", value, known)

    stored = [
        list(map(exact, itertools.count(), args)),
        {key: exact(key, kwargs[key]) for key in kwargs},
    ]
    plain = [list(map(pack_call, args)), {key: pack_call(kwargs[key]) for key in kwargs}]
    return Arguments(stored, plain)


def _check_parameters(workflow: str, signature: inspect.Signature) -> None:
    """Refuse a parameter whose keyword `start` would take for its own option."""
    for name in ("id", "context", "labels"):
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind not in (
            parameter.POSITIONAL_OR_KEYWORD,
            parameter.KEYWORD_ONLY,
        ):
            continue
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if name == "id" and is_positional and parameter.default is parameter.empty:
            # It cannot be lost unnoticed, since a start that lacks it is refused.
            continue
        raise Invalid(
            f"The workflow {workflow!r} has a parameter {name!r}, but start(..., {name}=) is the "
            f"run's own option. Rename the parameter, or make it positional-only: ({name}, /)."
        )


@overload
def workflow(function: Callable[P, Coroutine[Any, Any, T]], /) -> Workflow[P, T]: ...
@overload
def workflow(
    *, name: str | None = None, concurrency: int | None = None
) -> Callable[[Callable[P, Coroutine[Any, Any, T]]], Workflow[P, T]]: ...
def workflow(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    concurrency: int | None = None,
) -> Any:
    """Make an async function a workflow.

    After a crash or a wait it runs again from the top, against its log.

    So it must be deterministic: all I/O goes in steps, and time and chance come from `now`,
    `random` and `uuid`.
    """
    decorate = functools.partial(Workflow, name=name, concurrency=concurrency)
    return decorate if function is None else decorate(function)
