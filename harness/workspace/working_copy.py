"""Working copies of sessions' files. The log is the truth, and a copy is a cache of it."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Mapping

from harness.workspace.content import ContentReader, entry_of
from harness.workspace.definition import CACHES, Workspace
from harness.workspace.manifest import FOLDER, Entry, Manifest, differences
from harness.workspace.paths import folders_above, is_git, is_within, listed, with_folders
from harness.workspace.protocol import File, Sandbox, Stat, WorkspaceError
from harness.workspace.repository import COMMIT_SEED, START_REPOSITORY

MAX_FILES = 100_000
MAX_IDLE = 8

_BUILD_SECONDS = 300.0
_BUILD_OUTPUT = 2000
_FEW_FILES = 100
_FEW_BYTES = 1_000_000
_CACHE_ENDINGS = tuple(f"/{name}" for name in CACHES)


class WorkingCopy:
    """A sandbox, and what is known to be in it."""

    def __init__(self, workspace: Workspace) -> None:
        self.sandbox: Sandbox = workspace.make()
        self.unstored: list[str] = []
        """The ignored paths that the last look left out. A folder's ends in a slash."""
        self.written: set[str] = set()
        """The files that a tool has written by name, and their folders. They are no build."""
        self.reseeds = 0
        """The manifest's count of those when its repository was made."""
        self._workspace = workspace
        self._entries: dict[str, Entry] = {}
        self._stats: dict[str, Stat] = {}
        self._notes: list[str] = []

    def take_notes(self) -> str:
        """Return what the model has yet to be told about this copy."""
        notes, self._notes = self._notes, []
        return "\n".join(f"[{note}]" for note in notes)

    async def lay_out(
        self, manifest: Manifest, content: ContentReader, alive_until: Callable[[], float]
    ) -> None:
        """Fill a new sandbox: with the files, a repository if there is one, and the set-up."""
        self.reseeds = manifest.reseeds
        if manifest.has_repository:
            await self.restore(manifest.seeded_entries, content)
            await self._build("The git repository", COMMIT_SEED, alive_until)
            if ".git" not in manifest.entries:
                await self._build("The git repository", START_REPOSITORY, alive_until)
        await self.restore(manifest.entries, content)
        if manifest.unstored:
            self._notes.append(
                "The workspace was laid out anew from its stored files, which lost these ignored "
                f"ones: {listed(manifest.unstored)}"
            )
        setup = self._workspace.setup
        if setup is not None:
            is_built = await self._build("The set-up", setup, alive_until)
            if is_built and manifest.unstored:
                self._notes.append(f"The set-up command has run again: {setup}")
            # What it did to stored files is undone, or it would overwrite edits at each repeat.
            stats, self.unstored = await self._scan()
            self._entries = {
                path: entry
                for path, entry in self._entries.items()
                if path in stats and not self._may_differ(path, stats[path])
            }
            await self.restore(manifest.entries, content)

    async def _build(self, what: str, command: str, alive_until: Callable[[], float]) -> bool:
        timeout = max(self._workspace.timeout, _BUILD_SECONDS)
        done = await self.sandbox.run(
            command, timeout=timeout, max_output=_BUILD_OUTPUT, alive_until=alive_until
        )
        if done.exit_code is None:
            self._notes.append(f"{what} was stopped after {timeout:g} s: {done.output}")
        elif done.exit_code != 0:
            self._notes.append(f"{what} failed with exit code {done.exit_code}: {done.output}")
        return done.exit_code == 0

    async def restore(self, entries: dict[str, Entry], content: ContentReader) -> None:
        """Make the sandbox hold these entries, in place of those that it was known to hold."""
        missing = differences(self._entries, entries)
        if not missing:
            return
        async for batch in content.batches(missing):
            await self.sandbox.write(batch)
        self._entries = dict(entries)
        wanted = with_folders(missing)
        stats = await self.sandbox.scan(lambda path, is_folder: path not in wanted)
        self._stats |= {path: stats[path] for path in missing if path in stats}

    async def changes(self) -> AsyncIterator[tuple[str, File | None]]:
        """Yield what has changed in the sandbox since the last look.

        Raises `WorkspaceError` past a limit, before it yields anything.
        """
        stats, unstored = await self._scan()
        if await self._keep_moved_files(stats, unstored):
            stats, unstored = await self._scan()
        new = [path for path in unstored if path not in self.unstored]
        few = await self._few_files_among(new)
        stats |= few
        check_limits(self._workspace, {path: stat.size for path, stat in stats.items()})
        self.unstored = [path for path in unstored if path.removesuffix("/") not in few]
        new = [path for path in new if path in self.unstored]
        if new:
            self._notes.append(f"These are ignored, so they are not stored: {listed(new)}")
        suspects = [path for path, stat in stats.items() if self._may_differ(path, stat)]
        for path in sorted([*suspects, *(self._entries.keys() - stats.keys())]):
            known, file = self._entries.get(path), None
            if path in stats:
                file = await self.sandbox.read(path, self._workspace.max_file_size)
            if file is not None:
                self._entries[path] = entry_of(file)
            elif known is not None:
                del self._entries[path]
            if self._entries.get(path) != known:
                yield path, file
        self._stats = stats

    async def _keep_moved_files(self, stats: Mapping[str, Stat], unstored: list[str]) -> bool:
        """Look for removed files in the ignored folders, and return whether any are there."""
        gone = {
            (path.rpartition("/")[2], entry.size)
            for path, entry in self._entries.items()
            if path not in stats and entry != FOLDER
        }
        if not (gone and unstored):
            return False
        names = {name for name, _ in gone}

        def skip(path: str, is_folder: bool) -> bool:
            is_wanted = is_folder or path.rpartition("/")[2] in names
            return not is_wanted or is_git(path) or self._workspace.is_ignored(path, is_folder)

        found = await self.sandbox.scan(skip)
        moved = [
            path
            for path, stat in found.items()
            if path not in stats and (path.rpartition("/")[2], stat.size) in gone
        ]
        self.written |= with_folders(moved)
        return bool(moved)

    def _may_differ(self, path: str, stat: Stat) -> bool:
        known = self._entries.get(path)
        if stat.kind == "folder" or known is None:
            return known != FOLDER
        return stat.stamp is None or stat != self._stats.get(path)

    async def _scan(self) -> tuple[dict[str, Stat], list[str]]:
        """Return what is to be stored, and the ignored paths that someone might miss."""
        unstored = []

        def skip(path: str, is_folder: bool) -> bool:
            # As with a file that git tracks, no pattern hides what is stored already.
            if path in self._entries or not self._workspace.is_unstored(path, is_folder):
                return False
            if path in self.written and not self._workspace.is_ignored(path, is_folder):
                return is_git(path)
            if is_folder:
                path += "/"
            if not (is_git(path) or f"/{path}".endswith(_CACHE_ENDINGS)):
                unstored.append(path)
            return True

        stats = dict(await self.sandbox.scan(skip))
        return stats, sorted(unstored)

    async def _few_files_among(self, unstored: list[str]) -> dict[str, Stat]:
        """Return what is at these paths if it is so little that it is an edit, and not a build."""
        workspace = self._workspace
        roots = {
            path.removesuffix("/")
            for path in unstored
            if not workspace.is_ignored(path.removesuffix("/"), path.endswith("/"))
        }
        if not roots:
            return {}
        above = {folder for root in roots for folder in folders_above(root)}
        found: list[str] = []

        def skip(path: str, is_folder: bool) -> bool:
            if path in above:
                return False
            is_inside = is_within(path, roots)
            if not is_inside or len(found) > _FEW_FILES or workspace.is_ignored(path, is_folder):
                return True
            found.append(path)
            return False

        stats = await self.sandbox.scan(skip)
        few = {path: stats[path] for path in found if path in stats}
        if len(found) > _FEW_FILES or sum(stat.size for stat in few.values()) > _FEW_BYTES:
            return {}
        return few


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
