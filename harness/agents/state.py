"""What is known of a session. `fold` makes it from the log."""

from dataclasses import dataclass, field
from typing import Any

from harness.agents.content import characters, weight
from harness.agents.queue import TurnQueue
from harness.agents.subtasks import StartChild, StartSubtask, SubTask
from harness.engine.outbox import CancelChild, SendReply
from harness.engine.projections import Checkpoints
from harness.log.codec import Packed
from harness.log.events import ApprovalRequested, CompactionStarted, Failure, HandedOff
from harness.models import Message, ToolCall, ToolResult, Usage
from harness.models.files import files_in
from harness.runs.delivery import Address
from harness.workspace.manifest import Manifest


@dataclass(slots=True)
class InnerCall:
    """A tool call that a program made, and how it ended once it has."""

    tool: str
    arguments: str
    text: str = ""
    is_error: bool = False
    is_json: bool = False
    possibly_ran: bool = False
    edited: str | None = None
    """The arguments that it had after an approver's edits."""


@dataclass(slots=True)
class CallState:
    """One tool call of the latest response, or of a program in it, and how far it has got."""

    call: ToolCall
    result: ToolResult | None = None
    """What the model is told, once the call has ended."""
    request: ApprovalRequested | None = None
    is_approved: bool = False
    approved_by: str | None = None
    edits: str | None = None
    """The JSON of an approver's edits, until they have been checked."""
    is_edited: bool = False
    is_announced: bool = False
    """Whether the `on_approval` hook has ended."""
    subtasks: dict[str, SubTask] | None = None
    """The sub-tasks that the call was handed to, by the ids of their sessions."""
    merges: bool = False
    """Whether their files are merged back before the call ends."""
    is_child_run: bool = False
    """Whether its one sub-task is a workflow or an agent, whose result is the call's own."""
    program: str | None = None
    """For a call that a program made, the id of the call that runs that program.

    It is empty for a call that an adapter made by itself, which joins no transcript.
    """
    inner: list[InnerCall] = field(default_factory=list)
    """For a program, the calls that it has made. Each is among the turn's until it has ended."""
    ended: list[int] = field(default_factory=list)
    """The indexes of those that have ended, in the order of their ending."""

    @property
    def is_asking(self) -> bool:
        return self.request is not None and not self.is_approved and self.result is None


@dataclass(slots=True)
class TurnState:
    """The turn that is running: what it was asked, and what has happened in it so far."""

    id: str
    is_compaction: bool = False
    """Whether it was asked only to summarise the conversation."""
    reply_to: Address | None = None
    """The run that waits for its reply, if one does."""
    allowance: int | None = None
    """Its share of its tree's token budget."""
    merge: list[Any] | None = None
    """If it was asked only to merge a fork's files, what `Input.merge` says."""
    context: Packed = None
    """The context of its message."""
    variables: dict[str, Any] | None = None
    """The carried context variables of its message."""
    responded_at: int = 0
    """When the latest response was recorded."""
    handoff: HandedOff | None = None
    """The handoff that takes effect when the response's calls have ended."""
    has_scratch: bool = False
    """Whether it has changed files that live only in one worker's memory."""
    model_calls: int = 0
    """How many model calls have ended in the whole turn."""
    usage: Usage = field(default_factory=Usage)
    calls: dict[str, CallState] = field(default_factory=dict)
    """The tool calls of the latest response, by their ids in the journal."""
    answer: str | None = None
    """The text of the latest response, if that called no tool."""
    stop: str = "end"
    """The stop reason of the latest response."""
    failure: Failure | None = None
    """Why the latest model call gave no response."""
    is_cancelled: bool = False
    steered: list[str] = field(default_factory=list)
    """The ids of the messages that have joined it."""
    corrections: int = 0
    """How often the model was told that its answer does not fit the output type."""
    compaction: CompactionStarted | None = None
    """The compaction that is in progress."""
    compactions: int = 0
    """How many compactions were begun since the latest response."""
    compaction_failure: Failure | None = None
    refused_summaries: int = 0
    """How many of those compactions asked the model to read more than it takes."""
    before_trial: list[Message] | None = None
    """The messages to go back to, if summarising them does not end the provider's rejections."""
    fallbacks: int = 0
    """How often the turn has gone on to the next model."""
    failed_models: int = 0
    """How often it has done so since the latest response."""

    @property
    def is_paused(self) -> bool:
        """Whether the latest response is the start of a reply, which the model is to continue."""
        return self.stop == "paused"

    @property
    def open_calls(self) -> dict[str, CallState]:
        return {id: state for id, state in self.calls.items() if state.result is None}


