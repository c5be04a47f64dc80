"""A sandbox in memory: bashkit's interpreter over its own file system.

It has no way to the host or the network.
"""

import asyncio
import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import bashkit

from harness.workspace.output import Clipped
from harness.workspace.paths import folders_above, parts
from harness.workspace.protocol import ROOT, File, Finished, Kind, Stat

_MAX_MEMORY = 64 * 2**20


class VirtualShell:
    def __init__(self) -> None:
        self._files = _empty()

    async def run(
        self, command: str, *, timeout: float, max_output: int, alive_until: Callable[[], float]
    ) -> Finished:
        """Each command gets a new shell, so that it does the same on any worker.

        It cannot outlast this call.
        """
        shell = bashkit.Bash(
            cwd=ROOT, timeout_seconds=timeout, max_memory=_MAX_MEMORY, max_commands=100_000
        )
        shell.mount(ROOT, self._files)
        try:
            result = await shell.execute(command)
        except asyncio.CancelledError:
            shell.cancel()
            # The interpreter stops at its next command, and must not write into what comes after.
            self._files = _empty()
            raise
        cut = "\n[The output is over its limit.]" * (
            result.stdout_truncated or result.stderr_truncated
        )
        output = str(
            Clipped(max_output).add(f"{result.stdout}{result.stderr}{cut}".encode(errors="replace"))
        )
        return Finished(
            None if "execution timeout" in (result.error or "") else result.exit_code, output
        )

    async def scan(self, skip: Callable[[str, bool], bool]) -> Mapping[str, Stat]:
        with _as_os_errors():
            return await asyncio.to_thread(_scan, self._files, skip)

    async def read(self, path: str, limit: int) -> File | None:
        files = self._files
        with _as_os_errors():
            if any(
                _kind_at(files, folder) != "folder"
                for folder in reversed(list(folders_above(path)))
            ):
                return None
            if (kind := _kind_at(files, path)) is None or kind == "folder":
                return None if kind is None else File(kind)
            data = (
                os.fsencode(files.read_link(f"/{path}"))
                if kind == "link"
                else files.read_file(f"/{path}")
            )
        if len(data) > limit:
            raise OSError(errno.EFBIG, f"It has {len(data)} bytes, over the limit of {limit}")
        return File(kind, data)

    async def write(self, changes: Mapping[str, File | None]) -> None:
        await asyncio.to_thread(_write, self._files, changes)

    async def close(self) -> None:
        self._files = _empty()


def _empty() -> bashkit.FileSystem:
    files = bashkit.FileSystem()
    for each in files.read_dir("/"):
        files.remove(f"/{each['name']}", recursive=True)
    return files


def _scan(files: bashkit.FileSystem, skip: Callable[[str, bool], bool]) -> dict[str, Stat]:
    found, pending = dict[str, Stat](), [""]
    while pending:
        prefix = pending.pop()
        for each in files.read_dir(f"/{prefix}"):
            path, kind = prefix + each["name"], _kind(each["metadata"])
            if kind is not None and not skip(path, kind == "folder"):
                found[path] = Stat(kind, 0 if kind == "folder" else each["metadata"]["size"])
                pending += [f"{path}/"] * (kind == "folder")
    return found


def _write(files: bashkit.FileSystem, changes: Mapping[str, File | None]) -> None:
    with _as_os_errors():
        for path, file in changes.items():
            name, present = "/" + "/".join(parts(path)), _kind_at(files, path)
            if present == "folder" and file is not None and file.kind == "folder":
                continue
            if present is not None:
                files.remove(name, recursive=True)
            if file is None:
                continue
            files.mkdir(
                name if file.kind == "folder" else name.rpartition("/")[0] or "/", recursive=True
            )
            if file.kind == "link":
                files.symlink(os.fsdecode(file.data), name)
            elif file.kind != "folder":
                files.write_file(name, file.data)
                files.chmod(name, 0o755 if file.kind == "executable" else 0o644)


def _kind_at(files: bashkit.FileSystem, path: str) -> Kind | None:
    try:
        return _kind(files.stat(f"/{path}"))
    except RuntimeError:
        return None


def _kind(metadata: dict[str, Any]) -> Kind | None:
    kinds: dict[str, Kind] = {"directory": "folder", "symlink": "link"}
    if metadata["file_type"] == "file":
        return "executable" if metadata["mode"] & 0o100 else "file"
    return kinds.get(metadata["file_type"])


@contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise OSError(errno.EIO, str(error)) from None
