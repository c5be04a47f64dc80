"""Everything that the manual promises: a line for each name, parameter, command and flag.

The names are those that the pages of the API reference show.
"""

import dataclasses
import enum
import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import typer.main

from harness.cli.commands import cli
from tests.support.processes import ROOT

PINNED = Path(__file__).with_name("surface.txt")
REFERENCE = ROOT / "docs/reference"
MEMBERS = runpy.run_path(str(REFERENCE / "public_names.py"))["MEMBERS"]
UNSTABLE = {"harness.drivers"}
"""The manual says that these may change in a minor release."""
OURS = ("world", "backends", "conformance", "harness")


def describe():
    lines = []
    for page in REFERENCE.glob("*.md"):
        for path in set(re.findall(r"(?m)^::: (\S+)", page.read_text())) - UNSTABLE:
            lines += _describe(path, pkgutil.resolve_name(path))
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
        for name in getattr(value, "__all__", None) or _own_names(value):
            yield from _describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value):
        errors = [base for base in value.__mro__[1:] if issubclass(base, Exception)]
        yield from (f"{path} is {base.__name__}" for base in errors)
        if issubclass(value, enum.Enum):
            yield from (f"{path}.{each.name} = {each.value}" for each in value)
            return
        for name in _members(path, value):
            if name == "__init__":
                yield from _parameters(path, value)
            else:
                yield from _describe(f"{path}.{name}", getattr(value, name, None))
    elif inspect.isfunction(value):
        yield from [f"{path} async"] * inspect.iscoroutinefunction(value)
        yield from _parameters(path, value)


def _own_names(module):
    names = [name for name in vars(module) if not name.startswith("_")]
    return [n for n in names if getattr(getattr(module, n), "__module__", None) == module.__name__]


def _members(path, cls):
    """Return the members that the reference shows. For `harness` those are listed by hand."""
    module, _, name = path.rpartition(".")
    if path.startswith("harness."):
        return MEMBERS.get(module, {}).get(name, "").split()
    ours = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in OURS]
    names = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {each.name for each in dataclasses.fields(cls)}
    is_built = inspect.isfunction(cls.__init__) and name != "Context"
    return [name for name in names if not name.startswith("_")] + ["__init__"] * is_built


def _parameters(path, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {index}" * (each.kind <= each.POSITIONAL_OR_KEYWORD)
        if each.default is each.empty:
            is_required = each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            yield f"{path}({each.name}{place}){' required' * is_required}"
        else:
            yield f"{path}({each.name}{place}) = {re.sub(r'<.*>', '...', repr(each.default))}"
