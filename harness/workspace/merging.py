"""Bringing a fork's changes to its files into a session.

What both changed in one place is reported and left alone.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from harness.agent.fold import SESSION
from harness.kin.labels import address
from harness.log.codec import digest
from harness.log.lineage import ancestors
from harness.log.patience import FOREVER, patiently
from harness.workspace.content import ContentReader, entry_of
from harness.workspace.desk import Desk
from harness.workspace.files import seeded_at, unified
from harness.workspace.manifest import FOLDER, Entry, Manifest, differences
from harness.workspace.paths import folders_above, is_git
from harness.workspace.protocol import File
from harness.workspace.working_copy import check_limits
from world import MAX_NUMBER, Invalid, Run, World

_MAX_TEXT = 1_000_000
_SHOWN = 2000


@dataclass(frozen=True, slots=True)
class Merged:
    changed: list[str] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)
    """For each path that was left as it was, the start of the diff that could not be applied."""


class Merger:
    """Merges any number of forks into one delta, each on top of those before it."""

    def __init__(self, world: World, desk: Desk, manifest: Manifest) -> None:
        self._world, self._desk, self._manifest = world, desk, manifest
        self._entries = dict(manifest.entries)
        self._files: dict[str, File | None] = {}
        self._merged: dict[str, int] = {}

    async def add(self, id: str, seq: int | None) -> Merged:
        run = await patiently(partial(self._world.runs.get, id), FOREVER)
        seq = run.last_seq if seq is None else seq
        base, theirs = await self._base(run), (await SESSION.read(self._world, run, seq)).files
        content, merged = ContentReader(self._world, run, theirs.places, FOREVER), Merged()
        entries, files = dict(self._entries), dict[str, File | None]()
        changes = [
            item
            for item in differences(base.entries, theirs.entries).items()
            if not is_git(item[0])
        ]
        # Removals first and deepest first, so that a folder is empty by the time that it goes.
        for path, entry in [
            *(item for item in reversed(changes) if not item[1]),
            *(item for item in changes if item[1]),
        ]:
            old, ours = base.entries.get(path), entries.get(path)
            if ours == entry:
                continue
            file = await content.one(entry)
            is_clean = ours == old and _fits(entries, path, entry)
            if not is_clean and entry is None and old == FOLDER:
                continue
            if not is_clean:
                before = await content.one(old)
                combined = await asyncio.to_thread(_combined, before, await self._ours(path), file)
                if combined is None:
                    merged.conflicts[path] = (await asyncio.to_thread(unified, path, before, file))[
                        :_SHOWN
                    ]
                    continue
                file = combined
            files[path] = file
            if file is None:
                del entries[path]
            else:
                entries[path] = entry_of(file)
                for folder in folders_above(path):
                    if folder not in entries:
                        entries[folder], files[folder] = FOLDER, File("folder")
            merged.changed.extend([path] * (FOLDER not in (old, entry)))
        check_limits(self._desk.workspace, {path: entry.size for path, entry in entries.items()})
        self._entries, self._files = entries, self._files | files
        self._merged[digest(address(run))] = seq
        return merged

    async def delta(self) -> dict[str, Any]:
        async def files() -> AsyncIterator[tuple[str, File | None]]:
            for item in self._files.items():
                yield item

        return {**await self._desk.writer.store(self._manifest, files()), "merged": self._merged}

    async def _base(self, run: Run) -> Manifest:
        """The files that both sides last had in common."""
        world, target = self._world, self._desk.run
        if (seq := self._manifest.merged.get(digest(address(run)))) is not None:
            return (await SESSION.read(world, run, seq)).files
        ours = {target.uid: MAX_NUMBER} | {
            each.uid: seq async for each, seq in ancestors(world, target, FOREVER)
        }
        line = [(run, MAX_NUMBER), *[each async for each in ancestors(world, run, FOREVER)]]
        common = next((index for index, (each, _) in enumerate(line) if each.uid in ours), None)
        if common is None or run.uid == target.uid:
            raise Invalid(
                f"{run.id!r} shares no ancestor with {target.id!r}, so it cannot be merged into it."
            )
        shared, seq = line[common]
        base = (await SESSION.read(world, shared, min(seq, ours[shared.uid]))).files
        # If they parted before the first turn, each was seeded by itself.
        for each, _ in reversed(line[: common + 1]):
            if not base.is_seeded:
                base = (await SESSION.read(world, each, await seeded_at(world, each))).files
        return base

    async def _ours(self, path: str) -> File | None:
        if path in self._files:
            return self._files[path]
        return await self._desk.reader(self._manifest).one(self._entries.get(path))


def _fits(entries: dict[str, Entry], path: str, entry: Entry | None) -> bool:
    if entries.get(path) == FOLDER and any(other.startswith(f"{path}/") for other in entries):
        return False
    return entry is None or all(
        entries.get(folder, FOLDER) == FOLDER for folder in folders_above(path)
    )


def _combined(base: File | None, ours: File | None, theirs: File | None) -> File | None:
    """Both sides' changes to a text, if a line that neither changed lies between any two."""
    if base is None or ours is None or theirs is None:
        return None
    if any(
        each.kind in ("link", "folder") or b"\0" in each.data or len(each.data) > _MAX_TEXT
        for each in (base, ours, theirs)
    ):
        return None
    lines = base.data.splitlines(keepends=True)
    result, end = list[bytes](), None
    for start, stop, new in sorted({*_edits(lines, ours.data), *_edits(lines, theirs.data)}):
        if end is not None and start <= end:
            return None
        result += (*lines[end or 0 : start], *new)
        end = stop
    return File(
        theirs.kind if ours.kind == base.kind else ours.kind,
        b"".join([*result, *lines[end or 0 :]]),
    )


def _edits(lines: Sequence[bytes], data: bytes) -> list[tuple[int, int, tuple[bytes, ...]]]:
    new = data.splitlines(keepends=True)
    return [
        (a, b, tuple(new[c:d]))
        for tag, a, b, c, d in SequenceMatcher(None, lines, new).get_opcodes()
        if tag != "equal"
    ]
