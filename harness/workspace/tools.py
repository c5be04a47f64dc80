"""The six tools. Each works on the sandbox of the call that it is the body of."""

import re
import shlex
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness.agent.tools import Tool, tool
from harness.models import Image
from harness.workspace.output import Clipped
from harness.workspace.paths import resolve
from harness.workspace.protocol import File, Sandbox, WorkspaceError
from world import Invalid

if TYPE_CHECKING:
    from harness.workspace.definition import Workspace

CURRENT_SANDBOX: ContextVar[tuple[Sandbox, Callable[[], float]]] = ContextVar(
    "durable_world.sandbox"
)
READ_ONLY = ("read", "list", "grep")

_MAX_IMAGE = 3_500_000


class CommandTimedOut(WorkspaceError):
    """Its message is the output so far, which is clipped already."""


def make_tools(workspace: "Workspace") -> dict[str, Tool[..., Any]]:
    operations, tools = _Operations(workspace), {}
    for name in ("read", "write", "edit", "list", "grep", "bash"):
        is_safe = name != "bash" or workspace.is_virtual
        make = tool(
            replay="safe" if is_safe else "never", name=name, approval=name in workspace.approval
        )
        tools[name] = make(getattr(operations, name))
    tools["bash"].spec = replace(tools["bash"].spec, description=_describe_bash(workspace))
    return tools


def _describe_bash(workspace: "Workspace") -> str:
    told = (
        f"Run a bash command in /workspace, for {workspace.timeout:g} s at most. Each runs in a "
        "new shell."
    )
    if workspace.is_virtual:
        return f"{told} The shell has the usual text tools, and no other programs and no network."
    patterns = " ".join(workspace.ignore + workspace.unstored)
    kept = f"Only /workspace is kept, and these may vanish: {patterns}"
    return f"{told} Its processes end with it. {kept}"


class _Operations:
    def __init__(self, workspace: "Workspace") -> None:
        self._workspace = workspace

    async def read(self, path: str, offset: int = 1, limit: int = 2000) -> str | Image:
        """Read a text file or an image.

        Args:
            offset: The first line, counting from 1.
            limit: How many lines.
        """
        data = (await self._file(await self._resolve(path))).data
        if b"\0" in data[:8000]:
            try:
                if len(data) <= _MAX_IMAGE:
                    return Image(data)
            except Invalid:
                pass
            raise WorkspaceError(f"{path!r} is a binary file of {len(data)} bytes.")
        lines, start = re.findall(rb"[^\n]*\n|[^\n]+", data), max(offset, 1) - 1
        left = len(lines) - start - max(limit, 0)
        return self._clipped(
            b"".join(lines[start : start + max(limit, 0)])
        ) + f"[{left} more lines]" * (left > 0)

    async def write(self, path: str, content: str) -> str:
        """Create or replace a file, and the folders above it."""
        found = await _sandbox().read(
            place := await self._resolve(path, is_file=True), self._workspace.max_file_size
        )
        if found is not None and found.kind == "folder":
            raise WorkspaceError(f"{path!r} is a folder.")
        await _sandbox().write({place: File(found.kind if found else "file", _encoded(content))})
        is_lost = found is None and self._workspace.is_unstored(place, False)
        return f"Wrote {place}." + " It matches an ignore pattern, so it is not kept." * is_lost

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace text in a file.

        Args:
            old: The exact text. It must occur once, unless replace_all is set.
        """
        file = await self._file(place := await self._resolve(path))
        count = file.data.count(_encoded(old)) if old else 0
        if count != 1 and not (count and replace_all):
            raise WorkspaceError(
                f"The text occurs {count} times in {place}. Read the file, and give text that "
                "occurs once."
            )
        if len(file.data) + count * (len(new) - len(old)) > self._workspace.max_file_size:
            raise WorkspaceError(
                f"{place} would be over the limit of {self._workspace.max_file_size} bytes for a "
                "file."
            )
        await _sandbox().write(
            {place: File(file.kind, file.data.replace(_encoded(old), _encoded(new)))}
        )
        return f"Edited {place}."

    async def list(self, path: str = ".", depth: int = 2) -> str:
        """List a folder's files, with their sizes, to this depth."""
        prefix = f"{await self._resolve(path)}/".lstrip("/")

        def skip(each: str, is_folder: bool) -> bool:
            if prefix.startswith(f"{each}/"):
                return False
            inside = each.removeprefix(prefix)
            return (
                not each.startswith(prefix)
                or inside.count("/") >= depth
                or ".git" in inside.split("/")[:-1]
            )

        found = await _sandbox().scan(skip)
        if prefix and (prefix[:-1] not in found or found[prefix[:-1]].kind != "folder"):
            raise WorkspaceError(f"There is no folder {path!r}.")
        shown = sorted(item for item in found.items() if item[0].startswith(prefix))
        lines = (
            f"{each}/" if stat.kind == "folder" else f"{each} ({stat.size})" for each, stat in shown
        )
        return self._clipped("\n".join(lines).encode(errors="replace")) or "It is empty."

    async def grep(self, pattern: str, path: str = ".", ignore_case: bool = False) -> str:
        """Find the lines that match an extended regular expression, in a file or below a folder."""
        place = f"./{await self._resolve(path)}"
        words = ["grep", "-rnIE", *["-i"] * ignore_case, "--exclude-dir=.git", "-e", pattern, place]
        code, output = await self._run(shlex.join(words))
        if code > 1:
            raise WorkspaceError(output)
        return output or "No line matches."

    async def bash(self, command: str) -> str:
        code, output = await self._run(command)
        return output if code == 0 else f"{output}\n[exit code {code}]".lstrip("\n")

    async def _run(self, command: str) -> tuple[int, str]:
        (sandbox, alive_until), limits = CURRENT_SANDBOX.get(), self._workspace
        if b"\0" in _encoded(command):
            raise WorkspaceError("A command cannot hold NUL.")
        done = await sandbox.run(
            command, timeout=limits.timeout, max_output=limits.max_output, alive_until=alive_until
        )
        if done.exit_code is None:
            raise CommandTimedOut(
                f"{done.output}\n[It was stopped at its time limit of {limits.timeout:g} s.]".lstrip()
            )
        return done.exit_code, done.output

    async def _resolve(self, path: str, *, is_file: bool = False) -> str:
        async def link_at(place: str) -> bytes | None:
            try:
                found = await _sandbox().read(place, 4096)
            except OSError:
                return None
            return found.data if found is not None and found.kind == "link" else None

        _encoded(path)
        if not (place := await resolve(path, link_at)) and is_file:
            raise WorkspaceError(f"{path!r} is a folder.")
        return place

    async def _file(self, place: str) -> File:
        found = await _sandbox().read(place, self._workspace.max_file_size) if place else None
        if found is None or found.kind == "folder":
            raise WorkspaceError(f"There is no file {place!r}.")
        return found

    def _clipped(self, data: bytes) -> str:
        return str(Clipped(self._workspace.max_output).add(data))


def _sandbox() -> Sandbox:
    return CURRENT_SANDBOX.get()[0]


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise WorkspaceError("The text is not valid Unicode.") from None