@dataclass(slots=True)
class SessionState:
    """A session as of one seq: its conversation, its queue, its running turn and its files."""

    messages: list[Message] = field(default_factory=list)
    queue: TurnQueue = field(default_factory=TurnQueue)
    turn: TurnState | None = None
    outbox: dict[str, StartSubtask | StartChild | CancelChild | SendReply] = field(
        default_factory=dict
    )
    keeps_all: bool = False
    """For a reader who wants the whole conversation: nothing is compacted or taken back."""
    depth: int = 0
    """How many owners are above the session."""
    handed_to: str | None = None
    """The name of the agent that the conversation was last handed to."""
    handed_from: str | None = None
    """The definition of the session in which that happened."""
    model_calls: int = 0
    summaries: int = 0
    was_rejected: bool = False
    """Whether a turn has failed on a rejected request, and no model has answered since."""
    usage: Usage = field(default_factory=Usage)
    subtask_usage: Usage = field(default_factory=Usage)
    characters: int = 0
    """The length of the messages."""
    weight: int = 0
    """About the bytes that the messages take in a snapshot."""
    has_attachments: bool = False
    """Whether any of the messages holds a file."""
    uncounted_tokens: int = 0
    """How far the provider's count of the latest request is above the estimate from characters."""
    recent: dict[str, int] = field(default_factory=dict)
    """When each of the last few turns ended, by the name of its stream."""
    files: Manifest = field(default_factory=Manifest)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    adapter_state: Any = None
    """What the agent's adapter has folded, if it keeps anything. The session never reads it."""

    @property
    def next_model_call(self) -> str:
        return f"model:{self.model_calls + 1}"

    @property
    def tokens(self) -> int:
        """An estimate of the tokens in the next request."""
        return self.characters // 4 + self.uncounted_tokens

    def agent_in_charge(self, definition: str) -> str | None:
        """Return the name of the agent that a session of this definition was handed to, if any."""
        if self.handed_from in (None, definition):
            return self.handed_to
        return None

    def requests(self) -> list[ApprovalRequested]:
        """Return the requests that wait for a person."""
        if self.turn is None or self.turn.is_cancelled:
            return []
        return [
            call.request for call in self.turn.calls.values() if call.is_asking and call.request
        ]

    def transcript(self) -> list[Message]:
        """Return the messages, with a stand-in result for each tool call that is still open."""
        if self.turn is None or all(each.program == "" for each in self.turn.open_calls.values()):
            return list(self.messages)
        results = tuple(
            each.result or ToolResult(each.call.id, "It has no result yet.", True)
            for each in self.turn.calls.values()
            if each.program is None
        )
        return [*self.messages, Message("tool", results)]

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.characters += characters(message)
        self.weight += weight(message)
        self.has_attachments |= bool(files_in([message]))

    def extend_reply(self, rest: Message) -> None:
        """Add the parts that continue a paused reply to its message, which is the last."""
        self.messages[-1] = Message("assistant", self.messages[-1].parts + rest.parts)
        self.characters += characters(rest)
        self.weight += weight(rest)

    def rewrite(self, messages: list[Message]) -> None:
        """Replace the conversation, as a compaction does."""
        if self.keeps_all:
            return
        self.messages = []
        self.characters = self.weight = self.uncounted_tokens = 0
        self.has_attachments = False
        for message in messages:
            self.add(message)
