"""Where a running program and the session's loop meet. The program is told only what is stored."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import dataclass

from harness.adapters.process import wires
from harness.drivers import SessionState
from harness.errors import PossiblyRan
from harness.log.codec import digest
from harness.models import ToolResult
from harness.models.transcript import Json, valid_unicode

_INTERRUPTED = "[This turn was interrupted here.]"


@dataclass(frozen=True, slots=True)
class Request:
    body: Json
    headers: dict[str, str]
    position: int


class Exchange:
    def __init__(
        self,
        state: SessionState,
        provider: str,
        model: str,
        read_only: set[str],
        wake: Callable[[], None],
    ) -> None:
        self.prompt = 0
        """Which of the turns that are not mirrored the program is in."""
        self.waiting: dict[bool, Request] = {}
        """The requests that the log has no response to yet, by whether they are asides."""
        self.at_gate: set[str] = set()
        self.reported: dict[str, ToolResult] = {}
        self.skipped = set(state.adapter_state.skipped)
        """The calls for which the program's own session does not have the outcome that the log has.
        """
        self.is_over = False
        self._provider, self._model, self._read_only, self._wake = provider, model, read_only, wake
        self._results = {
            each.call_id: each for message in state.messages for each in message.tool_results
        }
        self._names = {
            each.id: each.name for message in state.messages for each in message.tool_calls
        }
        self._opened: set[str] = set()
        self._mirrored: set[str] | None = None
        """The calls that the program's session had when it started."""
        self._responses: list[dict[bool, list[str]]] = []
        self._served: dict[tuple[int, bool], tuple[int, str]] = {}
        self._changed = asyncio.Event()

    # For the session's loop

    @property
    def call_ids(self) -> Container[str]:
        return self._names

    def publish(self, state: SessionState) -> None:
        self._responses = [
            {False: list(each.responses), True: list(each.asides)}
            for each in state.adapter_state.turns
        ]
        for call in state.turn.calls.values() if state.turn else ():
            self._names[call.call.id] = call.call.name
            if call.result is None:
                self._results.pop(call.call.id, None)
            else:
                self._results[call.call.id] = call.result
        self._notify()

    async def arrival(self, id: str) -> None:
        await self._until(lambda: id in self.at_gate or id in self.reported or self.is_over)

    async def run_tool(self, id: str) -> ToolResult:
        """Open the gate. Its intent is stored by now."""
        self._opened.add(id)
        self._notify()
        await self._until(lambda: id in self.reported or self.is_over)
        if id not in self.reported:
            raise PossiblyRan("the program that ran it stopped")
        return self.reported[id]

    def truthful(self, request: Request) -> Json:
        """The request, with the log's outcome for each call that the program did not make itself."""
        wires.put_results(
            request.body, {id: self._results[id] for id in self.skipped if id in self._results}
        )
        return request.body

    def end(self) -> None:
        self.is_over = True
        self._notify()
        self._wake()

    # For the program

    async def respond(self, body: Json, headers: dict[str, str], *, is_aside: bool) -> bytes:
        """Responses go by position, as requests differ from start to start.

        A repeat of the last keeps its own.
        """
        prompt, mark = self.prompt, digest(valid_unicode(wires.conversation(body)))
        position, last = self._served.get((prompt, is_aside), (-1, ""))
        position += mark != last
        self._served[prompt, is_aside] = position, mark
        await self._until(lambda: self._responses)
        told = wires.results_in(body)
        self._mirrored = set(told) if self._mirrored is None else self._mirrored
        # A replayed edit no longer fits its file, and a program may refuse it before it comes to
        # the gate.
        self.skipped |= (told.keys() & self._results.keys()) - self._mirrored - self._opened
        if position >= len(self._responses[prompt][is_aside]):
            if prompt < len(self._responses) - 1:
                id = digest([mark, prompt])[:24]
                return wires.framed(
                    self._provider, wires.made_up(self._provider, self._model, id, _INTERRUPTED)
                )
            # What the program refused by itself, as for bad arguments, never came to the gate.
            for id, result in told.items():
                if id not in self._results and id not in self.reported:
                    self.report(result)
            self.waiting[is_aside] = Request(body, headers, position)
            self._wake()
            await self._until(lambda: position < len(self._responses[prompt][is_aside]))
        return wires.framed(self._provider, self._responses[prompt][is_aside][position])

    async def gate(self, id: str) -> ToolResult | None:
        if id not in self._names:
            return ToolResult(id, "No logged response made this call, so it did not run.", True)
        self.at_gate.add(id)
        self._notify()
        self._wake()
        await self._until(lambda: id in self._opened or id in self._results)
        self.at_gate.discard(id)
        if id not in self._results:
            return None
        result = self._results[id]
        # The program may keep track of what it has read, and reading again does no harm.
        reads_again = self._names[id] in self._read_only and not result.is_error
        # The log has no copy of an image, so the program's own result is the better one.
        if not (reads_again and "(an image)" in result.content.split("\n")):
            self.skipped.add(id)
        return None if reads_again else result

    def report(self, result: ToolResult) -> None:
        self.reported.setdefault(result.call_id, result)
        self._notify()
        self._wake()

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
