"""The interface between a workspace and the place where its commands run.

Every path here is relative to /workspace, and has no `.` or `..` in it.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

ROOT = "/workspace"
"""The path at which commands see the workspace's files."""

Kind: TypeAlias = Literal["file", "executable", "link", "folder"]
"""The kinds of entry that a workspace can hold. Others, such as pipes, are passed over."""


@dataclass(frozen=True, slots=True)
class File:
    """The content of a file, a symbolic link or a folder in a workspace."""

    kind: Kind
    """Which kind of entry this is."""
    data: bytes = b""
    """A file's bytes, or a link's target. It is empty for a folder."""


@dataclass(frozen=True, slots=True)
class Stat:
    """What `Sandbox.scan` reports about a file, a link or a folder without reading it."""

    kind: Kind
    """Which kind of entry this is."""
    size: int
    """The size in bytes, which is 0 for a folder."""
    stamp: Hashable = None
    """Any value that changes whenever the content does. With None, it is read after each scan."""


@dataclass(frozen=True, slots=True)
class Finished:
    """The outcome of a command that `Sandbox.run` ran."""

    exit_code: int | None
    """The command's exit code, or None if it was stopped at its time limit."""
    output: str
    """What the command wrote to standard output and standard error."""


class Sandbox(Protocol):
    """The place that holds one session's copy of its files, and runs its commands.

    A sandbox starts empty. It can be thrown away at any time, since the engine restores the files
    from the last checkpoint. No method may follow a symbolic link.
    """

    async def run(
        self, command: str, *, timeout: float, max_output: int, alive_until: Callable[[], float]
    ) -> Finished:
        """Run a bash command in /workspace, and leave no process behind, even if cancelled.

        Stop the command after `timeout` seconds, and keep about `max_output` bytes of its output.
        `alive_until` returns the time, by `time.monotonic`, at which the worker's lease ends.
        Nothing may run past that time, because another worker may then take the session over.
        """

    async def scan(self, skip: Callable[[str, bool], bool]) -> Mapping[str, Stat]:
        """Return every file, link and folder, by its path.

        Leave out each path for which `skip(path, is_folder)` is true, and everything below it.
        """

    async def read(self, path: str, limit: int) -> File | None:
        """Return what is at the path, or None. Raise `OSError` for more than `limit` bytes."""

    async def write(self, changes: Mapping[str, File | None]) -> None:
        """Apply the changes in order.

        A `File` replaces whatever is at its path, and missing folders above it are made. None
        removes what is at the path.
        """

    async def close(self) -> None:
        """Discard the files, and release everything that the sandbox holds."""


class WorkspaceError(Exception):
    """An operation on a workspace failed. The model is given the message as a tool's error."""
