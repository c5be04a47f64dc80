"""An archive file: an index of what it holds, adding runs to it, and moving them into a World."""

import fcntl
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import aiofiles
import aiofiles.os
from aiofiles.threadpool.binary import AsyncBufferedReader

from harness.runs.storage import random_id
from harness.transfer.archive_format import (
    End,
    Header,
    Line,
    Ready,
    dump,
    dump_header,
    head_piece,
    parse,
    parse_header,
)
from harness.transfer.into_world import IntoWorld
from harness.transfer.parcel import Checksum, Contents, Destination, Head, Piece, Refused
from harness.transfer.report import Report
from world import Corrupt, Invalid

_BLOCK = 2**20
_fsync = aiofiles.os.wrap(os.fsync)


@dataclass(slots=True)
class _Section:
    head: Head
    offset: int
    ticket: str
    moved: bytes | None = None
    mail: dict[str, Piece] = field(default_factory=dict)


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = Header("", False)
        self.sections: dict[str, _Section] = {}
        """By ticket, in the order of the file."""
        self.length = 0
        """Where the last whole section or `ready` line ends."""
        self.is_cut = False

    async def scan(self) -> None:
        """Index and verify the file past `length`.

        A cut-off end is noted; any other damage raises `Corrupt`.
        """
        head, total, start = None, Checksum(), 0
        self.is_cut = False
        async with aclosing(self._lines(self.length)) as lines:
            async for offset, end, line in lines:
                if isinstance(line, Head) and head is None:
                    head, total, start = line, Checksum(), offset
                    total.add(head_piece(line))
                elif isinstance(line, Piece) and head is not None:
                    total.add(line)
                elif isinstance(line, End) and head is not None and line.sha256 == str(total):
                    self.sections[line.ticket] = _Section(head, start, line.ticket)
                    head, self.length = None, end
                elif isinstance(line, Ready) and head is None and line.ticket in self.sections:
                    section = self.sections[line.ticket]
                    section.moved, self.length = line.moved, end
                    section.mail.update((piece.name, piece) for piece in line.mail)
                else:
                    where = "" if head is None else f" in the run {head.id!r}"
                    raise Corrupt(
                        f"{self.path} is damaged{where}, before byte {end}: lines are changed or "
                        "missing."
                    )
        self.is_cut |= head is not None

    async def contents(self, section: _Section) -> AsyncIterator[Piece]:
        """With the messages that came late, in their place after the others."""
        late, last = dict(section.mail), 0
        async with aclosing(self._lines(section.offset)) as lines:
            async for _, _, line in lines:
                if isinstance(line, End) or (
                    isinstance(line, Piece) and line.kind in ("chunk", "close")
                ):
                    for last, piece in enumerate(late.values(), last + 1):  # noqa: B020
                        yield piece._replace(position=last)
                    late = {}
                if isinstance(line, End):
                    return
                if isinstance(line, Piece):
                    if line.kind == "message":
                        late.pop(line.name, None)
                        last = line.position
                    yield line

    async def _lines(self, offset: int) -> AsyncGenerator[tuple[int, int, Line], None]:
        """Each line with where it starts and ends."""
        async with aiofiles.open(self.path, "rb") as file:
            await file.seek(offset)
            size = 2**14
            while texts := await file.readlines(size):
                size = min(size * 4, _BLOCK)
                for text in texts:
                    start, offset = offset, offset + len(text)
                    try:
                        if start == 0:
                            self.header = parse_header(text)
                            self.length = max(self.length, offset)
                            continue
                        line = parse(text) if text.strip() else None
                    except Corrupt as error:
                        if start and not text.endswith(b"\n"):
                            self.is_cut = True
                            return
                        raise Corrupt(f"Cannot read {self.path} at byte {start}. {error}") from None
                    if line is not None:
                        yield start, offset, line


