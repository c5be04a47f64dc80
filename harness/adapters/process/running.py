"""One start of a program: from its mirror, through the turns since, to the end of the open one."""

import asyncio
import shutil
from typing import TYPE_CHECKING, Any

from harness.adapters.process.bridge import Bridge
from harness.adapters.process.exchange import Exchange
from harness.agent.state import SessionState
from harness.errors import summarise
from harness.log.tenure import Tenure
from harness.models import Image
from harness.workspace.bubblewrap import Bubblewrap
from harness.workspace.desk import Desk
from harness.workspace.manifest import Entry
from harness.workspace.protocol import WorkspaceError
from harness.workspace.working_copy import WorkingCopy

if TYPE_CHECKING:
    from harness.adapters.process.agent import ProgramAgent


class Running:
    def __init__(
        self, tenure: Tenure, agent: "ProgramAgent", desk: Desk, state: SessionState, context: Any
    ) -> None:
        self._tenure, self._agent, self._desk, self._state, self._context = (
            tenure,
            agent,
            desk,
            state,
            context,
        )
        provider, _, model = agent.model_name.partition("/")
        self.exchange = Exchange(
            state, provider, model, set(agent.program_kind.read_only), tenure.wake_up.notify
        )
        self.exported: bytes | None = None
        self.error: str | None = None
        self.copy: WorkingCopy | None = None
        self._is_dirty = False
        self._task = asyncio.create_task(self._run(provider, model))
        self._task.add_done_callback(lambda task: self.exchange.end())

    async def run_tool(self, id: str, *, is_read_only: bool) -> object:
        """The body of a call of one of its own tools."""
        await self.exchange.arrival(id)
        if (copy := self.copy) is not None:
            await copy.restore(self._state.files.entries, self._desk.reader(self._state.files))
            await self._tenure.confirm()
        self._is_dirty = not is_read_only
        result = await self.exchange.run_tool(id)
        told = {"text": result.content, "is_error": result.is_error}
        if copy is None or is_read_only:
            return told
        try:
            delta = await self._desk.writer.store(self._state.files, copy.changes())
        except (WorkspaceError, OSError) as error:
            # It starts again, on the files as they were.
            self.exchange.end()
            return {"text": f"{error} The call's changes were undone.", "is_error": True}
        self._is_dirty = False
        return told | ({"files": delta} if delta["entries"] else {})

    async def stop(self) -> None:
        """No process is left when this returns."""
        self._task.cancel()
        await asyncio.wait([self._task])
        copy, self.copy = self.copy, None
        if copy is not None:
            await copy.sandbox.close() if self._is_dirty else self._desk.keep(copy)

    async def _run(self, provider: str, model: str) -> None:
        from harness.adapters.process.proxy import serving

        agent, state, kind, bridge = self._agent, self._state, self._agent.program_kind, None
        try:
            content = self._desk.reader(state.files)
            saved = [await content.one(Entry("file", sha)) for sha in state.mirror.saved]
            self.copy = await self._desk.take_copy(state.files)
            assert isinstance(self.copy.sandbox, Bubblewrap)
            tools = [tool.spec for tool in agent.tools_for(self._context).values()]
            given = (
                provider,
                model,
                agent.instructions_for(self._context),
                tools,
                [each.data for each in saved if each],
            )
            bridge = Bridge(*given, self.exchange, self.copy.sandbox, self._tenure.alive_until)
            async with (
                serving(bridge.socket, bridge.token, kind, self.exchange),
                kind.open(bridge) as conversation,
            ):
                for self.exchange.prompt, turn in enumerate(list(state.mirror.turns)):
                    images = [part for part in turn.prompt.parts if isinstance(part, Image)]
                    await conversation.prompt(turn.prompt.text, images)
                self.exported = await conversation.export()
        except Exception as error:
            self.error = f"{kind.title} stopped. {summarise(error)} {bridge.errors() if bridge else ''}".strip()
        finally:
            if bridge is not None:
                await asyncio.to_thread(shutil.rmtree, bridge.folder, ignore_errors=True)
