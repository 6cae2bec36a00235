"""The checks of `status`. They run independently, so one unavailable server hides nothing about the other."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import psycopg
from kafka.errors import KafkaError, LeaderNotAvailableError, NotLeaderForPartitionError
from psycopg.rows import dict_row
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from consumer.dlq.store import DeadLetterState, iterate_dead_letter_pages
from consumer.lag import LagMonitor, count_lag_records
from consumer.settings import CONSUMER_GROUP_ID, SIGN_IN_TOPIC
from relay.monitor import OutboxMonitor
from runtime.errors import format_error
from runtime.kafka.clients import create_consumer
from runtime.kafka.consumer_adapter import fetch_committed_positions, fetch_high_watermarks, fetch_topic_metadata
from runtime.kafka.settings import KafkaSettings
from scripts.cli.durations import format_duration
from sql.database import Database, get_schema_revision

CHECK_TIMEOUT_SECONDS = 30
RESPONSE_TIMEOUT_SECONDS = 5
MAX_AGE_SECONDS = 60
# A partition has no usable leader for a moment after it is created, and during a leader election.
LEADER_TIMEOUT_SECONDS = 10
LEADER_RETRY_INTERVAL_SECONDS = 0.2

# The consumer skips a locked session instead of waiting, so long transactions that write to its tables are included.
_SELECT_BLOCKING_BACKENDS_SQL = """
SELECT pid, usename::text AS user, application_name AS application, state,
       extract(epoch FROM now() - xact_start)::int AS transaction_seconds
FROM pg_stat_activity
WHERE datname = current_database() AND backend_type = 'client backend' AND (
    pid IN (
        SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity WHERE application_name = 'user-activity-consumer'
    ) AND xact_start < now() - interval '1 s'
    OR pid IN (
        SELECT pid FROM pg_locks JOIN pg_class c ON c.oid = relation
        WHERE granted AND mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
          AND relnamespace = 'user_activity'::regnamespace
          AND (relname IN ('sessions', 'property_object_views', 'idempotency_keys') OR mode <> 'RowExclusiveLock')
          AND relkind = 'r' AND application_name <> 'user-activity-relay'
    ) AND xact_start < now() - interval '5 s'
)
ORDER BY xact_start
"""


class CheckResult(NamedTuple):
    summary: str
    details: dict[str, Any]
    remediation: str | None = None  # Set only if operator action is required.


type Check = Callable[[Database, KafkaSettings], CheckResult]


def _check_schema(database: Database, _: KafkaSettings) -> CheckResult:
    with database.use_connection() as connection:
        revision = get_schema_revision(connection)
    return CheckResult(summary=f"version {revision}", details={"version": revision})


def _check_consumer_lag(database: Database, kafka_settings: KafkaSettings) -> CheckResult:
    monitor = LagMonitor()
    try:
        with database.use_connection() as connection:
            monitor.refresh_lag(connection)
    except psycopg.Error as error:
        record_count = _count_waiting_records(kafka_settings, stored_offsets={})
        return CheckResult(
            summary=f"{record_count:,} records",
            details={"records": record_count, "seconds": None},
            remediation=format_error(error),
        )
    lag_seconds = round(monitor.get_lag_seconds())
    details: dict[str, Any] = {"records": None, "seconds": lag_seconds}
    try:
        details["records"] = record_count = _count_waiting_records(kafka_settings, monitor.stored_offsets)
    except KafkaError as error:
        return CheckResult(summary=format_duration(lag_seconds), details=details, remediation=format_error(error))
    has_never_started = not monitor.stored_offsets and record_count > 0
    is_lagging = lag_seconds > MAX_AGE_SECONDS or has_never_started
    return CheckResult(
        summary=f"{record_count:,} records, {format_duration(lag_seconds)}",
        details=details,
        remediation="see the consumer's /readyz and log" if is_lagging else None,
    )


@retry(
    retry=retry_if_exception_type((LeaderNotAvailableError, NotLeaderForPartitionError)),
    wait=wait_fixed(LEADER_RETRY_INTERVAL_SECONDS),
    stop=stop_after_delay(LEADER_TIMEOUT_SECONDS),
    reraise=True,
)
def _count_waiting_records(settings: KafkaSettings, stored_offsets: dict[int, int]) -> int:
    """Count from the stored offsets, or from the group's where none is stored. This client never joins the group."""
    with closing(create_consumer(settings, group_id=settings.kafka_prefix + CONSUMER_GROUP_ID)) as consumer:
        topic = fetch_topic_metadata(consumer, settings.kafka_prefix + SIGN_IN_TOPIC)
        committed = {index: position.offset for index, position in fetch_committed_positions(consumer, topic).items()}
        return count_lag_records(fetch_high_watermarks(consumer, topic), committed | stored_offsets)


