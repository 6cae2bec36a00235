"""The relay against Debezium: throughput on a backlog, and latency from COMMIT to a Kafka consumer."""

import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from itertools import batched

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.peers import debezium
from benchmarks.receiving import ReceivedBatch, consume_records
from benchmarks.resource_usage import IDLE_CPU_METRIC, ThroughputMeasurement, measure_idle_cpu_percent, measure_peak_rss
from benchmarks.results import (
    RUN_COUNT,
    SQL_BASELINE_SERIES,
    USER_ACTIVITY_SERIES,
    BenchmarkResults,
    compute_percentile,
)
from benchmarks.verification import assert_equal
from relay import queries
from relay.batch import PageReader
from runtime.telemetry.tracing import generate_traceparent
from scripts.stack import external_client
from scripts.stack.child import ChildProcess
from scripts.stack.stack import LocalStack
from sessions import events
from sessions.guids import generate_id
from sessions.models import EndedView, Session, SessionEndReason
from sql.outbox import OutboxMessage, insert_messages

THROUGHPUT_METRIC = "relay rows/s"
MEMORY_METRIC = "relay peak MB"
LATENCY_METRICS_BY_RATE = {rate: f"relay p99 ms at {rate}/s" for rate in (50, 2000)}
DEBEZIUM_SERIES = "debezium"

BACKLOG_SIZE = 500_000
THROUGHPUT_WARM_UP_ROW_COUNT = 200_000
INSERT_BATCH_SIZE = 1000
CONSUME_BATCH_SIZE = 5000

LATENCY_DURATION_SECONDS = 6
LATENCY_WARM_UP_ROW_COUNT = 10_000
LATENCY_WARM_UP_ROWS_PER_SECOND = 2000
MAX_TRANSACTIONS_PER_SECOND = 200

PROBE_ROW_COUNT = 10
PROBE_ROWS_PER_SECOND = 50
# Time for a relay to commit its progress after the last record is received, before it is suspended.
COMMIT_GRACE_SECONDS = 0.2

SESSION_DURATION = timedelta(seconds=754.25)


