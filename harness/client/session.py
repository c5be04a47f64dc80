"""The handles of a session and of its turns."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from functools import partial

from harness.agent import responses
from harness.agent.chunks import Chunk, decode_chunk, stream_name
from harness.agent.fold import SessionState, is_model_call
from harness.client.handle import Handle
from harness.client.messages import inbox_key, pack_input
from harness.client.whereabouts import deleted
from harness.durations import Duration
from harness.errors import TurnFailed
from harness.log.events import Input, Result, TurnEnded, TurnStarted, decode
from harness.log.patience import patiently
from harness.log.reader import read_pages
from harness.models import Message, ModelResponse, Usage
from harness.models.protocol import Stop
from harness.status import Status
from world import MAX_BATCH, Bell, Invalid, NotFound, Run, run_topic

_REWOUND, _END = "rewound", "end"
"""The cursors of the two chunks that stand in for a dropped stream."""


@dataclass(frozen=True, slots=True)
class Reply:
    text: str
    usage: Usage
    """Of all the turn's model calls that finished."""
    seq: int
    """Where the turn ends in the log."""
    stop: Stop
    """`length` if the model ran out of tokens, and `refusal` if it declined."""


class Session(Handle):
    async def send(self, text: str, *, key: str | None = None) -> "Turn":
        """Queue a turn behind any that are running. It is stored when this returns. The same key is the same turn."""
        if not isinstance(text, str) or not text.strip():
            raise Invalid("A message must be a string with some text in it.")
        packed = pack_input("The message", text)
        turn_id = self._host.ids() if key is None else key
        before = self._run
        position = await self._send(turn_id, Input(turn_id, packed), packed)
        unread = [run.last_seq for run in (before, self._run) if position > run.acknowledged]
        return Turn(self, turn_id, max(unread, default=0))

    async def turn(self, id: str) -> "Turn":
        """An earlier turn, by its `id`, which is its key if it was sent with one. Raises `NotFound`."""
        key, run = inbox_key(Input.type, id), await self._refresh()
        for after in range(run.inbox_length // MAX_BATCH * MAX_BATCH, -1, -MAX_BATCH):
            for message in await patiently(partial(self._host.world.queue.inbox, run.uid, after)):
                if message.key == key:
                    return Turn(self, id, run.last_seq if message.position > run.acknowledged else 0)
        raise NotFound(f"The session {self.id!r} has no turn {id!r}.")

    async def messages(self) -> list[Message]:
        """The transcript as the model gets it. Turns that are still queued are not in it."""
        return (await self._fold(await self._refresh())).transcript()

    async def open_turns(self) -> list["Turn"]:
        """The turn that is running and those that are queued, in order."""
        # The inbox first: a message that a worker moves in the meantime is then found in the log.
        run, mail = await self._refresh(), []
        for after in range(run.acknowledged, run.inbox_length, MAX_BATCH):
            page = await patiently(partial(self._host.world.queue.inbox, run.uid, after))
            mail += [decode(message.payload) for message in page if message.payload is not None]
        state = await self._fold(await self._refresh())
        ids = [*([state.turn.id] if state.turn else []), *state.queued]
        ids += [record.turn for record in mail if isinstance(record, Input)]
        return [Turn(self, id, 0) for id in dict.fromkeys(ids)]

    async def _fold(self, run: Run) -> SessionState:
        state = SessionState()
        async for page in read_pages(self._host.world, run, until=run.last_seq):
            for entry in page:
                state.apply(entry.record)
        return state


class _Progress:
    """What the log says of one turn so far."""

    def __init__(self, seq: int) -> None:
        self.seq = seq
        self.is_running = False
        self.response = ModelResponse(())
        self.usage = Usage()
        self.ended: TurnEnded | None = None

    @property
    def text(self) -> str:
        completed = self.ended is not None and self.ended.status == Status.COMPLETED
        return Message("assistant", self.response.parts).text if completed else ""


class Turn:
    """One message and all that the agent does about it."""

    def __init__(self, session: Session, id: str, after: int) -> None:
        """Nothing of the turn is in the log up to the seq `after`."""
        self.id = id
        self._session = session
        self._host = session._host
        self._progress = _Progress(after)

    async def result(self, timeout: Duration | None = None) -> Reply:
        """Wait for the reply. Raises `TurnFailed`. A timeout or a cancellation leaves the turn alone."""
        bell, progress = Bell(), self._progress
        async with self._session._within(timeout):
            with self._host.world.hints.listen(run_topic(self._session._run.uid), bell.ring):
                while (ended := await self._catch_up()) is None:
                    await bell.wait(self._host.poll)
        if ended.status != Status.COMPLETED:
            raise TurnFailed(self._session.id, ended.error, ended.message)
        return Reply(progress.text, progress.usage, progress.seq, progress.response.stop)

    async def stream(self, *, after: str | None = None) -> AsyncGenerator[Chunk, None]:
        """The turn's chunks from the start or from a cursor, live, until it ends. `result()` says how it ended."""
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
        bell, world, uid, name = Bell(), self._host.world, self._session._run.uid, stream_name(self.id)
        with world.hints.listen(run_topic(uid), bell.ring):
            while True:
                ended = self._progress.ended
                if ended is not None and position >= ended.chunks:
                    return
                page = await patiently(partial(world.streams.read, uid, name, position))
                for stored in page.chunks:
                    position = stored.position
                    yield decode_chunk(position, stored.payload)
                if not page.chunks and ended is not None:
                    raise NotFound("The rest of the stream is gone.")
                if not page.chunks and await self._catch_up() is None:
                    await bell.wait(self._host.poll)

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
                    if seq <= progress.seq:
                        continue
                    progress.seq = seq
                    if isinstance(record, TurnStarted):
                        progress.is_running = record.turn == self.id
                    elif isinstance(record, TurnEnded) and record.turn == self.id:
                        progress.ended = record
                    elif isinstance(record, Result) and progress.is_running and is_model_call(record.call):
                        progress.response = responses.from_log(record.value)
                        progress.usage += progress.response.usage
        except NotFound:
            raise deleted(run) from None
        return progress.ended

    def __repr__(self) -> str:
        return f"<Turn {self.id!r} of {self._session.id!r}>"


def _is_position(cursor: object) -> bool:
    return isinstance(cursor, str) and cursor.isascii() and cursor.isdigit() and len(cursor) < 13
