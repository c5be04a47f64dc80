"""The mirror: what it takes to bring a program to where its session is."""

from dataclasses import dataclass, field

from harness.drivers import (
    AdapterFold,
    Classes,
    SessionState,
    events,
    failure_of,
    is_model_call,
    unpack,
)
from harness.models import Message


@dataclass(slots=True)
class UnmirroredTurn:
    """A turn that the program's saved session does not hold, and that it must be taken through."""

    prompt: Message
    responses: list[str] = field(default_factory=list)
    """The model's responses as they came from the provider."""
    asides: list[str] = field(default_factory=list)
    """The same for the requests that the program made for its own ends, such as a summary."""


@dataclass(slots=True)
class Mirror:
    """A program's own session as the log holds it, and the turns that have come since."""

    saved: list[str] = field(default_factory=list)
    """The hash of each piece that the program has exported, in order."""
    turns: list[UnmirroredTurn] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)
    """The calls for which the program's session has a stand-in, and the log has the outcome."""
    asides: int = 0
    """How many asides have ended, which numbers the next."""
    is_prompted: bool = False
    """Whether the running turn has been given to the program."""


class MirrorFold(AdapterFold[Mirror]):
    """Makes the mirror from a session's records."""

    classes = Classes(Mirror)
    version = f"mirror 1 {classes.shape()}"

    def initial(self) -> Mirror:
        return Mirror()

    def apply(self, own: Mirror, session: SessionState, record: events.Record) -> None:
        turn = session.turn
        match record:
            case events.Started(files_only=True):
                own.saved = []
                own.turns = []
                own.skipped = set()
                own.asides = 0
            case events.TurnStarted() | events.ForkPoint():
                own.is_prompted = False
            case _ if turn is None:
                pass
            case events.Prompted():
                own.is_prompted = True
                own.turns.append(UnmirroredTurn(session.messages[-1]))
            case events.Mirrored():
                own.saved.append(record.sha)
                own.skipped.update(unpack(record.skipped))
                own.turns = []
            case events.Failure(retry_at=int()):
                pass
            case events.Outcome():
                _note_response(own, record)
            case events.TurnEnded() if turn is not None and record.turn == turn.id:
                # A prompt that got no response is not given again.
                if own.is_prompted and record.error and own.turns and not own.turns[-1].responses:
                    del own.turns[-1]


def _note_response(mirror: Mirror, outcome: events.Outcome) -> None:
    is_aside = outcome.call.startswith("aside:")
    if is_aside:
        mirror.asides += 1
    elif not is_model_call(outcome.call):
        return
    if not isinstance(outcome, events.Result) or failure_of(outcome) is not None:
        return
    if is_aside:
        mirror.turns[-1].asides.append(outcome.value["wire"])
    elif mirror.is_prompted and "wire" in outcome.value:
        mirror.turns[-1].responses.append(outcome.value["wire"])
