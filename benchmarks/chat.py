"""An agent whose model answers at once, so that all of a turn's time is ours."""

import itertools
from collections.abc import Callable
from pydoc_data.topics import topics

from harness import Agent, Session, Usage
from harness.models import ModelRequest, ModelResponse, Text

TEXT_BYTES = 1024
"""Of a message and of a reply, so a turn has 2 KB."""

_PROSE = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore").decode()
_STARTS = itertools.cycle(range(0, len(_PROSE) - TEXT_BYTES, TEXT_BYTES))


def text() -> str:
    """The next piece of Python's own manual, which compresses as a real conversation would."""
    start = next(_STARTS)
    return _PROSE[start : start + TEXT_BYTES]


class InstantModel:
    name = "instant"

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        on_text(reply := text())
        return ModelResponse(
            (Text(reply),), Usage(len(request.messages) * TEXT_BYTES // 4, TEXT_BYTES // 4)
        )


def agent(**options: int) -> Agent:
    return Agent("chat", model=InstantModel(), **options)


async def talk(session: Session, turns: int) -> None:
    """Each turn waits for the one before it, as a person's would."""
    for _ in range(turns):
        await (await session.send(text())).result()
