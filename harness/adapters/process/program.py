"""What the adapter of one program implements, and the `Bridge` that it is given to do so."""

import asyncio
import os
import re
import secrets
import shutil
import socket
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

from harness.adapters.process import launcher
from harness.adapters.process.exchange import Exchange
from harness.adapters.process.wire_format import Json
from harness.drivers import Bubblewrap, Folder
from harness.models import Image, ToolResult, ToolSpec
from harness.workspace import File
from world import Invalid

HOME = "/home/agent"
PYTHON = os.path.realpath(sys.executable)
"""This interpreter is in the sandbox too, with the standard library."""

_SOCKET = "/run/durable-world.sock"


@dataclass
class Bridge:
    """Connects one start of a program to the worker: its sandbox, its home, the proxy and the gate.

    The program's home starts empty, and /workspace has the session's files.
    """

    provider: str
    model: str
    instructions: str
    tools: Sequence[ToolSpec]
    """The Python tools. The worker runs them, and the program only returns what `gate` gives."""
    saved: Sequence[bytes]
    """All that the program has exported in this session and in its ancestors, in order."""
    exchange: Exchange
    box: Bubblewrap
    alive_until: Callable[[], float]
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    """The key to the model API, to `POST /gate {id}` and to `POST /report {id, text, is_error}`."""

    def __post_init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=self.box.home))
        (self.folder / "home").mkdir()
        self.socket = self.folder / "s"
        self._home = Folder(self.folder / "home", is_ours=True)
        # A sandbox that is allowed the network shares the host's ports.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._processes: list[asyncio.subprocess.Process] = []

    def settings(self) -> Json:
        """Return what a plugin inside the program needs to reach the gate and offer our tools."""
        return {
            "url": self.url,
            "token": self.token,
            "provider": self.provider,
            "model": self.model,
            "instructions": self.instructions,
            "tools": [asdict(tool) for tool in self.tools],
        }

    def mcp_tools(self) -> list[Json]:
        """Return the Python tools as the Model Context Protocol describes tools."""
        return [
            {"name": tool.name, "description": tool.description, "inputSchema": tool.parameters}
            for tool in self.tools
        ]

    async def gate(self, call_id: str) -> ToolResult | None:
        """Wait, and return None if the tool is to run, or else the result to give in its place."""
        return await self.exchange.gate(call_id)

    def report(self, call_id: str, text: str, *, is_error: bool = False) -> None:
        """Pass on the result of a tool that the program has run."""
        self.exchange.report(ToolResult(call_id, text, is_error))

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Put files in the program's home."""
        contents = {path: File("file", data) for path, data in files.items()}
        await asyncio.to_thread(self._home.write, contents)

    async def read(self, path: str) -> bytes:
        """Return a file of the program's home, or nothing if there is no such file."""
        found = await asyncio.to_thread(self._home.read, path, 2**28)
        if found is None or found.kind != "file":
            return b""
        return found.data

    @asynccontextmanager
    async def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        expose: Sequence[str] = (),
        mounts: Mapping[str, str] = {},
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """Run a command in the sandbox until the block ends, with `env` as its whole environment.

        It can read its own installation, the adapters' folder and the host's paths in `expose`.
        `mounts` gives, for a path in the sandbox, the file of the home to show there.
        """
        home = self.folder / "home"
        options = ["--bind", str(home), HOME, "--ro-bind", str(self.socket), _SOCKET]
        options += mount_options(command, expose)
        for target, path in mounts.items():
            options += "--ro-bind", str(home / path), target
        for name, value in {"HOME": HOME, **env}.items():
            options += "--setenv", name, value
        argv = [PYTHON, "-I", "-S", launcher.__file__, str(self._port), _SOCKET, *command]
        with (self.folder / "errors").open("ab") as log:
            async with self.box.process(argv, self.alive_until, options, log.fileno()) as process:
                self._processes.append(process)
                yield process

    def ended_with_lease(self) -> bool:
        """Return whether the program was killed because the lease could not be renewed in time."""
        return any(map(self.box.ended_with_lease, self._processes))

    def errors(self) -> str:
        """Return the end of what the program wrote to standard error."""
        with (self.folder / "errors").open("a+b") as file:
            file.seek(max(0, file.tell() - 1000))
            return file.read().decode(errors="replace").strip()


