"""What a workspace asks of the place where commands run.

Paths are relative to /workspace, with no `.` or `..`.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

ROOT = "/workspace"

Kind: TypeAlias = Literal["file", "executable", "link", "folder"]


@dataclass(frozen=True, slots=True)
class File:
    kind: Kind
    data: bytes = b""
    """For a link, its target."""


@dataclass(frozen=True, slots=True)
class Stat:
    kind: Kind
    size: int
    stamp: Hashable = None
    """Changes whenever the content does. With None, the content is read each time."""


@dataclass(frozen=True, slots=True)
class Finished:
    exit_code: int | None
    """None if it was stopped at its time limit."""
    output: str


class Sandbox(Protocol):
    """One session's working copy.

    It starts empty, and can be thrown away at any time. No method follows a link.
    """

    async def run(
        self, command: str, *, timeout: float, max_output: int, alive_until: Callable[[], float]
    ) -> Finished:
        """Run a bash command in /workspace, and leave no process behind, even if cancelled.

        `alive_until` is when the worker's lease ends, by `time.monotonic`. Nothing may run past
        that.
        """

    async def scan(self, skip: Callable[[str, bool], bool]) -> Mapping[str, Stat]:
        """Every file, link and folder, but for what `skip(path, is_folder)` names and all below
        that.
        """

    async def read(self, path: str, limit: int) -> File | None:
        """None if there is nothing. Raises `OSError` for a file of more than `limit` bytes."""

    async def write(self, changes: Mapping[str, File | None]) -> None:
        """In order: put each in place of what is there, making its folders, or for None remove
        that.
        """

    async def close(self) -> None: ...


class WorkspaceError(Exception):
    """Told to the model, as a tool's error."""
