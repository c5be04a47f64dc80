"""Talking to a program over its standard streams, and ending the processes that it leaves."""

import asyncio
import json
import os
import signal
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from harness.adapters.process.wire_format import Json
from harness.drivers import summarise

_EXIT_SECONDS = 30


class JsonPipe:
    """The standard streams of a program that reads and writes one JSON value a line."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        self.pid = process.pid
        self._input = process.stdin
        self._output = process.stdout
        self._answering: set[asyncio.Task[None]] = set()

    def send(self, message: object) -> None:
        self._input.write(json.dumps(message).encode() + b"\n")

    async def read_line(self) -> bytes:
        line = await self._output.readline()
        if not line:
            raise EOFError("It exited.")
        return line

    async def receive(self) -> Any:
        return json.loads(await self.read_line())

    def answer(self, reply: Callable[[], Awaitable[Json]], refusal: Callable[[str], Json]) -> None:
        """Answer the program's request in the background, with `refusal` if `reply` raises."""

        async def send() -> None:
            try:
                self.send(await reply())
            except Exception as error:
                self.send(refusal(summarise(error)))

        task = asyncio.create_task(send())
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    def stop_answering(self) -> None:
        for task in self._answering:
            task.cancel()

    async def finish(self) -> None:
        """Have the program exit. Only then is its session certain to be on disk."""
        self._input.close()
        await asyncio.wait_for(self._output.read(), _EXIT_SECONDS)


@asynccontextmanager
async def open_pipe(
    spawning: AbstractAsyncContextManager[asyncio.subprocess.Process],
) -> AsyncIterator[JsonPipe]:
    async with spawning as process:
        pipe = JsonPipe(process)
        try:
            yield pipe
        finally:
            pipe.stop_answering()


class CommandProcesses:
    """The processes that appear below `root` once this is made, just before a shell command starts.

    One that outlived its command could change files without the log knowing. Orphans stay below
    `root`, because the sandbox has an init of its own.
    """

    def __init__(self, root: int) -> None:
        self._root = root
        self._known = _descendants(root)

    def kill(self) -> None:
        """Kill them without yielding to the event loop, so that no next request comes first."""
        while found := _descendants(self._root) - self._known:
            self._known |= found
            for pid in found:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def _descendants(root: int) -> set[int]:
    children = defaultdict(list)
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            after_name = (process / "stat").read_bytes().rpartition(b")")[2]
            parent = int(after_name.split()[1])
            children[parent].append(int(process.name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return set(found)
