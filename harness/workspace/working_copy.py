"""Working copies of sessions' files. The log is the truth, and a copy is a cache of it."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping

from harness.workspace.content import ContentReader, entry_of
from harness.workspace.definition import Workspace
from harness.workspace.manifest import FOLDER, Entry, differences
from harness.workspace.protocol import File, Sandbox, Stat, WorkspaceError

MAX_FILES = 100_000
MAX_IDLE = 8


class WorkingCopy:
    """A sandbox, and what is known to be in it."""

    def __init__(self, workspace: Workspace) -> None:
        self.sandbox: Sandbox = workspace.make()
        self._workspace = workspace
        self._entries: dict[str, Entry] = {}
        self._stats: Mapping[str, Stat] = {}

    async def restore(self, entries: dict[str, Entry], content: ContentReader) -> None:
        """Make the sandbox hold exactly these entries."""
        missing = differences(self._entries, entries)
        if missing:
            async for batch in content.batches(missing):
                await self.sandbox.write(batch)
            self._entries = dict(entries)
            self._stats = await self.sandbox.scan(self._skip)

    async def changes(self) -> AsyncIterator[tuple[str, File | None]]:
        """Yield what has changed in the sandbox since the last look.

        Raises `WorkspaceError` past a limit, before it yields anything.
        """
        stats = await self.sandbox.scan(self._skip)
        check_limits(self._workspace, {path: stat.size for path, stat in stats.items()})
        for path in sorted(stats.keys() | self._entries.keys()):
            stat, known = stats.get(path), self._entries.get(path)
            if stat is None:
                file = None
            elif (stat.kind == "folder" and known == FOLDER) or (
                stat.stamp is not None and stat == self._stats.get(path)
            ):
                continue
            else:
                file = await self.sandbox.read(path, self._workspace.max_file_size)
            if file is not None:
                self._entries[path] = entry_of(file)
            elif known is not None:
                del self._entries[path]
            if self._entries.get(path) != known:
                yield path, file
        self._stats = stats

    def _skip(self, path: str, is_folder: bool) -> bool:
        """As with a file that git tracks, no pattern hides what is stored already."""
        return path not in self._entries and self._workspace.is_unstored(path, is_folder)


def check_limits(workspace: Workspace, sizes: Mapping[str, int]) -> None:
    for path, size in sizes.items():
        if size > workspace.max_file_size:
            raise WorkspaceError(
                f"{path} has {size} bytes, over the limit of {workspace.max_file_size} for a file."
            )
    total = sum(sizes.values())
    if total > workspace.max_total_size:
        raise WorkspaceError(
            f"The files have {total} bytes, over the limit of {workspace.max_total_size} in all."
        )
    if len(sizes) > MAX_FILES:
        raise WorkspaceError(f"There are {len(sizes)} files, over the limit of {MAX_FILES}.")


class IdleCopies:
    """The copies of the sessions that a worker left last, so their next turn restores nothing."""

    def __init__(self) -> None:
        self._copies: OrderedDict[str, WorkingCopy] = OrderedDict()

    def take(self, uid: str) -> WorkingCopy | None:
        return self._copies.pop(uid, None)

    async def put(self, uid: str, copy: WorkingCopy) -> None:
        spare = [other for other in [self.take(uid)] if other]
        self._copies[uid] = copy
        while len(self._copies) > MAX_IDLE:
            spare.append(self._copies.popitem(last=False)[1])
        for other in spare:
            await other.sandbox.close()

    async def close(self) -> None:
        while self._copies:
            await self._copies.popitem()[1].sandbox.close()
