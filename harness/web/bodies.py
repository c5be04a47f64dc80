"""What the chat routes take. Their OpenAPI description is made from these."""

from typing import Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, JsonValue, RootModel
from pydantic.alias_generators import to_camel


class _Fields(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class Send(_Fields):
    session_id: str | None = None
    text: str
    kind: Literal["prompt", "steer", "reject"] = "prompt"
    key: str | None = Field(
        None, description="An idempotency key. The header Idempotency-Key does the same."
    )
    images: list[Base64Bytes] = []


class _Query(BaseModel):
    """Senders of webhooks add parameters of their own."""

    model_config = ConfigDict(alias_generator=to_camel)


class About(_Query):
    session_id: str


class Resume(About):
    cursor: str | None = Field(
        None, description="The id of the last event. The header Last-Event-ID overrides it."
    )


class Answer(_Fields):
    session_id: str
    call_id: str
    text: str = Field("", description="The reason for a denial, or the answer to a question.")


class Cancel(_Fields):
    session_id: str
    queued: bool = False


class Fork(_Fields):
    session_id: str
    at: int | None = None


class Signal(_Query):
    run_id: str
    name: str
    key: str | None = None


class Payload(RootModel[JsonValue]):
    """The signal's value."""
