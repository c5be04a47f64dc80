"""What is known of a session. `fold` makes it from the log."""

from dataclasses import dataclass, field

from harness.agent.content import characters, weight
from harness.log.events import ApprovalRequested, CompactionStarted, Failure, Input, Replied
from harness.models import Message, ToolCall, ToolResult, Usage
from harness.projection.book import Book
from harness.workspace.manifest import Manifest


@dataclass(slots=True)
class SubTask:
    text: str
    reply: Replied | None = None


@dataclass(slots=True)
class CallState:
    call: ToolCall
    result: ToolResult | None = None
    request: ApprovalRequested | None = None
    is_approved: bool = False
    is_announced: bool = False
    """The `on_approval` hook has ended."""
    subtasks: dict[str, SubTask] | None = None
    merges: bool = False

    @property
    def is_asking(self) -> bool:
        return self.request is not None and not self.is_approved and self.result is None


@dataclass(slots=True)
class TurnState:
    id: str
    is_compaction: bool = False
    reply_to: list[object] | None = None
    allowance: int | None = None
    merge: list[object] | None = None
    is_prompted: bool = False
    has_scratch: bool = False
    """It has changed files that live in one worker's memory."""
    model_calls: int = 0
    usage: Usage = field(default_factory=Usage)
    calls: dict[str, CallState] = field(default_factory=dict)
    """The tool calls of the latest response."""
    answer: str | None = None
    stop: str = "end"
    failure: Failure | None = None
    is_cancelled: bool = False
    steered: list[str] = field(default_factory=list)
    corrections: int = 0
    compaction: CompactionStarted | None = None
    """The one in progress."""
    compactions: int = 0
    """Begun since the latest response."""
    compaction_failure: Failure | None = None

    @property
    def open_calls(self) -> dict[str, CallState]:
        return {id: state for id, state in self.calls.items() if state.result is None}


@dataclass(slots=True)
class Spawn:
    child: str
    text: str
    fork_at: int | None
    allowance: int | None
    files_only: bool


@dataclass(slots=True)
class Cancel:
    child: str


@dataclass(slots=True)
class Report:
    reply_to: list[object]
    reply: Replied


@dataclass(slots=True)
class Unmirrored:
    prompt: Message
    responses: list[str] = field(default_factory=list)
    """As they came from the provider, like the `asides`."""
    asides: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Mirror:
    """What it takes to bring another harness's program to where the session is."""

    saved: list[str] = field(default_factory=list)
    turns: list[Unmirrored] = field(default_factory=list)
    skipped: set[str] = field(default_factory=set)
    asides: int = 0


@dataclass(slots=True)
class SessionState:
    messages: list[Message] = field(default_factory=list)
    queued: dict[str, Input] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    """Queued turns that are to end without starting, and why."""
    turn: TurnState | None = None
    errands: dict[str, Spawn | Cancel | Report] = field(default_factory=dict)
    """What is owed to other runs."""
    keeps_all: bool = False
    """For a reader who wants the whole conversation: nothing is compacted or taken back."""
    depth: int = 0
    model_calls: int = 0
    summaries: int = 0
    usage: Usage = field(default_factory=Usage)
    subtask_usage: Usage = field(default_factory=Usage)
    characters: int = 0
    weight: int = 0
    uncounted_tokens: int = 0
    """How far the provider's count of the latest request was above the estimate from characters."""
    recent: dict[str, int] = field(default_factory=dict)
    """When each of the last few turns with a stream ended."""

    mirror: Mirror = field(default_factory=Mirror)
    files: Manifest = field(default_factory=Manifest)
    book: Book = field(default_factory=Book)

    @property
    def next_model_call(self) -> str:
        return f"model:{self.model_calls + 1}"

    @property
    def tokens(self) -> int:
        """An estimate for the next request."""
        return self.characters // 4 + self.uncounted_tokens

    def ready(self, now: int) -> list[Input]:
        """The queued messages whose time has come, in order."""
        return [
            each
            for each in self.queued.values()
            if each.not_before <= now and each.turn not in self.refused
        ]

    def requests(self) -> list[ApprovalRequested]:
        calls = self.turn.calls.values() if self.turn and not self.turn.is_cancelled else ()
        return [each.request for each in calls if each.is_asking and each.request]

    def transcript(self) -> list[Message]:
        """The messages, with a stand-in result for each tool call that is still open."""
        if self.turn is None or not self.turn.open_calls:
            return list(self.messages)
        calls = self.turn.calls.values()
        results = (
            each.result or ToolResult(each.call.id, "It has no result yet.", True) for each in calls
        )
        return [*self.messages, Message("tool", tuple(results))]

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self.characters += characters(message)
        self.weight += weight(message)

    def rewrite(self, messages: list[Message]) -> None:
        if self.keeps_all:
            return
        self.messages, self.characters, self.weight, self.uncounted_tokens = [], 0, 0, 0
        for message in messages:
            self.add(message)
