"""The six functions behind a workspace's tools. Each works on the sandbox of its call."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from harness.models import Image
from harness.workspace.definition import Workspace
from harness.workspace.output import Clipped
from harness.workspace.paths import resolve, with_folders
from harness.workspace.protocol import File, Sandbox, WorkspaceError
from harness.workspace.working_copy import WorkingCopy
from world import Invalid

CURRENT_COPY: ContextVar[tuple[WorkingCopy, Callable[[], float]]] = ContextVar("durable_world.copy")
READ_ONLY = ("read", "list", "grep")

_MAX_IMAGE = 3_500_000


class CommandTimedOut(WorkspaceError):
    """A command passed its time limit. The message is its output so far, already clipped."""


def describe_bash(workspace: Workspace) -> str:
    told = (
        f"Run a bash command in /workspace, for {workspace.timeout:g} s at most. Each runs in a "
        "new shell."
    )
    if workspace.is_virtual:
        return f"{told} The shell has the usual text tools, and no other programs and no network."
    patterns = " ".join(workspace.ignore + workspace.unstored)
    kept = f"Only /workspace is kept, and these may vanish: {patterns}"
    return f"{told} Its processes end with it. {kept}"


class FileTools:
    """The tools of one workspace as methods. The model is shown their docstrings."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    async def read(self, path: str, offset: int = 1, limit: int = 2000) -> str | Image:
        """Read a text file or an image.

        Args:
            offset: The first line, counting from 1.
            limit: How many lines.
        """
        data = (await self._file(await self._resolve(path))).data
        if b"\0" in data[:8000]:
            if len(data) <= _MAX_IMAGE:
                with suppress(Invalid):
                    return Image(data)
            raise WorkspaceError(f"{path!r} is a binary file of {len(data)} bytes.")
        lines = re.findall(rb"[^\n]*\n|[^\n]+", data)
        start = max(offset, 1) - 1
        end = start + max(limit, 0)
        text = self._clipped(b"".join(lines[start:end]))
        if end < len(lines):
            text += f"[{len(lines) - end} more lines]"
        return text

    async def write(self, path: str, content: str) -> str:
        """Create or replace a file, and the folders above it."""
        place = await self._resolve(path, is_file=True)
        found = await _sandbox().read(place, self._workspace.max_file_size)
        if found is not None and found.kind == "folder":
            raise WorkspaceError(f"{path!r} is a folder.")
        kind = (found or File("file")).kind
        await _write(place, File(kind, _encoded(content)))
        is_ignored = not self._workspace.is_virtual and self._workspace.is_ignored(place, False)
        if found is None and is_ignored:
            return f"Wrote {place}. It matches an ignore pattern, so it is not kept."
        return f"Wrote {place}."

    async def edit(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace text in a file.

        Args:
            old: The exact text. It must occur once, unless replace_all is set.
        """
        place = await self._resolve(path)
        file = await self._file(place)
        pattern = _pattern_for(_encoded(old), file.data)
        count = 0
        if old:
            count = sum(1 for _ in pattern.finditer(file.data))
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
        data = pattern.sub(partial(_in_place_of, _encoded(new)), file.data)
        await _write(place, File(file.kind, data))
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
        lines = []
        for each, stat in sorted(found.items()):
            if each.startswith(prefix) and stat.kind == "folder":
                lines.append(f"{each}/")
            elif each.startswith(prefix):
                lines.append(f"{each} ({stat.size})")
        return self._clipped("\n".join(lines).encode(errors="replace")) or "It is empty."

    async def grep(self, pattern: str, path: str = ".", ignore_case: bool = False) -> str:
        """Find the lines that match an extended regular expression, in a file or below a folder."""
        place = f"./{await self._resolve(path)}"
        words = ["grep", "-rnIE", "--exclude-dir=.git", "-e", pattern, place]
        if ignore_case:
            words.insert(2, "-i")
        code, output = await self._run(shlex.join(words))
        if code > 1:
            raise WorkspaceError(output)
        return output or "No line matches."

    async def bash(self, command: str) -> str:
        code, output = await self._run(command)
        if code == 0:
            return output
        return f"{output}\n[exit code {code}]".lstrip("\n")

    async def _run(self, command: str) -> tuple[int, str]:
        copy, alive_until = CURRENT_COPY.get()
        limits = self._workspace
        if b"\0" in _encoded(command):
            raise WorkspaceError("A command cannot hold NUL.")
        done = await copy.sandbox.run(
            command, timeout=limits.timeout, max_output=limits.max_output, alive_until=alive_until
        )
        if done.exit_code is None:
            note = f"[It was stopped at its time limit of {limits.timeout:g} s.]"
            raise CommandTimedOut(f"{done.output}\n{note}".lstrip())
        return done.exit_code, done.output

    async def _resolve(self, path: str, *, is_file: bool = False) -> str:
        async def link_at(place: str) -> bytes | None:
            try:
                found = await _sandbox().read(place, 4096)
            except OSError:
                return None
            if found is None or found.kind != "link":
                return None
            return found.data

        _encoded(path)
        place = await resolve(path, link_at)
        if is_file and not place:
            raise WorkspaceError(f"{path!r} is a folder.")
        return place

    async def _file(self, place: str) -> File:
        found = None
        if place:
            found = await _sandbox().read(place, self._workspace.max_file_size)
        if found is None or found.kind == "folder":
            raise WorkspaceError(f"There is no file {place!r}.")
        return found

    def _clipped(self, data: bytes) -> str:
        return str(Clipped(self._workspace.max_output).add(data))


def _pattern_for(old: bytes, data: bytes) -> re.Pattern[bytes]:
    """Return what finds this text. A model writes LF where a file may have CRLF."""
    if b"\r" in old or b"\r\n" not in data:
        return re.compile(re.escape(old))
    return re.compile(rb"\r?\n".join(map(re.escape, old.split(b"\n"))))


def _in_place_of(new: bytes, match: re.Match[bytes]) -> bytes:
    """Return the new text with the line ends of the line where it goes.

    If the old text was given with its CR, the new text is taken as it is.
    """
    data = match.string
    end = data.find(b"\n", match.start())
    if end < 0:
        end = data.rfind(b"\n")
    is_exact = b"\r" in match.re.pattern
    if is_exact or end < 1 or data[end - 1 : end] != b"\r":
        return new
    return re.sub(rb"\r?\n", b"\r\n", new)


def _sandbox() -> Sandbox:
    return CURRENT_COPY.get()[0].sandbox


async def _write(place: str, file: File) -> None:
    copy = CURRENT_COPY.get()[0]
    await copy.sandbox.write({place: file})
    copy.written |= with_folders([place])


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise WorkspaceError("The text is not valid Unicode.") from None
