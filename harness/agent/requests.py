"""A request that waits for a person, and the one inbox message that settles it."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from harness.client.messages import inbox_key
from harness.client.views import moment
from harness.host import Host
from harness.kin.labels import own_labels
from harness.log.codec import Packed, digest, unpack
from harness.log.encoding import encode
from harness.log.events import Answered, ApprovalRequested
from harness.log.patience import CLIENT_PATIENCE, patiently
from world import NewMessage, Receipt, Run


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    call_id: str
    """Names this call with these arguments in this session, and nothing else."""
    tool: str
    arguments: Mapping[str, Any]
    """What the call will run with, as JSON data: validated, and with its defaults filled in."""
    session_id: str
    """The session that makes the call, which may be a sub-task."""
    labels: Mapping[str, str]
    requested_at: datetime
    expires_at: datetime | None
    question: str | None
    """Set for `ask_user`, which takes `answer()` instead of `approve()`."""

    @classmethod
    def of(cls, run: Run, record: ApprovalRequested) -> "ApprovalRequest":
        arguments = as_json(record.arguments)
        times = moment(record.at), None if record.expires_at is None else moment(record.expires_at)
        question = arguments["question"] if record.is_question else None
        return cls(
            record.id, record.tool, arguments, run.id, own_labels(run.labels), *times, question
        )


def as_json(arguments: Packed) -> Any:
    """A request's stored arguments as JSON data, in which a date or a decimal is text."""
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(_with_plain_leaves(unpack(arguments)), fallback=repr)


def _with_plain_leaves(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_plain_leaves(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_plain_leaves(item) for item in value]
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    return value


def gist(answer: Answered) -> str:
    """Answers with the same gist agree. An expiry is a denial."""
    return (
        digest(answer.text)
        if answer.verdict == "answered"
        else "yes"
        if answer.verdict == "approved"
        else "no"
    )


async def send_answer(
    host: Host, run: Run, answer: Answered, patience: float = CLIENT_PATIENCE
) -> Receipt:
    """All answers to one request share a key, so the first wins, and its gist is in the receipt."""
    answer.at = host.now()
    message = NewMessage(inbox_key(Answered.type, digest(answer.id)), gist(answer), encode(answer))
    return await patiently(partial(host.world.queue.send, run.uid, message), patience)
