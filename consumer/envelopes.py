"""Normalizes the envelopes that .NET messaging libraries write into dictionaries with uniform field names."""

import json
from base64 import b64decode
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from consumer.messages import ErrorCode, KafkaRecord, ProcessingError
from runtime.escaping import escape_unprintable

type Fields = dict[str, Any]

MAX_VALUE_BYTES = 4 << 20
MAX_CACHED_NAME_LENGTH = 63
MAX_CACHED_NAME_COUNT = 1024
SCHEMA_REGISTRY_MAGIC_BYTE = b"\0"
SCHEMA_REGISTRY_PREFIX_LENGTH = 5
MAX_WRAPPER_DEPTH = 4

# All names below are normalized. `data_base64` is the binary form of `data` in CloudEvents.
_BASE64_WRAPPER = "database64"
_PAYLOAD_WRAPPERS = ("payload", "data", "message", "record", _BASE64_WRAPPER)
# The header `id` is stored under this name, which no field can have. In a body, `id` can be the user's.
_ID_HEADER = "header-id"
# The names of each metadata field, in order of precedence.
_METADATA_NAMES = {
    "MessageId": ("messageid", "ceid", "xmessageid", "capmsgid", _ID_HEADER),
    "EventType": ("eventtype", "cetype", "messagetype", "xmessagetype", "capmsgtype"),
    "CreatedAt": ("createdat", "cetime", "occurredat"),
    "Version": ("version",),
    "CorrelationId": ("correlationid",),
    "traceparent": ("traceparent",),
    "tracestate": ("tracestate",),
}

# Unlike stricter parsers, this one accepts lone surrogates, control characters and numbers of any size. They must not
# fail an event when they occur in a field that the consumer does not read.
_json_decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
# Unlike `lru_cache`, this retains no long name, and a lookup is twice as fast.
_normalized_names: dict[str, str] = {}


class Envelope(msgspec.Struct, kw_only=True, gc=False):
    payload: Fields = {}
    metadata_sources: list[Fields] = []
    error: ProcessingError | None = None

    def find_metadata[T](self, field: str, parse_value: Callable[[object], T | None]) -> T | None:
        """Return the first value, under any name of `field`, that `parse_value` accepts."""
        for name in _METADATA_NAMES[field]:
            for fields in self.metadata_sources:
                if name in fields and (value := parse_value(fields[name])):
                    return value
        return None


def unwrap_envelope(record: KafkaRecord) -> Envelope:
    """Separate the payload from the metadata. If the value is not a JSON object, only the headers remain."""
    envelope = Envelope()
    body = _parse_body(record.value)
    if isinstance(body, ProcessingError):
        envelope.error = body
    else:
        _add_layer(envelope, body, depth=0)
    if record.headers:
        headers = _normalize_fields(
            (name, value.decode(errors="surrogateescape")) for name, value in record.headers if value
        )
        if "id" in headers:
            headers[_ID_HEADER] = headers["id"]
        envelope.metadata_sources.append(headers)
    return envelope


def normalize_field_name(name: str) -> str:
    normalized_name = name.lower().replace("_", "").replace("-", "")
    if len(name) <= MAX_CACHED_NAME_LENGTH:
        if len(_normalized_names) >= MAX_CACHED_NAME_COUNT:
            _normalized_names.clear()
        _normalized_names[name] = normalized_name
    return normalized_name


def _add_layer(envelope: Envelope, fields: Fields, depth: int) -> None:
    """Add an object and the objects that it wraps. Outer metadata takes precedence, and so do inner payload fields."""
    envelope.payload = envelope.payload | fields if envelope.payload else fields
    envelope.metadata_sources.append(fields)
    if "metadata" in fields:
        envelope.metadata_sources.append(_parse_nested_object(fields["metadata"]))
    for wrapper in _PAYLOAD_WRAPPERS:
        if wrapper in fields and depth < MAX_WRAPPER_DEPTH:
            wrapped = _decode_base64(fields[wrapper]) if wrapper == _BASE64_WRAPPER else fields[wrapper]
            _add_layer(envelope, _parse_nested_object(wrapped), depth + 1)
    if "specversion" in fields:  # CloudEvents in structured mode has the attributes without the `ce_` prefix.
        envelope.metadata_sources.append({f"ce{name}": value for name, value in fields.items()})


def _parse_body(value: bytes | None) -> Fields | ProcessingError:
    if value is None:
        return ProcessingError(code=ErrorCode.NULL_VALUE, reason="the record has no value")
    if len(value) > MAX_VALUE_BYTES:
        return ProcessingError(
            code=ErrorCode.TOO_LARGE, reason=f"the value has {len(value)} bytes, and the maximum is {MAX_VALUE_BYTES}"
        )
    if value.startswith(SCHEMA_REGISTRY_MAGIC_BYTE):
        value = value[SCHEMA_REGISTRY_PREFIX_LENGTH:]
    try:
        body = _json_decoder.decode(value.removeprefix(BOM_UTF8).decode(errors="surrogateescape"))
    except ValueError as error:
        reason = escape_unprintable(f"the value is not UTF-8 JSON: {error}")
        return ProcessingError(code=ErrorCode.INVALID_JSON, reason=reason)
    except RecursionError:
        return ProcessingError(code=ErrorCode.INVALID_JSON, reason="the JSON is nested too deeply")
    if isinstance(body, str) and body.lstrip().startswith(("{", '"')):  # The JSON was serialized twice.
        return _parse_body(body.encode(errors="replace"))
    if not isinstance(body, dict):
        return ProcessingError(code=ErrorCode.NOT_AN_OBJECT, reason="the value is JSON, but not an object")
    return _normalize_fields(body.items())


def _parse_nested_object(value: object) -> Fields:
    """Accept an object, or an object serialized to a string, as outbox libraries store their payloads."""
    if isinstance(value, dict):
        return _normalize_fields(value.items())
    if isinstance(value, str):
        value = value.encode(errors="replace")
    parsed = _parse_body(value) if isinstance(value, bytes) else None
    return parsed if isinstance(parsed, dict) else {}


def _decode_base64(value: object) -> bytes | None:
    try:
        return b64decode(value) if isinstance(value, str) else None
    except ValueError:
        return None


def _normalize_fields(items: Iterable[tuple[str, Any]]) -> Fields:
    """Null and empty values count as absent."""
    return {_normalized_names.get(name) or normalize_field_name(name): value for name, value in items if value}
