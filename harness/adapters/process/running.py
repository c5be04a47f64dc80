"""One start of a program: from its mirror, through the turns since, to the end of the open one."""

import asyncio
import shutil

from harness.adapters.process.exchange import Exchange
from harness.adapters.process.mirror import Mirror
from harness.adapters.process.program import Bridge, ProgramKind
from harness.drivers import Bubblewrap, HeldSession, WorkingCopy, WorkspaceError, summarise
from harness.models import Image, without_files


class RunningProgram:
    """A program in its sandbox. It starts when this is made, and runs to the end of the turn."""

    def __init__(self, kind: ProgramKind, session: HeldSession) -> None:
        assert session.workspace is not None
        self._kind = kind
        self._session = session
        self._workspace = session.workspace
        self._held = session.journal.held
        self._provider, _, self._model = session.agent.model.partition("/")
        self.exchange = Exchange(
            session.state, self._provider, self._model, set(kind.read_only), session.wake
        )
        self.exported: bytes | None = None
        """What its own session has gained, once it has ended the turn."""
        self.error: str | None = None
        self._copy: WorkingCopy | None = None
        self._has_unstored_changes = False
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda task: self.exchange.end())

    async def run_tool(self, id: str, *, is_read_only: bool) -> object:
        """Let the program run one of its own tools, and return the result with its file changes."""
        files = self._session.state.files
        await self.exchange.wait_for_arrival(id)
        copy = self._copy
        if copy is not None:
            await copy.restore(files.entries, self._workspace.reader(files))
            await self._held.confirm()
        self._has_unstored_changes = not is_read_only
        reported = await self.exchange.run_tool(id)
        result: dict[str, object] = {"text": reported.content, "is_error": reported.is_error}
        if copy is None or is_read_only:
            return result
        try:
            result |= await self._workspace.checkpoint(copy, files)
        except (WorkspaceError, OSError) as error:
            # The program starts again, on the files as they were.
            self.exchange.end()
            return {"text": f"{error} The call's changes were undone.", "is_error": True}
        self._has_unstored_changes = False
        return result

    async def stop(self) -> None:
        """Stop the program. No process of it is left when this returns."""
        self._task.cancel()
        await asyncio.wait([self._task])
        copy, self._copy = self._copy, None
        if copy is None:
            return
        if self._has_unstored_changes:
            await copy.sandbox.close()
        else:
            self._workspace.keep(copy)

    async def _run(self) -> None:
        # The proxy needs aiohttp, which is optional.
        from harness.adapters.process.proxy import serving

        mirror: Mirror = self._session.state.adapter_state
        bridge = None
        try:
            bridge = await self._make_bridge(mirror)
            # With no time left on the lease, the sandbox would be killed as soon as it started.
            await self._held.confirm()
            async with (
                serving(bridge.socket, bridge.token, self._kind, self.exchange),
                self._kind.open(bridge) as conversation,
            ):
                for number, turn in enumerate(list(mirror.turns)):
                    self.exchange.turn_index = number
                    prompt = without_files(turn.prompt)
                    images = [part for part in prompt.parts if isinstance(part, Image)]
                    await conversation.prompt(prompt.text, images)
                self.exported = await conversation.export()
        except Exception as error:
            if bridge is not None and bridge.ended_with_lease():
                # The program is not at fault, so it starts again however often this happens.
                return
            self.error = f"{self._kind.title} stopped. {summarise(error)}".strip()
            if bridge is not None:
                self.error = f"{self.error} {bridge.errors()}".strip()
        finally:
            if bridge is not None:
                await asyncio.to_thread(shutil.rmtree, bridge.folder, ignore_errors=True)

    async def _make_bridge(self, mirror: Mirror) -> Bridge:
        session = self._session
        saved = await session.read_mirror(mirror.saved)
        self._copy = await self._workspace.take_copy(session.state.files)
        assert isinstance(self._copy.sandbox, Bubblewrap)
        return Bridge(
            self._provider,
            self._model,
            f"{await session.instructions()}\n\n{self._copy.take_notes()}".strip(),
            [tool.spec for tool in (await session.tools()).values()],
            saved,
            self.exchange,
            self._copy.sandbox,
            self._held.alive_until,
        )
