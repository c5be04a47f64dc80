"""Checks and resolves the paths that come from models, logs and folders.

No path may lead out of the workspace, whether by `..` or through a symbolic link.
"""

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Set

from harness.workspace.protocol import ROOT, WorkspaceError

_MAX_LINKS = 40
_MAX_LISTED = 20


async def resolve(path: str, link_at: Callable[[str], Awaitable[bytes | None]]) -> str:
    """Return the path relative to the workspace's root, which is itself "", with links followed.

    `link_at` returns the target of the link at a path, or None if there is no link. Raises
    `WorkspaceError` if the path leads outside the workspace.
    """
    outside = WorkspaceError(f"{path!r} leads outside {ROOT}.")
    if "\0" in path:
        raise WorkspaceError("A path cannot hold NUL.")
    resolved: list[str] = []
    pending = _reversed_names(path, outside)
    links = 0
    while pending:
        name = pending.pop()
        if name == "..":
            if not resolved:
                raise outside
            resolved.pop()
            continue
        target = await link_at("/".join([*resolved, name]))
        if target is None:
            resolved.append(name)
            continue
        links += 1
        if links > _MAX_LINKS:
            raise WorkspaceError(f"{path!r} leads through too many links.")
        if target.startswith(b"/"):
            resolved.clear()
        pending += _reversed_names(os.fsdecode(target), outside)
    return "/".join(resolved)


async def leads_outside(path: str, link_at: Callable[[str], Awaitable[bytes | None]]) -> bool:
    """Return whether a link, once it is in a folder of the host, leads out of that or into .git."""

    async def relative_link_at(place: str) -> bytes | None:
        target = await link_at(place)
        # On the host, /workspace is somewhere else.
        if target is not None and target[:1] in (b"/", b""):
            raise WorkspaceError
        return target

    try:
        return is_git(await resolve(path, relative_link_at))
    except WorkspaceError:
        return True


def _reversed_names(path: str, outside: Exception) -> list[str]:
    if path.startswith("/"):
        if not f"{path}/".startswith(f"{ROOT}/"):
            raise outside
        path = path.removeprefix(ROOT)
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def parts(path: str) -> list[str]:
    """Split a resolved path into its names. Raises `WorkspaceError` for any other path."""
    names = path.split("/")
    if "\0" in path or any(name in ("", ".", "..") for name in names):
        raise WorkspaceError(f"{path!r} is not a path inside the workspace.")
    return names


def folders_above(path: str) -> Iterator[str]:
    """Yield the folders that contain the path, innermost first, without the root."""
    folder = path.rpartition("/")[0]
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]


def with_folders(paths: Iterable[str]) -> set[str]:
    """Return the paths, and every folder above one of them."""
    return {each for path in paths for each in (path, *folders_above(path))}


def is_within(path: str, roots: Set[str]) -> bool:
    """Return whether the path is one of the roots, or is inside one."""
    return not roots.isdisjoint([path, *folders_above(path)])


def is_git(path: str) -> bool:
    """Return whether the path is named `.git`, or is inside a folder of that name."""
    return ".git" in path.casefold().split("/")


def listed(paths: list[str]) -> str:
    """Return the first few paths, for a note to the model."""
    shown = ", ".join(paths[:_MAX_LISTED]).encode(errors="replace").decode()
    if len(paths) > _MAX_LISTED:
        return f"{shown} and {len(paths) - _MAX_LISTED} more"
    return shown
