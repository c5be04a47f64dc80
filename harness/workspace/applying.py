"""Bringing a session's changes back into the folder that seeded it."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from harness.workspace.content import entry_of
from harness.workspace.files import Files, unified
from harness.workspace.folder import Folder
from harness.workspace.manifest import FOLDER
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


async def plan(files: Files, root: Path) -> Plan:
    """A file is replaced only if the session has stored its present content, so nothing is ever lost."""
    made, manifest = Plan(Folder(root)), files._manifest
    for path in sorted(path for path in manifest.touched if not is_git(path)):
        entry, present = manifest.entries.get(path), await asyncio.to_thread(made.folder.read, path, _ANY_SIZE)
        if (found := present and entry_of(present)) == entry:
            continue
        if found not in (None, FOLDER) and found and found.sha not in manifest.places:
            made.skipped[path] = "it was changed outside the session"
        elif entry is not None and await files._leads_outside(path):
            made.skipped[path] = "it is a link that leads outside the folder"
        else:
            made.changes[path] = present, await files._content.one(entry)
    return made
