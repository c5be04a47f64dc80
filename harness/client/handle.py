"""What the handles of all kinds of run share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness.client.messages import send
from harness.client.views import Event, RunInfo, status_of
from harness.client.whereabouts import check_live, deleted
from harness.durations import Duration, seconds
from harness.host import Host
from harness.log.codec import Packed
from harness.log.events import Record
from harness.log.patience import patiently
from harness.log.reader import read_log
from harness.replay.loop import refuse_workflow_code
from harness.status import Status
from world import NotFound, Run
from world.limits import check_number


class Handle:
    """It stays with the run that it was made for, even if that is deleted and another takes its id."""

    def __init__(self, host: Host, run: Run) -> None:
        self.id = run.id
        self._host = host
        self._run = run

    async def status(self) -> Status:
        return status_of(await self._refresh())

    async def info(self) -> RunInfo:
        return RunInfo.of(await self._refresh())

    async def events(self, *, after: int = 0, limit: int | None = None) -> list[Event]:
        """The log past the seq `after`: all of it, or the next `limit` events."""
        check_number("seq to read after", after)
        if limit is not None:
            check_number("limit", limit)
        run = await self._refresh()
        until = run.last_seq if limit is None else min(run.last_seq, after + limit)
        return [Event.of(entry) for entry in await read_log(self._host.world, run, after, until)]

    async def _refresh(self) -> Run:
        try:
            run = await patiently(lambda: self._host.world.runs.get_by_uid(self._run.uid))
        except NotFound:
            raise deleted(self._run) from None
        self._run = check_live(run)
        return run

    async def _send(self, key: str, record: Record, content: Packed) -> int:
        position = await send(self._host, self._run, key, record, content)
        # A lease does not fence senders. If the run is still here now, a move will take the message along.
        await self._refresh()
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
