"""The relay's log entries, metrics and spans."""

from collections.abc import Iterable
from contextlib import ExitStack

from prometheus_client import Counter, Gauge

from relay.delivery import TopicDelivery
from relay.monitor import OutboxMonitor
from relay.records import OutboxRecord
from runtime.escaping import escape_unprintable
from runtime.telemetry.logs import log_event
from runtime.telemetry.tracing import is_exporting, parse_traceparent, parse_tracestate, start_spans

MAX_LOGGED_TOPIC_LENGTH = 300

PUBLISHED_ROWS = Counter("user_activity_outbox_published", "Rows that Kafka acknowledged")
OUTBOX_DEPTH = Gauge("user_activity_outbox_depth", "Rows in the outbox")
OLDEST_ROW_AGE = Gauge("user_activity_outbox_oldest_age_seconds", "Age of the oldest row that is not held")
PARKED_ROWS = Gauge("user_activity_outbox_parked", "Rows that Kafka rejected permanently")


def register_outbox_gauges(monitor: OutboxMonitor) -> None:
    OUTBOX_DEPTH.set_function(lambda: monitor.row_count)
    PARKED_ROWS.set_function(lambda: monitor.parked_count)
    OLDEST_ROW_AGE.set_function(monitor.get_oldest_age_seconds)


def start_publish_spans(rows: Iterable[OutboxRecord]) -> ExitStack:
    """Start a span for each row that has a `traceparent`. The spans end when the returned stack is closed."""
    open_spans = ExitStack()
    if is_exporting():
        all_headers = (row.decode_headers() for row in rows)
        traced_headers = [headers for headers in all_headers if parse_traceparent(headers.get("traceparent"))]
        parents = [parse_traceparent(headers["traceparent"]) for headers in traced_headers]
        tracestates = [parse_tracestate(headers.get("tracestate")) for headers in traced_headers]
        open_spans.enter_context(start_spans("publish", parents, "PRODUCER", tracestates=tracestates))
    return open_spans


def record_delivery(delivery: TopicDelivery) -> None:
    """Count and log the result of a committed batch."""
    PUBLISHED_ROWS.inc(len(delivery.published))
    for error, rows in delivery.parked.items():
        topic = escape_unprintable(delivery.topic, MAX_LOGGED_TOPIC_LENGTH)
        for row in rows:
            log_event("error", "parked", id=row.id, topic=topic, error=escape_unprintable(error))
