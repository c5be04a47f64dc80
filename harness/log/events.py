"""Every kind of event, stored as `[type, {fields}]` in an envelope.

Times are milliseconds since the epoch.

These names and fields are the stored format. A new field needs a default; none is ever renamed or
removed. An inbox message is an event too, which a worker moves into the log.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from harness.log.codec import Packed


@dataclass
class Record:
    type: ClassVar[str]
    is_sparse: ClassVar[bool] = False
    """Fields at their defaults are not stored."""
    at: int = field(default=0, kw_only=True)
    """When the worker recorded it; it never goes back within a log.

    In the inbox: when it was sent.
    """


# Any run


@dataclass
class Started(Record):
    type = "started"
    is_sparse = True
    seed: str
    """The root of the run's idempotency keys and random values.

    Unlike the uid, it survives a move between Worlds.
    """
    context: Packed
    arguments: Packed = None
    """A workflow's `[args, kwargs]`."""
    reply_to: list[Any] | None = None
    """For a child workflow: its owner's id and creation time, and the token that the owner waits
    on.
    """
    depth: int = 0
    """How many owners are above it."""
    files_only: bool = False
    """For a fork of a session: it inherits the files, and not the conversation."""


@dataclass
class Claimed(Record):
    """The first event under each lease."""

    type = "claimed"
    worker: str
    takeover: bool
    """The previous holder did not release the run."""


@dataclass
class Parked(Record):
    type = "parked"
    until: int | None
    signals: list[str]


@dataclass
class HandedBack(Record):
    """The worker shut down with work left."""

    type = "handed_back"


@dataclass
class Blocked(Record):
    type = "blocked"
    reason: str


@dataclass
class CancelRequested(Record):
    type = "cancel_requested"
    is_sparse = True
    turn: str | None = None
    """In a session, None means every turn that is open."""
    unless_started: bool = False


@dataclass
class ForkPoint(Record):
    """Never stored. A reader puts it between a parent's events and its fork's."""

    type = "fork_point"


@dataclass
class Snapshot(Record):
    """A cache of the fold of all earlier events. A reader with another version passes over it."""

    type = "snapshot"
    version: str
    seed: str
    context: Packed
    state: Packed
    trace: list[str] | None = None


@dataclass
class Replied(Record):
    """A child workflow, or a turn of a child session, has ended."""

    type = "replied"
    is_sparse = True
    token: str
    status: str
    value: Packed = None
    error: str = ""
    message: str = ""
    usage: dict[str, int] | None = None


@dataclass
class Traced(Record):
    """The trace id, span id and flags, in hex, of the first span of this turn or run."""

    type = "traced"
    ids: list[str]


@dataclass
class Delivered(Record):
    """These errands to other runs are done."""

    type = "delivered"
    keys: list[str]


@dataclass
class Note(Record):
    """Accompanies a change of the run's record that no other event does."""

    type = "note"
    text: str


@dataclass
class Moved(Record):
    """The run left one World for another. It ends the retired log, and is in the copy's too."""

    type = "moved"
    to: str
    ticket: str
    """Names the one copy that may be made live."""
    due: int | None


# Calls


@dataclass
class Intent(Record):
    type = "intent"
    call: str
    kind: str
    """`step`, `model` or `tool`."""
    name: str
    replay: str
    attempt: int
    arguments: Packed = None
    """A step's, on its first attempt.

    A tool's are in the model's response, but for its defaults.
    """


@dataclass
class Outcome(Record):
    call: str


@dataclass
class Result(Outcome):
    type = "result"
    value: Packed


@dataclass
class Failure(Outcome):
    type = "failure"
    error: str
    message: str
    retry_at: int | None = None
    """When the next attempt is due. None makes the failure final."""
    traceback: str = ""


@dataclass
class Uncertain(Outcome):
    type = "possibly_ran"
    reason: str


@dataclass
class Abandoned(Outcome):
    """The code stopped waiting for a call that had started. It possibly ran."""

    type = "abandoned"


@dataclass
class Verified(Record):
    """What `verify` said of a call that possibly ran: `ran`, `not_run` or `unknown`."""

    type = "verified"
    call: str
    verdict: str


# Workflows


@dataclass
class Signal(Record):
    type = "signal"
    name: str
    value: Packed


@dataclass
class Checked(Record):
    """What became of an argument, a signal or a result when it was first validated or completed."""

    type = "checked"
    is_sparse = True
    input: str
    is_changed: bool = False
    value: Packed = None
    """What the code was handed, if that differs from what was stored."""
    error: str = ""
    """Why a signal was passed over."""


@dataclass
class TimerFired(Record):
    type = "timer"
    due: int


@dataclass
class Patched(Record):
    type = "patched"
    name: str


