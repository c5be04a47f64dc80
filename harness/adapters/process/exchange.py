"""`Exchange`: where a running program and the driver of its session's turns meet."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import dataclass

from harness import PossiblyRan
from harness.adapters.process import wire_format
from harness.adapters.process.wire_format import Json
from harness.drivers import SessionState, digest, valid_unicode
from harness.models import ToolResult

_INTERRUPTED = "[This turn was interrupted here.]"


@dataclass(frozen=True, slots=True)
class Request:
    """A model request of the program's, which waits for its response to be in the log."""

    body: Json
    headers: dict[str, str]
    position: int
    """The index of its response among those of the turn."""


class Exchange:
    """Holds the requests of one running program until the log has their answers.

    The program is told only what `publish` has shown to be stored, so a crash never takes back
    anything that it has acted on.
    """

    def __init__(
        self,
        state: SessionState,
        provider: str,
        model: str,
        read_only: set[str],
        wake_driver: Callable[[], None],
    ) -> None:
        self.turn_index = 0
        """Which of the turns that are not mirrored the program is in."""
        self.waiting: dict[bool, Request] = {}
        """The requests that the log has no response to yet, by whether they are asides."""
        self.at_gate: set[str] = set()
        self.reported: dict[str, ToolResult] = {}
        self.skipped = set(state.adapter_state.skipped)
        """The calls for which the program's own session lacks the outcome that the log has."""
        self.is_over = False
        self._provider = provider
        self._model = model
        self._read_only = read_only
        self._wake_driver = wake_driver
        self._results: dict[str, ToolResult] = {}
        self._tool_names: dict[str, str] = {}
        for message in state.messages:
            self._results.update((result.call_id, result) for result in message.tool_results)
            self._tool_names.update((call.id, call.name) for call in message.tool_calls)
        self._allowed: set[str] = set()
        """The calls whose gates were opened."""
        self._mirrored: set[str] | None = None
        """The calls that the program's session had when it started."""
        self._responses: list[dict[bool, list[str]]] = []
        """The stored responses of each turn that is not mirrored, by whether they are asides."""
        self._latest: dict[tuple[int, bool], tuple[int, str]] = {}
        """The position and the digest of the latest request, by turn and by kind."""
        self._changed = asyncio.Event()

    # For the driver

    @property
    def call_ids(self) -> Container[str]:
        return self._tool_names

    def publish(self, state: SessionState) -> None:
        """Let the program see the responses and the results in the state, which must be stored."""
        self._responses = [
            {False: list(turn.responses), True: list(turn.asides)}
            for turn in state.adapter_state.turns
        ]
        if state.turn is not None:
            for call in state.turn.calls.values():
                self._tool_names[call.call.id] = call.call.name
                if call.result is None:
                    self._results.pop(call.call.id, None)
                else:
                    self._results[call.call.id] = call.result
        self._notify()

    def has_arrived(self, id: str) -> bool:
        """Return whether the program has brought the call to the gate, or ended it by itself."""
        return id in self.at_gate or id in self.reported

    async def wait_for_arrival(self, id: str) -> None:
        await self._until(lambda: self.has_arrived(id) or self.is_over)

    async def run_tool(self, id: str) -> ToolResult:
        """Open the gate for a call whose intent is stored, and wait for its result."""
        self._allowed.add(id)
        self._notify()
        await self._until(lambda: id in self.reported or self.is_over)
        if id not in self.reported:
            raise PossiblyRan("the program that ran it stopped")
        return self.reported[id]

    def with_logged_results(self, request: Request) -> Json:
        """Return the request's body, with the log's outcome for each call that was skipped."""
        logged = {id: self._results[id] for id in self.skipped if id in self._results}
        wire_format.put_results(request.body, logged)
        return request.body

    def end(self) -> None:
        self.is_over = True
        self._notify()
        self._wake_driver()

    # For the program

    async def respond(self, body: Json, headers: dict[str, str], *, is_aside: bool) -> bytes:
        """Return the logged response to a model request, waiting until there is one.

        Responses are matched by position, because requests differ from start to start. A request
        that repeats the one before it gets the same response.
        """
        turn = self.turn_index
        fingerprint = digest(valid_unicode(wire_format.conversation(body)))
        position, previous = self._latest.get((turn, is_aside), (-1, ""))
        if fingerprint != previous:
            position += 1
        self._latest[turn, is_aside] = position, fingerprint
        await self._until(lambda: self._responses)
        results = wire_format.results_in(body)
        if self._mirrored is None:
            self._mirrored = set(results)
        # A replayed edit no longer fits its file, and a program may refuse it before the gate.
        self.skipped |= (results.keys() & self._results.keys()) - self._mirrored - self._allowed

        def is_logged() -> bool:
            return position < len(self._responses[turn][is_aside])

        if not is_logged():
            if turn < len(self._responses) - 1:
                id = digest([fingerprint, turn])[:24]
                events = wire_format.text_events(self._provider, self._model, id, _INTERRUPTED)
                return wire_format.event_stream(self._provider, events)
            # What the program refused by itself, as for bad arguments, never came to the gate.
            for id, result in results.items():
                if id not in self._results and id not in self.reported:
                    self.report(result)
            self.waiting[is_aside] = Request(body, headers, position)
            self._wake_driver()
            await self._until(is_logged)
        events = wire_format.decompress(self._responses[turn][is_aside][position])
        return wire_format.event_stream(self._provider, events)

    async def gate(self, id: str) -> ToolResult | None:
        """Wait, and return None if the tool is to run, or else the result to give in its place."""
        if id not in self._tool_names:
            return ToolResult(id, "No logged response made this call, so it did not run.", True)
        self.at_gate.add(id)
        self._notify()
        self._wake_driver()
        await self._until(lambda: id in self._allowed or id in self._results)
        self.at_gate.discard(id)
        result = self._results.get(id)
        if result is None:
            return None
        if self._tool_names[id] not in self._read_only or result.is_error:
            self.skipped.add(id)
            return result
        # The program may keep track of what it has read, and reading again does no harm. The model
        # is still shown the logged result, unless that lacks an image that the new one has.
        if wire_format.IMAGE not in result.content.split("\n"):
            self.skipped.add(id)
        return None

    def report(self, result: ToolResult) -> None:
        self.reported.setdefault(result.call_id, result)
        self._notify()
        self._wake_driver()

    async def _until(self, holds: Callable[[], object]) -> None:
        while not holds():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
