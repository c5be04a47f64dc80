"""The handle of one turn."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial
from typing import TYPE_CHECKING

from harness.agent import responses
from harness.agent.chunks import Chunk, decode_chunk, stream_name
from harness.agent.fold import is_model_call
from harness.agent.replies import Reply, reply_from
from harness.client.whereabouts import deleted
from harness.durations import Duration
from harness.errors import TurnFailed
from harness.log.codec import digest, unpack
from harness.log.events import CancelRequested, Record, Result, Steered, TurnEnded, TurnStarted
from harness.log.patience import patiently
from harness.log.reader import read_pages
from harness.models import Message, ModelResponse, Text, Usage
from harness.status import Status
from world import MAX_BATCH, Invalid, NotFound, WakeUp, run_topic

if TYPE_CHECKING:
    from harness.client.session import Session

_REWOUND, _END = "rewound", "end"
"""The cursors of the two chunks that stand in for a dropped stream."""


class _Progress:
    """What the log says of one turn so far."""

    def __init__(self, id: str, seq: int) -> None:
        self.id = id
        """Once a message has steered another turn, that turn's."""
        self.seq = seq
        self.is_running = False
        self.response = ModelResponse(())
        self.ended: TurnEnded | None = None

    @property
    def text(self) -> str:
        if self.ended is None or self.ended.status != Status.COMPLETED:
            return (self.ended and unpack(self.ended.partial)) or ""
        return Message("assistant", self.response.parts).text

    def apply(self, seq: int, record: Record) -> None:
        self.seq = seq
        if isinstance(record, TurnStarted):
            self.is_running = record.turn == self.id
        elif isinstance(record, Steered) and record.turn == self.id:
            self.id, self.is_running = record.into, True
        elif isinstance(record, TurnEnded) and record.turn == self.id:
            self.ended = record
        elif isinstance(record, Result) and self.is_running and record.call == "merge":
            self.response = ModelResponse((Text(unpack(record.value)["text"]),))
        elif isinstance(record, Result) and self.is_running and is_model_call(record.call):
            self.response = responses.from_log(record.value)


class Turn:
    """One message and all that the agent does about it."""

    def __init__(self, session: "Session", id: str, after: int) -> None:
        """Nothing of the turn is in the log up to the seq `after`."""
        self.id = id
        self._session = session
        self._host = session._host
        self._progress = _Progress(id, after)

    async def result(self, timeout: Duration | None = None) -> Reply:
        """Wait for the reply.

        Raises `TurnFailed`. A timeout or a cancellation leaves the turn alone.
        """
        wake_up, progress = WakeUp(), self._progress
        async with self._session._within(timeout):
            with self._host.world.hints.listen(run_topic(self._session._run.uid), wake_up.notify):
                while (ended := await self._catch_up()) is None:
                    await wake_up.wait(self._host.poll)
        if ended.status != Status.COMPLETED:
            failure = TurnFailed(self._session.id, ended.error, ended.message)
            failure.partial = progress.text
            raise failure
        agent = self._session._agent
        return reply_from(
            agent, progress.text, Usage(**ended.usage or {}), progress.seq, progress.response.stop
        )

    async def cancel(self) -> None:
        """Stop this turn, running or queued. One that has ended is unchanged."""
        await self._session._send(f"cancel:{digest(self.id)}", CancelRequested(self.id), None)

    async def withdraw(self) -> None:
        """Take the message back unless its turn has started.

        `result()` then fails with the type `Withdrawn`.
        """
        await self._session._send(
            f"withdraw:{digest(self.id)}", CancelRequested(self.id, unless_started=True), None
        )

    async def stream(self, *, after: str | None = None) -> AsyncGenerator[Chunk, None]:
        """The turn's chunks from the start or from a cursor, live, until it ends.

        `result()` says how it ended.
        """
        if after not in (None, _REWOUND, _END) and not _is_position(after):
            raise Invalid(f"{after!r} is not a cursor; pass the `cursor` of a chunk.")
        if after not in (_REWOUND, _END):
            try:
                async for chunk in self._stored_chunks(int(after or 0)):
                    yield chunk
                return
            except NotFound:
                pass
        if await self._catch_up() is None:
            raise Invalid(f"The cursor {after!r} is not one of this turn's.")
        if after not in (_REWOUND, _END):
            yield Chunk("rewind", cursor=_REWOUND)
        if after != _END and self._progress.text:
            yield Chunk("text", self._progress.text, cursor=_END)

    async def _stored_chunks(self, position: int) -> AsyncGenerator[Chunk, None]:
        wake_up, world, uid, progress = (
            WakeUp(),
            self._host.world,
            self._session._run.uid,
            self._progress,
        )
        clock = asyncio.get_running_loop().time
        with world.hints.listen(run_topic(uid), wake_up.notify):
            while True:
                ended, id = progress.ended, progress.id
                if ended is not None and position >= ended.chunks:
                    return
                page = await patiently(partial(world.streams.read, uid, stream_name(id), position))
                poll_at = clock() + self._host.poll
                for stored in page.chunks:
                    position = stored.position
                    yield decode_chunk(position, stored.payload)
                if not page.chunks and ended is not None:
                    raise NotFound("The rest of the stream is gone.")
                if (
                    len(page.chunks) < MAX_BATCH
                    and await self._catch_up() is None
                    and id == progress.id
                ):
                    await wake_up.wait(max(poll_at - clock(), 0))

    async def _catch_up(self) -> TurnEnded | None:
        """Read on in the log. Several tasks may do so at once; each event counts once."""
        progress = self._progress
        if progress.ended is not None:
            return progress.ended
        run = await self._session._refresh()
        try:
            async for page in read_pages(self._host.world, run, progress.seq, run.last_seq):
                for seq, _, record in page:
                    if progress.ended is not None:
                        return progress.ended
                    if seq > progress.seq:
                        progress.apply(seq, record)
        except NotFound:
            raise deleted(run) from None
        return progress.ended

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of {self._session.id!r}>"


def _is_position(cursor: object) -> bool:
    return isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 13
