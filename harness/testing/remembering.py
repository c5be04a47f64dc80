"""Models that are asked each distinct request once, so that a drill pays for a conversation once."""

from collections.abc import Callable
from dataclasses import dataclass, field

from harness.models import Model, ModelRequest, ModelResponse
from harness.models.pool import ModelPool


class ModelMemory:
    def __init__(self) -> None:
        self.requests_sent = 0
        self.pool = ModelPool()
        self._models: dict[tuple[str, str], _Remembering] = {}

    def around(self, agent: str, model: str | Model) -> Model:
        """Each agent has its own memory, since different models can share a name."""
        name = model if isinstance(model, str) else model.name
        return self._models.setdefault((agent, name), _Remembering(name, model, self))


@dataclass
class _Remembering:
    name: str
    model: str | Model
    memory: ModelMemory
    known: list[tuple[ModelRequest, ModelResponse]] = field(default_factory=list)

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        if (known := self._recall(request)) is not None:
            return known
        model = await self.memory.pool.load(self.model)
        self.memory.requests_sent += 1
        self.known.append((request, response := await model.respond(request, on_text)))
        # Of equal requests that were in flight together, all get the first answer, as later runs
        # will.
        return self._recall(request) or response

    def _recall(self, request: ModelRequest) -> ModelResponse | None:
        return next((response for asked, response in self.known if asked == request), None)
