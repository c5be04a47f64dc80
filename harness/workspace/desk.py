"""A session's workspace while a worker holds it.

Its calls run one at a time, each from the files that the log has.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import describe
from harness.log.codec import unpack
from harness.log.patience import FOREVER
from harness.replay.calls import Call
from harness.replay.journal import Journal
from harness.workspace.content import ContentReader, ContentWriter
from harness.workspace.manifest import Manifest
from harness.workspace.protocol import File, WorkspaceError
from harness.workspace.seed import SeedFolder
from harness.workspace.tools import CURRENT_SANDBOX, READ_ONLY, CommandTimedOut
from harness.workspace.working_copy import IdleCopies, WorkingCopy, check_limits

if TYPE_CHECKING:
    from harness.workspace.definition import Workspace


class Desk:
    def __init__(self, journal: Journal, workspace: "Workspace") -> None:
        self.workspace = workspace
        self.run = journal.tenure.run
        self.writer = ContentWriter(journal.tenure, workspace.drive)
        self._journal = journal
        self._tenure = journal.tenure
        self._idle: IdleCopies = self._tenure.host.shared(IdleCopies)
        self._copy: WorkingCopy | None = None

    def reader(self, manifest: Manifest) -> ContentReader:
        return ContentReader(self._tenure.host.world, self._tenure.run, manifest.places, FOREVER)

    async def seed(self, manifest: Manifest) -> dict[str, Any]:
        return await self.writer.store(manifest, self._seed_files())

    def wrap(self, call: Call, manifest: Manifest) -> Call:
        return replace(call, body=partial(self._run, call.body, call.name in READ_ONLY, manifest))

    async def take_copy(self, manifest: Manifest) -> WorkingCopy:
        """Level with the manifest. The caller hands it back with `keep`, or closes it."""
        copy, self._copy = self._copy, None
        is_new = copy is None
        if copy is None:
            copy = (
                self._idle.take(self._tenure.run.uid) if self.workspace.is_durable else None
            ) or WorkingCopy(self.workspace)
        try:
            if self.workspace.is_durable:
                await copy.restore(manifest.entries, self.reader(manifest))
            elif is_new:
                await copy.sandbox.write({path: file async for path, file in self._seed_files()})
        except BaseException:
            await copy.sandbox.close()
            raise
        return copy

    def keep(self, copy: WorkingCopy) -> None:
        self._copy = copy

    async def end_turn(self) -> None:
        if not self.workspace.is_durable:
            await self.close()

    async def close(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            await (
                self._idle.put(self._tenure.run.uid, copy)
                if self.workspace.is_durable
                else copy.sandbox.close()
            )

    async def _run(
        self, body: Callable[[], Awaitable[object]], is_read_only: bool, manifest: Manifest
    ) -> object:
        """A copy whose call is cut off is thrown away, so that none of what the call did is ever
        stored.
        """
        copy = await self.take_copy(manifest)
        try:
            await self._tenure.confirm()
            CURRENT_SANDBOX.set((copy.sandbox, self._tenure.alive_until))
            result = await _told(body)
            if not is_read_only:
                result |= await self._checkpoint(copy, manifest)
        except BaseException as error:
            await copy.sandbox.close()
            if not isinstance(error, WorkspaceError | OSError):
                raise
            undone = (
                "The call's changes were undone."
                if self.workspace.is_durable
                else "All scratch files were lost."
            )
            return {"text": f"{_reason(error)} {undone}", "is_error": True}
        self.keep(copy)
        return result

    async def _checkpoint(self, copy: WorkingCopy, manifest: Manifest) -> dict[str, Any]:
        if self.workspace.is_durable:
            delta = await self.writer.store(manifest, copy.changes())
            return {"files": delta} if delta["entries"] else {}
        stats = await copy.sandbox.scan(lambda path, is_folder: False)
        check_limits(self.workspace, {path: stat.size for path, stat in stats.items()})
        return {"scratch": True}

    async def _seed_files(self) -> AsyncIterator[tuple[str, File | None]]:
        seed: Path | None = self.workspace.seed_for(unpack(self._journal.context))
        if seed is not None:
            folder = SeedFolder(seed, self.workspace)
            stats = await asyncio.to_thread(folder.scan)
            check_limits(self.workspace, {path: stat.size for path, stat in stats.items()})
            for path in sorted(stats):
                yield path, await asyncio.to_thread(folder.read, path)


async def _told(body: Callable[[], Awaitable[Any]]) -> dict[str, Any]:
    try:
        output = await body()
    except (WorkspaceError, OSError) as error:
        return {
            "text": str(error) if isinstance(error, CommandTimedOut) else _reason(error),
            "is_error": True,
        }
    return output if isinstance(output, dict) else {"text": output}


def _reason(error: BaseException) -> str:
    """Without a path of the host."""
    return (
        f"{error.strerror}." if isinstance(error, OSError) and error.strerror else describe(error)
    )
