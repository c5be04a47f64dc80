"""Where the content of files is kept.

It is a chunk in a stream of the run that first had it, or a file on a shared drive.
"""

import asyncio
import hashlib
import os
import sys
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.engine.held_run import HeldRun
from harness.log.envelope import ENCRYPTED, WrongKey, key_name, seal_content, unseal_content
from harness.runs.encryption import lock_outside, unlock_outside
from harness.runs.reading import ancestors
from harness.runs.storage import Storage
from harness.workspace.manifest import FOLDER, Entry, Manifest, Place
from harness.workspace.protocol import File
from world import Corrupt, Run, World

STREAM = "files"
_BATCH_BYTES = 8 * 2**20
_BATCH = 200


def entry_of(file: File) -> Entry:
    if file.kind == "folder":
        return FOLDER
    return Entry(file.kind, hashlib.sha256(file.data).hexdigest(), len(file.data))


class ContentReader:
    """Fetches the content of a session's files, and checks it against its hash."""

    def __init__(self, storage: Storage, run: Run, places: Mapping[str, Place]) -> None:
        self._storage = storage
        self._run = run
        self._places = places
        self._uids: list[str] = []
        """The uid of each generation, from the root of the run's ancestry to the run itself."""

    async def one(self, entry: Entry | None) -> File | None:
        return (await self._files({"": entry}))[""]

    async def batches(
        self, entries: Mapping[str, Entry | None]
    ) -> AsyncIterator[dict[str, File | None]]:
        """Yield the files in order, a few megabytes at a time."""
        batch: dict[str, Entry | None] = {}
        size = 0
        for path, entry in entries.items():
            batch[path] = entry
            if entry is not None:
                size += entry.size
            if size > _BATCH_BYTES or len(batch) == _BATCH:
                yield await self._files(batch)
                batch = {}
                size = 0
        if batch:
            yield await self._files(batch)

    async def _files(self, entries: Mapping[str, Entry | None]) -> dict[str, File | None]:
        data = await self._load({entry.sha for entry in entries.values() if entry and entry.sha})
        return {
            path: entry and File(entry.kind, data.get(entry.sha, b""))
            for path, entry in entries.items()
        }

    async def _load(self, shas: set[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        in_streams: dict[tuple[int, int], str] = {}
        for sha in shas:
            place = self._places[sha]
            if isinstance(place, str):
                world = self._storage.world
                found[sha] = await asyncio.to_thread(_read_from_drive, world, place, sha)
            else:
                in_streams[place[0], place[1]] = sha
        for generation, position in sorted(in_streams):
            if in_streams[generation, position] in found:
                continue
            # Neighbours in a stream are fetched together.
            count = 1
            while (generation, position + count) in in_streams:
                count += 1
            uid = await self._uid_of(generation)
            page = await self._storage.streams.read(uid, STREAM, position - 1, count)
            for chunk in page.chunks:
                found[in_streams[generation, chunk.position]] = unseal_content(chunk.payload)
        for sha in shas:
            if sha not in found or hashlib.sha256(found[sha]).hexdigest() != sha:
                raise Corrupt(
                    f"The stored content of a file of the session {self._run.id!r} is missing or "
                    "damaged."
                )
        return found

    async def _uid_of(self, generation: int) -> str:
        if not self._uids:
            above = [run.uid async for run, _ in ancestors(self._storage, self._run)]
            self._uids = [*reversed(above), self._run.uid]
        return self._uids[generation]


class ContentWriter:
    """Stores content for a held session. It means nothing until an event refers to it."""

    def __init__(self, held: HeldRun, drive: Path | None) -> None:
        self._held = held
        self._drive = drive
        self._length = held.run.streams.get(STREAM, 0)
        self._unconfirmed: list[bytes] = []
        self._lock = asyncio.Lock()

    async def store(
        self,
        manifest: Manifest,
        files: AsyncIterable[tuple[str, File | None]] | Iterable[tuple[str, File | None]],
    ) -> dict[str, Any]:
        """Store what is new in these files, and return the delta that puts them in the manifest."""
        if isinstance(files, Iterable):
            files = _as_async(files)
        async with self._lock:
            return await self._store(manifest, files)

    async def store_content(self, manifest: Manifest, files: Iterable[File]) -> dict[str, Place]:
        """Store content that no path has, and return the places of what is new in it."""
        delta = await self.store(manifest, [("", file) for file in files])
        places: dict[str, Place] = delta["places"]
        return places

    async def _store(
        self, manifest: Manifest, files: AsyncIterable[tuple[str, File | None]]
    ) -> dict[str, Any]:
        entries: dict[str, list[Any] | None] = {}
        places: dict[str, Place] = {}
        # A write that was cancelled may have landed. Repeating it settles the stream's length.
        await self._append(self._unconfirmed)
        batch: list[bytes] = []
        size = 0
        async for path, file in files:
            if file is None:
                if path in manifest.entries:
                    entries[path] = None
                continue
            entry = entry_of(file)
            if entry != manifest.entries.get(path):
                entries[path] = list(entry)
            if not entry.sha or entry.sha in manifest.places or entry.sha in places:
                continue
            if self._drive is not None:
                world = self._held.storage.world
                await asyncio.to_thread(_write_to_drive, world, self._drive, entry.sha, file.data)
                places[entry.sha] = str(self._drive)
                continue
            batch.append(seal_content(file.data))
            places[entry.sha] = [manifest.generation, self._length + len(batch)]
            size += entry.size
            if size > _BATCH_BYTES or len(batch) == _BATCH:
                await self._append(batch)
                batch = []
                size = 0
        await self._append(batch)
        return {"entries": entries, "places": places}

    async def _append(self, payloads: list[bytes]) -> None:
        if not payloads:
            return
        held = self._held
        self._unconfirmed = payloads
        append = held.storage.world.streams.append
        await held.request(partial(append, held.lease, STREAM, self._length, payloads))
        self._unconfirmed = []
        self._length += len(payloads)


async def _as_async(
    files: Iterable[tuple[str, File | None]],
) -> AsyncIterator[tuple[str, File | None]]:
    for item in files:
        yield item


def _read_from_drive(world: World, drive: str, sha: str) -> bytes:
    """Read content, of which the drive has a copy for each key that it was written with."""
    plain = Path(drive, sha[:2], sha)
    wrong_key = None
    try:
        if not plain.exists():
            for locked in plain.parent.glob(f"{sha}.*"):
                try:
                    return unseal_content(unlock_outside(world, locked.read_bytes()))
                except WrongKey as error:
                    wrong_key = error
        if wrong_key is not None:
            raise wrong_key
        return plain.read_bytes()
    except OSError as error:
        raise Corrupt(
            f"Cannot read a file's content from the drive {drive}: {error.strerror}. Is it mounted?"
        ) from None


def _write_to_drive(world: World, drive: Path, sha: str, data: bytes) -> None:
    name = sha
    payload = lock_outside(world, seal_content(data))
    if payload.startswith(ENCRYPTED):
        name = f"{sha}.{key_name(payload)}"
        data = payload
    folder = drive / sha[:2]
    folder.mkdir(exist_ok=True)
    if not (folder / name).exists():
        spare = folder / f".{os.urandom(8).hex()}"
        with spare.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        spare.replace(folder / name)
    if sys.platform == "win32":
        # `os` opens no folder here, and syncing a file stores its new name too.
        with (folder / name).open("ab") as stored:
            os.fsync(stored.fileno())
        return
    for each in (folder, drive):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
