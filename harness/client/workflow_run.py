"""The handle of a workflow's run."""

import asyncio
from typing import Generic, TypeVar

from harness.client.handle import Handle
from harness.client.messages import pack_input
from harness.durations import Duration
from harness.errors import RunFailed
from harness.host import Host
from harness.log.classes import UNCHECKED, Classes
from harness.log.codec import pack, unpack
from harness.log.events import CancelRequested, Finished, Intent, Replied, Signal
from harness.log.reader import last_of, read_log
from harness.models import Usage
from harness.status import FINISHED, Status
from world import Corrupt, NotFound, Run, WakeUp, check_name, run_topic

T = TypeVar("T")


class WorkflowRun(Handle, Generic[T]):
    def __init__(
        self,
        host: Host,
        run: Run,
        returns: Classes,
        execution: asyncio.Task[Finished | None] | None = None,
    ) -> None:
        super().__init__(host, run)
        self._returns = returns
        self._execution = execution

    async def signal(self, name: str, value: object = None, *, key: str | None = None) -> None:
        """Send a value to `wait_for_signal(name)`.

        It is stored when this returns. A repeated `key` sends nothing.
        """
        check_name("signal's name", name)
        packed = pack_input(f"The value of the signal {name!r}", value, UNCHECKED)
        await self._send(
            self._host.ids() if key is None else key, Signal(name, packed), [name, pack(value)]
        )

    async def cancel(self) -> None:
        """Raise `CancelledError` in the workflow, once.

        It may run steps to clean up. A finished run is unchanged.
        """
        await self._send(self._host.ids(), CancelRequested(), None)

    async def fork(self, *, at: int | str | None = None, id: str | None = None) -> "WorkflowRun[T]":
        """A new run that starts at once from the seq `at`, or from the first call of the step with
        that name.

        What had no result by then runs again, `never` steps too, with new idempotency keys.
        """
        if isinstance(at, str):
            entries = await read_log(self._host.world, await self._refresh())
            seqs = [
                seq
                for seq, _, record in entries
                if isinstance(record, Intent) and record.name == at
            ]
            if not seqs:
                raise NotFound(
                    f"The log of the run {self.id!r} has no call of {at!r}. If it inherited that, "
                    "fork its parent."
                )
            at = seqs[0] - 1
        return WorkflowRun(
            self._host, await self._fork(at, id, None, Status.PENDING), self._returns
        )

    async def usage(self) -> Usage:
        """The tokens of the children that have replied, and of theirs."""
        entries = await read_log(self._host.world, await self._refresh())
        replies = {
            each.record.token: each.record for each in entries if isinstance(each.record, Replied)
        }.values()
        return sum((Usage(**reply.usage or {}) for reply in replies), Usage())

    async def result(self, timeout: Duration | None = None) -> T:
        """Wait for what the workflow returns.

        Raises `RunFailed`. A timeout or a cancellation leaves the run alone.
        """
        async with self._within(timeout):
            finished = await self._finished()
        if finished.status != Status.COMPLETED:
            raise RunFailed(self.id, finished.error, finished.message)
        value: T = unpack(finished.value, self._returns)
        return value

    async def _finished(self) -> Finished:
        # A run that this process started usually ends here too, and then nothing needs to be read.
        if (execution := self._execution) is not None:
            while (await asyncio.wait([execution], timeout=self._host.poll))[1]:
                if (await self._refresh()).status in FINISHED:
                    break
            finished = (
                execution.result() if execution.done() and not execution.cancelled() else None
            )
            # A failed run may have been retried since.
            if finished is not None and finished.status == Status.COMPLETED:
                return finished
        wake_up = WakeUp()
        with self._host.world.hints.listen(run_topic(self._run.uid), wake_up.notify):
            while (run := await self._refresh()).status not in FINISHED:
                await wake_up.wait(self._host.poll)
        if finished := await last_of(self._host.world, run, Finished):
            return finished
        raise Corrupt(f"The run {self.id!r} is {run.status}, but its log has no end.")
