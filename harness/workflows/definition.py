"""`@workflow`: an async function that is replayed from its log."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar, overload

from harness.engine.driver import Definition, function_name, optional_count
from harness.runs.lifecycle import stored_name
from harness.workflows.code import running_workflow
from harness.workflows.function import WorkflowFunction
from world import Invalid

P = ParamSpec("P")
T = TypeVar("T")


class Workflow(Definition, Generic[P, T]):
    """An async function that `@workflow` has made durable. Start it with `Runtime.start`.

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
        self.function = WorkflowFunction(self.name, function)
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]:
        if running_workflow() is None:
            raise RuntimeError(
                f"A workflow needs a Runtime: `await runtime.start({self.name}, ...)`."
            )
        return self.function.function(*args, **kwargs)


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

    After a crash or a wait, it may run again from the top, against its log. So it must be
    deterministic: all I/O goes in steps, and time and chance come from `now`, `random` and `uuid`.

    Args:
        function: The function, when `@workflow` is used without options.
        name: The name that its runs are stored under. The default is the function's name.
        concurrency: How many of its runs one worker executes at once.
    """
    decorate = functools.partial(Workflow, name=name, concurrency=concurrency)
    if function is None:
        return decorate
    return decorate(function)
