"""Decodes a Kafka record into a `SignInMessage`."""

import hashlib
import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from consumer.envelopes import Envelope, normalize_field_name, unwrap_envelope
from consumer.messages import ErrorCode, KafkaRecord, ProcessingError, SignInMessage
from runtime.escaping import escape_unprintable
from runtime.telemetry.tracing import parse_traceparent, parse_tracestate
from sessions.guids import NIL_GUID, normalize_guid, parse_guid

MAX_ID_LENGTH = 200
MAX_LOG_LABEL_LENGTH = 50
MAX_EVENT_TYPE_LENGTH = 200
MAX_FIELD_LIST_LENGTH = 300
MAX_CLOCK_SKEW = timedelta(minutes=1)

_SUPPORTED_VERSIONS = ("1", "1.0")
_SIGN_IN_METHODS = {"sms", "password", "pincode"}
# The year 0001 is .NET's unset value.
_TIMESTAMP_PATTERN = re.compile(
    r"(?!0001)\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d(?::?\d\d)?)?", re.ASCII
)
_UNINFORMATIVE_TYPE_PATTERN = re.compile(r"-?\d+(\.\d+)?|com\.dapr\.event\.sent")
_NON_LETTER_PATTERN = re.compile("[^a-z]")


def decode_record(record: KafkaRecord) -> SignInMessage:
    """Never raises. A sign-in that cannot be applied gives a message with `error` or `skip_reason` set."""
    envelope = unwrap_envelope(record)
    declared_id = envelope.find_metadata("MessageId", _parse_identifier)
    message_id = declared_id or _derive_message_id(record)
    event_type = envelope.find_metadata("EventType", _parse_event_type)
    timestamp = envelope.find_metadata("CreatedAt", _parse_timestamp)
    traceparent = envelope.find_metadata("traceparent", parse_traceparent)
    message = SignInMessage(
        record=record,
        id=message_id,
        event_type=escape_unprintable(event_type, MAX_EVENT_TYPE_LENGTH) if event_type else None,
        is_sign_in=event_type is None or "signedin" in _NON_LETTER_PATTERN.sub("", event_type.lower()),
        user_id=parse_guid(envelope.payload.get("userid")),
        anonymous_id=parse_guid(envelope.payload.get("anonymousid")),
        signed_in_at=timestamp if timestamp is None or timestamp.tzinfo else timestamp.replace(tzinfo=UTC),
        session_id=_parse_identifier(envelope.payload.get("sessionid")),
        sign_in_method=_parse_log_label(envelope.payload.get("signinmethod")),
        correlation_id=envelope.find_metadata("CorrelationId", _parse_identifier) or message_id,
        traceparent=traceparent,
        tracestate=envelope.find_metadata("tracestate", parse_tracestate) if traceparent else None,
    )
    if not message.is_sign_in:
        message.skip_reason = f"the event type {message.event_type} is not a sign-in"
        return message
    message.error = envelope.error or _validate_required_fields(message)
    if message.error:
        return message
    if not message.anonymous_id:
        message.skip_reason = _describe_missing_anonymous_id(envelope)
    message.warnings = _list_contract_warnings(envelope, message, timestamp, has_declared_id=bool(declared_id))
    return message


def _derive_message_id(record: KafkaRecord) -> str:
    return "sha256:" + hashlib.sha256(record.value or b"").hexdigest()


def _validate_required_fields(message: SignInMessage) -> ProcessingError | None:
    if not message.user_id:
        return ProcessingError(code=ErrorCode.INVALID_USER_ID, reason="UserId is missing, nil or not a Guid")
    if not message.signed_in_at:
        reason = "neither CreatedAt nor OccurredAt is a time such as 2027-01-04T10:15:30Z"
        return ProcessingError(code=ErrorCode.INVALID_TIME, reason=reason)
    return None


def _describe_missing_anonymous_id(envelope: Envelope) -> str:
    """The field names show whether the producer sends the id under another name. Values are not included."""
    if "anonymousid" in envelope.payload:
        return "AnonymousId is nil or not a Guid"
    field_names = escape_unprintable(", ".join(envelope.payload), MAX_FIELD_LIST_LENGTH)
    return f"AnonymousId is absent; the fields are {field_names}"


def _list_contract_warnings(
    envelope: Envelope, message: SignInMessage, timestamp: datetime | None, *, has_declared_id: bool
) -> list[str]:
    warnings = []
    if not has_declared_id:
        warnings.append("no usable MessageId: derived one from the value")
    version = envelope.find_metadata("Version", _coerce_to_text)
    if version and version.strip() not in _SUPPORTED_VERSIONS:
        warnings.append(f"Version is {_parse_log_label(version)}, not 1")
    if message.sign_in_method and not _is_known_sign_in_method(message.sign_in_method):
        warnings.append("SignInMethod is unknown")
    if timestamp and not timestamp.tzinfo:
        warnings.append("the sign-in time has no UTC offset: read it as UTC")
    if message.signed_in_at and message.signed_in_at > datetime.now(UTC) + MAX_CLOCK_SKEW:
        warnings.append("the sign-in time is over a minute in the future")
    return warnings


@lru_cache
def _is_known_sign_in_method(sign_in_method: str) -> bool:
    return normalize_field_name(sign_in_method) in _SIGN_IN_METHODS


def _parse_event_type(value: object) -> str | None:
    """An enum's number and Dapr's default type say nothing about the event, so they count as absent."""
    items = value if isinstance(value, list) else [value]  # Some buses list every type that a message implements.
    names = (_coerce_to_text(item).strip() for item in items if item)
    return " ".join(name for name in names if not _UNINFORMATIVE_TYPE_PATTERN.fullmatch(name)).strip() or None


def _parse_identifier(value: object) -> str | None:
    """Accept a Guid other than nil, or any printable text of up to `MAX_ID_LENGTH` characters."""
    if not isinstance(value, str):
        return None
    if guid := normalize_guid(value):
        return None if guid == NIL_GUID else guid
    is_valid = len(value) <= MAX_ID_LENGTH and value.isprintable() and not value.isspace()
    return value if is_valid else None


def _coerce_to_text(value: object) -> str:
    return value if isinstance(value, str) else type(value).__name__


def _parse_log_label(value: object) -> str | None:
    return None if value is None else escape_unprintable(_coerce_to_text(value).strip(), MAX_LOG_LABEL_LENGTH)


def _parse_timestamp(value: object) -> datetime | None:
    """Return the time in UTC, or a naive time if `value` has no offset."""
    text = value.upper() if isinstance(value, str) else ""
    if not _TIMESTAMP_PATTERN.fullmatch(text):
        return None
    try:
        timestamp = datetime.fromisoformat(text)
        return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp
    except ValueError, OverflowError:
        return None