def _check_blocking_transactions(database: Database, _: KafkaSettings) -> CheckResult:
    with database.use_connection() as connection:
        backends = connection.cursor(row_factory=dict_row).execute(_SELECT_BLOCKING_BACKENDS_SQL).fetchall()
    if not backends:
        return CheckResult(summary="none", details={"sessions": []})
    return CheckResult(
        summary="; ".join(map(_describe_backend, backends)),
        details={"sessions": backends},
        remediation=f"commit or roll back the transaction, or run: SELECT pg_terminate_backend({backends[0]['pid']})",
    )


def _describe_backend(backend: dict[str, Any]) -> str:
    client_name = backend["application"] or backend["user"]
    return f"pid {backend['pid']} ({client_name}), open for {format_duration(backend['transaction_seconds'])}"


def _check_outbox(database: Database, _: KafkaSettings) -> CheckResult:
    monitor = OutboxMonitor(database)
    monitor.refresh_stats()
    age_seconds = round(monitor.get_oldest_age_seconds())
    remediations = []
    if age_seconds > MAX_AGE_SECONDS:
        remediations.append("see the relay's /readyz and log")
    if monitor.parked_count:
        remediations.append("user-activity outbox list")
    return CheckResult(
        summary=f"{monitor.row_count:,} rows, oldest {format_duration(age_seconds)}, {monitor.parked_count:,} parked",
        details={"depth": monitor.row_count, "oldest_seconds": age_seconds, "parked": monitor.parked_count},
        remediation="; ".join(remediations) or None,
    )


def _check_dead_letters(database: Database, kafka_settings: KafkaSettings) -> CheckResult:
    pages = iterate_dead_letter_pages(database, kafka_settings)
    open_count = sum(dead_letter.state is DeadLetterState.OPEN for page in pages for dead_letter in page)
    return CheckResult(
        summary=f"{open_count:,} open",
        details={"open": open_count},
        remediation="user-activity dlq list" if open_count else None,
    )


CHECKS: dict[str, Check] = {
    "schema": _check_schema,
    "consumer_lag": _check_consumer_lag,
    "consumer_blockers": _check_blocking_transactions,
    "outbox": _check_outbox,
    "dead_letters": _check_dead_letters,
}


def run_status_checks(database_url: str, kafka_settings: KafkaSettings) -> dict[str, CheckResult]:
    """Run all checks concurrently. A check that fails or times out has the summary `unknown`."""
    result_queues = {name: queue.SimpleQueue[CheckResult]() for name in CHECKS}

    def run_check(name: str) -> None:
        try:
            with closing(
                Database(database_url, "status", response_timeout_seconds=RESPONSE_TIMEOUT_SECONDS)
            ) as database:
                result_queues[name].put(CHECKS[name](database, kafka_settings))
        except Exception as error:
            result_queues[name].put(CheckResult(summary="unknown", details={}, remediation=format_error(error)))

    # Unlike an executor's threads, daemon threads do not delay the exit if a check hangs.
    for name in CHECKS:
        threading.Thread(target=run_check, args=[name], daemon=True).start()
    deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS
    results = {}
    for name, result_queue in result_queues.items():
        try:
            results[name] = result_queue.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            results[name] = CheckResult(
                summary="unknown", details={}, remediation=f"timed out after {CHECK_TIMEOUT_SECONDS} s"
            )
    return results
