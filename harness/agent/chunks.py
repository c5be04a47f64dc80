"""A turn's live output: what is stored in its stream, and the writer that keeps the stream in step
with the log.
"""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Literal

from harness.log.codec import digest, pack, unpack
from harness.log.envelope import seal, unseal
from harness.log.tenure import Tenure
from world import MAX_BATCH, Corrupt

_MAX_TEXT = 2**16
"""Characters in a chunk's text or arguments, which keeps a full batch under the limit of an append.
"""
_BATCH = 100


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a turn's output.

    `rewind` means: drop the text since the last chunk of another type, because that model call
    starts over.
    """

    type: Literal["text", "rewind", "tool_start", "tool_end", "approval", "steer"]
    text: str = ""
    call_id: str = ""
    """The model call or tool call that it comes from; for `approval` the request's id, for `steer`
    the turn's.
    """
    attempt: int = 0
    tool: str = ""
    arguments: str = ""
    is_error: bool = False
    cursor: str = ""
    """`stream(after=cursor)` resumes with the next chunk."""


def stream_name(turn_id: str) -> str:
    return f"turn:{digest(turn_id)}"


def decode_chunk(position: int, payload: bytes) -> Chunk:
    try:
        return Chunk(**unpack(unseal(payload)), cursor=str(position))
    except TypeError:
        raise Corrupt(
            "A chunk is of no known kind. It is damaged, or a newer release wrote it."
        ) from None


class ChunkWriter:
    """Adding never waits.

    Text that comes while a write is in flight is joined into one chunk for the next.
    """

    def __init__(self, tenure: Tenure, turn_id: str) -> None:
        self._tenure = tenure
        self._streams = tenure.host.world.streams
        self.name = stream_name(turn_id)
        self.length = 0
        self._queue: list[dict[str, object]] = []
        self._writer: asyncio.Task[None] | None = None
        self._shown: set[tuple[str, str]] = set()
        self._open: list[str] = []

    async def resume(self) -> None:
        """Learn what earlier holders wrote, so that nothing is shown twice and their partial text
        is rewound.
        """
        while self.length < self._tenure.run.streams.get(self.name, 0):
            read = partial(
                self._streams.read, self._tenure.run.uid, self.name, self.length, MAX_BATCH
            )
            page = await self._tenure.request(read)
            if not page.chunks:
                raise Corrupt(
                    f"A stream of the run {self._tenure.run.id!r} is shorter than its record says."
                )
            for stored in page.chunks:
                chunk = decode_chunk(stored.position, stored.payload)
                self._shown.add((chunk.type, chunk.call_id))
                self._note(chunk.type, chunk.text)
            self.length += len(page.chunks)

    def text(self, call_id: str, attempt: int, text: str) -> None:
        for start in range(0, len(text), _MAX_TEXT):
            piece = text[start : start + _MAX_TEXT]
            last = self._queue[-1] if self._queue else {}
            if last.get("type") == "text" and len(joined := f"{last['text']}{piece}") <= _MAX_TEXT:
                last["text"] = joined
                self._open.append(piece)
            else:
                self._add({"type": "text", "text": piece, "call_id": call_id, "attempt": attempt})

    def rewind(self, call_id: str) -> None:
        """Take back the text of an attempt that did not count, if there is any."""
        if self._open:
            self._add({"type": "rewind", "call_id": call_id})

    @property
    def open_text(self) -> str:
        """What a rewind would take back."""
        return "".join(self._open)

    def has_shown(self, type: str, call_id: str) -> bool:
        return (type, call_id) in self._shown

    def tool_start(self, call_id: str, tool: str, arguments: str) -> None:
        self._once(
            {
                "type": "tool_start",
                "call_id": call_id,
                "tool": tool,
                "arguments": arguments[:_MAX_TEXT],
            }
        )

    def tool_end(self, call_id: str, tool: str, is_error: bool) -> None:
        self._once({"type": "tool_end", "call_id": call_id, "tool": tool, "is_error": is_error})

    def approval(self, request_id: str, tool: str, arguments: str) -> None:
        self._once(
            {
                "type": "approval",
                "call_id": request_id,
                "tool": tool,
                "arguments": arguments[:_MAX_TEXT],
            }
        )

    def steer(self, turn_id: str) -> None:
        self._once({"type": "steer", "call_id": turn_id})

    async def flush(self) -> None:
        """Return once all that was added is stored. Raises `LeaseLost`."""
        if self._writer is not None:
            await asyncio.shield(self._writer)

    async def close(self) -> None:
        if self._writer is not None:
            self._writer.cancel()
            await asyncio.gather(self._writer, return_exceptions=True)

    def _note(self, type: object, text: str) -> None:
        if type == "text":
            self._open.append(text)
        else:
            self._open.clear()

    def _once(self, chunk: dict[str, object]) -> None:
        if (key := (str(chunk["type"]), str(chunk["call_id"]))) not in self._shown:
            self._shown.add(key)
            self._add(chunk)

    def _add(self, chunk: dict[str, object]) -> None:
        self._queue.append(chunk)
        self._note(chunk["type"], str(chunk.get("text")))
        if self._writer is None:
            # Not through the loop's task factory: an eager task could clear this before it is set.
            self._writer = asyncio.Task(self._write())

    async def _write(self) -> None:
        """After an error the task stays in place, so that every later flush raises it."""
        while self._queue:
            payloads = [seal(pack(chunk)) for chunk in self._queue[:_BATCH]]
            del self._queue[:_BATCH]
            await self._tenure.request(
                partial(self._streams.append, self._tenure.lease, self.name, self.length, payloads)
            )
            self.length += len(payloads)
        self._writer = None
