"""The local `Store`, which runs each operation in one hop to a thread."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from backends.local import disk, lifecycle, listing, reading, scrubbing, writing
from backends.local.folder import Folder
from backends.local.leases import Leases
from backends.store import Store, StreamWrite
from backends.thread import Thread
from world import (
    Batch,
    ChunkPage,
    Claim,
    Created,
    Event,
    Hints,
    Lease,
    Message,
    NewMessage,
    NewRun,
    Receipt,
    Release,
    Run,
    RunPage,
    RunQuery,
    Unavailable,
    WorldError,
)

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_THREADS = 6


class LocalStore(Store):
    """Keeps each namespace in a directory below `data_dir`.

    The store has its own threads, so that user code which fills the event loop's pool cannot delay
    the renewal of a lease.
    """

    _folder: Folder
    _filler: listing.IndexFiller
    _leases: Leases
    _appender: Thread

    def __init__(self, data_dir: Path, *, is_default_name: bool = False) -> None:
        self._is_default_name = is_default_name
        self.location = str(data_dir)
        self._data_dir = data_dir
        self._threads: ThreadPoolExecutor | None = None
        self._in_flight: set[Future[Any]] = set()

    async def open(self, namespace: str, hints: Hints) -> None:
        self._folder = Folder(disk.namespace_path(self._data_dir, namespace))
        self._filler = listing.IndexFiller(self._folder)
        self._leases = Leases(self._folder)
        self._threads = ThreadPoolExecutor(_THREADS, "durable-world local")
        self._appender = Thread("durable-world local appends")
        try:
            await self._call(partial(self._folder.open, is_default_name=self._is_default_name))
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        threads, self._threads = self._threads, None
        if threads is not None:
            threads.shutdown(wait=False)
            # A caller that was cancelled leaves its operation running.
            appended = self._appender.submit(lambda: None, last=True)
            await asyncio.gather(
                appended, *map(asyncio.wrap_future, self._in_flight.copy()), return_exceptions=True
            )
            threads.shutdown()

    async def _call(
        self, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        if self._threads is None:
            raise Unavailable("The World was closed.")
        try:
            work = self._threads.submit(function, *arguments)
        except RuntimeError as error:
            # It is queued all the same, and another thread may carry it out.
            raise Unavailable(
                f"Cannot use the files in {self._folder.root}: {error}. Try again."
            ) from error
        self._in_flight.add(work)
        work.add_done_callback(self._in_flight.discard)
        try:
            return await asyncio.wrap_future(work)
        except OSError as error:
            raise disk.contract_error(error, self._folder.root) from error

    async def destroy(self) -> None:
        await self._call(self._folder.destroy)

    async def scrub(self) -> None:
        """Scrub, and stop if the caller gives up, because a scrub reads every run."""
        abandoned = threading.Event()
        try:
            await self._call(scrubbing.scrub, self._folder, abandoned)
        finally:
            abandoned.set()

    async def create(self, group: Sequence[NewRun]) -> Sequence[Created | WorldError]:
        return await self._call(lifecycle.create_all, self._folder, group)

    async def get(self, id: str) -> Run | None:
        return await self._call(reading.get, self._folder, id)

    async def get_by_uid(self, uid: str) -> Run | None:
        return await self._call(reading.get_by_uid, self._folder, uid)

    async def list_runs(self, query: RunQuery) -> RunPage:
        """List runs, and stop if the caller gives up.

        A listing may read every run, and closing the store would have to wait for it.
        """
        abandoned = threading.Event()
        try:
            return await self._call(listing.list_runs, self._folder, self._filler, query, abandoned)
        finally:
            abandoned.set()

    async def delete(self, uid: str) -> None:
        await self._call(lifecycle.delete, self._folder, uid)

    async def append(self, group: Sequence[Batch]) -> Sequence[WorldError | None]:
        """Append on a thread of its own, which is quicker to reach than the pool.

        One thread is enough, because groups come one at a time.
        """
        if self._threads is None:
            raise Unavailable("The World was closed.")
        try:
            return await self._appender.submit(partial(writing.append, self._folder, group))
        except OSError as error:
            raise disk.contract_error(error, self._folder.root) from error

    async def read_events(self, uid: str, after: int, limit: int) -> Sequence[Event]:
        return await self._call(reading.events, self._folder, uid, after, limit)

    async def write(self, group: Sequence[StreamWrite]) -> Sequence[WorldError | None]:
        return await self._call(writing.write, self._folder, group)

    async def read_stream(self, uid: str, name: str, after: int, limit: int) -> ChunkPage:
        return await self._call(reading.stream, self._folder, uid, name, after, limit)

    async def close_stream(self, lease: Lease, name: str) -> None:
        await self._call(writing.close_stream, self._folder, lease, name)

    async def drop_stream(self, lease: Lease, name: str) -> None:
        await self._call(writing.drop_stream, self._folder, lease, name)

    async def send(self, uid: str, message: NewMessage) -> Receipt:
        return await self._call(writing.send, self._folder, uid, message)

    async def read_inbox(self, uid: str, after: int, limit: int) -> Sequence[Message]:
        return await self._call(reading.inbox, self._folder, uid, after, limit)

    async def claim(self, definitions: Sequence[str], limit: int, lease_ms: int) -> Sequence[Claim]:
        return await self._call(self._leases.claim, definitions, limit, lease_ms)

    async def claim_run(self, id: str, lease_ms: int) -> Claim | None:
        return await self._call(self._leases.claim_run, id, lease_ms)

    async def renew(self, leases: Sequence[Lease], lease_ms: int) -> Sequence[int | None]:
        return await self._call(self._leases.renew, leases, lease_ms)

    async def release(self, lease: Lease, release: Release) -> None:
        await self._call(self._leases.release, lease, release)
