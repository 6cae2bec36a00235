"""Throughput of the consumer against FastStream, on a backlog that covers every branch of the linking rule."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from itertools import batched
from typing import Any

from confluent_kafka import TopicPartition

from benchmarks.collector import SpanCollector
from benchmarks.dataset import DEFAULT_SESSION_COUNT, SessionDataset, Workload, produce_sign_ins
from benchmarks.environment import PARTITION_COUNT, BenchmarkEnvironment
from benchmarks.resource_usage import ThroughputMeasurement, measure_peak_rss
from benchmarks.results import RUN_COUNT, SQL_BASELINE_SERIES, USER_ACTIVITY_SERIES, BenchmarkResults
from benchmarks.verification import assert_equal
from consumer.decoding import decode_record
from consumer.messages import KafkaRecord
from consumer.settings import CONSUMER_GROUP_ID
from consumer.subscription import MAX_POLL_RECORDS
from consumer.transaction import apply_batch
from scripts.stack import external_client
from scripts.stack.child import wait_until
from scripts.stack.process import PYTHON_COMMAND
from scripts.stack.stack import LocalStack
from sessions import events
from sessions.models import Outcome, StaleGuard

THROUGHPUT_METRIC = "consumer sign-ins/s"
FASTSTREAM_SERIES = "faststream"
TRACING_SERIES = "with tracing"

FASTSTREAM_COMMAND = (*PYTHON_COMMAND, "-m", "benchmarks.peers.faststream_consumer")
# In total, the runs use fewer devices than the dataset has.
BACKLOG_SIZES_BY_SERIES = {
    USER_ACTIVITY_SERIES: 80_000,
    FASTSTREAM_SERIES: 4000,
    TRACING_SERIES: 40_000,
    SQL_BASELINE_SERIES: 20_000,
}

SPANS_PER_SIGN_IN = 3

BACKLOG_TIMEOUT_SECONDS = 600


def run_suite(stack: LocalStack, results: BenchmarkResults) -> None:
    with BenchmarkEnvironment(stack, "consumer") as environment, SpanCollector() as collector:
        dataset = SessionDataset(environment, DEFAULT_SESSION_COUNT)

        def benchmark_series(series_name: str, command: Sequence[str] = (), **settings: str) -> None:
            workload = dataset.generate_sign_ins(BACKLOG_SIZES_BY_SERIES[series_name])
            measurement = measure_throughput(environment, workload, command, **settings)
            results.add_sample(THROUGHPUT_METRIC, series_name, measurement.items_per_second)
            results.add_sample("consumer peak MB", series_name, measurement.peak_rss_megabytes)

        for _ in range(RUN_COUNT):
            benchmark_series(FASTSTREAM_SERIES, FASTSTREAM_COMMAND)
            benchmark_series(USER_ACTIVITY_SERIES)
            benchmark_series(TRACING_SERIES, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
            results.add_sample(THROUGHPUT_METRIC, SQL_BASELINE_SERIES, _measure_sql_baseline(dataset))
        # Dropped spans would understate the cost of tracing.
        expected_span_count = RUN_COUNT * BACKLOG_SIZES_BY_SERIES[TRACING_SERIES] * SPANS_PER_SIGN_IN
        assert_equal("the exported span count", expected=expected_span_count, actual=collector.span_count)
    results.ratios |= {
        "consumer_throughput_vs_faststream": results.compute_ratio(THROUGHPUT_METRIC, FASTSTREAM_SERIES),
        "consumer_throughput_with_tracing": results.compute_ratio(
            THROUGHPUT_METRIC, USER_ACTIVITY_SERIES, TRACING_SERIES
        ),
        "consumer_share_of_sql_alone": results.compute_ratio(THROUGHPUT_METRIC, SQL_BASELINE_SERIES),
    }


def measure_throughput(
    environment: BenchmarkEnvironment, workload: Workload, command: Sequence[str] = (), **settings: str
) -> ThroughputMeasurement:
    """Produce `workload` to a new topic, consume it with a new process, and verify the outcomes and the events."""
    environment.create_topics()
    produce_sign_ins(environment, workload)
    environment.connection.execute("DELETE FROM skipped_sign_ins WHERE message_id IS NOT NULL")  # Of previous runs.
    environment.truncate_outbox_and_checkpoint()
    with environment.create_process("consumer", command, **settings) as process:
        with measure_peak_rss(process) as peak_rss:
            _wait_for_last_commit(environment, len(workload.sign_ins))
        process.stop()  # A graceful exit flushes the spans.

    expected_counts = workload.expected_outcome_counts
    outcome_entries = process.get_log_entries(*expected_counts)
    actual_counts = Counter(entry["event"] for entry in outcome_entries)
    assert_equal("the outcome counts", expected=expected_counts, actual=actual_counts)
    process.log_path.unlink()
    _verify_event_counts(environment, expected_counts)
    _verify_stored_rows(environment, workload)
    return ThroughputMeasurement(items_per_second=_compute_rate(outcome_entries), peak_rss_megabytes=peak_rss.megabytes)


def _verify_event_counts(environment: BenchmarkEnvironment, outcome_counts: Counter[Outcome]) -> None:
    expected_counts_by_event_type = {
        events.EventType.SESSION_LINKED: outcome_counts[Outcome.LINKED],
        events.EventType.SESSION_ENDED: outcome_counts[Outcome.USER_SWITCHED],
        events.EventType.VIEW_ENDED: outcome_counts[Outcome.USER_SWITCHED],  # Each linked session has one open view.
    }
    row_counts_by_topic = environment.count_outbox_rows_by_topic()
    for event_type, expected_count in expected_counts_by_event_type.items():
        topic = events.TOPICS_BY_EVENT_TYPE[event_type]
        actual_count = row_counts_by_topic.get(topic, 0)
        assert_equal(f"the outbox row count of {topic}", expected=expected_count, actual=actual_count)


def _verify_stored_rows(environment: BenchmarkEnvironment, workload: Workload) -> None:
    outcome_counts = workload.expected_outcome_counts
    assert_equal(
        "the skipped sign-in count",
        expected=outcome_counts[Outcome.SKIPPED_NO_ACTIVE_SESSION] + outcome_counts[Outcome.SKIPPED_STALE],
        actual=environment.fetch_value("SELECT count(*) FROM skipped_sign_ins WHERE message_id IS NOT NULL"),
    )
    offset_sum = environment.fetch_value("SELECT sum(next_offset) FROM consumer_offsets")
    assert_equal("the sum of the stored offsets", expected=len(workload.sign_ins), actual=offset_sum)


def _compute_rate(outcome_entries: list[dict[str, Any]]) -> float:
    """Return the sign-ins per second after the first transaction, which excludes the start-up time.

    An outcome is logged once it is committed, and the entries of one transaction have the same timestamp.
    """
    timestamps = [datetime.fromisoformat(entry["timestamp"]) for entry in outcome_entries]
    sign_in_count = len(timestamps) - timestamps.count(timestamps[0])
    return sign_in_count / (timestamps[-1] - timestamps[0]).total_seconds()


def _wait_for_last_commit(environment: BenchmarkEnvironment, record_count: int) -> None:
    partitions = [TopicPartition(environment.sign_in_topic, index) for index in range(PARTITION_COUNT)]
    group_id = environment.kafka_prefix + CONSUMER_GROUP_ID
    with closing(external_client.create_group_client(environment.bootstrap_servers, group_id)) as client:
        wait_until(
            "the last offset commit",
            lambda: sum(external_client.fetch_committed_offsets(client, partitions).values()) == record_count,
            timeout_seconds=BACKLOG_TIMEOUT_SECONDS,
        )


def _measure_sql_baseline(dataset: SessionDataset) -> float:
    """Return the sign-ins per second of the consumer's transactions, without Kafka, decoding or logging."""
    workload = dataset.generate_sign_ins(BACKLOG_SIZES_BY_SERIES[SQL_BASELINE_SERIES])
    records = [
        KafkaRecord(topic="", partition=0, offset=0, key=None, value=json.dumps(sign_in).encode(), headers=[])
        for sign_in in workload.sign_ins
    ]
    messages = [decode_record(record) for record in records]
    dataset.environment.truncate_outbox_and_checkpoint()
    started_at = time.perf_counter()
    for batch in batched(messages, MAX_POLL_RECORDS, strict=False):
        with dataset.environment.database.begin_transaction() as connection:
            apply_batch(connection, batch, StaleGuard.SIGN_IN_TIME, skip_locked=True)
    return len(messages) / (time.perf_counter() - started_at)