@dataclass
class Finished(Record):
    type = "finished"
    status: str
    value: Packed = None
    error: str = ""
    message: str = ""
    traceback: str = ""
    call: str | None = None
    """The call whose failure the workflow died of."""


@dataclass
class Retried(Record):
    """The code goes on as if its log had ended at the seq `after`, and the call starts afresh."""

    type = "retried"
    call: str | None
    after: int


# Entities and projections


@dataclass
class Command(Record):
    type = "command"
    is_sparse = True
    key: str
    value: Packed
    expected_seq: int | None = None
    reply_to: list[Any] | None = None


@dataclass
class Decided(Record):
    type = "decided"
    is_sparse = True
    key: str
    seq: int
    """How many domain events the entity has, these included."""
    events: list[Any] | None = None
    """Each a name, a version and fields."""
    error: str = ""
    message: str = ""
    details: Packed = None
    """The arguments and fields of a refusal."""


@dataclass
class Projected(Record):
    type = "projected"
    name: str
    count: int
    seq: int


@dataclass
class ProjectionFailed(Record):
    type = "projection_failed"
    name: str
    error: str
    retry_at: int


@dataclass
class Reproject(Record):
    type = "reproject"
    name: str


# Schedules


@dataclass
class Scheduled(Record):
    type = "scheduled"
    cron: str
    timezone: str


@dataclass
class Ticked(Record):
    type = "ticked"
    tick: int


# Sessions


@dataclass
class Input(Record):
    type = "input"
    is_sparse = True
    turn: str
    text: Packed
    """None asks for a compaction, or for the `merge`."""
    images: list[list[str]] | None = None
    """Each a media type and base64."""
    when_busy: str = "queue"
    not_before: int = 0
    reply_to: list[Any] | None = None
    allowance: int | None = None
    """This turn's share of its tree's token budget."""
    merge: list[Any] | None = None
    """The id of a fork, and the seq as of which its files are taken."""


@dataclass
class Seeded(Record):
    """The workspace's first files. Later changes are in the results of the calls that made them."""

    type = "seeded"
    files: Packed


@dataclass
class Applied(Record):
    """The files as of this seq were written back to the folder that seeded them."""

    type = "applied"
    seq: int


@dataclass
class Told(Record):
    """Something that the model must know before its next call."""

    type = "told"
    text: str


@dataclass
class Steered(Record):
    """A queued message joins the running turn."""

    type = "steered"
    turn: str
    into: str


@dataclass
class Corrected(Record):
    """The final text did not fit the agent's output type, and the model is told so."""

    type = "corrected"
    text: Packed


@dataclass
class ApprovalRequested(Record):
    type = "approval_requested"
    is_sparse = True
    call: str
    id: str
    """What an answer names. It is bound to the run, the call and the arguments."""
    tool: str
    arguments: Packed
    expires_at: int | None
    is_question: bool
    pinned: dict[str, Any] | None = None
    """The arguments that the model's text alone does not fix, in the form that is rebuilt."""
    replaces: str | None = None
    """An approved request for the same call, whose arguments the tool would no longer run with."""


@dataclass
class Answered(Record):
    type = "answered"
    id: str
    verdict: str
    """`approved`, `denied`, `expired` or, for a question, `answered`."""
    by: str | None
    text: Packed


@dataclass
class Delegated(Record):
    """A tool call is handed to sub-tasks, and ends when all have replied."""

    type = "delegated"
    call: str
    tasks: Packed
    """The text of each, by the id of its session."""
    fork_at: int | None
    allowance: int | None
    files_only: bool = False
    merge: bool = False
    """Their files are merged back before the call ends."""


@dataclass
class CompactionStarted(Record):
    """The result of the model call `call` will replace the first `cut` messages, given in `room`
    characters.
    """

    type = "compaction_started"
    call: str
    cut: int
    room: int


@dataclass
class TurnStarted(Record):
    type = "turn_started"
    turn: str


@dataclass
class Prompted(Record):
    """The turn is given to another harness's program."""

    type = "prompted"


@dataclass
class Continued(Record):
    """The program asks the model again, after what looked like its final reply."""

    type = "continued"


@dataclass
class Mirrored(Record):
    """What the program's own session has gained is stored, as the content with this hash."""

    type = "mirrored"
    sha: str
    places: Packed
    skipped: Packed
    """The calls for which that holds a stand-in, and the log the outcome."""


@dataclass
class TurnEnded(Record):
    type = "turn_ended"
    is_sparse = True
    turn: str
    status: str
    chunks: int
    """The length of the turn's stream, all of it stored before this event."""
    error: str = ""
    message: str = ""
    usage: dict[str, int] | None = None
    partial: Packed = None
    """What the model had said when it was cancelled."""
    seq: int = 0
    """Its own, if the turn owes a reply."""
