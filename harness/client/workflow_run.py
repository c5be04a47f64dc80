"""The handle of a workflow's run."""

import asyncio
from typing import Generic, TypeVar

from harness.client.handle import Handle
from harness.durations import Duration
from harness.errors import RunFailed
from harness.log.classes import UNCHECKED, Classes
from harness.log.codec import pack, unpack
from harness.log.events import CancelRequested, Finished, Intent, Replied, Signal
from harness.models import Usage
from harness.runs.delivery import pack_input
from harness.runs.lifecycle import FINISHED, Status
from harness.runs.reading import last_of, read_log
from harness.runs.storage import Storage
from world import Corrupt, NotFound, Run, check_name

T = TypeVar("T")


class WorkflowRun(Handle, Generic[T]):
    """The handle of one run of a workflow, as `Runtime.start` and `Runtime.run` return it."""

    def __init__(
        self,
        storage: Storage,
        run: Run,
        returns: Classes,
        execution: asyncio.Task[Finished | None] | None = None,
    ) -> None:
        super().__init__(storage, run)
        self._returns = returns
        self._execution = execution
        """The work on the run, if this process began it."""

    async def signal(self, name: str, value: object = None, *, key: str | None = None) -> None:
        """Send a value to `wait_for_signal(name)`. It is stored when this returns.

        A second signal with the same `key` sends nothing.
        """
        check_name("signal's name", name)
        packed = pack_input(f"The value of the signal {name!r}", value, UNCHECKED)
        if key is None:
            key = self._storage.ids()
        await self._tracked.send(key, Signal(name, packed), [name, pack(value)])

    async def cancel(self) -> None:
        """Raise `CancelledError` in the workflow, once. It may still run steps to clean up.

        A run that has finished is unchanged.
        """
        await self._tracked.send(self._storage.ids(), CancelRequested())

    async def fork(self, *, at: int | str | None = None, id: str | None = None) -> "WorkflowRun[T]":
        """Start a new run from the seq `at`, or from the first call of the step with that name.

        What had no result by then runs again, `never` steps too, with new idempotency keys.
        """
        if isinstance(at, str):
            at = await self._first_call_of(at) - 1
        return WorkflowRun(self._storage, await self._fork(at, id, None), self._returns)

    async def usage(self) -> Usage:
        """Return the tokens of the children that have replied, and of theirs."""
        entries = await read_log(self._storage, await self._tracked.refresh())
        records = (entry.record for entry in entries)
        by_token = {each.token: each.usage for each in records if isinstance(each, Replied)}
        return sum((Usage(**usage or {}) for usage in by_token.values()), Usage())

    async def result(self, timeout: Duration | None = None) -> T:
        """Wait for what the workflow returns. Raises `RunFailed`.

        A timeout, or a cancellation of the caller, leaves the run alone.
        """
        async with self._tracked.within(timeout):
            finished = await self._completed_here() or await self._finished()
        if finished.status != Status.COMPLETED:
            raise RunFailed(self.id, finished.error, finished.message)
        value: T = unpack(finished.value, self._returns)
        return value

    async def _first_call_of(self, step: str) -> int:
        for entry in await read_log(self._storage, await self._tracked.refresh()):
            if isinstance(entry.record, Intent) and entry.record.name == step:
                return entry.seq
        raise NotFound(
            f"The log of the run {self.id!r} has no call of {step!r}. If it inherited that, fork "
            "its parent."
        )

    async def _completed_here(self) -> Finished | None:
        """Return the run's end without reading it, if this process began and completed it."""
        execution = self._execution
        if execution is None:
            return None
        while True:
            await asyncio.wait([execution], timeout=self._storage.poll)
            if execution.done():
                break
            if (await self._tracked.refresh()).status in FINISHED:
                return None
        if execution.cancelled():
            return None
        finished = execution.result()
        # A run that failed may have been retried since.
        if finished is None or finished.status != Status.COMPLETED:
            return None
        return finished

    async def _finished(self) -> Finished:
        with self._storage.watch(self._tracked.run) as changes:
            while (await self._tracked.refresh()).status not in FINISHED:
                await changes.wait()
        run = self._tracked.run
        finished = await last_of(self._storage, run, Finished)
        if finished is None:
            raise Corrupt(f"The run {self.id!r} is {run.status}, but its log has no end.")
        return finished
