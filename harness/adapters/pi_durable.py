"""Pi Durable, which is a library, in two ways.

`pi_durable` makes an agent of it, run by `pi_durable_runner.mjs`. The commits of a turn are its
mirror, stored together when the turn ends; until then the proxy and the gate keep the turn durable,
as they do for any program.

`serve_storage` is for a Pi Durable program of your own, which recovers by its own rules. Each
commit is stored in a World before Pi Durable sees it succeed.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Unpack

from harness.adapters.process.agent import Options, program_agent
from harness.adapters.process.bridge import Bridge
from harness.adapters.process.program_kind import Conversation, ProgramKind, installation_of
from harness.agents.agent import Agent
from harness.log.encoding import encode
from harness.log.envelope import ENCRYPTED, key_name, lacks_key
from harness.log.events import Note
from harness.models import Image
from harness.runs.encryption import with_keys
from harness.runs.lifecycle import KINDS, Status
from harness.runs.storage import Storage
from world import MAX_PAYLOAD, Batch, Conflict, Invalid, Lease, World

STORAGE_MODULE = Path(__file__).with_name("pi_durable_storage.mjs")
"""The JavaScript end of `serve_storage`."""

_RUNNER = Path(__file__).with_name("pi_durable_runner.mjs")
_PACKAGE = "@earendil-works/pi-durable"
_COMMITS = "commits.jsonl"
_ACTIVITY_SECONDS = 60.0
"""How far the `updated_at` of a storage run may lag behind its latest commit."""


def pi_durable(
    name: str,
    *,
    model: str,
    program: str | Path | None = None,
    node: str | Path | None = None,
    **options: Unpack[Options],
) -> Agent:
    """Pi Durable with its coding tools as an agent.

    `program` is the package's folder, by default in the nearest `node_modules` from the working
    directory up. `node` is found on PATH by default.
    """
    return program_agent(_PiDurable(program, node), name, model, **options)


async def serve_storage(
    world: World,
    lease: Lease,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    *,
    stream: str = "pi-durable",
    encryption_keys: str | None = None,
) -> None:
    """Keep the commits of one `connectStorage` in a stream of the leased run, until it hangs up.

    The caller renews the lease. Whatever this raises, such as `LeaseLost`, it hangs up first, which
    fails that commit and all later ones. Commits are encrypted as a `Runtime` would: with
    `encryption_keys`, or else with the keys in WORKFLOW_ENCRYPTION_KEYS.
    """
    try:
        storage = Storage(with_keys(world, encryption_keys))
        stored = await _send_history(storage, lease.uid, stream, writer)
        # An empty line ends the history, and from then on each one is a receipt.
        writer.write(b"\n")
        noted_at = -math.inf
        async for commit in _lines(reader):
            if time.monotonic() - noted_at >= _ACTIVITY_SECONDS:
                await _note_activity(storage, lease)
                noted_at = time.monotonic()
            await storage.streams.append(lease, stream, stored, [commit])
            stored += 1
            writer.write(b"\n")
    finally:
        writer.close()


async def _send_history(
    storage: Storage, uid: str, stream: str, writer: asyncio.StreamWriter
) -> int:
    """Write each stored commit as a line, and return how many there are."""
    stored = 0
    while True:
        page = await storage.streams.read(uid, stream, stored)
        if not page.chunks:
            return stored
        for chunk in page.chunks:
            if chunk.payload.startswith(ENCRYPTED):
                raise lacks_key(key_name(chunk.payload))
            writer.write(chunk.payload + b"\n")
        await writer.drain()
        stored += len(page.chunks)


async def _note_activity(storage: Storage, lease: Lease) -> None:
    """Mark the run as idle and recently used, which is what `prune` and `delete` go by.

    Writing to a stream changes neither. While the program uses the run, its lease protects it.
    """
    run = await storage.runs.get_by_uid(lease.uid)
    if run.definition.partition(":")[0] in KINDS:
        # The engine keeps the log and the status of its own runs.
        return
    note = encode(Note("Pi Durable stored a commit", at=int(time.time() * 1000)))
    batch = Batch(lease, run.last_seq, [note], status=Status.IDLE.value, hint=False)
    # A conflict means that a connection to another of the run's streams has just done this.
    with suppress(Conflict):
        await storage.events.append(batch)


async def _lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Whole lines only, whatever the reader's own limit."""
    line = bytearray()
    while data := await reader.read(2**16):
        *ends, rest = data.split(b"\n")
        for end in ends:
            yield bytes(line + end)
            line.clear()
        line += rest
        if len(line) > MAX_PAYLOAD:
            raise Invalid(f"A commit of Pi Durable is over the limit of {MAX_PAYLOAD} bytes.")


class _PiDurable(ProgramKind):
    title = "Pi Durable"
    version = "1.6.1"
    how_to_install = f"With Node 22.19 or later: npm install {_PACKAGE}@{version}"
    providers = ("anthropic", "openai", "openai-chat")
    builtins = ("read", "bash", "edit", "write")
    read_only = ("read",)

    def __init__(self, program: str | Path | None, node: str | Path | None) -> None:
        self._program, self._node = program, node

    def command(self) -> list[str]:
        nearby = (each / "node_modules" / _PACKAGE for each in (Path.cwd(), *Path.cwd().parents))
        for folder in [Path(self._program)] if self._program else nearby:
            if (manifest := folder / "package.json").is_file():
                return [self.find("node", self._node), str(_RUNNER), str(manifest.resolve())]
        raise Invalid(
            f"{self.title} needs the program {self._program or _PACKAGE}. {self.how_to_install}"
        )

    def installed_versions(self, command: list[str]) -> list[str]:
        # A library has no `--version`.
        return [json.loads(Path(command[-1]).read_bytes())["version"]]

    @asynccontextmanager
    async def open(self, bridge: Bridge) -> AsyncIterator[Conversation]:
        settings = {
            name: getattr(bridge, name)
            for name in ("url", "token", "provider", "model", "instructions")
        }
        settings["tools"] = list(map(asdict, bridge.tools))
        saved, command = b"".join(bridge.saved), self.command()
        await bridge.write({"bridge.json": json.dumps(settings).encode(), _COMMITS: saved})
        async with bridge.spawn(command, {}, [installation_of(command[-1])]) as process:
            yield _Conversation(bridge, process, len(saved))


class _Conversation:
    def __init__(self, bridge: Bridge, process: asyncio.subprocess.Process, restored: int) -> None:
        self._bridge, self._process, self._restored = bridge, process, restored

    async def prompt(self, text: str, images: Sequence[Image]) -> None:
        pictures = [
            {"type": "image", "data": image.base64, "mimeType": image.media_type}
            for image in images
        ]
        await self._tell([{"type": "text", "text": text}] * bool(text) + pictures)

    async def export(self) -> bytes:
        await self._tell(None)
        return (await self._bridge.read(_COMMITS))[self._restored :]

    async def _tell(self, content: object) -> None:
        assert self._process.stdin is not None and self._process.stdout is not None
        self._process.stdin.write(json.dumps(content).encode() + b"\n")
        if not await self._process.stdout.readline():
            raise EOFError("It exited.")
