"""What the agent loop asks of a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from harness.models.messages import Message, Part, Usage

Stop: TypeAlias = Literal["end", "length", "refusal", "incomplete"]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: Mapping[str, Any]
    """A JSON Schema of an object."""


@dataclass(frozen=True, slots=True)
class ModelRequest:
    instructions: str
    messages: Sequence[Message]
    """Starts with a user message.

    User messages can be adjacent, and an assistant message can be empty.
    """
    tools: Sequence[ToolSpec] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The agent's `model_settings`: fields for the provider's request, in the provider's own words.
    """
    purpose: Literal["reply", "summary"] = "reply"
    """A `summary` request is a compaction's. It has one user message and no tools."""


@dataclass(frozen=True, slots=True)
class ModelResponse:
    parts: tuple[Part, ...]
    usage: Usage = field(default_factory=Usage)
    stop: Stop = "end"
    """Only `end` means that the reply is complete, be it an answer or calls of tools.

    `length` means that the model ran out of tokens, and `refusal` that it declined. With any other
    value the engine discards the reply and fails the turn.
    """
    stop_detail: str = ""
    """The provider's own word for why an `incomplete` reply stopped, for the error message."""


class ModelError(Exception):
    """A model call failed. The message is the provider's own, and never holds a key."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        rejected: bool = False,
        too_long: bool = False,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        """The same request may succeed later: a rate limit, a server's error, a cut stream."""
        self.retry_after = retry_after
        """Seconds that the provider asked us to wait."""
        self.rejected = rejected or too_long
        """The provider refused what the request holds, so sending that again can only fail again.
        """
        self.too_long = too_long
        """It refused because the request overflows the model's context.

        The engine compacts and tries again.
        """


@runtime_checkable
class Model(Protocol):
    @property
    def name(self) -> str:
        """For the log, such as `anthropic/NAME`."""

    async def respond(self, request: ModelRequest, on_text: Callable[[str], None]) -> ModelResponse:
        """Make one attempt, passing each piece of the reply's text to `on_text` as it comes.

        Do not retry: raise `ModelError`, and the engine backs off durably. Any other exception
        fails the turn.
        """
