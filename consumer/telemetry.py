"""The consumer's log entries and metrics."""

import collections
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from consumer.messages import SignInMessage
from runtime.kafka.consumer_adapter import Position
from runtime.telemetry.logs import log_event, write_log_entries
from runtime.telemetry.tracing import get_trace_id, start_spans
from sessions.models import Outcome

CONSUME_DURATION_MS = Histogram(
    "user_activity_signin_consume_duration_ms",
    "Time from reading a sign-in to committing its outcome",
    buckets=(5, 10, 25, 50, 100, 250, 500, 1000, 5000, 30_000),
)
OUTCOMES = Counter("user_activity_signin_outcomes", "Sign-ins by committed outcome", ["outcome"])
RETRIES = Counter("user_activity_signin_retries", "Attempts repeated after a failure")
OFFSET_RESETS = Counter("user_activity_signin_offset_resets", "Times that Kafka no longer had the consumer's offset")
REWINDS = Counter("user_activity_signin_rewinds", "Partitions read again because the database had lost commits")
PURGE_FAILURES = Counter("user_activity_signin_purge_failures", "Failed attempts to delete expired rows")
LAG_RECORDS = Gauge("user_activity_signin_lag_records", "Records that the group has not stored")
LAG_SECONDS = Gauge("user_activity_signin_lag_seconds", "Time since the group last had every sign-in applied")

_COUNTERS_BY_OUTCOME = {
    Outcome.LINKED: Counter("user_activity_sessions_linked", "Guest sessions linked to a user"),
    Outcome.USER_SWITCHED: Counter("user_activity_sessions_user_switched", "Sessions ended by another user's sign-in"),
    Outcome.SKIPPED_STALE: Counter("user_activity_signin_stale", "Stale sign-ins"),
    Outcome.SKIPPED_NO_CORRELATION: Counter("user_activity_signin_no_correlation", "Sign-ins without an AnonymousId"),
    Outcome.SKIPPED_DUPLICATE: Counter("user_activity_signin_duplicates", "Duplicate sign-ins"),
    Outcome.FAILED: Counter("user_activity_signin_dlq", "Dead letters written"),
}
_LOG_LEVELS_BY_OUTCOME = {
    Outcome.FAILED: "error",
    Outcome.SKIPPED_NO_CORRELATION: "warning",
    Outcome.SKIPPED_OTHER_EVENT: "warning",
}

# Every series starts at 0, so that Prometheus detects its first increase. Two outcomes occur only in the tracker.
for _outcome in set(Outcome) - {Outcome.SESSION_STARTED, Outcome.SIGNED_OUT}:
    OUTCOMES.labels(_outcome)


def start_consume_spans(messages: Sequence[SignInMessage], open_spans: ExitStack) -> None:
    """Start a span for each message, which ends with `open_spans` and becomes the message's `traceparent`."""
    spans = start_spans(
        "consume",
        [message.traceparent for message in messages],
        "CONSUMER",
        attributes=({"messaging.message.id": message.id} for message in messages),
        tracestates=(message.tracestate for message in messages),
    )
    for message, traceparent in zip(messages, open_spans.enter_context(spans), strict=True):
        message.traceparent = traceparent


def record_rewind(partition: int, position: Position | None) -> None:
    REWINDS.inc()
    detail = "the database has lost commits; reading again from its stored offset"
    log_event("warning", "offsets-rewound", partition=partition, offset=position and position.offset, detail=detail)


def record_offset_reset(partition: int, *, previous: Position | None, position: Position | None, cause: str) -> None:
    OFFSET_RESETS.inc()
    destination = f"offset {position.offset}" if position else "the earliest offset"
    detail = f"{cause}, so sign-ins may be lost; resuming from {destination}"
    log_event("error", "offset-out-of-range", partition=partition, offset=previous and previous.offset, detail=detail)


def log_consumed(messages: Sequence[SignInMessage]) -> None:
    now = datetime.now(UTC)
    entries = []
    for message in messages:
        entries.append(_build_log_entry(now, "info", "consumed", message) | _build_position_fields(message))
        if message.warnings:
            entries.append(
                _build_log_entry(now, "warning", "contract-warning", message) | {"warnings": message.warnings}
            )
    write_log_entries(entries)


def record_outcomes(messages: Sequence[SignInMessage], outcomes: Sequence[Outcome]) -> None:
    """Log and count the outcomes of a committed transaction."""
    now = datetime.now(UTC)
    now_monotonic = time.monotonic()
    entries = []
    for message, outcome in zip(messages, outcomes, strict=True):
        entry = _build_log_entry(now, _LOG_LEVELS_BY_OUTCOME.get(outcome, "info"), outcome, message)
        if message.error:
            entry |= {"code": message.error.code, "reason": message.error.reason} | _build_position_fields(message)
        elif message.skip_reason:
            entry |= {"EventType": message.event_type, "reason": message.skip_reason} | _build_position_fields(message)
        entries.append(entry)
        CONSUME_DURATION_MS.observe((now_monotonic - message.read_at_monotonic) * 1000)
    for outcome, count in collections.Counter(outcomes).items():
        OUTCOMES.labels(outcome).inc(count)
        if outcome in _COUNTERS_BY_OUTCOME:
            _COUNTERS_BY_OUTCOME[outcome].inc(count)
    write_log_entries(entries)


def _build_log_entry(now: datetime, level: str, event: str, message: SignInMessage) -> dict[str, Any]:
    return {
        "timestamp": now,
        "level": level,
        "event": event,
        "MessageId": message.id,
        "AnonymousId": message.anonymous_id,
        "UserId": message.user_id,
        "SessionId": message.session_id,
        "SignInMethod": message.sign_in_method,
        "trace_id": message.traceparent and get_trace_id(message.traceparent),
    }


def _build_position_fields(message: SignInMessage) -> dict[str, Any]:
    return {"partition": message.record.partition, "offset": message.record.offset}
