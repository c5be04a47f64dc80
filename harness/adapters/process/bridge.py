"""What an adapter is given to run its program with."""

import asyncio
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness.adapters.process import launcher
from harness.adapters.process.exchange import Exchange
from harness.adapters.process.program_kind import installation_of
from harness.models import ToolResult, ToolSpec
from harness.workspace.bubblewrap import Bubblewrap
from harness.workspace.folder import Folder
from harness.workspace.protocol import File

HOME = "/home/agent"
PYTHON = os.path.realpath(sys.executable)
"""It is in the sandbox too, with the standard library."""

_SOCKET = "/run/durable-world.sock"


@dataclass
class Bridge:
    """The program's home starts empty. /workspace has the session's files."""

    provider: str
    model: str
    instructions: str
    tools: Sequence[ToolSpec]
    """The Python tools. The worker runs them: the program's part is to return what `gate` gives."""
    saved: Sequence[bytes]
    """All that it has exported in this session, or in those that this is a fork of, in order."""
    exchange: Exchange
    box: Bubblewrap
    alive_until: Callable[[], float]
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    """Its API key, and its key to `POST /gate {id}` and `POST /report {id, text, is_error}`."""

    def __post_init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=self.box.home))
        (self.folder / "home").mkdir()
        self.socket = self.folder / "s"
        self._home = Folder(self.folder / "home", is_ours=True)
        # A sandbox that is allowed the network shares the host's ports.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    async def gate(self, call_id: str) -> ToolResult | None:
        """None lets the tool run. Otherwise it must not, and this is its result."""
        return await self.exchange.gate(call_id)

    def report(self, call_id: str, text: str, *, is_error: bool = False) -> None:
        self.exchange.report(ToolResult(call_id, text, is_error))

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Put files in its home."""
        await asyncio.to_thread(
            self._home.write, {path: File("file", data) for path, data in files.items()}
        )

    async def read(self, path: str) -> bytes:
        found = await asyncio.to_thread(self._home.read, path, 2**28)
        return found.data if found is not None and found.kind == "file" else b""

    async def paths(self) -> list[str]:
        """Of the files in its home."""
        found = await asyncio.to_thread(self._home.scan, lambda path, is_folder: False)
        return sorted(path for path, stat in found.items() if stat.kind == "file")

    @asynccontextmanager
    async def spawn(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        expose: Sequence[str] = (),
        mounts: Mapping[str, str] = {},
    ) -> AsyncIterator[asyncio.subprocess.Process]:
        """It gets only `env`, and can read its own installation, the adapters' folder and `expose`.

        `mounts` gives, for a path in the sandbox, the file of its home to show there.
        """
        options = [
            "--bind",
            str(self.folder / "home"),
            HOME,
            "--ro-bind",
            str(self.socket),
            _SOCKET,
            *visible(command, expose),
        ]
        for target, path in mounts.items():
            options += "--ro-bind", str(self.folder / "home" / path), target
        for name, value in {"HOME": HOME, **env}.items():
            options += "--setenv", name, value
        argv = [PYTHON, "-I", "-S", launcher.__file__, str(self._port), _SOCKET, *command]
        with (self.folder / "errors").open("ab") as errors:
            async with self.box.process(
                argv, self.alive_until, options, errors.fileno()
            ) as process:
                yield process

    def errors(self) -> str:
        """The end of what it wrote to standard error."""
        with (self.folder / "errors").open("a+b") as file:
            file.seek(max(0, file.tell() - 1000))
            return file.read().decode(errors="replace").strip()


def visible(command: Sequence[str], expose: Sequence[str] = ()) -> list[str]:
    programs = map(installation_of, command[:2] if Path(command[0]).name == "node" else command[:1])
    paths = os.path.realpath(sys.base_prefix), str(Path(__file__).parents[1]), *programs, *expose
    return [word for path in dict.fromkeys(paths) for word in ("--ro-bind", path, path)]
