"""A workflow's function, with the rules by which its arguments and its result are stored."""

import functools
import inspect
import itertools
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from harness.errors import Diverged
from harness.log.annotations import annotations_of, signature_of
from harness.log.classes import UNCHECKED, Classes
from harness.log.codec import Packed, pack_call
from harness.runs.delivery import pack_input
from harness.workflows.inputs import Inputs
from world import Corrupt, Invalid


class Arguments(NamedTuple):
    """A workflow's `[args, kwargs]` in two forms: as stored, and as plain data to compare by."""

    stored: Packed
    plain: Packed


class WorkflowFunction:
    """The function under `@workflow`. It packs arguments for a start, and calls it on a replay."""

    def __init__(self, name: str, function: Callable[..., Coroutine[Any, Any, Any]]) -> None:
        self.name = name
        self.function = function
        self.signature = signature_of(function)
        _check_parameters(name, self.signature)
        parameters = self.signature.parameters.values()
        self._positional_count: int | None = None
        """How many parameters it has, if all can be given by position."""
        if all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters):
            self._positional_count = len(parameters)

    @functools.cached_property
    def returns(self) -> Classes:
        return Classes(annotations_of(self.function).get("return"), self.function)

    @functools.cached_property
    def _classes(self) -> dict[str, Classes]:
        """The classes of each parameter, by its name."""
        annotations = annotations_of(self.function)
        names = self.signature.parameters
        return {name: Classes(annotations.get(name), self.function) for name in names}

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Invalid(
                f"The arguments do not fit the workflow {self.name}{self.signature}: {error}."
            ) from None

    def pack_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Raises `Invalid` if they do not fit the signature, or a replay could not rebuild them."""
        if kwargs or len(args) != self._positional_count:
            bound = self.bind(args, kwargs)
            args, kwargs = bound.args, bound.kwargs
        return pack_arguments(args, kwargs, dict(self._places(len(args), kwargs)))

    def entrance(self, stored: Packed, inputs: Inputs) -> Coroutine[Any, Any, Any]:
        """Return the coroutine that runs the workflow on its stored arguments."""
        trees, keyword_trees = stored
        try:
            args, kwargs = self._decode(trees, keyword_trees, inputs)
        except (Diverged, Corrupt):
            raise
        except Exception as error:
            return _fail(error)

        async def run() -> Any:
            # It is called inside the task, so a wrapper that takes other arguments fails the run.
            return await self.function(*args, **kwargs)

        return run()

    def _places(
        self, count: int, keywords: Mapping[str, Any]
    ) -> Iterator[tuple[int | str, Classes]]:
        """Yield the position or keyword of each argument, with the classes of its parameter."""
        if not keywords and count == self._positional_count:
            # Binding by the signature costs as much as a step.
            yield from enumerate(self._classes.values())
            return
        bound = self.bind(range(count), {key: key for key in keywords})
        for name, places in bound.arguments.items():
            if not isinstance(places, tuple | dict):
                places = [places]
            for place in places:
                yield place, self._classes[name]

    def _decode(
        self, trees: list[Packed], keyword_trees: dict[str, Packed], inputs: Inputs
    ) -> tuple[list[Any], dict[str, Any]]:
        """Rebuild the arguments. A client may have sent plain data, which is validated here."""
        try:
            places = list(self._places(len(trees), keyword_trees))
        except Invalid as error:
            raise Diverged(f"{error} Deploy code that takes them, or cancel the run.") from None

        def decode(place: object, tree: Packed, classes: Classes) -> Any:
            if tree is not None and classes.reachable:
                return inputs.argument(f"argument:{place}", tree, classes)
            return inputs.decode(f"argument:{place}", tree, classes)

        args, kwargs = list(trees), dict(keyword_trees)
        for place, classes in places:
            if isinstance(place, int):
                args[place] = decode(place, trees[place], classes)
            else:
                kwargs[place] = decode(place, keyword_trees[place], classes)
        return args, kwargs


def pack_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], classes: Mapping[int | str, Classes] = {}
) -> Arguments:
    """Pack a workflow's arguments. A client that knows the workflow only by name has no classes."""

    def exact(place: int | str, value: object) -> Packed:
        return pack_input("An argument of the workflow", value, classes.get(place, UNCHECKED))

    stored = [
        list(map(exact, itertools.count(), args)),
        {key: exact(key, value) for key, value in kwargs.items()},
    ]
    plain = [list(map(pack_call, args)), {key: pack_call(value) for key, value in kwargs.items()}]
    return Arguments(stored, plain)


async def _fail(error: Exception) -> Any:
    raise error


def _check_parameters(workflow: str, signature: inspect.Signature) -> None:
    """Refuse a parameter whose keyword `start` would take for its own option."""
    for name in ("id", "context", "labels"):
        parameter = signature.parameters.get(name)
        if parameter is None:
            continue
        is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if not is_positional and parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        if name == "id" and is_positional and parameter.default is parameter.empty:
            # It cannot be lost unnoticed, since a start that lacks it is refused.
            continue
        raise Invalid(
            f"The workflow {workflow!r} has a parameter {name!r}, but start(..., {name}=) is the "
            f"run's own option. Rename the parameter, or make it positional-only: ({name}, /)."
        )