class Conversation(Protocol):
    """A running program, with its own session open."""

    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        """Return when the program has ended its turn. Raise if it fails or exits."""

    async def export(self) -> bytes:
        """Return what the session has gained since it was opened, to be added to `Bridge.saved`."""


class ProgramKind(ABC):
    """All that is particular to one program: how to find it, start it and talk to it."""

    title: ClassVar[str]
    oldest: ClassVar[str]
    """The oldest version that is tested."""
    version: ClassVar[str]
    """The newest version that is tested."""
    mirror_mark: ClassVar[bytes]
    """A pattern that only this program's first export has. Release 0.1.0 recorded no other sign."""
    how_to_install: ClassVar[str]
    providers: ClassVar[tuple[str, ...]]
    """The model APIs that the program can speak."""
    builtins: ClassVar[tuple[str, ...]]
    """The names of the program's own tools."""
    read_only: ClassVar[tuple[str, ...]]

    def __init__(self, program: str | Path | None) -> None:
        self.program = program
        """Where the user said that the program is."""

    @abstractmethod
    def command(self) -> list[str]:
        """Return the program's command, with absolute paths. Raise `Invalid` if it is missing."""

    @abstractmethod
    def open(self, bridge: Bridge) -> AbstractAsyncContextManager[Conversation]:
        """Start the program with `bridge.spawn`, on the session that `bridge.saved` holds.

        Each tool must wait for `bridge.gate`, and run only if that says so. Gates open one at a
        time, in any order, and the next opens when `bridge.report` has the result.
        """

    def accepts(self, version: str) -> bool:
        """Return whether a version is in the tested range, or is a later patch of its newest."""
        numbers = _numbers(version)
        return _numbers(self.oldest) <= numbers and numbers[:2] <= _numbers(self.version)[:2]

    def installed_versions(self, command: list[str]) -> list[str] | None:
        """Return the version without starting the program, or None to ask it with `--version`."""
        return None

    def tool_name(self, called: str) -> str:
        """Return a Python tool's own name, given the one that the model knows it by."""
        return called

    def is_aside(self, request: Json) -> bool:
        """Return whether a model request is for the program's own ends, and no step of the turn."""
        return not request.get("tools")

    def find(self, name: str, given: str | Path | None) -> str:
        """Return the absolute path of the executable `given`, or else of `name` on PATH."""
        found = shutil.which(given or name)
        if found is None:
            raise self.missing(given or name)
        return str(Path(found).resolve())

    def missing(self, program: str | Path) -> Invalid:
        return Invalid(f"{self.title} needs the program {program}. {self.how_to_install}")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def installation_of(program: str) -> str:
    """Return the least that a program needs: its npm packages, Node's prefix, or its one file."""
    packages = re.match(r".*?/node_modules(?=/)", program)
    if packages:
        return packages[0]
    path = Path(program)
    if path.name == "node" and any(path.parents[1].glob("lib/libnode*")):
        return str(path.parents[1])
    return program


def mount_options(command: Sequence[str], expose: Sequence[str] = ()) -> list[str]:
    """Return the bubblewrap options that show Python, the adapters, the command and `expose`."""
    paths = [os.path.realpath(sys.base_prefix), str(Path(__file__).parents[1])]
    paths.append(installation_of(command[0]))
    if Path(command[0]).name == "node":
        paths += map(installation_of, command[1:2])
    paths += expose
    return [word for path in dict.fromkeys(paths) for word in ("--ro-bind", path, path)]