class IntoArchive(Destination):
    def __init__(self, archive: Archive, file: AsyncBufferedReader) -> None:
        self.location = f"the archive {archive.path.resolve()}"
        self._archive = archive
        self._file = file
        self._begun = bool(archive.sections) or archive.is_cut
        self._present: set[str] = set()

    async def stage(self, head: Head, contents: Contents) -> str:
        if head.parent is not None and head.parent.uid not in self._present:
            raise Refused("the run that it was forked from is not in this archive")
        total, ticket = Checksum(), random_id()
        total.add(head_piece(head))
        await self._rewind()
        block = bytearray(dump(head))
        async for piece in contents():
            total.add(piece)
            block += dump(piece)
            if len(block) > _BLOCK:
                await self._file.write(block)
                block = bytearray()
        await self._commit(block + dump(End(ticket, str(total))))
        if ticket not in self._archive.sections:
            raise Refused(f"what was written to {self.location} reads back differently")
        self._present.add(head.uid)
        return ticket

    async def was_begun(self, uid: str, id: str) -> bool:
        # The first run that is found held may be the one that a killed export was writing.
        begun, self._begun = self._begun, False
        return begun

    async def recall(self, uid: str, ticket: str) -> bool:
        if ticket in self._archive.sections:
            self._present.add(uid)
        return ticket in self._archive.sections

    async def deliver(self, head: Head, ticket: str, moved: bytes, mail: Sequence[Piece]) -> bool:
        section = self._archive.sections[ticket]
        is_new, news = (
            section.moved is None,
            [piece for piece in mail if piece.name not in section.mail],
        )
        if is_new or news:
            await self._rewind()
            await self._commit(dump(Ready(ticket, moved, news)))
        return is_new

    async def finish(self) -> None:
        await self._rewind()

    async def _rewind(self) -> None:
        """Cut off what a refused run or a killed export left."""
        await self._file.truncate(self._archive.length)
        await self._file.seek(self._archive.length - 1)
        if await self._file.read(1) != b"\n":
            await self._file.write(b"\n")

    async def _commit(self, data: bytes | bytearray) -> None:
        await self._file.write(data)
        await self._file.flush()
        await _fsync(self._file.fileno())
        await self._archive.scan()


@asynccontextmanager
async def writing(path: Path, *, resume: bool) -> AsyncIterator[IntoArchive]:
    async with aiofiles.open(path, "a+b", opener=partial(os.open, mode=0o600)) as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Invalid(f"Another export is writing {path}.") from None
        if not await file.seek(0, os.SEEK_END):
            await file.write(dump_header(Header(random_id(), not resume)))
            await file.flush()
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                await _fsync(folder)
            finally:
                os.close(folder)
        elif not resume:
            raise Invalid(f"{path} exists. A backup needs a new file.")
        archive = Archive(path)
        await archive.scan()
        if resume and archive.header.is_backup:
            raise Invalid(
                f"{path} is a backup, whose runs are still live. Moving runs needs another file."
            )
        yield IntoArchive(archive, file)


async def import_runs(path: Path, destination: IntoWorld, report: Report) -> None:
    archive = Archive(path)
    await archive.scan()
    if not archive.length:
        raise Corrupt(f"{path} is empty.")
    sections = list(archive.sections.values())
    ready = {section.head.uid for section in sections if section.moved is not None}
    advice = (
        "Make the backup again."
        if archive.header.is_backup
        else "If its export was cut off, run that again."
    )
    if archive.is_cut:
        raise Corrupt(f"{path} is incomplete. {advice}")
    # Restoring a run that was deleted is what a backup is for. A run that moved here must not come
    # alive twice.
    receipts = None if archive.header.is_backup else f"import-{archive.header.id}"
    imported = set() if receipts is None else await destination.receipts(receipts)
    staged: list[tuple[_Section, str, bytes]] = []
    for done, section in enumerate(sections, 1):
        head, moved, contents = section.head, section.moved, partial(archive.contents, section)
        with report.about(head.id):
            if head.deleted:
                await destination.stage(head, contents)
            elif moved is None:
                if head.uid not in ready:
                    raise Refused(
                        f"the export did not finish with it, so it may be live elsewhere. {advice}"
                    )
            elif (
                ticket := await destination.delivered_as(head, moved)
            ) is None and section.ticket in imported:
                report.earlier += 1
            else:
                ticket = ticket or await destination.stage(head, contents, moved)
                await destination.recall(head.uid, ticket)
                staged.append((section, ticket, moved))
        report.progress("copying", done, len(sections))
    for done, (section, ticket, moved) in enumerate(staged, 1):
        with report.about(section.head.id):
            report.count(
                await destination.deliver(section.head, ticket, moved, list(section.mail.values()))
            )
            if receipts is not None and section.ticket not in imported:
                await destination.add_receipt(receipts, section.ticket)
        report.progress("delivering", done, len(staged))
    await destination.finish()
