"""Bringing a session's changes into a folder of the host, which may have changed meanwhile."""

import asyncio
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.workspace import git, git_trees, ignoring
from harness.workspace.folder import Folder
from harness.workspace.manifest import FOLDER, differences, overlaid
from harness.workspace.paths import folders_above, is_git, is_within, leads_outside, with_folders
from harness.workspace.protocol import File
from harness.workspace.versions import Changes, Version, changed_files, combine, compared

SIDES = ("folder", "session")

_ANY_SIZE = 2**31
_MARKER = re.compile(rb"^<{7} %s\b" % SIDES[0].encode(), re.MULTILINE)


@dataclass(slots=True)
class FolderChanges:
    """The writes that would bring a session's changes into a folder, and what is left out."""

    folder: Folder
    changes: dict[str, tuple[File | None, File | None]] = field(default_factory=dict)
    """For each path, what is there and what is to be there. With conflicts, there are none."""
    conflicts: list[str] = field(default_factory=list)
    """The paths whose changes do not go together with the folder's."""
    skipped: dict[str, str] = field(default_factory=dict)
    """For each other path that is left as it is, the reason."""
    diff: str = ""
    """The changes as a patch for `git apply`."""
    readable_diff: str = ""
    """The same for a person to review. A binary file is only named."""

    def apply(self) -> None:
        """Write the changes. If one of their paths has changed meanwhile, write none of them.

        Such paths are added to `conflicts`, and any that cannot be written to `skipped`.
        """
        stale = [
            path
            for path, (old, _) in self.changes.items()
            if self.folder.read(path, _ANY_SIZE) != old
        ]
        self.conflicts += stale
        if stale:
            return
        removals = [path for path, (_, new) in reversed(self.changes.items()) if new is None]
        for path in dict.fromkeys([*removals, *self.changes]):
            old, new = self.changes[path]
            try:
                self.folder.write({path: new})
            except OSError as error:
                # A folder stays if it has files that the session never had.
                if (old, new) != (File("folder"), None):
                    self.skipped[path] = error.strerror or "it cannot be written"


async def plan_changes(
    root: Path, base: Version, session: Version, unseen: Collection[str], prefix: str
) -> FolderChanges:
    """Return how to merge into the folder what has changed from `base` to `session`."""
    plan = FolderChanges(Folder(root))
    changed = [path for path in differences(base.entries, session.entries) if not is_git(path)]
    paths = with_folders(changed)
    present = await asyncio.to_thread(_read_all, plan.folder, paths)
    folder = base.with_changes(present)
    session, plan.skipped = await without_left_out(root, base, session, unseen)
    combined = await combine(base, folder, session, SIDES)
    marked = await with_markers(base, session)
    in_the_way = await asyncio.to_thread(_folders_in_the_way, plan.folder, combined.changes)
    plan.conflicts = sorted({*combined.conflicts, *marked, *in_the_way})
    if plan.conflicts:
        return plan
    present |= await asyncio.to_thread(_read_all, plan.folder, combined.changes.keys() - paths)
    plan.changes = {path: (present[path], new) for path, new in combined.changes.items()}
    result = folder.with_changes(combined.changes)
    plan.diff = await compared(folder, result, git_trees.patch, prefix=prefix)
    plan.readable_diff = await compared(folder, result, git_trees.readable_diff)
    return plan


async def with_markers(base: Version, session: Version) -> list[str]:
    """Return the changed files in which a conflict with the folder has yet to be settled."""
    paths = changed_files(base, session)
    old, new = await base.tree(paths), await session.tree(paths)
    return [
        path
        for path, file in new.items()
        if _MARKER.search(file.data) and not _MARKER.search(old.get(path, File("file")).data)
    ]


async def without_left_out(
    root: Path, base: Version, session: Version, unseen: Collection[str]
) -> tuple[Version, dict[str, str]]:
    """Return the session's files without the changes that a folder is not given, and why not.

    `unseen` has the paths that the folder has and the session was never shown.
    """
    changed = changed_files(base, session)
    new = [path for path in changed if base.entries.get(path, FOLDER) == FOLDER]
    reasons = await asyncio.to_thread(_reasons_to_leave_out, root, new, set(unseen))
    links = await session.tree(path for path in changed if _is_link(session, path))
    folder = Folder(root)

    async def link_at(path: str) -> bytes | None:
        found = links.get(path)
        if path not in changed:
            with suppress(OSError):
                found = folder.read(path, 0)
        if found is None or found.kind != "link":
            return None
        return found.data

    for path in links:
        if await leads_outside(path, link_at):
            reasons[path] = "it is a link that leads outside the folder"
    moved = {session.entries[path].sha: path for path in reasons if session.entries[path].size}
    for path in changed:
        if path not in session.entries and base.entries[path].sha in moved:
            reasons[path] = f"it was moved to {moved[base.entries[path].sha]}, which is left out"
    undone = {
        path: base.entries.get(path)
        for path in with_folders(reasons)
        if path in reasons or path not in session.entries
    }
    entries = overlaid(session.entries, undone)
    needed = {above for path in entries if entries[path] != FOLDER for above in folders_above(path)}
    for above in {above for path in reasons for above in folders_above(path)} - needed:
        if above not in base.entries:
            del entries[above]
    return replace(session, entries=entries), reasons


def _is_link(version: Version, path: str) -> bool:
    return path in version.entries and version.entries[path].kind == "link"


def _reasons_to_leave_out(root: Path, new_files: list[str], unseen: set[str]) -> dict[str, str]:
    reasons = {}
    for path in new_files:
        if is_within(path, unseen) and (root / path).exists():
            reasons[path] = "the folder has its own, which the session was not shown"
    if new_files and git.is_installed():
        reasons |= dict.fromkeys(sorted(ignoring.ignored_among(root, new_files)), "git ignores it")
    return reasons


def _folders_in_the_way(folder: Folder, changes: Changes) -> list[str]:
    """Return the paths where a file is to go, and a folder with files of the user's own is."""
    found = []
    for path, file in changes.items():
        place = folder.root / path
        if file is None or file.kind == "folder" or place.is_symlink() or not place.is_dir():
            continue
        inside = Folder(place).scan(lambda path, is_folder: False)
        if any(f"{path}/{each}" not in changes for each in inside):
            found.append(path)
    return found


def _read_all(folder: Folder, paths: set[str]) -> dict[str, File | None]:
    return {path: folder.read(path, _ANY_SIZE) for path in paths}
