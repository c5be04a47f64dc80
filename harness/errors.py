"""What calls, runs and turns fail with. Storage and bad input raise the errors of `world`."""

from world import Conflict, Corrupt, Invalid


class PossiblyRan(Exception):
    """A call started and no result was stored, so its effect may or may not have happened.

    It is not run again.

    A body that cannot tell whether its own effect happened may raise this itself.
    """

    _call: str | None = None


class StepFailed(Exception):
    """A step raised, and has no retries left.

    Only the error's name and message are kept, so replay sees the same.
    """

    _call: str | None = None

    def __init__(self, step: str, type: str, message: str) -> None:
        super().__init__(step, type, message)
        self.step = step
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"The step {self.step!r} failed: {self.type}: {self.message}"


class RunFailed(Exception):
    """A workflow raised, or was cancelled (`type` is then `Cancelled`)."""

    _call: str | None = None

    def __init__(self, run_id: str, type: str, message: str) -> None:
        super().__init__(run_id, type, message)
        self.run_id = run_id
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"The run {self.run_id!r} failed: {self.type}: {self.message}"


class TurnFailed(RunFailed):
    """A turn ended without a reply. The session takes further messages."""

    partial = ""
    """What the model had said when the turn was cancelled."""

    def __str__(self) -> str:
        return f"The turn failed in session {self.run_id!r}: {self.message}"


class Refused(Exception):
    """Raised by an entity's `decide`.

    The caller gets the same subclass, with its arguments and fields.
    """


class CommandFailed(RunFailed):
    """`decide` or `evolve` raised something other than `Refused`. No event was added."""

    def __str__(self) -> str:
        return f"A command to {self.run_id!r} failed: {self.type}: {self.message}"


class UnknownEvent(Corrupt):
    """The code cannot read or fold one of an entity's stored events.

    A worker blocks the entity until it can.
    """


class Busy(Conflict):
    """A message with `when_busy="reject"` met a turn that was open. Nothing was sent."""


class Unencodable(Invalid):
    """A value cannot be stored: its type is not supported, or it is too large or too deep."""


class NotReplayable(RuntimeError):
    """Workflow code did something that a replay could not repeat, such as I/O or starting a thread."""


class Diverged(Exception):
    """The code no longer fits the log.

    Workflow code never sees this: the run is blocked instead.
    """


def describe(error: BaseException) -> str:
    """The error's message, short and valid Unicode whatever it holds."""
    try:
        text = (
            "; ".join(map(summarise, error.exceptions))
            if isinstance(error, BaseExceptionGroup)
            else str(error)
        )
    except Exception:
        text = "(its message could not be printed)"
    return storable(text)


def summarise(error: BaseException) -> str:
    return f"{type(error).__name__}: {describe(error)}"


def storable(text: str, most: int = 10_000) -> str:
    return (
        (text if len(text) <= most else text[:most] + "…")
        .encode(errors="backslashreplace")
        .decode()
    )
