"""A program that speaks JSON lines on its standard streams, and asks questions of its own
meanwhile.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from harness.errors import summarise
from harness.models.transcript import Json

_EXIT_SECONDS = 30


class Peer:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.pid, self._input, self._output = process.pid, process.stdin, process.stdout
        self.answering: list[asyncio.Task[None]] = []

    def send(self, message: Json) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Json:
        if not (line := await self._output.readline()):
            raise EOFError("It exited.")
        message: Json = json.loads(line)
        return message

    def answer(self, reply: Callable[[], Awaitable[Json]], refusal: Callable[[str], Json]) -> None:
        """Send the reply when it is ready, or the refusal if it raises.

        Other messages are read in the meantime.
        """

        async def send() -> None:
            try:
                self.send(await reply())
            except Exception as error:
                self.send(refusal(summarise(error)))

        self.answering = [
            *(task for task in self.answering if not task.done()),
            asyncio.create_task(send()),
        ]

    async def finish(self) -> None:
        """Have it exit. Only then is its session certain to be on disk."""
        self._input.close()
        await asyncio.wait_for(self._output.read(), _EXIT_SECONDS)


@asynccontextmanager
async def talking(
    spawning: AbstractAsyncContextManager[asyncio.subprocess.Process],
) -> AsyncIterator[Peer]:
    async with spawning as process:
        peer = Peer(process)
        try:
            yield peer
        finally:
            for task in peer.answering:
                task.cancel()
