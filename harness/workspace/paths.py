"""Paths from models, logs and folders. None may lead out of the workspace, by `..` or by a link."""

import os
from collections.abc import Awaitable, Callable, Iterator

from harness.workspace.protocol import ROOT, WorkspaceError

_MAX_LINKS = 40


async def resolve(path: str, link_at: Callable[[str], Awaitable[bytes | None]]) -> str:
    """The path from the root, with every link on the way followed inside the workspace.

    The root itself is "".
    """
    outside = WorkspaceError(f"{path!r} leads outside {ROOT}.")
    if "\0" in path:
        raise WorkspaceError("A path cannot hold NUL.")
    done: list[str] = []
    pending, links = _steps(path, outside), 0
    while pending:
        if (step := pending.pop()) == "..":
            if not done:
                raise outside
            done.pop()
        elif (target := await link_at("/".join([*done, step]))) is None:
            done.append(step)
        elif (links := links + 1) > _MAX_LINKS:
            raise WorkspaceError(f"{path!r} leads through too many links.")
        else:
            done = [] if target.startswith(b"/") else done
            pending += _steps(os.fsdecode(target), outside)
    return "/".join(done)


def _steps(path: str, outside: Exception) -> list[str]:
    if path.startswith("/"):
        if not f"{path}/".startswith(f"{ROOT}/"):
            raise outside
        path = path.removeprefix(ROOT)
    return [step for step in reversed(path.split("/")) if step not in ("", ".")]


def parts(path: str) -> list[str]:
    """Of a path that must be plain already."""
    steps = path.split("/")
    if "\0" in path or any(step in ("", ".", "..") for step in steps):
        raise WorkspaceError(f"{path!r} is not a path inside the workspace.")
    return steps


def folders_above(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def is_git(path: str) -> bool:
    return ".git" in path.casefold().split("/")
