"""Converts a failed record to an outbox message for the dead-letter topic, and back."""

from base64 import b64decode, b64encode
from collections import Counter
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

import msgspec

from consumer.messages import Header, KafkaRecord, ProcessingError
from consumer.settings import DEAD_LETTER_TOPIC
from runtime.escaping import escape_unprintable
from sql.outbox import OutboxMessage

BASE64_HEADER_PREFIX = "x-original-b64-"
MAX_REASON_LENGTH = 1000
MAX_INT64_DIGITS = 19


class _DlqHeader(StrEnum):
    REASON = "x-dlq-reason"
    ERROR_CODE = "x-dlq-error-code"
    TOPIC = "x-source-topic"
    PARTITION = "x-original-partition"
    OFFSET = "x-original-offset"


class FailedRecord(NamedTuple):
    record: KafkaRecord
    error: ProcessingError


def encode_dead_letter(record: KafkaRecord, error: ProcessingError) -> OutboxMessage:
    """Return a message that PostgreSQL accepts, whatever bytes the record contains."""
    headers: dict[str, str] = {
        _DlqHeader.REASON: escape_unprintable(error.reason, MAX_REASON_LENGTH),
        _DlqHeader.ERROR_CODE: error.code,
        _DlqHeader.TOPIC: record.topic,
        _DlqHeader.PARTITION: str(record.partition),
        _DlqHeader.OFFSET: str(record.offset),
    }
    # The outbox stores one value per name. The last header keeps the name, because Kafka clients read the last.
    duplicate_counts: Counter[str] = Counter()
    for header in reversed(record.headers):
        name, text = _encode_header(*header)
        unique_name = name
        while unique_name in headers:
            duplicate_counts[name] += 1
            unique_name = f"x-original-repeat-{duplicate_counts[name]}-{name}"
        headers[unique_name] = text
    return OutboxMessage(
        topic=DEAD_LETTER_TOPIC, key=record.key, payload=record.value or b"", headers_json=msgspec.json.encode(headers)
    )


def decode_dead_letter(key: bytes | None, value: bytes | None, headers: list[Header]) -> FailedRecord:
    """Return the original record and its error. A missing or invalid partition or offset is -1."""
    dlq_headers = dict.fromkeys(_DlqHeader, "")
    original_headers: list[Header] = []
    for name, header_value in headers:
        if name in dlq_headers:
            dlq_headers[_DlqHeader(name)] = escape_unprintable(header_value or b"")
        elif name.startswith(BASE64_HEADER_PREFIX):
            with suppress(ValueError):
                original_headers.append(
                    (name.removeprefix(BASE64_HEADER_PREFIX), b64decode(header_value or b"") or None)
                )
        else:
            original_headers.append((name, header_value))
    record = KafkaRecord(
        topic=dlq_headers[_DlqHeader.TOPIC],
        partition=_parse_int_header(dlq_headers[_DlqHeader.PARTITION]),
        offset=_parse_int_header(dlq_headers[_DlqHeader.OFFSET]),
        key=key,
        value=value,
        headers=original_headers,
    )
    error = ProcessingError(code=dlq_headers[_DlqHeader.ERROR_CODE], reason=dlq_headers[_DlqHeader.REASON])
    return FailedRecord(record=record, error=error)


def _encode_header(name: str, value: bytes | None) -> tuple[str, str]:
    name = escape_unprintable(name)
    if value is not None and (text := value.decode(errors="surrogateescape")).isprintable():
        return name, text
    return BASE64_HEADER_PREFIX + name, b64encode(value or b"").decode()


def _parse_int_header(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) <= MAX_INT64_DIGITS else -1
