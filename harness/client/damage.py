"""Reading back all that is stored, to find the runs whose data is damaged."""

import asyncio
import hashlib
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field

from harness.agents.fold import SESSION
from harness.log import envelope
from harness.log.events import Record, Snapshot
from harness.runs.leased_stream import is_bare_commit
from harness.runs.ledger_run import LEDGER
from harness.runs.lifecycle import COPYING, DATA, KINDS, home_definition, is_session
from harness.runs.reading import ancestors, read_pages
from harness.runs.storage import Storage
from harness.workspace.content import STREAM as FILES
from harness.workspace.manifest import Manifest
from world import MAX_BATCH, Chunk, Corrupt, NotFound, Run, RunQuery

_CHUNKS_A_READ = 100


@dataclass(slots=True)
class DamageReport:
    """What `Runtime.find_damage` found."""

    checked: int = 0
    """How many runs were read."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The first thing that is wrong with each damaged run, by the run's id.

    A run whose record is too damaged to give an id is under its uid.
    """
    locked: dict[str, str] = field(default_factory=dict)
    """Why each run could not be checked that this process's keys do not open, by the run's id."""
    is_complete: bool = False
    """Whether every run was read, or else the time ran out."""


async def find_damage(storage: Storage, seconds: float | None) -> DamageReport:
    """Read the runs, newest first, until all are read or the time is up."""
    report = DamageReport()
    clock = asyncio.get_running_loop().time
    end = math.inf
    if seconds is not None:
        end = clock() + seconds
    deleted_ancestors: set[str] = set()
    unreadable: dict[str, str] = {}
    async for run in storage.all_runs(RunQuery(newest_first=True), unreadable):
        if clock() >= end:
            break
        report.checked += 1
        try:
            await _check_with_ancestors(storage, run, deleted_ancestors)
        except envelope.WrongKey as error:
            report.locked[run.id] = str(error)
        except Corrupt as error:
            report.damaged[run.id] = str(error)
    else:
        report.is_complete = True
    report.checked += len(unreadable)
    report.damaged.update(unreadable)
    return report


async def _check_with_ancestors(storage: Storage, run: Run, checked: set[str]) -> None:
    try:
        await _check_run(storage, run)
        await _check_deleted_ancestors(storage, run, checked)
    except NotFound as error:
        # That is no damage if the run was deleted while it was read.
        with suppress(NotFound):
            if not (await storage.runs.get_by_uid(run.uid)).deleted:
                raise Corrupt(f"The run that it was forked from is missing. {error}") from None


async def _check_deleted_ancestors(storage: Storage, run: Run, checked: set[str]) -> None:
    """Check the logs that are kept only for this fork and its like, as no listing has them."""
    async for ancestor, _ in ancestors(storage, run):
        if not ancestor.deleted or ancestor.uid in checked:
            return
        await _check_run(storage, ancestor)
        checked.add(ancestor.uid)


async def _check_run(storage: Storage, run: Run) -> None:
    if run.definition.startswith(COPYING):
        # Its log and its streams do not fit together until the copy ends.
        return
    kind = home_definition(run).partition(":")[0]
    # An application may keep runs of its own in the World, with payloads in any form.
    is_ours = kind in (*KINDS, DATA) or run.definition == LEDGER
    manifest = None
    if FILES in run.streams and is_session(run):
        manifest = await _check_log_with_files(storage, run)
    elif is_ours:
        async for _ in read_pages(storage, run, 0, run.last_seq):
            pass
    if is_ours and not run.deleted:
        await _check_inbox(storage, run)
    for name in run.streams:
        # The stream may have been dropped since the run was listed.
        with suppress(NotFound):
            if name == FILES and manifest is not None:
                await _check_files(storage, run, manifest)
            else:
                await _check_stream(storage, run, name, is_ours)


async def _check_log_with_files(storage: Storage, run: Run) -> Manifest:
    """Read every event of a session, and return the manifest of files that they lead to."""
    state = None
    since_snapshot: list[Record] = []
    async for page in read_pages(storage, run, 0, run.last_seq):
        for entry in page:
            if not isinstance(entry.record, Snapshot):
                since_snapshot.append(entry.record)
                continue
            restored = SESSION.restore(entry.record)
            if restored is not None:
                state = restored
                since_snapshot = []
    if state is None:
        # This reads only what a fork inherits.
        state = await SESSION.read(storage, run, until=0)
    for record in since_snapshot:
        SESSION.apply(state, record)
    return state.files


async def _check_inbox(storage: Storage, run: Run) -> None:
    for after in range(run.acknowledged, run.inbox_length, MAX_BATCH):
        wanted = min(MAX_BATCH, run.inbox_length - after)
        messages = await storage.queue.inbox(run.uid, after, wanted)
        if len(messages) < wanted:
            raise Corrupt(f"The inbox lacks some of its {run.inbox_length} messages.")
        for message in messages:
            if message.payload is not None:
                _check(message.payload, f"message {message.position}")


async def _check_stream(storage: Storage, run: Run, name: str, is_ours: bool) -> None:
    async for chunk in _chunks(storage, run, name):
        if envelope.is_sealed(chunk.payload) or (is_ours and not is_bare_commit(chunk.payload)):
            _check(chunk.payload, f"chunk {chunk.position} of the stream {name!r}")


async def _check_files(storage: Storage, run: Run, manifest: Manifest) -> None:
    """Check the content that this session itself stored against the hashes in its log."""
    hashes = {
        place[1]: sha
        for sha, place in manifest.places.items()
        if not isinstance(place, str) and place[0] == manifest.generation
    }
    async for chunk in _chunks(storage, run, FILES):
        # A crash can leave content that no event refers to.
        if chunk.position in hashes:
            content = envelope.unseal_content(chunk.payload)
            if hashlib.sha256(content).hexdigest() != hashes[chunk.position]:
                raise Corrupt(
                    f"The content of a file, in chunk {chunk.position} of the stream {FILES!r}, "
                    "is damaged: it does not match its hash. Restore it from a backup."
                )


async def _chunks(storage: Storage, run: Run, name: str) -> AsyncIterator[Chunk]:
    length = run.streams[name]
    for after in range(0, length, _CHUNKS_A_READ):
        wanted = min(_CHUNKS_A_READ, length - after)
        page = await storage.streams.read(run.uid, name, after, wanted)
        if len(page.chunks) < wanted:
            raise Corrupt(f"The stream {name!r} lacks some of its {length} chunks.")
        for chunk in page.chunks:
            yield chunk


def _check(payload: bytes, what: str) -> None:
    try:
        envelope.check(payload)
    except Corrupt as error:
        raise type(error)(f"Cannot read {what}. {error}") from None
