"""Everything that a program can depend on, a line for each name, parameter, verb and flag."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import typer.main

from harness.cli.commands import cli

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = [
    "world",
    "backends",
    "conformance",
    "conformance.servers",
    "harness",
    "harness.models",
    "harness.testing",
    "harness.web",
    "harness.workspace",
]
OURS = ("world", "backends", "conformance", "harness")


def describe():
    lines = []
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            lines += _describe(f"{package}.{name}", getattr(module, name))
    root = typer.main.get_command(cli)
    lines += (f"durable-world {'|'.join(each.opts)}" for each in root.params)
    for name, command in root.commands.items():
        lines += (
            f"durable-world {name} {'|'.join(each.opts)}{' required' * each.required}"
            for each in command.params
        )
    return sorted(set(lines))


def _describe(path, value):
    yield path + " required" * getattr(value, "__isabstractmethod__", False)
    if inspect.ismodule(value):
        for name, member in vars(value).items():
            if not name.startswith("_") and getattr(member, "__module__", None) == value.__name__:
                yield from _describe(f"{path}.{name}", member)
    elif inspect.isclass(value):
        yield from (
            f"{path} is {base.__name__}"
            for base in value.__mro__[1:]
            if issubclass(base, Exception)
        )
        if issubclass(value, enum.Enum):
            yield from (f"{path}.{each.name} = {each.value}" for each in value)
            return
        for name, member in inspect.getmembers(value):
            owner = next(base for base in value.__mro__ if name in vars(base))
            if not name.startswith("_") and owner.__module__.partition(".")[0] in OURS:
                yield from _describe(f"{path}.{name}", member)
        if dataclasses.is_dataclass(value):
            yield from (
                f"{path}.{each.name}"
                for each in dataclasses.fields(value)
                if not each.name.startswith("_")
            )
        if path.rpartition(".")[2] not in _HANDED_OUT and inspect.isfunction(value.__init__):
            yield from _parameters(path, value)
    elif inspect.isfunction(value):
        yield from [f"{path} async"] * inspect.iscoroutinefunction(value)
        yield from _parameters(path, value)


_HANDED_OUT = {
    "Session",
    "Turn",
    "WorkflowRun",
    "EntityHandle",
    "Child",
    "Files",
    "Step",
    "Tool",
    "Workflow",
    "Workspace",
    "Projection",
    "CurrentCall",
    "Context",
    "Lab",
}
"""Classes that callers get and never build."""


def _parameters(path, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {index}" * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        if each.default is each.empty:
            is_required = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            yield f"{path}({each.name}{place}){' required' * is_required}"
        else:
            yield f"{path}({each.name}{place}) = {re.sub(r'<.*>', '...', repr(each.default))}"
