"""The errors of calls, runs and turns, and how any error is put into words and logged.

Storage and bad input raise the errors of `world`.
"""

import logging
import traceback
from contextvars import ContextVar

from world import Conflict, Corrupt, Invalid

logger = logging.getLogger("durable_world")

RUN_ID: ContextVar[str | None] = ContextVar("durable_world.run_id", default=None)
"""The run that this task works on. Every log record carries it as `run_id`."""


def _add_run_id(record: logging.LogRecord) -> bool:
    record.run_id = RUN_ID.get()
    return True


logger.addFilter(_add_run_id)


class PossiblyRan(Exception):
    """A call started and no result was stored, so its effect may or may not have happened.

    The call is not run again. A step or tool that cannot tell whether its own effect happened may
    raise this itself.
    """

    _call: str | None = None


class StepFailed(Exception):
    """A step raised an error, and has no retries left.

    Only the error's class name and message are kept, so that a replay sees the same.

    Attributes:
        step: The name of the step.
        type: The class name of the error that the step raised.
        message: The message of that error.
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
    """A workflow raised an error, or was cancelled.

    Attributes:
        run_id: The id of the run.
        type: The class name of the error, or `Cancelled`.
        message: The message of the error.
    """

    _call: str | None = None

    def __init__(self, run_id: str, type: str, message: str) -> None:
        super().__init__(run_id, type, message)
        self.run_id = run_id
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"The run {self.run_id!r} failed: {self.type}: {self.message}"


class TurnFailed(RunFailed):
    """A turn ended without a reply. The session still takes further messages."""

    partial = ""
    """What the model had said when the turn was cancelled."""

    def __str__(self) -> str:
        return f"The turn failed in session {self.run_id!r}: {self.message}"


class Refused(Exception):
    """Raised by an entity's `decide` function to refuse a command.

    The caller gets the same subclass, with its arguments and fields.
    """


class CommandFailed(RunFailed):
    """An entity's `decide` or `evolve` raised an error other than `Refused`. No event was added."""

    def __str__(self) -> str:
        return f"A command to {self.run_id!r} failed: {self.type}: {self.message}"


class UnknownEvent(Corrupt):
    """The code cannot read or fold one of an entity's stored events.

    The entity is blocked until a worker has code that can.
    """


class Busy(Conflict):
    """A message with `when_busy="reject"` met a turn that was open. Nothing was sent."""


class Unencodable(Invalid):
    """A value cannot be stored: its type is not supported, or it is too large or too deep."""


class NotReplayable(RuntimeError):
    """Workflow code did something that a replay could not repeat, such as I/O."""


class Diverged(Exception):
    """The code no longer fits the run's log. Workflow code never sees this: the run is blocked."""


def describe(error: BaseException) -> str:
    """Return the error's message, short and valid Unicode whatever it holds."""
    if isinstance(error, BaseExceptionGroup):
        return storable("; ".join(map(summarise, error.exceptions)))
    try:
        return storable(str(error))
    except Exception:
        return "(its message could not be printed)"


def summarise(error: BaseException) -> str:
    """Return the error's class name and message."""
    return f"{type(error).__name__}: {describe(error)}"


def frames(error: BaseException) -> str:
    """Return the innermost frames of the error's traceback, for whoever reads the log."""
    return storable("".join(traceback.format_tb(error.__traceback__, limit=-6)))


def storable(text: str, most: int = 10_000) -> str:
    """Return the text cut to `most` characters, with anything that is not Unicode escaped."""
    if len(text) > most:
        text = text[:most] + "…"
    return text.encode(errors="backslashreplace").decode()