class RelayUnderTest:
    """One relay implementation, with a Kafka consumer for its topics.

    The process is suspended between its measurements. It then stays warm without using CPU time during the
    measurements of the other implementation.
    """

    def __init__(self, series_name: str, environment: BenchmarkEnvironment, process: ChildProcess) -> None:
        self.series_name = series_name
        self.environment = environment
        self._process = process
        topics = [environment.kafka_prefix + topic for topic in events.TOPICS_BY_EVENT_TYPE.values()]
        self._kafka_consumer = environment.enter_context(
            closing(external_client.create_consumer(environment.bootstrap_servers, *topics))
        )
        process.send_signal(signal.SIGSTOP)

    @contextmanager
    def resume_temporarily(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGSTOP)

    def measure_throughput(self, messages: Sequence[OutboxMessage]) -> ThroughputMeasurement:
        """Insert `messages` while the process is suspended, resume it, and measure until every record is received."""
        with self.resume_temporarily():
            self.wait_for_probe_rows(messages)
        self.environment.truncate_outbox_and_checkpoint()
        insert_outbox_rows(self.environment, messages)

        with self.resume_temporarily(), measure_peak_rss(self._process) as peak_rss:
            started_at = time.perf_counter()
            received_batches = consume_records(self._kafka_consumer, len(messages), batch_size=CONSUME_BATCH_SIZE)
            time.sleep(COMMIT_GRACE_SECONDS)
        self._verify_records(received_batches, messages)
        elapsed_seconds = received_batches[-1].received_at - started_at
        return ThroughputMeasurement(
            items_per_second=len(messages) / elapsed_seconds, peak_rss_megabytes=peak_rss.megabytes
        )

    def measure_latencies(self, messages: Sequence[OutboxMessage], rows_per_second: int) -> list[float]:
        """Return the milliseconds from each row's COMMIT until its record is received. The process must be resumed."""
        rows_per_transaction = max(1, rows_per_second // MAX_TRANSACTIONS_PER_SECOND)
        committed_at_by_payload: dict[bytes | None, float] = {}
        with ThreadPoolExecutor(max_workers=1) as executor:
            receive_future = executor.submit(consume_records, self._kafka_consumer, len(messages), batch_size=1)
            started_at = time.perf_counter()
            for batch_index, batch in enumerate(batched(messages, rows_per_transaction, strict=False)):
                scheduled_at = started_at + batch_index * rows_per_transaction / rows_per_second
                time.sleep(max(0, scheduled_at - time.perf_counter()))
                with self.environment.database.begin_transaction() as connection:
                    insert_messages(connection, batch)
                    committed_at = time.perf_counter()
                    committed_at_by_payload |= {message.payload: committed_at for message in batch}

        latencies_ms = []
        for received_batch in receive_future.result():
            (record,) = received_batch.records
            latencies_ms.append((received_batch.received_at - committed_at_by_payload.pop(record.value())) * 1000)
        time.sleep(COMMIT_GRACE_SECONDS)
        return latencies_ms

    def wait_for_probe_rows(self, messages: Sequence[OutboxMessage]) -> None:
        """Insert a few rows and receive them. The process has then read all WAL from the time it was suspended."""
        self.measure_latencies(messages[:PROBE_ROW_COUNT], PROBE_ROWS_PER_SECOND)

    def _verify_records(self, received_batches: Sequence[ReceivedBatch], messages: Sequence[OutboxMessage]) -> None:
        prefix = self.environment.kafka_prefix
        expected_records: Counter[object] = Counter(
            (prefix + message.topic, message.key, message.payload) for message in messages
        )
        actual_records: Counter[object] = Counter(
            (record.topic(), record.key(), record.value()) for batch in received_batches for record in batch.records
        )
        unexpected_count = (actual_records - expected_records).total()
        assert_equal(f"the unexpected record count of {self.series_name}", expected=0, actual=unexpected_count)


def run_suite(stack: LocalStack, results: BenchmarkResults) -> None:
    messages = generate_events(BACKLOG_SIZE)
    with (
        BenchmarkEnvironment(stack, "relay") as relay_environment,
        BenchmarkEnvironment(stack, "debezium") as debezium_environment,
    ):
        debezium_process = debezium_environment.enter_context(debezium.DebeziumProcess(debezium_environment))
        debezium_process.wait_until_ready(debezium.STARTUP_TIMEOUT_SECONDS)
        debezium_process.configure_connector(debezium.THROUGHPUT_CONFIG)
        debezium_relay = RelayUnderTest(DEBEZIUM_SERIES, debezium_environment, debezium_process)

        relay_process = relay_environment.enter_context(relay_environment.create_process("relay"))
        user_activity_relay = RelayUnderTest(USER_ACTIVITY_SERIES, relay_environment, relay_process.wait_until_ready())
        relays = [user_activity_relay, debezium_relay]

        for relay in relays:
            relay.measure_throughput(messages[:THROUGHPUT_WARM_UP_ROW_COUNT])
        for _ in range(RUN_COUNT):
            _benchmark_throughput(relays, messages, results)
            sql_rows_per_second = _measure_sql_baseline(relay_environment, messages)
            results.add_sample(THROUGHPUT_METRIC, SQL_BASELINE_SERIES, sql_rows_per_second)

        with debezium_relay.resume_temporarily():
            debezium_process.configure_connector(debezium.LATENCY_CONFIG)
            debezium_relay.measure_latencies(messages[:LATENCY_WARM_UP_ROW_COUNT], LATENCY_WARM_UP_ROWS_PER_SECOND)
        for _ in range(RUN_COUNT):
            _benchmark_latency(relays, messages, results)

        with debezium_relay.resume_temporarily():
            cpu_percent = measure_idle_cpu_percent([debezium_process])[debezium_process.name]
            results.add_sample(IDLE_CPU_METRIC, DEBEZIUM_SERIES, cpu_percent)

    latency_ratios = [results.compute_ratio(metric, DEBEZIUM_SERIES) for metric in LATENCY_METRICS_BY_RATE.values()]
    results.ratios |= {
        "relay_throughput_vs_debezium": results.compute_ratio(THROUGHPUT_METRIC, DEBEZIUM_SERIES),
        "relay_p99_vs_debezium": max(latency_ratios, key=lambda summary: summary["median"]),
        "relay_memory_vs_debezium": results.compute_ratio(MEMORY_METRIC, DEBEZIUM_SERIES),
        "relay_share_of_sql_alone": results.compute_ratio(THROUGHPUT_METRIC, SQL_BASELINE_SERIES),
    }


def generate_events(event_count: int) -> list[OutboxMessage]:
    """Return events of the three types in rotation, built by the same functions as the consumer's."""
    ended_at = datetime.now(UTC)
    started_at = ended_at - SESSION_DURATION
    messages: list[OutboxMessage] = []
    while len(messages) < event_count:
        session = Session(
            id=generate_id(),
            anonymous_id=generate_id(),
            user_id=generate_id(),
            created_at=started_at,
            last_activity_at=ended_at,
            linked_at=ended_at,
        ).mark_ended(ended_at)
        view = EndedView(
            id=generate_id(), property_object_id=generate_id(), created_at=started_at, duration=SESSION_DURATION
        )
        context = events.EventContext(correlation_id=generate_id(), traceparent=generate_traceparent())
        messages.append(events.build_session_linked_event(session, context))
        messages.append(events.build_session_ended_event(session, SessionEndReason.USER_SWITCHED, context))
        messages.append(events.build_view_ended_event(session, view, context))
    return messages[:event_count]


def insert_outbox_rows(environment: BenchmarkEnvironment, messages: Sequence[OutboxMessage]) -> None:
    for batch in batched(messages, INSERT_BATCH_SIZE, strict=False):
        with environment.database.begin_transaction() as connection:
            insert_messages(connection, batch)


def _benchmark_throughput(
    relays: Sequence[RelayUnderTest], messages: Sequence[OutboxMessage], results: BenchmarkResults
) -> None:
    for relay in relays:
        measurement = relay.measure_throughput(messages)
        results.add_sample(THROUGHPUT_METRIC, relay.series_name, measurement.items_per_second)
        results.add_sample(MEMORY_METRIC, relay.series_name, measurement.peak_rss_megabytes)


def _benchmark_latency(
    relays: Sequence[RelayUnderTest], messages: Sequence[OutboxMessage], results: BenchmarkResults
) -> None:
    for rows_per_second, metric_name in LATENCY_METRICS_BY_RATE.items():
        row_count = rows_per_second * LATENCY_DURATION_SECONDS
        for relay in relays:
            relay.environment.truncate_outbox_and_checkpoint()
            with relay.resume_temporarily():
                relay.wait_for_probe_rows(messages)
                latencies_ms = relay.measure_latencies(messages[:row_count], rows_per_second)
            results.add_sample(metric_name, relay.series_name, compute_percentile(latencies_ms, 99))


def _measure_sql_baseline(environment: BenchmarkEnvironment, messages: Sequence[OutboxMessage]) -> float:
    """Return the rows per second of the relay's SELECT and DELETE statements, without encoding or Kafka."""
    environment.truncate_outbox_and_checkpoint()
    insert_outbox_rows(environment, messages)
    started_at = time.perf_counter()
    while True:
        with environment.database.use_connection() as connection:
            last_ids_by_topic = queries.find_pending_topics(connection)
        if not last_ids_by_topic:
            return len(messages) / (time.perf_counter() - started_at)
        with environment.database.begin_transaction() as connection:
            reader = PageReader(connection, last_ids_by_topic)
            while page := reader.read_page():
                queries.delete_rows(connection, page)
