"""Taking a folder's files into a session: all of them at first, and later what has changed."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.workspace.applying import SIDES
from harness.workspace.content import ContentReader, ContentWriter, entry_of
from harness.workspace.definition import Workspace
from harness.workspace.manifest import Manifest, differences, overlaid, stored_overlay
from harness.workspace.paths import is_git, is_within, listed
from harness.workspace.protocol import File, Stat, WorkspaceError
from harness.workspace.seed import SeedFolder
from harness.workspace.versions import Version, changed_files, combine
from harness.workspace.working_copy import check_limits

_BATCH_BYTES = 8 * 2**20


class Seeding:
    """One reading of the folder that seeds a workspace."""

    def __init__(self, root: Path | None, workspace: Workspace, manifest: Manifest) -> None:
        self._workspace = workspace
        self._folder = None if root is None else SeedFolder(root, workspace, manifest.left_out)

    async def files(self) -> AsyncIterator[tuple[str, File | None]]:
        """Yield what the folder gives a workspace, with each folder ahead of what is in it."""
        if self._folder is None:
            return
        stats = await asyncio.to_thread(self._folder.scan)
        try:
            check_limits(self._workspace, {path: stat.size for path, stat in stats.items()})
        except WorkspaceError as error:
            raise WorkspaceError(f"{error} Leave files out with an ignore pattern.") from None
        for paths in _batches(stats):
            for item in (await asyncio.to_thread(self._folder.read, paths)).items():
                yield item

    async def first_delta(self, manifest: Manifest, writer: ContentWriter) -> dict[str, Any]:
        """Store the folder's content, and return the delta that adds it to an empty manifest."""
        delta = await writer.store(manifest, self.files())
        workspace, folder = self._workspace, self._folder
        if folder is None:
            return delta
        delta |= {"left_out": sorted(folder.left_out), "prefix": folder.prefix}
        wants_repository = not (workspace.is_virtual or workspace.is_ignored(".git", True))
        if wants_repository and folder.prefix is not None:
            delta["repository"] = True
        return delta

    async def later_delta(
        self, manifest: Manifest, reader: ContentReader, writer: ContentWriter
    ) -> tuple[dict[str, Any], str] | None:
        """Merge in what has changed in the folder. Return the delta and a note for the model."""
        known = overlaid(manifest.entries, manifest.in_folder)
        base = Version({path: known[path] for path in known if not is_git(path)}, reader)
        changes: dict[str, File | None] = dict.fromkeys(base.entries)
        async for path, file in self.files():
            changes[path] = file
            if file is not None and entry_of(file) == base.entries.get(path):
                del changes[path]
        assert self._folder is not None
        left_out = set(self._folder.left_out)
        # What the folder still has, and a seed leaves out, has not been deleted.
        for path in [path for path in changes if changes[path] is None]:
            if is_within(path, left_out):
                del changes[path]
        unseen = {"left_out": sorted(left_out - base.entries.keys())}
        if not changes:
            if unseen["left_out"] == manifest.left_out:
                return None
            return {"entries": {}, "places": {}, **unseen}, ""
        folder, session = base.with_changes(changes), Version(manifest.entries, reader)
        # The folder is our side, so where only one file can have a path, it is the user's.
        combined = await combine(base, folder, session, SIDES)
        result = folder.with_changes(combined.changes)
        paths = [path for path in differences(session.entries, result.entries) if not is_git(path)]
        files = await result.tree(paths)
        updates = {path: files.get(path) or _folder_at(result, path) for path in paths}
        if manifest.has_repository:
            # Its repository starts anew, or `git checkout` would undo the user's changes.
            updates |= dict.fromkeys(filter(is_git, manifest.entries))
        delta: dict[str, Any] = await writer.store(manifest, updates.items()) | unseen
        # The next merge starts from the folder's files, also where the session's differ.
        theirs = await folder.tree(combined.changes)
        delta["places"] |= await writer.store_content(manifest, theirs.values())
        seen = {*changes, *paths, *combined.changes}
        delta["folder"] = stored_overlay({path: folder.entries.get(path) for path in seen})
        note = _note(changed_files(session, result), combined.conflicts)
        if note and manifest.has_repository:
            note += " The git repository starts anew, with the user's files as its one commit."
        return delta, note and f"[{note}]"


def _folder_at(version: Version, path: str) -> File | None:
    if path in version.entries:
        return File("folder")
    return None


def _note(changed: list[str], conflicts: list[str]) -> str:
    if not (changed or conflicts):
        return ""
    note = f"The user has changed these files since the last turn: {listed(changed or conflicts)}."
    if conflicts:
        note += (
            f" Their changes conflict with yours in: {listed(conflicts)}. Settle the conflict "
            "markers there. Where there are none, your version is kept beside theirs as "
            "NAME~session, or one of you removed the file."
        )
    return note


def _batches(stats: Mapping[str, Stat]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for path in sorted(stats):
        batch.append(path)
        size += stats[path].size
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
