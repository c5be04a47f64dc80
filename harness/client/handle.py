"""What the handles of all kinds of run share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from harness.agent.requests import ApprovalRequest
from harness.client import approvals, erasure, retention, retrying
from harness.client.listing import children_of
from harness.client.messages import first_digest, new_message, pack_input, send
from harness.client.views import Ancestor, Event, RunInfo, status_of
from harness.client.whereabouts import DOOMED, ORIGINAL_ID, check_live, deleted
from harness.durations import Duration, seconds
from harness.host import Host
from harness.kin.labels import address, own_labels, under
from harness.log.codec import Packed
from harness.log.events import Record, Started
from harness.log.holding import LEASE_MS
from harness.log.lineage import ancestors
from harness.log.patience import patiently
from harness.log.reader import read_log, started_of
from harness.replay.loop import refuse_workflow_code
from harness.status import Status
from world import Conflict, Invalid, NewRun, NotFound, Parent, Run
from world.limits import check_number


class BaseHandle:
    """It stays with the run that it was made for, even if that is deleted and another takes its id."""

    def __init__(self, host: Host, run: Run) -> None:
        self.id = run.id
        self._host = host
        self._run = run

    async def status(self) -> Status:
        return status_of(await self._refresh())

    async def info(self) -> RunInfo:
        return RunInfo.of(await self._refresh())

    async def children(self) -> list[RunInfo]:
        """Its forks, sub-tasks and child runs, oldest first."""
        return [
            RunInfo.of(run) for run in await children_of(self._host.world, await self._refresh())
        ]

    async def delete(self, *, force: bool = False) -> None:
        """Delete the run, and a session's sub-tasks. Its forks keep working.

        Raises `Conflict` if it or its owner is open. With `force` it goes all the same: its owner
        gets a failure, and a workflow's children are cancelled. Calling this again finishes a
        deletion that was cut off.
        """
        world = self._host.world
        with suppress(NotFound):
            run = await patiently(lambda: world.runs.get_by_uid(self._run.uid))
            if not run.deleted:
                await retention.delete(self._host, run, force=force)
                return
        await erasure.finish_erasures(world, self.id)

    async def retry(self, *, force: bool = False) -> None:
        """Wake a blocked run, or give a failed workflow a new attempt at the call that it failed
        of.

        `force` is needed for a `never` step, and if the workflow made other calls after the
        failure.
        """
        await retrying.retry(self._host, await self._refresh(), force=force)

    async def _fork(
        self,
        at: int | None,
        id: str | None,
        definition: str | None,
        status: Status,
        *,
        given: int | None = None,
    ) -> Run:
        """`given` is the point as the caller named it, by which a repeat is known."""
        host, parent = self._host, await self._refresh()
        if at is not None:
            check_number("seq to fork at", at, 0, parent.last_seq)
        first, name = await started_of(host.world, parent), definition or parent.definition
        started = Started(host.ids(), first.context, first.arguments)
        message = new_message(
            host, Started.type, started, [address(parent), at if given is None else given, name]
        )
        point = Parent(parent.uid, parent.last_seq if at is None else at)
        new = NewRun(
            host.ids() if id is None else id,
            name,
            status.value,
            own_labels(parent.labels),
            message,
            point,
        )
        created = await patiently(lambda: host.world.runs.create(new))
        if not created.new and await first_digest(host, check_live(created.run)) != message.digest:
            raise Conflict(f"The id {id!r} belongs to another run than this fork. Use another id.")
        return created.run

    async def _refresh(self) -> Run:
        try:
            run = await patiently(lambda: self._host.world.runs.get_by_uid(self._run.uid))
        except NotFound:
            raise deleted(self._run) from None
        self._run = check_live(run)
        return run

    async def _send(self, key: str, record: Record, content: Packed) -> int:
        position = await send(self._host, self._run, key, record, content)
        # A lease does not fence senders. If the run is still here now, a move will take the message
        # along. One that is being deleted is kept after all, if the deleter sees this message.
        for _ in range(LEASE_MS // 20):
            try:
                run = await patiently(lambda: self._host.world.runs.get_by_uid(self._run.uid))
            except NotFound:
                raise deleted(self._run) from None
            if run.deleted or not run.definition.startswith(DOOMED):
                break
            await asyncio.sleep(0.02)
        self._run = check_live(run)
        return position

    @asynccontextmanager
    async def _within(self, timeout: Duration | None) -> AsyncIterator[None]:
        refuse_workflow_code()
        limit = None if timeout is None else seconds("timeout=", timeout)
        try:
            async with asyncio.timeout(limit):
                yield
        except TimeoutError:
            status = status_of(self._run)
            raise TimeoutError(
                f"No result from {self.id!r} within {limit:g} s. It was {status}, and goes on."
            ) from None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"


class Handle(BaseHandle):
    """Of a run whose seqs are those of its log."""

    async def events(self, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The log past the seq `after`: all of it, or the next `limit` events."""
        check_number("seq to read after", after)
        if limit is not None:
            check_number("limit", limit)
        run = await self._refresh()
        until = run.last_seq if limit is None else min(run.last_seq, after + limit)
        return [Event.of(entry) for entry in await read_log(self._host.world, run, after, until)]

    async def ancestry(self) -> list[Ancestor]:
        """The runs that this one was forked from, parent first."""
        line = ancestors(self._host.world, await self._refresh())
        return [Ancestor(run.labels.get(ORIGINAL_ID, run.id), seq) async for run, seq in line]

    async def approvals(self) -> list[ApprovalRequest]:
        """The requests that wait for a person, here and in sub-tasks."""
        run = await self._refresh()
        return await approvals.waiting_in(self._host, run) + await approvals.waiting(
            self._host, under(run)
        )

    async def approve(self, call_id: str, *, by: str | None = None) -> None:
        """Let the call run.

        The first answer wins: a repeat is quiet, and the opposite raises `Conflict`.
        """
        await approvals.answer(self._host, await self._refresh(), call_id, "approved", by, "")

    async def deny(self, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """The call does not run, and the model is told the reason."""
        await approvals.answer(
            self._host, await self._refresh(), call_id, "denied", by, _text("reason", reason)
        )

    async def answer(self, call_id: str, text: str, *, by: str | None = None) -> None:
        """Answer a question of `ask_user`."""
        await approvals.answer(
            self._host, await self._refresh(), call_id, "answered", by, _text("answer", text)
        )


def _text(what: str, text: str) -> object:
    if not isinstance(text, str):
        raise Invalid(f"The {what} must be a string, not a {type(text).__name__}.")
    return pack_input(f"The {what}", text)
