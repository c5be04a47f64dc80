"""Where files' content is kept: a chunk each in the stream of the run that first had it, or a file
each on a drive.
"""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from harness.log.encryption import lock_outside, unlock_outside
from harness.log.envelope import ENCRYPTED, WrongKey, key_name, seal_bytes, unseal_bytes
from harness.log.lineage import ancestors
from harness.log.patience import CLIENT_PATIENCE, patiently
from harness.log.tenure import Tenure
from harness.workspace.manifest import FOLDER, Entry, Manifest, Place
from harness.workspace.protocol import File
from world import Corrupt, Run, World

STREAM = "files"
_BATCH_BYTES = 8 * 2**20
_BATCH = 200


def entry_of(file: File) -> Entry:
    return (
        FOLDER
        if file.kind == "folder"
        else Entry(file.kind, hashlib.sha256(file.data).hexdigest(), len(file.data))
    )


class ContentReader:
    def __init__(
        self, world: World, run: Run, places: Mapping[str, Place], patience: float = CLIENT_PATIENCE
    ) -> None:
        self._world, self._run, self._places, self._patience = world, run, places, patience
        self._uids: list[str] | None = None

    async def one(self, entry: Entry | None) -> File | None:
        return None if entry is None else (await self._batch({"": entry}))[""]

    async def batches(
        self, entries: Mapping[str, Entry | None]
    ) -> AsyncIterator[dict[str, File | None]]:
        """The files, in order, a few megabytes at a time."""
        batch, size = dict[str, Entry | None](), 0
        for path, entry in entries.items():
            batch[path], size = entry, size + (entry.size if entry else 0)
            if size > _BATCH_BYTES or len(batch) == _BATCH:
                yield await self._batch(batch)
                batch, size = {}, 0
        if batch:
            yield await self._batch(batch)

    async def _batch(self, entries: Mapping[str, Entry | None]) -> dict[str, File | None]:
        data = await self._load({entry.sha for entry in entries.values() if entry and entry.sha})
        return {
            path: entry and File(entry.kind, data.get(entry.sha, b""))
            for path, entry in entries.items()
        }

    async def _load(self, shas: Iterable[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        wanted: dict[tuple[int, int], str] = {}
        for sha in shas:
            if isinstance(place := self._places[sha], str):
                found[sha] = await asyncio.to_thread(_read_from_drive, self._world, place, sha)
            else:
                wanted[place[0], place[1]] = sha
        if wanted and self._uids is None:
            above = [run.uid async for run, _ in ancestors(self._world, self._run, self._patience)]
            self._uids = [*reversed(above), self._run.uid]
        for generation, position in sorted(wanted):
            if wanted[generation, position] not in found and self._uids:
                count = next(
                    n for n in range(1, len(wanted) + 1) if (generation, position + n) not in wanted
                )
                read = partial(
                    self._world.streams.read, self._uids[generation], STREAM, position - 1, count
                )
                for chunk in (await patiently(read, self._patience)).chunks:
                    found[wanted[generation, chunk.position]] = unseal_bytes(chunk.payload)
        for sha in (*wanted.values(), *found):
            if sha not in found or hashlib.sha256(found[sha]).hexdigest() != sha:
                raise Corrupt(
                    f"The stored content of a file of the session {self._run.id!r} is missing or "
                    "damaged."
                )
        return found


class ContentWriter:
    """Content is stored ahead of the event that refers to it, and means nothing until then."""

    def __init__(self, tenure: Tenure, drive: Path | None) -> None:
        self._tenure, self._drive = tenure, drive
        self._length = tenure.run.streams.get(STREAM, 0)
        self._unsure: list[bytes] = []
        self._turns = asyncio.Lock()

    async def store(
        self, manifest: Manifest, files: AsyncIterator[tuple[str, File | None]]
    ) -> dict[str, Any]:
        """The delta that puts these files in the manifest."""
        async with self._turns:
            return await self._store(manifest, files)

    async def _store(
        self, manifest: Manifest, files: AsyncIterator[tuple[str, File | None]]
    ) -> dict[str, Any]:
        entries: dict[str, list[Any] | None] = {}
        places: dict[str, Place] = {}
        await self._append(self._unsure)
        batch, size = list[bytes](), 0
        async for path, file in files:
            entry = None if file is None else entry_of(file)
            if entry != manifest.entries.get(path):
                entries[path] = None if entry is None else list(entry)
            if (
                file is None
                or entry is None
                or not entry.sha
                or entry.sha in manifest.places
                or entry.sha in places
            ):
                continue
            if self._drive is not None:
                world = self._tenure.host.world
                await asyncio.to_thread(_write_to_drive, world, self._drive, entry.sha, file.data)
                places[entry.sha] = str(self._drive)
                continue
            batch.append(seal_bytes(file.data))
            places[entry.sha], size = (
                [manifest.generation, self._length + len(batch)],
                size + entry.size,
            )
            if size > _BATCH_BYTES or len(batch) == _BATCH:
                await self._append(batch)
                batch, size = [], 0
        await self._append(batch)
        return {"entries": entries, "places": places}

    async def _append(self, payloads: list[bytes]) -> None:
        """A write that was cancelled may have landed.

        Repeating it first is how the stream's length is known.
        """
        if payloads:
            self._unsure, tenure = payloads, self._tenure
            await tenure.request(
                partial(
                    tenure.host.world.streams.append, tenure.lease, STREAM, self._length, payloads
                )
            )
            self._unsure, self._length = [], self._length + len(payloads)


def _read_from_drive(world: World, drive: str, sha: str) -> bytes:
    """Content is there once for each key that it was written with, and plain if with none."""
    plain = Path(drive, sha[:2], sha)
    wrong_key = None
    try:
        if not plain.exists():
            for locked in plain.parent.glob(f"{sha}.*"):
                try:
                    return unseal_bytes(unlock_outside(world, locked.read_bytes()))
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
    payload = lock_outside(world, seal_bytes(data))
    if payload.startswith(ENCRYPTED):
        name = f"{sha}.{key_name(payload)}"
        data = payload
    (folder := drive / sha[:2]).mkdir(exist_ok=True)
    if not (folder / name).exists():
        with (spare := folder / f".{os.urandom(8).hex()}").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        spare.replace(folder / name)
    for each in (folder, drive):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
