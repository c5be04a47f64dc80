"""A session's files as of one seq, for callers."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterator
from difflib import unified_diff
from pathlib import Path

from harness.log.events import Intent, Seeded
from harness.log.reader import read_pages
from harness.workspace.content import ContentReader
from harness.workspace.folder import Folder
from harness.workspace.manifest import FOLDER, Manifest, differences
from harness.workspace.paths import is_git, resolve
from harness.workspace.protocol import File, WorkspaceError
from world import Invalid, NotFound, Run, World


class Files:
    """Iterating gives the paths of files and links. Content is fetched when it is asked for."""

    def __init__(self, world: World, run: Run, manifest: Manifest) -> None:
        self._manifest = manifest
        self._content = ContentReader(world, run, manifest.places)

    def __iter__(self) -> Iterator[str]:
        return iter(
            sorted(path for path, entry in self._manifest.entries.items() if entry != FOLDER)
        )

    def size(self, path: str) -> int:
        if path not in self._manifest.entries:
            raise NotFound(f"The session has no file {path!r}.")
        return self._manifest.entries[path].size

    async def read(self, path: str) -> bytes:
        """Links are followed inside the workspace."""
        try:
            file = await self._content.one(
                self._manifest.entries.get(await resolve(path, self._link_at))
            )
        except WorkspaceError as error:
            raise NotFound(str(error)) from None
        if file is None or file.kind == "folder":
            raise NotFound(f"The session has no file {path!r}.")
        return file.data

    async def diff(self, since: "Files") -> str:
        """A unified diff from those files to these, but for `.git`."""
        old, diffs = since._manifest.entries, []
        for path, entry in differences(old, self._manifest.entries).items():
            if not is_git(path):
                pair = await since._content.one(old.get(path)), await self._content.one(entry)
                diffs.append(await asyncio.to_thread(unified, path, *pair))
        return "".join(diffs)

    async def export(self, folder: str | os.PathLike[str], *, git: bool = False) -> list[str]:
        """Write them into a new or empty folder.

        Returns the links that were left out, as they lead outside it.

        `.git` is left out unless asked for, as its hooks and settings would run the model's
        commands on this host.
        """
        (root := Path(folder)).mkdir(parents=True, exist_ok=True)
        if any(root.iterdir()):
            raise Invalid(f"{root} is not empty. Export into a new folder.")
        entries = {
            path: entry
            for path, entry in sorted(self._manifest.entries.items())
            if git or not is_git(path)
        }
        unsafe = [path for path in entries if await self._leads_outside(path)]
        async for batch in self._content.batches(
            {path: entries[path] for path in entries if path not in unsafe}
        ):
            await asyncio.to_thread(Folder(root).write, batch)
        return unsafe

    async def _leads_outside(
        self, path: str, link_at: Callable[[str], Awaitable[bytes | None]] | None = None
    ) -> bool:
        async def relative_link_at(place: str) -> bytes | None:
            # On the host, /workspace is somewhere else.
            if (target := await (link_at or self._link_at)(place)) is not None and target[:1] in (
                b"/",
                b"",
            ):
                raise WorkspaceError
            return target

        try:
            return self._manifest.entries[path].kind == "link" and is_git(
                await resolve(path, relative_link_at)
            )
        except WorkspaceError:
            return True

    async def _link_at(self, path: str) -> bytes | None:
        entry = self._manifest.entries.get(path)
        file = (
            await self._content.one(entry) if entry is not None and entry.kind == "link" else None
        )
        return None if file is None else file.data


async def seeded_at(world: World, run: Run) -> int:
    """The seq at which it had its first files. It is 0 for a fork that inherited them."""
    async for page in read_pages(world, run):
        for seq, _, record in page:
            if isinstance(record, Seeded | Intent):
                return seq if isinstance(record, Seeded) else 0
    return 0


def unified(path: str, old: File | None, new: File | None) -> str:
    old, new = (None if file is None or file.kind == "folder" else file for file in (old, new))
    if old == new:
        return ""
    path = path if path.isprintable() else ascii(path)
    kinds = ["nothing" if file is None else file.kind for file in (old, new)]
    change = f"new {kinds[1]}" if old is None else "deleted" if new is None else " to ".join(kinds)
    head = f"diff a/{path} b/{path}" + (f" ({change})\n" if kinds[0] != kinds[1] else "\n")
    contents = [b"" if file is None else file.data for file in (old, new)]
    if any(b"\0" in data for data in contents):
        return f"{head}Binary files differ\n"
    before, after = (
        re.findall(r"[^\n]*\n|[^\n]+", data.decode(errors="backslashreplace")) for data in contents
    )
    lines = unified_diff(
        before, after, f"a/{path}" if old else "/dev/null", f"b/{path}" if new else "/dev/null"
    )
    return head + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )
