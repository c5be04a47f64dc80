"""`LeasedStream`: storage for another harness that recovers by its own rules."""

import math
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from harness.log.encoding import encode
from harness.log.envelope import seal_bytes, unseal_bytes
from harness.log.events import Note
from harness.runs.encryption import with_keys
from harness.runs.lifecycle import KINDS, Status
from harness.runs.storage import Storage
from world import Batch, Conflict, Lease, World

_ACTIVITY_SECONDS = 60.0
"""How far the run's `updated_at` may lag behind the latest append."""


def is_bare_commit(payload: bytes) -> bool:
    """Return whether this is a commit of Pi Durable as 0.1.0 stored it: JSON with no envelope."""
    return payload.startswith(b'{"')


class LeasedStream:
    """An append-only list of payloads, kept in a stream of a run that the caller has leased.

    The caller renews the lease. Read the stream to its end before you append to it.

    Args:
        world: The World that holds the run.
        lease: The lease on the run.
        name: The name of the stream.
        note: The text of the event that marks the run as recently used, at most once a minute.
        encryption_keys: The keys, as for a `Runtime`.
    """

    def __init__(
        self, world: World, lease: Lease, name: str, note: str, encryption_keys: str | None = None
    ) -> None:
        self._storage = Storage(with_keys(world, encryption_keys))
        self._lease = lease
        self._name = name
        self._note = note
        self._length = 0
        self._noted_at = -math.inf

    async def read(self) -> AsyncIterator[bytes]:
        """Yield the stored payloads that this object has neither read nor written."""
        while True:
            page = await self._storage.streams.read(self._lease.uid, self._name, self._length)
            if not page.chunks:
                return
            for chunk in page.chunks:
                payload = chunk.payload
                if not is_bare_commit(payload):
                    payload = unseal_bytes(payload)
                self._length += 1
                yield payload

    async def append(self, payload: bytes) -> None:
        """Store the payload before returning. Raises `LeaseLost` if another has the run."""
        if time.monotonic() - self._noted_at >= _ACTIVITY_SECONDS:
            await self._note_activity()
            self._noted_at = time.monotonic()
        sealed = seal_bytes(payload)
        await self._storage.streams.append(self._lease, self._name, self._length, [sealed])
        self._length += 1

    async def _note_activity(self) -> None:
        """Mark the run as idle and recently used, which is what `prune` and `delete` go by.

        Writing to a stream changes neither. While the run is in use, its lease protects it.
        """
        run = await self._storage.runs.get_by_uid(self._lease.uid)
        if run.definition.partition(":")[0] in KINDS:
            # The engine keeps the log and the status of its own runs.
            return
        note = encode(Note(self._note, at=int(time.time() * 1000)))
        batch = Batch(self._lease, run.last_seq, [note], status=Status.IDLE.value, hint=False)
        # A conflict means that a writer of another of the run's streams has just done this.
        with suppress(Conflict):
            await self._storage.events.append(batch)
