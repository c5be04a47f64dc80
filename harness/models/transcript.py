"""Our transcript, reduced to one that every provider accepts.

The stored transcript is never changed.

The result depends on earlier messages only, so a session that grows keeps its prefix: prompt caches
and thinking signatures both rely on that.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json

from harness.models.messages import Message, Opaque, Part, Text, ToolCall, ToolResult

Json: TypeAlias = dict[str, Any]

# These two keys are part of the stored format.
_FIELDS = "fields_of_next_part"
_FRESH_START = "earlier_blocks_refused"

_INTERRUPTED = Text("[The last turn was interrupted by a cancellation before it was complete.]")
"""On the user's side: a model imitates what it finds in its own messages."""

_PORTABLE_ID = re.compile("[A-Za-z0-9_-]{1,40}")
"""Anthropic limits the characters, and Chat Completions the length."""
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Piece:
    part: Part
    fields: Mapping[str, Any] | None = None
    """What else this model's own text or call came with, such as an item id or a signature."""


@dataclass(frozen=True, slots=True)
class Entry:
    """Roles alternate, and no entry is empty. Tool results come first in a user's entry."""

    role: Literal["user", "assistant"]
    pieces: list[Piece] = field(default_factory=list)


def with_fields(
    model: str, part: Text | ToolCall, fields: Mapping[str, Any], *, always: bool = False
) -> list[Part]:
    """The parts that store a text or a call together with the fields that our schema has no place
    for.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    return [Opaque(model, {_FIELDS: given}), part] if given or always else [part]


def without_calls(parts: Sequence[Part]) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        if not isinstance(part, ToolCall):
            kept.append(part)
        elif kept and isinstance(kept[-1], Opaque) and _FIELDS in kept[-1].data:
            kept.pop()
    return kept


def fresh_start(model: str) -> Opaque:
    """Marks a response that was made without the model's earlier opaque parts, which are left out
    from then on.
    """
    return Opaque(model, {_FRESH_START: True})


def is_portable_id(id: str) -> bool:
    return _PORTABLE_ID.fullmatch(id) is not None


def valid_unicode(value: Any) -> Any:
    """JSON data that UTF-8 can encode.

    Halves of a surrogate pair are joined, and a lone one becomes U+FFFD.
    """
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return value
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return {valid_unicode(key): valid_unicode(item) for key, item in value.items()}
    return [valid_unicode(item) for item in value] if isinstance(value, list | tuple) else value


def clean(text: str) -> str:
    return str(valid_unicode(text.replace("\0", "\ufffd")))


def prepare(
    messages: Sequence[Message],
    model: str,
    *,
    has_tools: bool,
    is_reasoning: Callable[[Mapping[str, Any]], bool],
    holds_images: Callable[[ToolResult], bool],
) -> list[Entry]:
    marker = fresh_start(model)
    start = max(
        (index for index, message in enumerate(messages) if marker in message.parts), default=0
    )
    entries: list[Entry] = []
    taken: set[str] = set()
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        # Some providers refuse tool calls in a request that defines no tools. A call told in words
        # no longer fits the reasoning that led to it.
        is_intact = index >= start and (has_tools or not message.tool_calls)
        pieces: list[Piece] = []
        moved: list[Part] = []
        for piece in _pieces(message, model if is_intact else None):
            part = piece.part
            if isinstance(part, ToolCall):
                unanswered.append(_usable_id(part.id, piece.fields is not None, taken))
                part = ToolCall(
                    unanswered[-1], _usable_name(part.name), _json_object(part.arguments)
                )
            elif isinstance(part, ToolResult):
                blank = "(see the images)" if part.images else "(no output)"
                content = clean(part.content) if part.content.strip() else blank
                part = replace(part, call_id=unanswered.pop(0), content=content)
                if part.images and not (has_tools and holds_images(part)):
                    moved += (Text(f"[Images from call {part.call_id}:]"), *part.images)
                    part = replace(part, images=())
            pieces.append(replace(piece, part=part if has_tools else _in_words(part)))
        # Nothing may come between the results.
        pieces += map(Piece, moved)
        # Reasoning that led to nothing, as when the tokens ran out, is refused.
        while pieces and isinstance(last := pieces[-1].part, Opaque) and is_reasoning(last.data):
            pieces.pop()
        if not pieces and message.role == "user":
            pieces.append(Piece(Text("(empty message)")))
        if index and messages[index - 1].interrupted and message.role != "assistant":
            pieces.insert(len(pieces) if message.role == "tool" else 0, Piece(_INTERRUPTED))
        role: Literal["user", "assistant"] = "assistant" if message.role == "assistant" else "user"
        if entries and entries[-1].role == role:
            entries[-1].pieces.extend(pieces)
        elif pieces:
            entries.append(Entry(role, pieces))
    return entries


def _pieces(message: Message, model: str | None) -> Iterator[Piece]:
    """The parts but for blank text and other models' opaque parts, each with its fields."""
    fields = None
    for part in message.parts:
        if isinstance(part, Opaque):
            if part.model == model and _FIELDS in part.data:
                fields = part.data[_FIELDS]
            elif part.model == model and _FRESH_START not in part.data:
                yield Piece(part)
            continue
        if not isinstance(part, Text):
            yield Piece(part, fields)
        elif part.text.strip():
            yield Piece(Text(clean(part.text)), fields)
        fields = None


def _usable_id(id: str, is_own: bool, taken: set[str]) -> str:
    if not id or id in taken or not (is_own or is_portable_id(id)):
        # Nine letters and digits, which even the strictest compatible servers take.
        made = (
            hashlib.sha256(b"%d" % number).hexdigest()[:9] for number in itertools.count(len(taken))
        )
        id = next(each for each in made if each not in taken)
    taken.add(id)
    return id


def _usable_name(name: str) -> str:
    """A model can invent a name that its own provider refuses to read back."""
    return re.sub("[^A-Za-z0-9_-]", "_", name)[:64] or "unnamed"


def _json_object(arguments: str) -> str:
    text = clean(arguments) if arguments.strip() else "{}"
    try:
        # This parser, unlike the standard one, refuses lone surrogates and nesting deep enough to
        # overflow an encoder.
        parsed = from_json(text)
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        parsed = None
    return text if isinstance(parsed, dict) else json.dumps({"invalid_arguments": text})


def _in_words(part: Part) -> Part:
    if isinstance(part, ToolCall):
        return Text(f"[Call {part.id} to the tool {part.name}: {part.arguments}]")
    if isinstance(part, ToolResult):
        return Text(
            f"[{'Error' if part.is_error else 'Result'} of call {part.call_id}: {part.content}]"
        )
    return part
