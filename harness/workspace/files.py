"""A session's files as of one seq, for callers: reading them, and writing them into a folder."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import unified_diff
from pathlib import Path

from harness.log.events import Intent, Seeded
from harness.runs.reading import read_pages
from harness.runs.storage import Storage
from harness.workspace.content import ContentReader, entry_of
from harness.workspace.folder import Folder
from harness.workspace.manifest import FOLDER, Manifest, differences
from harness.workspace.paths import is_git, resolve
from harness.workspace.protocol import File, WorkspaceError
from world import Invalid, NotFound, Run

_ANY_SIZE = 2**31


@dataclass(slots=True)
class FolderChanges:
    """The writes that would bring a session's changes into a folder, and those that are skipped."""

    folder: Folder
    changes: dict[str, tuple[File | None, File | None]] = field(default_factory=dict)
    """For each path, what is there and what is to be there."""
    skipped: dict[str, str] = field(default_factory=dict)
    """For each path that is left as it is, the reason."""

    @property
    def diff(self) -> str:
        return "".join(unified(path, *pair) for path, pair in self.changes.items())

    def apply(self) -> None:
        """Write the changes. A path that has changed meanwhile is added to `skipped`."""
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

    async def link_at(self, path: str) -> bytes | None:
        """Return the target of the link that this path will be, if it will be one."""
        if path in self.changes:
            return _link_target(self.changes[path][1])
        with suppress(OSError):
            return _link_target(self.folder.read(path, 0))
        return None


class Files:
    """A session's files as of one seq, as `Session.files` returns them.

    Iterating gives the paths of files and links. Content is fetched when it is asked for.
    """

    def __init__(self, storage: Storage, run: Run, manifest: Manifest) -> None:
        self._entries = manifest.entries
        self._content = ContentReader(storage, run, manifest.places)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(path for path, entry in self._entries.items() if entry != FOLDER))

    def size(self, path: str) -> int:
        """Return a file's size in bytes. Raises `NotFound`."""
        if path not in self._entries:
            raise NotFound(f"The session has no file {path!r}.")
        return self._entries[path].size

    async def read(self, path: str) -> bytes:
        """Return a file's content, following links inside the workspace. Raises `NotFound`."""
        try:
            target = await resolve(path, self._link_at)
        except WorkspaceError as error:
            raise NotFound(str(error)) from None
        file = await self._content.one(self._entries.get(target))
        if file is None or file.kind == "folder":
            raise NotFound(f"The session has no file {path!r}.")
        return file.data

    async def diff(self, since: "Files") -> str:
        """Return a unified diff from those files to these, leaving out `.git`."""
        diffs = []
        for path, entry in differences(since._entries, self._entries).items():
            if not is_git(path):
                old = await since._content.one(since._entries.get(path))
                new = await self._content.one(entry)
                diffs.append(await asyncio.to_thread(unified, path, old, new))
        return "".join(diffs)

    async def export(self, folder: str | os.PathLike[str], *, git: bool = False) -> list[str]:
        """Write the files into a new or empty folder.

        `.git` is left out unless `git` is True, since its hooks and settings would run the model's
        commands on this host. Returns the links that were left out because they lead outside.
        """
        root = Path(folder)
        root.mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise Invalid(f"{root} is not empty. Export into a new folder.")
        paths = [path for path in sorted(self._entries) if git or not is_git(path)]
        unsafe = [path for path in paths if await self._leads_outside(path, self._link_at)]
        entries = {path: self._entries[path] for path in paths if path not in unsafe}
        async for batch in self._content.batches(entries):
            await asyncio.to_thread(Folder(root).write, batch)
        return unsafe

    async def changes_for(self, folder: str | os.PathLike[str], since: "Files") -> FolderChanges:
        """Return what changed from `since` to these files, where the folder is still as `since`.

        Nothing is written until `apply()` is called on the result.
        """
        plan = FolderChanges(Folder(Path(folder)))
        for path, entry in differences(since._entries, self._entries).items():
            if is_git(path):
                continue
            present = await asyncio.to_thread(plan.folder.read, path, _ANY_SIZE)
            found = present and entry_of(present)
            if found == entry:
                continue
            if found == since._entries.get(path):
                plan.changes[path] = present, await self._content.one(entry)
            else:
                plan.skipped[path] = "it was changed outside the session"
        written = [path for path, (_, new) in plan.changes.items() if new]
        for path in [path for path in written if await self._leads_outside(path, plan.link_at)]:
            plan.skipped[path] = "it is a link that leads outside the folder"
            del plan.changes[path]
        return plan

    async def _leads_outside(
        self, path: str, link_at: Callable[[str], Awaitable[bytes | None]]
    ) -> bool:
        async def relative_link_at(place: str) -> bytes | None:
            target = await link_at(place)
            # On the host, /workspace is somewhere else.
            if target is not None and target[:1] in (b"/", b""):
                raise WorkspaceError
            return target

        if self._entries[path].kind != "link":
            return False
        try:
            return is_git(await resolve(path, relative_link_at))
        except WorkspaceError:
            return True

    async def _link_at(self, path: str) -> bytes | None:
        entry = self._entries.get(path)
        if entry is None or entry.kind != "link":
            return None
        return _link_target(await self._content.one(entry))


def _link_target(file: File | None) -> bytes | None:
    if file is None or file.kind != "link":
        return None
    return file.data


async def seeded_at(storage: Storage, run: Run) -> int:
    """Return the seq at which a session got its first files, or 0 if it inherited them."""
    async for page in read_pages(storage, run):
        for entry in page:
            if isinstance(entry.record, Seeded):
                return entry.seq
            if isinstance(entry.record, Intent):
                return 0
    return 0


def unified(path: str, old: File | None, new: File | None) -> str:
    """Return the unified diff of one path. A folder counts as nothing."""
    if old is not None and old.kind == "folder":
        old = None
    if new is not None and new.kind == "folder":
        new = None
    if old == new:
        return ""
    if not path.isprintable():
        path = ascii(path)
    head = f"diff a/{path} b/{path}{_change_of_kind(old, new)}\n"
    old_name, old_data = _side(f"a/{path}", old)
    new_name, new_data = _side(f"b/{path}", new)
    if b"\0" in old_data or b"\0" in new_data:
        return f"{head}Binary files differ\n"
    lines = [head]
    for line in unified_diff(_lines(old_data), _lines(new_data), old_name, new_name):
        lines.append(line)
        if not line.endswith("\n"):
            lines.append("\n\\ No newline at end of file\n")
    return "".join(lines)


def _change_of_kind(old: File | None, new: File | None) -> str:
    if new is None:
        return " (deleted)"
    if old is None:
        return f" (new {new.kind})"
    if old.kind != new.kind:
        return f" ({old.kind} to {new.kind})"
    return ""


def _side(name: str, file: File | None) -> tuple[str, bytes]:
    if file is None:
        return "/dev/null", b""
    return name, file.data


def _lines(data: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="backslashreplace"))
