"""Bringing a session's changes back into the folder that seeded it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.workspace.content import entry_of
from harness.workspace.files import Files, unified
from harness.workspace.folder import Folder
from harness.workspace.manifest import differences
from harness.workspace.paths import is_git
from harness.workspace.protocol import File

_ANY_SIZE = 2**31


@dataclass(slots=True)
class Plan:
    folder: Folder
    changes: dict[str, tuple[File | None, File | None]] = field(default_factory=dict)
    """What is there, and what is to be."""
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def diff(self) -> str:
        return "".join(unified(path, *pair) for path, pair in self.changes.items())

    def apply(self) -> None:
        removals = [path for path, (_, new) in reversed(self.changes.items()) if new is None]
        for path in dict.fromkeys([*removals, *self.changes]):
            old, new = self.changes[path]
            try:
                if self.folder.read(path, _ANY_SIZE) != old:
                    self.skipped[path] = "it has changed since the diff was shown"
                else:
                    self.folder.write({path: new})
            except OSError as error:
                self.skipped[path] = error.strerror or "it cannot be written"


async def plan(files: Files, since: Files, root: Path) -> Plan:
    """What changed from `since` to `files`, wherever the folder is still as in `since`."""
    made, before = Plan(Folder(root)), since._manifest.entries
    for path, entry in differences(before, files._manifest.entries).items():
        present = (
            None if is_git(path) else await asyncio.to_thread(made.folder.read, path, _ANY_SIZE)
        )
        if is_git(path) or (found := None if present is None else entry_of(present)) == entry:
            continue
        if found == before.get(path):
            made.changes[path] = present, await files._content.one(entry)
        else:
            made.skipped[path] = "it was changed outside the session"

    async def link_at(path: str) -> bytes | None:
        file = made.changes[path][1] if path in made.changes else None
        if path not in made.changes:
            with suppress(OSError):
                file = made.folder.read(path, 0)
        return file.data if file is not None and file.kind == "link" else None

    for path in [
        path
        for path, (_, new) in made.changes.items()
        if new and await files._leads_outside(path, link_at)
    ]:
        made.skipped[path] = "it is a link that leads outside the folder"
        del made.changes[path]
    return made
