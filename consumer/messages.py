"""A record as Kafka delivers it, and the message that is decoded from it."""

import time
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

import msgspec

type Header = tuple[str, bytes | None]


class KafkaRecord(NamedTuple):
    """The fields of kafka-python's `ConsumerRecord` that the consumer reads."""

    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list[Header]
    leader_epoch: int = -1


class ErrorCode(StrEnum):
    """The values of a dead letter's `x-dlq-error-code` header."""

    NULL_VALUE = "null-value"
    TOO_LARGE = "too-large"
    INVALID_JSON = "invalid-json"
    NOT_AN_OBJECT = "not-an-object"
    INVALID_USER_ID = "invalid-user-id"
    INVALID_TIME = "invalid-time"
    UNEXPECTED_ERROR = "unexpected-error"


class ProcessingError(NamedTuple):
    """Why a message is a dead letter."""

    code: str  # An `ErrorCode`, unless it was read from a dead letter that another version wrote.
    reason: str


class SignInMessage(msgspec.Struct, kw_only=True, gc=False):
    """A decoded record. A field that is absent or invalid in the record is None."""

    record: KafkaRecord
    id: str
    event_type: str | None
    is_sign_in: bool
    user_id: str | None
    anonymous_id: str | None
    signed_in_at: datetime | None
    session_id: str | None
    sign_in_method: str | None
    correlation_id: str
    traceparent: str | None
    tracestate: str | None
    warnings: list[str] = []
    error: ProcessingError | None = None
    skip_reason: str | None = None  # Set if the event is of another type, or has no `anonymous_id`.
    attempt_count: int = 0
    read_at_monotonic: float = msgspec.field(default_factory=time.monotonic)

    @property
    def record_size(self) -> int:
        header_size = sum(len(name) + len(value or b"") for name, value in self.record.headers)
        return len(self.record.key or b"") + len(self.record.value or b"") + header_size
