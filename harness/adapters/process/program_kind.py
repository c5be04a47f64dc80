"""What an adapter supplies: all that is particular to one program."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from harness.models import Image
from world import Invalid

if TYPE_CHECKING:
    from harness.adapters.process.bridge import Bridge


class Conversation(Protocol):
    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        """Return when the program has ended its turn. Raise if it fails or exits."""

    async def export(self) -> bytes:
        """What its session has gained since it was opened. Later it is one of `Bridge.saved`."""


class ProgramKind(ABC):
    title: ClassVar[str]
    version: ClassVar[str]
    """The one that the tests run."""
    how_to_install: ClassVar[str]
    providers: ClassVar[tuple[str, ...]]
    """The APIs that it can speak."""
    builtins: ClassVar[tuple[str, ...]]
    read_only: ClassVar[tuple[str, ...]]

    @abstractmethod
    def command(self) -> list[str]:
        """How to start the program, with absolute paths. Raises `Invalid` if it is missing."""

    @abstractmethod
    def open(self, bridge: "Bridge") -> AbstractAsyncContextManager[Conversation]:
        """Start it with `bridge.spawn`, on the session that `bridge.saved` holds.

        Each tool must wait for `bridge.gate`, and run only if that says so. Gates open one at a
        time, in any order, and the next opens when `bridge.report` has the result.
        """

    def installed_versions(self, command: list[str]) -> list[str] | None:
        """Return its version without starting it, or None to have it asked with `--version`."""
        return None

    def tool_name(self, called: str) -> str:
        """A Python tool's own name, from the one that the model knows it by."""
        return called

    def is_aside(self, request: Mapping[str, Any]) -> bool:
        """Whether a model request is the program's own business, such as a summary, and no step of
        the turn.
        """
        return not request.get("tools")

    def find(self, name: str, given: str | Path | None) -> str:
        if (found := shutil.which(given or name)) is None:
            raise Invalid(f"{self.title} needs the program {given or name}. {self.how_to_install}")
        return str(Path(found).resolve())


def installation_of(program: str) -> str:
    """The least of the host's files that a program needs: its npm packages, its prefix if it is
    Node, or itself.
    """
    if found := re.match(r".*?/node_modules(?=/)", program):
        return found[0]
    path = Path(program)
    return (
        str(path.parents[1])
        if path.name == "node" and any(path.parents[1].glob("lib/libnode*"))
        else program
    )
