"""Bringing a fork's changes to its files into a session.

What both changed in one place is reported and left alone.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from harness.runs.labels import identity
from harness.runs.reading import lineage
from harness.workspace.content import ContentReader, entry_of
from harness.workspace.files import seeded_at, unified
from harness.workspace.manifest import FOLDER, Entry, Manifest, differences
from harness.workspace.paths import folders_above, is_git
from harness.workspace.protocol import File
from harness.workspace.session import WorkspaceSession
from harness.workspace.working_copy import check_limits
from world import MAX_NUMBER, Invalid, Run

_MAX_TEXT = 1_000_000
_SHOWN = 2000


@dataclass(frozen=True, slots=True)
class Merged:
    """What came of merging a fork's files into a session."""

    changed: list[str] = field(default_factory=list)
    """The paths that were added, changed or removed."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """For each path that was left as it was, the start of the diff that could not be applied."""


class Merger:
    """Merges any number of forks into one delta of a manifest, each on top of those before it.

    `files_at` returns the manifest that a session had at a seq.
    """

    def __init__(
        self,
        target: WorkspaceSession,
        manifest: Manifest,
        files_at: Callable[[Run, int], Awaitable[Manifest]],
    ) -> None:
        self._target = target
        self._storage = target.held.storage
        self._manifest = manifest
        self._files_at = files_at
        self._entries = dict(manifest.entries)
        self._files: dict[str, File | None] = {}
        self._merged: dict[str, int] = {}

    async def add(self, id: str, seq: int | None) -> Merged:
        """Merge a fork's files as of `seq`, or as of now. If this raises, nothing is merged."""
        run = await self._storage.runs.get(id)
        if seq is None:
            seq = run.last_seq
        base = await self._base(run)
        theirs = await self._files_at(run, seq)
        content = ContentReader(self._storage, run, theirs.places)
        merged = Merged()
        entries = dict(self._entries)
        files: dict[str, File | None] = {}
        for path, entry in _in_merge_order(differences(base.entries, theirs.entries)):
            old, ours = base.entries.get(path), entries.get(path)
            if ours == entry:
                continue
            file = await content.one(entry)
            if ours != old or not _fits(entries, path, entry):
                if entry is None and old == FOLDER:
                    continue
                before = await content.one(old)
                combined = await asyncio.to_thread(_combined, before, await self._ours(path), file)
                if combined is None:
                    diff = await asyncio.to_thread(unified, path, before, file)
                    merged.conflicts[path] = diff[:_SHOWN]
                    continue
                file = combined
            _put(entries, files, path, file)
            if FOLDER not in (old, entry):
                merged.changed.append(path)
        check_limits(self._target.workspace, {path: entry.size for path, entry in entries.items()})
        self._entries = entries
        self._files |= files
        self._merged[identity(run)] = seq
        return merged

    async def delta(self) -> dict[str, Any]:
        """Store the merged content, and return the delta for the session's manifest."""
        delta = await self._target.writer.store(self._manifest, self._files.items())
        return {**delta, "merged": self._merged}

    async def _base(self, run: Run) -> Manifest:
        """Return the files that both sides last had in common."""
        if identity(run) in self._manifest.merged:
            return await self._files_at(run, self._manifest.merged[identity(run)])
        storage, target = self._storage, self._target.held.run
        ours = {each.uid: seq async for each, seq in lineage(storage, target, MAX_NUMBER)}
        theirs = [each async for each in lineage(storage, run, MAX_NUMBER)]
        common = next((index for index, (each, _) in enumerate(theirs) if each.uid in ours), None)
        if common is None or run.uid == target.uid:
            raise Invalid(
                f"{run.id!r} shares no ancestor with {target.id!r}, so it cannot be merged into it."
            )
        shared, seq = theirs[common]
        base = await self._files_at(shared, min(seq, ours[shared.uid]))
        # If they parted before the first turn, each was seeded by itself.
        for each, _ in reversed(theirs[: common + 1]):
            if not base.is_seeded:
                base = await self._files_at(each, await seeded_at(storage, each))
        return base

    async def _ours(self, path: str) -> File | None:
        if path in self._files:
            return self._files[path]
        return await self._target.reader(self._manifest).one(self._entries.get(path))


def _in_merge_order(changes: dict[str, Entry | None]) -> list[tuple[str, Entry | None]]:
    """Return removals first and deepest first, so that a folder is empty by the time it goes."""
    items = [item for item in changes.items() if not is_git(item[0])]
    removals = [item for item in reversed(items) if item[1] is None]
    return removals + [item for item in items if item[1] is not None]


def _put(
    entries: dict[str, Entry], files: dict[str, File | None], path: str, file: File | None
) -> None:
    files[path] = file
    if file is None:
        del entries[path]
        return
    entries[path] = entry_of(file)
    for folder in folders_above(path):
        if folder not in entries:
            entries[folder] = FOLDER
            files[folder] = File("folder")


def _fits(entries: dict[str, Entry], path: str, entry: Entry | None) -> bool:
    """Return whether the entry can go at the path, with no file in the way above or below."""
    if entries.get(path) == FOLDER and any(other.startswith(f"{path}/") for other in entries):
        return False
    if entry is None:
        return True
    return all(entries.get(folder, FOLDER) == FOLDER for folder in folders_above(path))


def _combined(base: File | None, ours: File | None, theirs: File | None) -> File | None:
    """Return a text with both sides' changes, if an unchanged line lies between any two."""
    if base is None or ours is None or theirs is None:
        return None
    if not all(map(_is_text, (base, ours, theirs))):
        return None
    lines = base.data.splitlines(keepends=True)
    result: list[bytes] = []
    end = None
    for start, stop, new in sorted({*_edits(lines, ours.data), *_edits(lines, theirs.data)}):
        if end is not None and start <= end:
            return None
        result += (*lines[end or 0 : start], *new)
        end = stop
    kind = ours.kind
    if kind == base.kind:
        kind = theirs.kind
    return File(kind, b"".join([*result, *lines[end or 0 :]]))


def _is_text(file: File) -> bool:
    is_file = file.kind not in ("link", "folder")
    return is_file and b"\0" not in file.data and len(file.data) <= _MAX_TEXT


def _edits(lines: Sequence[bytes], data: bytes) -> list[tuple[int, int, tuple[bytes, ...]]]:
    """Return each range of `lines` that `data` replaces, with the lines that replace it."""
    new = data.splitlines(keepends=True)
    opcodes = SequenceMatcher(None, lines, new).get_opcodes()
    return [(a, b, tuple(new[c:d])) for tag, a, b, c, d in opcodes if tag != "equal"]
