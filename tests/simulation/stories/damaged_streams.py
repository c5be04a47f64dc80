"""One byte changes in a chunk of a turn's stream, or in the stored content of a file."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace

from harness import Agent, current_call, virtual
from harness.models import ModelResponse, Text, ToolCall, Usage
from harness.workspace.content import STREAM as FILES
from harness.workspace.protocol import Stat
from tests.simulation.app import outside
from tests.simulation.clients import insist
from tests.simulation.stories.damage import CHANGED, SOUND, check_sound
from tests.simulation.stories.story import Story
from tests.simulation.trace import Promise
from world import Corrupt, NotFound, Unavailable

PATHS = ["first", "second"]


class DictionarySandbox:
    """Holds files with no thread, and has no shell. Storing and restoring them is the engine's."""

    def __init__(self):
        self._files = {}

    async def scan(self, skip):
        return {path: Stat(file.kind, len(file.data)) for path, file in self._files.items()}

    async def read(self, path, limit):
        return self._files.get(path)

    async def write(self, changes):
        self._files = {path: file for path, file in (self._files | changes).items() if file}

    async def close(self):
        self._files = {}


class Author:
    """It obeys a message such as `write first` or `read first`."""

    name = "author"

    async def respond(self, request, on_text):
        check_sound(request.messages)
        on_text(SOUND)
        value = await outside().act(current_call()._call.id, "safe")
        parts = [Text(SOUND)]
        if not request.messages[-1].tool_results:
            tool, path = request.messages[-1].text.split()
            arguments = {"path": path}
            if tool == "write":
                arguments["content"] = f"{SOUND} {path}"
            parts.append(ToolCall(value, tool, json.dumps(arguments)))
        return ModelResponse(tuple(parts), Usage(1, 1))


author = Agent("author", model=Author(), workspace=replace(virtual(), make=DictionarySandbox))


class DamagedStreams(Story):
    served = (author,)

    def begin(self):
        self._sessions = {}
        self._turns = []
        self._victim = "author-0"
        self._is_in_a_file = self.chance(0.5)
        self._damaged = None
        """The chunk as it is after the change."""
        for id in (self._victim, "author-1"):
            self.clients.spawn(id, self._write)
        self.clients.spawn(self._victim, self._damage)

    async def _write(self, id):
        session = self._sessions[id] = await insist(self.runtime.session, author, id=id)
        for path in PATHS:
            turn = await insist(session.send, f"write {path}", key=path)
            self._turns.append((id, turn))
            self.clients.spawn(id, self._follow, turn)
            await self.clients.think()

    async def _follow(self, id, turn):
        """The turn of a blocked session does not end, so the reader gives up in time."""
        try:
            with suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(4):
                    async for chunk in turn.stream():
                        detail = f"a reader of {id} is shown {chunk}"
                        self.require(CHANGED not in repr(chunk), Promise.DAMAGE, detail)
        except Corrupt:
            self.count("stream refused")
            self.require(id == self._victim, Promise.DAMAGE, f"{id} cannot be followed")

    async def _damage(self, id):
        while id not in self._sessions or not self._places():
            await asyncio.sleep(0.05)
            # The streams of both turns may have come and gone already.
            self._is_in_a_file |= self.loop.now > 30
        name, chunks, index = self.rng.choice(self._places())
        payload = chunks[index].payload.replace(SOUND.encode(), CHANGED.encode(), 1)
        self._damaged = chunks[index] = replace(chunks[index], payload=payload)
        self.storage.blockable.add(id)
        self.cluster.count(f"damaged {name.partition(':')[0]}", id, index + 1)

    def _places(self):
        return [
            (name, chunks, index)
            for name, chunks in self.storage.stored(self._victim).chunks.items()
            if (name == FILES) == self._is_in_a_file
            for index, chunk in enumerate(chunks)
            if SOUND.encode() in chunk.payload
        ]

    async def calm(self):
        """A worker with no copy of the files has to restore them from storage."""
        await super().calm()
        self.restart_with(author)
        for session in self._sessions.values():
            for path in PATHS:
                await session.send(f"read {path}")
        await super().calm()

    def is_open(self, run):
        if run.id == self._victim and run.status == "blocked":
            return False
        return super().is_open(run)

    async def audit(self):
        for id, turn in self._turns:
            await self._follow(id, turn)
        unreadable = [id for id in self._sessions if not await self._has_its_files(id)]
        # A crash can leave content that no file has, and whose damage does no harm.
        due = unreadable
        if not self._is_in_a_file:
            streams = self.storage.stored(self._victim).chunks.values()
            due = [self._victim for chunks in streams if self._damaged in chunks]
        self.require(set(unreadable) <= {self._victim}, Promise.DAMAGE, f"{unreadable} lost files")
        named = list((await self.runtime.find_damage()).damaged)
        self.require(named == due, Promise.DAMAGE_FOUND, f"it names {named}, and not {due}")

    async def _has_its_files(self, id):
        """Return False if a file is refused as damaged."""
        files = await self._sessions[id].files()
        for path in PATHS:
            try:
                content = (await files.read(path)).decode()
            except Corrupt:
                self.count("file refused")
                return False
            except NotFound:
                self.require(id == self._victim, Promise.STORED, f"{id} lacks the file {path}")
            else:
                detail = f"the file {path} of {id} reads {content!r}"
                self.require(content == f"{SOUND} {path}", Promise.DAMAGE, detail)
        return True
