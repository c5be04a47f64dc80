"""`TrackedRun`: one run as a caller follows it. Every handle is built on one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness.durations import Duration, seconds
from harness.log.codec import Packed, digest
from harness.log.events import Record
from harness.runs import erasure
from harness.runs.delivery import deliver
from harness.runs.encryption import check_readable
from harness.runs.labels import BRANCH_OF, OWNER, is_under
from harness.runs.leasing import LEASE_MS
from harness.runs.lifecycle import DELETING, check_live, deleted, is_session, status_of
from harness.runs.storage import Storage, refuse_workflow_code
from world import Conflict, NotFound, Run, Unavailable


class TrackedRun:
    """A run's latest known record, with the means to read it again and to send to it.

    It stays with the run that it was made for, even if that is deleted and another takes its id.
    """

    def __init__(self, storage: Storage, run: Run) -> None:
        self.storage = storage
        self.run = run

    async def refresh(self) -> Run:
        """Read the record again. Raises `NotFound` if the run was deleted or moved."""
        self.run = check_live(await self._read())
        return self.run

    async def send(self, key: str, record: Record, content: Packed = None) -> int:
        """Deliver a record, and return its position in the inbox once it is stored.

        Raises `Conflict` if the key was used for other `content`.
        """
        content_digest = digest(content)
        receipt = await deliver(self.storage, self.run, key, record, content_digest)
        if check_readable(receipt.digest) != content_digest:
            raise Conflict(
                f"The key {key!r} was used for another {record.type} to {self.run.id!r}. "
                "Use a new key."
            )
        # A lease does not fence senders. If the run is still here now, a move will take the message
        # along. A run that is being deleted is kept after all, if the deleter sees the message.
        if is_session(self.run):
            await self._check_owners_kept()
        await self._check_kept()
        return receipt.position

    async def _check_owners_kept(self) -> None:
        """Check the sessions above this one. It is deleted with them, and only they are marked."""
        run = self.run
        while OWNER in run.labels:
            is_branch = BRANCH_OF in run.labels
            owner = await self.storage.find(run.labels[OWNER])
            if owner is None or not is_under(run, owner):
                # A session can outlive the workflow that started it.
                if is_branch or await erasure.is_being_erased(self.storage, self.run):
                    raise deleted(self.run)
                return
            if is_branch or (is_session(owner) and owner.definition.startswith(DELETING)):
                await TrackedRun(self.storage, owner)._check_kept()
            run = owner

    async def _check_kept(self) -> None:
        """Raise `NotFound` if the run is gone. If it is being deleted, wait for how that ends."""
        for _ in range(LEASE_MS // 20):
            run = await self._read()
            if run.deleted or not run.definition.startswith(DELETING):
                self.run = check_live(run)
                return
            await asyncio.sleep(0.02)
        if await erasure.mark_of(self.storage, run) == erasure.DECIDED_NOTE:
            raise deleted(run)
        raise Unavailable(
            f"A deletion of {run.id!r} was cut off, so the message may or may not run. Delete "
            "that run again or run any prune, and then send the message again with the same key."
        )

    @asynccontextmanager
    async def within(self, timeout: Duration | None) -> AsyncIterator[None]:
        """Limit a wait for the run's result, with an error that says how the run stands."""
        refuse_workflow_code()
        limit = None
        if timeout is not None:
            limit = seconds("timeout=", timeout)
        try:
            async with asyncio.timeout(limit):
                yield
        except TimeoutError:
            raise TimeoutError(
                f"No result from {self.run.id!r} within {limit:g} s. "
                f"It was {status_of(self.run)}, and goes on."
            ) from None

    async def _read(self) -> Run:
        try:
            return await self.storage.runs.get_by_uid(self.run.uid)
        except NotFound:
            raise deleted(self.run) from None
